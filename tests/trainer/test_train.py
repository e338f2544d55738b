import html
import math
import os
import re
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from small_run import contents, ended, flip_a_bit, launch, logged, run, texts, untimed, weights

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.runs.checkpoints import newest_checkpoint
from tokenloom.trainer.settings import TrainSettings
from tokenloom.trainer.train import train


def test_metrics_show_learning_under_the_schedule(reference):
    lines = logged(reference)
    assert [line["step"] for line in lines] == [4, 8, 12, 16, 20, 24, 28, 30]
    assert [line["step"] for line in lines if "val_loss" in line] == [12, 24, 30]
    assert all(line["tokens_per_second"] > 0 for line in lines)
    assert lines[0]["loss"] == pytest.approx(math.log(257), abs=0.3)
    assert lines[-1]["val_loss"] < 3
    assert lines[0]["learning_rate"] == pytest.approx(0.01)
    assert lines[-1]["learning_rate"] == pytest.approx(0.01 / 21)


def test_the_validation_loss_is_that_of_the_saved_model(data, reference):
    import tensorflow as tf

    from tokenloom import GPT2, load_dataset

    ((inputs, targets, real),) = load_dataset(data, batch_size=64, split="val")
    logits = GPT2.from_pretrained(reference)(inputs)
    nats = np.sum(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits) * real)
    last, size = logged(reference)[-1], sum(map(len, texts(9, 2)))
    assert last["val_loss"] == pytest.approx(nats / np.sum(real), rel=1e-5)
    assert last["val_bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_resume_is_exact_even_past_a_damaged_checkpoint(data, reference, copy, capsys):
    flip_a_bit(newest_checkpoint(copy) / "optimizer.safetensors")
    (copy / "checkpoints/step-00000030.partial").mkdir()
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3')
    assert run(data, copy).trained
    assert "is damaged. Using the checkpoint of step 28" in capsys.readouterr().err
    np.testing.assert_array_equal(weights(copy), weights(reference))
    assert untimed(copy) == untimed(reference)
    names = sorted(path.name for path in (copy / "checkpoints").iterdir())
    assert names == ["step-00000024", "step-00000028", "step-00000030"]


@pytest.mark.slow
def test_sigterm_saves_and_the_same_command_ends_with_the_same_weights(data, reference, tmp_path):
    usual, over = signal.getsignal(signal.SIGTERM), threading.Event()

    def terminate_while_compiling():
        while not over.wait(0.01):
            if signal.getsignal(signal.SIGTERM) != usual:
                return os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=terminate_while_compiling).start()
    try:
        with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            run(data, tmp_path)
    finally:
        over.set()
    assert newest_checkpoint(tmp_path).name == "step-00000001"

    assert run(data, tmp_path).trained
    np.testing.assert_array_equal(weights(tmp_path), weights(reference))
    assert untimed(tmp_path) == untimed(reference)


def test_the_same_command_again_does_nothing(data, copy):
    before = contents(copy)
    result = run(data, copy, log_every=1, warmup_steps=3, model="tiny", optimizer="balanced-muon")
    assert (result.trained, result.step) == (False, 30)
    assert result.val_loss == logged(copy)[-1]["val_loss"]
    assert contents(copy) == before


@pytest.mark.slow
def test_more_steps_extend_a_run(data, reference, copy):
    result = run(data, copy, steps=42)
    assert [line["step"] for line in logged(copy)[7:]] == [30, 32, 36, 40, 42]
    assert logged(copy)[:8] == logged(reference)
    assert result.val_loss < logged(reference)[-1]["val_loss"]
    assert not run(data, copy, steps=42).trained


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"seed": 1}, "--seed was 0 and is now 1"),
        ({"optimizer": "adamw"}, "--optimizer was unset and is now adamw"),
        ({"steps": 20}, "--steps was 30 and is now 20"),
        ({"width": 32, "steps": 40}, "--width was 16 and is now 32"),
        ({"learning_rate": None}, "--learning-rate was 0.01 and is now unset"),
    ],
)
def test_a_changed_setting_is_refused_by_name(data, copy, change, phrase):
    before = contents(copy)
    with pytest.raises(TokenloomError, match=f"(?s){phrase}.*--overwrite.*--init"):
        run(data, copy, **change)
    assert contents(copy) == before


def test_other_data_is_refused_and_moved_data_is_not(data, copy, tmp_path, commit_shards):
    commit_shards(tmp_path / "other", [texts(50, 7)])
    with pytest.raises(TokenloomError, match="other does not hold the rows"):
        run(tmp_path / "other", copy)
    assert not run(shutil.copytree(data, tmp_path / "moved"), copy).trained


@pytest.mark.slow
def test_init_starts_from_a_runs_weights_and_overwrite_drops_the_old_run(
    reference, copy, tmp_path, commit_shards
):
    commit_shards(tmp_path / "unsplit", [texts(50, 7)])
    settings = TrainSettings(init=reference, steps=1, learning_rate=0, overwrite=True)
    result = train([str(tmp_path / "unsplit")], str(copy), settings)
    np.testing.assert_array_equal(weights(copy), weights(reference))
    assert [line["step"] for line in logged(copy)] == [1]
    assert [path.name for path in (copy / "checkpoints").iterdir()] == ["step-00000001"]
    assert result.val_loss is None

    respelled = TrainSettings(init=os.path.relpath(reference), steps=1, learning_rate=0)
    assert not train([str(tmp_path / "unsplit")], str(copy), respelled).trained


def test_a_run_resumes_after_it_has_moved_with_the_model_that_it_began_from(data, copy, tmp_path):
    def tune(project, base="base"):
        settings = TrainSettings(init=tmp_path / project / base, steps=1, debug=True)
        return train([str(data)], str(tmp_path / project / "run"), settings)

    for name in ("base", "other"):
        shutil.copytree(copy, tmp_path / "project" / name)
    assert tune("project").trained
    (tmp_path / "project").rename(tmp_path / "moved")
    assert not tune("moved").trained
    with pytest.raises(TokenloomError, match="holds a different run"):
        tune("moved", "other")


def test_a_run_cannot_overwrite_its_own_starting_point(data, copy):
    with pytest.raises(TokenloomError, match="would delete"):
        train([str(data)], str(copy), TrainSettings(init=copy, overwrite=True))


def test_rows_longer_than_the_models_context_are_refused(reference, tmp_path, commit_shards):
    commit_shards(tmp_path / "long", [texts(99, 0)], seq_len=32)
    with pytest.raises(TokenloomError, match="--seq-len 16"):
        train([str(tmp_path / "long")], str(tmp_path / "run"), TrainSettings(init=reference))


def test_a_dataset_is_no_place_for_a_run(data):
    with pytest.raises(TokenloomError, match="is a dataset"):
        run(data, data)


def test_a_model_of_another_tokenizer_is_refused(data, reference, tmp_path):
    model = Path(shutil.copytree(newest_checkpoint(reference), tmp_path / "model"))
    swapped = (model / "tokenizer.json").read_text().replace('"a":97,"b":98', '"a":98,"b":97')
    (model / "tokenizer.json").write_text(swapped)
    with pytest.raises(TokenloomError, match="made with another tokenizer"):
        train([str(data)], str(tmp_path / "run"), TrainSettings(init=model))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_tensorboard_shows_each_step_once_after_a_resume(data, copy):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.rmtree(newest_checkpoint(copy))
    run(data, copy, sample_tokens=5)
    board = EventAccumulator(str(copy / "tensorboard")).Reload()
    for tag in ("loss", "learning_rate", "gradient_norm", "tokens_per_second", "input_wait"):
        shown = {event.step: event.value for event in board.Scalars(tag)}
        assert len(board.Scalars(tag)) == len(shown)
        assert shown == pytest.approx({line["step"]: line[tag] for line in logged(copy)})
    (sample,) = logged(copy, "samples.jsonl")
    (event,) = board.Tensors("sample")
    assert (event.step, sample["step"]) == (30, 30)
    assert event.tensor_proto.string_val[0].decode() == f"<pre>{html.escape(sample['text'])}</pre>"


@pytest.mark.parametrize("batch_size", [None, 3, 40])
@pytest.mark.parametrize("count", [2, 20])
def test_too_small_a_dataset_is_told_a_seq_len_that_does(
    tmp_path, commit_shards, count, batch_size
):
    from tokenloom.trainer.runs.plan import make_plan

    documents, settings = [*texts(count, 0), "loom " * 9], TrainSettings(batch_size=batch_size)
    commit_shards(tmp_path / "long", [documents], seq_len=1024)
    with pytest.raises(TokenloomError, match="too small for one batch") as refusal:
        train([str(tmp_path / "long")], str(tmp_path / "run"), settings)
    assert not (tmp_path / "run").exists()

    seq_len = int(re.findall(r"--seq-len (\d+)", str(refusal.value))[0])
    shorter = commit_shards(tmp_path / "short", [documents], seq_len=seq_len)
    assert make_plan(settings, [shorter], None).batch_size <= shorter.totals("train")["rows"]


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        ("train/1-1.tfrecord", Path.unlink, "is missing"),
        ("train/1-1.tfrecord", lambda path: path.write_bytes(path.read_bytes()[:99]), "is cut"),
        ("train/1-1.tfrecord", flip_a_bit, "is damaged"),
        ("val/1-2.tfrecord", flip_a_bit, "is damaged"),
    ],
)
def test_a_harmed_shard_is_named(data, tmp_path, name, harm, cause):
    harmed = Path(shutil.copytree(data, tmp_path / "data"))
    harm(harmed / name)
    with pytest.raises(TokenloomError, match=f"{harmed / name} {cause}"):
        run(harmed, tmp_path / "run")


@pytest.mark.slow
def test_a_mixture_resumes_exactly_and_refuses_other_weights(data, tmp_path, commit_shards):
    other, out = tmp_path / "with:colon", tmp_path / "run"
    commit_shards(other, [["0123456789"] * 7], [["9876543210"]])
    result = run({data: 3, other: 1}, out)
    whole = weights(out)
    shutil.rmtree(newest_checkpoint(out))
    assert run([f"{data}:3", other], out).val_loss == result.val_loss
    np.testing.assert_array_equal(weights(out), whole)
    with pytest.raises(TokenloomError, match=f"the weight of {data} was 3 and is now 2"):
        run([f"{data}:2", other], out)
    with pytest.raises(TokenloomError, match="it was trained on"):
        run(data, out)


def test_datasets_that_cannot_be_mixed_are_refused(data, tmp_path, commit_shards):
    commit_shards(tmp_path / "long", [texts(9, 0)], seq_len=32)
    with pytest.raises(TokenloomError, match="same --seq-len"):
        run([data, tmp_path / "long"], tmp_path / "run")
    for weight in ("0", "-1", "nan"):
        with pytest.raises(TokenloomError, match="must be a number above 0"):
            run(f"{data}:{weight}", tmp_path / "run")


def test_a_step_that_samples_and_saves_checks_the_weights_once(data, tmp_path, monkeypatch):
    from tokenloom.trainer.loop.step import Learner

    checks = []
    monkeypatch.setattr(Learner, "largest_weight", lambda learner: checks.append(learner) or 1.0)
    run(data, tmp_path, steps=1, sample_tokens=2, debug=True)
    assert logged(tmp_path, "samples.jsonl") and newest_checkpoint(tmp_path)
    assert len(checks) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "status"), [({}, 0), ({"seed": 1}, 1)])
def test_a_finished_run_and_a_refusal_need_no_tensorflow(data, copy, changes, status):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    modules = ended(launch(data, copy, first=report, **changes), status).split()
    assert "tokenloom.trainer.train" in modules and "tensorflow" not in modules
