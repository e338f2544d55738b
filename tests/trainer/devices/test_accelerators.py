"""What differs on GPUs and on several replicas, as far as CPUs can show it."""

import glob
import json
from types import SimpleNamespace

import pytest
import tensorflow as tf
from small_run import OPTIONS, ended, launch, run

from tokenloom import train
from tokenloom.cli.main import main
from tokenloom.pipeline.dataset import Dataset
from tokenloom.trainer.devices import topology
from tokenloom.trainer.devices.strategy import make_strategy
from tokenloom.trainer.devices.topology import Topology
from tokenloom.trainer.loop import loop, optimizer, step
from tokenloom.trainer.runs.plan import for_replicas, make_plan
from tokenloom.trainer.settings import TrainSettings

QUICK = {"steps": 1, "debug": True, "optimizer": "adamw", "eval_rows": 1}
EARLIER_RUN = "import tokenloom; tokenloom.train({!r}, {!r}, **{!r})".format


def test_a_new_run_records_a_cpu_s_bfloat16_and_an_older_one_keeps_float32(
    data, tmp_path, monkeypatch, capsys
):
    def trained(name, steps, suits):
        monkeypatch.setattr(optimizer, "suits_bfloat16", lambda width: suits)
        run(data, tmp_path / name, **QUICK | {"steps": steps})
        stored = json.loads((tmp_path / name / "run.json").read_text())
        return "in bfloat16" in capsys.readouterr().err, stored["format"]

    assert trained("old", 1, False) == trained("old", 2, True) == (False, 2)
    assert trained("new", 1, True) == trained("new", 2, False) == (True, 3)


@pytest.mark.parametrize(("stored", "chosen"), [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_weights_that_bfloat16_would_round_back_are_tuned_in_float32(
    data, reference, tmp_path, monkeypatch, capsys, stored, chosen
):
    monkeypatch.setattr(optimizer, "suits_bfloat16", lambda width: True)
    main(["export", str(reference), f"--out={tmp_path / 'base'}"])
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": stored}))
    train(data, tmp_path / "run", init=config.parent, batch_size=4, steps=1, debug=True)
    assert f"in {chosen}" in capsys.readouterr().err


@pytest.mark.parametrize(("gpus", "expected"), [(["GPU:0"], "NCCL"), ([], "AUTO")])
def test_workers_ask_for_nccl_if_they_have_gpus(monkeypatch, gpus, expected):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: gpus)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", dict)
    given = make_strategy(Topology("multi-worker", 2), TrainSettings())
    assert given["communication_options"].implementation.name == expected


def test_cpus_take_the_all_reduce_that_gpus_take():
    strategy = make_strategy(Topology("mirrored"), TrainSettings())
    assert type(strategy.extended._cross_device_ops).__name__ == "CollectiveAllReduce"


@pytest.mark.parametrize(
    ("file", "visible", "warns"),
    [("nvidia0", "0", True), ("nvidia0", "-1", False), ("nvidiactl", "0", False)],
)
def test_a_gpu_that_tensorflow_cannot_use_is_pointed_out(
    tmp_path, monkeypatch, capsys, file, visible, warns
):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / file).touch()
    rooted = SimpleNamespace(glob=lambda pattern: glob.glob(f"{tmp_path}{pattern}"))
    monkeypatch.setattr(topology, "glob", rooted)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    make_strategy(Topology("mirrored"), TrainSettings())
    assert ("gpu extra" in capsys.readouterr().err) == warns


@pytest.mark.parametrize(
    ("options", "replicas", "rows", "expected"),
    [
        ({}, 1, 1000, 16),
        ({}, 8, 1000, 128),
        ({}, 8, 70, 64),
        ({}, 3, 17, 16),
        ({}, 32, 20, 20),
        ({"follow": True}, 8, 16, 128),
        ({"batch_size": 2}, 8, 1000, 2),
    ],
)
def test_the_default_batch_follows_the_replicas(data, options, replicas, rows, expected):
    settings = TrainSettings(**options)
    plan = make_plan(settings, [Dataset.open(data)], None)
    assert for_replicas(plan, settings, replicas, rows).batch_size == expected


@pytest.mark.slow
def test_a_run_keeps_the_batch_that_it_began_with(data, tmp_path):
    ended(launch(data, tmp_path, batch_size=None, devices=2, **QUICK))
    assert json.loads((tmp_path / "run.json").read_text())["plan"]["batch_size"] == 32
    assert run(data, tmp_path, batch_size=None, **QUICK | {"steps": 2}).trained
    assert json.loads((tmp_path / "run.json").read_text())["plan"]["batch_size"] == 32


@pytest.mark.slow
def test_one_process_trains_again_on_other_replicas_and_hears_of_idle_ones(data, tmp_path):
    earlier = OPTIONS | QUICK | {"devices": 3, "width": 8, "batch_size": 2}
    first = EARLIER_RUN(str(data), str(tmp_path / "earlier"), earlier)
    errors = ended(launch(data, tmp_path / "run", first=first, devices=2, **QUICK))
    assert [line for line in errors.splitlines() if "idle" in line] == [
        "warning: a batch of 2 rows leaves 1 of the 3 replicas idle. "
        "A new run with --batch-size 3 would use them all."
    ]


@pytest.mark.parametrize(
    ("kind", "every", "saved"), [("GPU", None, [3, 5]), ("GPU", 4, [4, 5]), ("CPU", None, [5])]
)
def test_an_accelerator_saves_by_time_unless_given_steps(
    data, tmp_path, monkeypatch, kind, every, saved
):
    clock, add = SimpleNamespace(now=0), loop.Logbook.add

    def taking_four_minutes(*arguments, **keywords):
        clock.now += 240
        add(*arguments, **keywords)

    monkeypatch.setattr(loop.Logbook, "add", taking_four_minutes)
    times = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=loop.time.perf_counter)
    monkeypatch.setattr(loop, "time", times)
    monkeypatch.setattr(step, "device_kind", lambda strategy: kind)
    run(data, tmp_path, checkpoint_every=every, precision="float32", **QUICK | {"steps": 5})
    assert sorted(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == saved
