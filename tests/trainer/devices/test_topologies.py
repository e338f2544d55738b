"""The same update on any devices, and exact resume, with real processes and real signals."""

import json
import re
import shutil
import signal
import socket
from importlib.metadata import version

import numpy as np
import pytest
from small_run import ended, launch, logged, run, untimed, weights

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.devices.topology import Topology, choose
from tokenloom.trainer.runs.checkpoints import newest_checkpoint
from tokenloom.trainer.settings import TrainSettings

SIGNAL_AT_STEP_16 = """
import os
from tokenloom.trainer.loop import logs
log = logs.Logbook.log
def signalling(book, step, *figures):
    if step == 16:
        os.kill(os.getpid(), {})
    log(book, step, *figures)
logs.Logbook.log = signalling
"""
ARRIVING_AT_STEP_8 = """
import os
from tokenloom.trainer.data import mixture
from tokenloom.trainer.loop import logs
mixture.POLL_SECONDS, log = 0, logs.Logbook.log
def arriving(book, step, *figures):
    if step == 8:
        os.rename({!r}, {!r})
    log(book, step, *figures)
logs.Logbook.log = arriving
"""
KILL_WHILE_SAVING_STEP_14 = """
import os
from tokenloom.trainer.runs import checkpoints
original = checkpoints.sync
def killing(path):
    if path.parent.name == "step-00000014.partial":
        os.kill(os.getpid(), 9)
    original(path)
checkpoints.sync = killing
"""


def assert_same_but_for_rounding(out, reference):
    np.testing.assert_allclose(weights(out), weights(reference), rtol=0, atol=1e-4)
    for ours, theirs in zip(untimed(out), untimed(reference), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def cluster():
    """TF_CONFIG for each of two workers on loopback."""
    with socket.socket() as first, socket.socket() as second:
        for listener in (first, second):
            listener.bind(("127.0.0.1", 0))
        hosts = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in (first, second)]
    tasks = ({"cluster": {"worker": hosts}, "task": {"type": "worker", "index": n}} for n in (0, 1))
    return [{"TF_CONFIG": json.dumps(task)} for task in tasks]


@pytest.mark.slow
def test_replicas_that_accumulate_give_the_weights_of_one_and_print_no_noise(
    data, reference, tmp_path, monkeypatch
):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    errors = ended(launch(data, tmp_path, devices=2, accumulate=2, steps_per_call=3))
    assert_same_but_for_rounding(tmp_path, reference)

    if version("tensorflow").startswith("2.20."):  # which ignores its log level for this one note
        errors = re.sub(
            r"WARNING: All log messages.*\n.*Compiled cluster using XLA.*\n", "", errors
        )
    model, steps, _, *progress = errors.splitlines()
    assert "on 2 CPU devices (MirroredStrategy), in float32" in model
    assert steps.startswith("30 steps of 5 rows")
    assert all(line.startswith(("train: ", "Expect about ")) for line in progress), errors
    assert re.search(r"30/30 steps .* steps/s, .*tokens/s, loss", progress[-1])


def test_accumulating_and_recomputing_give_the_same_weights(data, reference, tmp_path):
    run(data, tmp_path, accumulate=3, recompute=True)
    assert_same_but_for_rounding(tmp_path, reference)


@pytest.mark.slow
def test_a_kill_during_a_save_loses_no_step(data, reference, tmp_path):
    ended(launch(data, tmp_path, first=KILL_WHILE_SAVING_STEP_14), -signal.SIGKILL)
    assert (tmp_path / "checkpoints/step-00000014.partial").exists()
    run(data, tmp_path)
    np.testing.assert_array_equal(weights(tmp_path), weights(reference))
    assert untimed(tmp_path) == untimed(reference)


@pytest.mark.slow
def test_two_workers_stop_together_and_resume_with_any_number(data, reference, tmp_path):
    """The second has a disk of its own, and is the only one to get the signal."""
    out, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    configs = cluster()
    chief = launch(data, out, configs[0])
    other = launch(data, elsewhere, configs[1], SIGNAL_AT_STEP_16.format(signal.SIGTERM.value))
    errors = [ended(worker, 128 + signal.SIGTERM) for worker in (chief, other)]
    assert "2 CPU devices on 2 workers (MultiWorkerMirroredStrategy)" in errors[0]
    assert newest_checkpoint(out).name == "step-00000016"

    alone = shutil.copytree(out, tmp_path / "alone")
    pairs = zip((out, elsewhere), cluster(), strict=True)
    for worker in [launch(data, folder, config) for folder, config in pairs]:
        assert "Resuming after step 16" in ended(worker)
    assert not elsewhere.exists()
    assert_same_but_for_rounding(out, reference)
    run(data, alone)
    assert_same_but_for_rounding(alone, reference)

    whole = weights(out)
    shutil.rmtree(newest_checkpoint(out))
    for worker in [launch(data, out, config) for config in cluster()]:
        assert "Resuming after step 28" in ended(worker)
    np.testing.assert_array_equal(weights(out), whole)


@pytest.mark.slow
def test_two_workers_take_up_a_commit_at_the_same_step(data, tmp_path, commit_shards):
    """One process that follows the record ends the same."""
    growing, out = shutil.copytree(data, tmp_path / "data"), tmp_path / "run"
    commit_shards(growing, [["0123456789"] * 40])
    commit = growing / "commits/2.json"
    hidden = commit.rename(tmp_path / "hidden")
    arriving = ARRIVING_AT_STEP_8.format(str(hidden), str(commit))
    options = {"follow": True, "keep_checkpoints": 9}
    pairs = zip(cluster(), (arriving, ""), strict=True)
    for worker in [launch(growing, out, config, first, **options) for config, first in pairs]:
        assert "From step 9, training on" in ended(worker)

    alone = shutil.copytree(out, tmp_path / "alone")
    for checkpoint in sorted((alone / "checkpoints").iterdir())[1:]:
        shutil.rmtree(checkpoint)
    run(growing, alone, **options)
    assert_same_but_for_rounding(alone, out)


@pytest.mark.slow
def test_a_worker_that_dies_does_not_leave_the_other_waiting(data, tmp_path):
    configs = cluster()
    chief = launch(data, tmp_path, configs[0])
    other = launch(data, tmp_path, configs[1], SIGNAL_AT_STEP_16.format(signal.SIGKILL.value))
    ended(other, -signal.SIGKILL)
    assert "contact with another worker was lost" in ended(chief, 1)
    assert newest_checkpoint(tmp_path).name == "step-00000014"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ([{"seed": 1}, {"seed": 1}], "--seed was 0 and is now 1"),
        ([{}, {"eval_every": 5}], "worker 1 has other settings than worker 0: --eval-every"),
    ],
)
def test_a_refusal_reaches_every_worker(data, copy, changes, phrase):
    pairs = zip(cluster(), changes, strict=True)
    for worker in [launch(data, copy, config, **change) for config, change in pairs]:
        assert phrase in ended(worker, 1)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_sixteen_bits_learn_as_float32_does(data, reference, tmp_path, precision, monkeypatch):
    import keras

    from tokenloom.trainer.loop.optimizer import LossScale

    monkeypatch.setattr(LossScale, "FIRST", 2.0**20)  # beyond float16, so the first step overflows
    run(data, tmp_path, precision=precision)
    assert not np.array_equal(weights(tmp_path), weights(reference))
    for ours, theirs in zip(logged(tmp_path), logged(reference), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.01)
        assert ours["learning_rate"] == theirs["learning_rate"]  # no step was skipped
    assert keras.config.dtype_policy().name == "float32"


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [([(9, 0)], "bfloat16"), ([(8, 0), (7, 5)], "float16"), ([(6, 1)], "float32")],
)
def test_auto_takes_the_precision_that_every_gpu_has(monkeypatch, capabilities, expected):
    import tensorflow as tf

    from tokenloom.trainer.loop.optimizer import auto_precision

    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: capabilities)
    details = "get_device_details"
    monkeypatch.setattr(tf.config.experimental, details, lambda gpu: {"compute_capability": gpu})
    assert auto_precision("GPU") == expected


def test_auto_follows_tf_config(monkeypatch):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    assert choose(TrainSettings()) == Topology("mirrored")
    assert choose(TrainSettings(tpu="local")) == Topology("tpu", tpu="local")
    jobs = {"worker": ["b:1", "c:1"], "chief": ["a:1"]}
    config = {"cluster": jobs, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert choose(TrainSettings()) == Topology("multi-worker", workers=3, rank=2)
    assert choose(TrainSettings(strategy="mirrored")) == Topology("mirrored")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not set"),
        ("{'cluster': 1}", "is not JSON"),
        ('{"cluster": {"worker": ["a:1", "b:1"]}}', "needs a cluster, and a task"),
        (
            '{"cluster": {"worker": ["a", "b"]}, "task": {"type": "worker", "index": 0}}',
            "HOST:PORT",
        ),
        ('{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}', "no such"),
    ],
)
def test_a_faulty_tf_config_is_explained(monkeypatch, text, cause):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(TokenloomError, match=cause):
        choose(TrainSettings(strategy="multi-worker"))
