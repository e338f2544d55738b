import json
import random
import shutil
import signal
import string
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.storage import open_storage
from tokenloom.recipe.keys import RetrainSettings
from tokenloom.retraining import cycle, gate, lineage
from tokenloom.retraining.registry import MARKER, ModelRegistry
from tokenloom.trainer.inference.score import Score
from tokenloom.trainer.train import TrainResult

RECIPE = """\
out: out
prepare: {inputs: [inbox], tokenizer: bytes, seq_len: 32, val_fraction: 0.2}
train: {layers: 1, heads: 2, width: 32, steps: 150, batch_size: 16, sample_tokens: 0}
retrain: {min_tokens: 2000, min_val_tokens: 500, keep_models: 2}
"""
WORDS = ["the", "loom", "weaves", "a", "fine", "thread", "of", "silk", "and", "wool"]


def good(seed, count=200):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=12)) for _ in range(count)]


def garbage(count=200):
    rng = random.Random(0)
    return ["".join(rng.choices(string.printable[:94], k=60)) for _ in range(count)]


@pytest.fixture
def project(tmp_path, write_jsonl):
    class Project:
        recipe, out = tmp_path / "recipe.yaml", tmp_path / "out"

        def arrive(self, texts):
            inbox = tmp_path / "inbox"
            staged = write_jsonl(tmp_path / "staged", texts)
            staged.rename(inbox / f"{len(list(inbox.iterdir()))}.jsonl")

        @property
        def decisions(self):
            return [(e.decision, e.commits) for e in ModelRegistry(str(self.out)).ledger.entries()]

        @property
        def current(self):
            pointer = json.loads((self.out / "current.json").read_text())
            assert (self.out / "current").resolve() == self.out / pointer["model"]
            return int(Path(pointer["model"]).name)

        @property
        def models(self):
            return sorted(int(path.name) for path in (self.out / "retrain/models").iterdir())

    (tmp_path / "inbox").mkdir()
    Project.recipe.write_text(RECIPE)
    return Project()


@pytest.fixture
def scripted(monkeypatch):
    """Stands in for TensorFlow: a model is a file that holds the loss that the test gave it."""

    class Script:
        loss, crash = 3.0, None

        def __init__(self):
            self.trained, self.scored = [], []

    script = Script()

    def train(parts, out, settings):
        script.trained.append(([(p.dataset.ranges, p.weight) for p in parts], settings))
        open_storage(out).write("config.json", str(script.loss).encode())
        if script.crash:
            raise script.crash
        return TrainResult(out, settings.steps, 1.0, None, None, None, None, 1.0, 1, 1.0, True)

    def score(model, dataset, split, tokens):
        script.scored.append(dataset.ranges)
        return Score(float(open_storage(model).read("config.json")), 0.0, 1.0, 1000)

    def export(run, out):
        open_storage(out).write("config.json", open_storage(run).read("config.json"))
        open_storage(out).clear_work()

    monkeypatch.setattr(cycle, "train", train)
    monkeypatch.setattr(cycle, "export", export)
    monkeypatch.setattr(gate, "score_sample", score)
    monkeypatch.setattr(lineage, "context_of", lambda model: 32)
    return script


def test_a_cycle_waits_for_enough_text(project, command, scripted):
    assert "has no commit yet" in command("retrain", project.recipe).out
    project.arrive(good(0, 10))
    assert "Too little new text" in command("retrain", project.recipe).out
    project.arrive(good(1))
    few = command("retrain", project.recipe, "--set", "retrain.min_val_tokens=99999")
    assert "Too little validation text" in few.out
    assert scripted.trained == []
    assert "Promoted model 1" in command("retrain", project.recipe).out
    assert "Too little new text: 0 of" in command("retrain", project.recipe).out
    assert project.decisions == [("promoted", [[1, 2]])]


def test_refused_commits_stay_out_until_released(project, command, scripted):
    for seed, (loss, status) in enumerate([(3.0, 0), (3.5, 3), (2.9, 0)]):
        project.arrive(good(seed))
        scripted.loss, scripted.scored = loss, []
        command("retrain", project.recipe, status=status)
    parts, settings = scripted.trained[-1]
    assert parts == [([[3, 3]], 0.5), ([[1, 1]], 0.5)]
    assert settings.init.endswith("models/000001")
    assert all(ranges in ([[1, 1]], [[3, 3]]) for ranges in scripted.scored)
    assert "because its loss on the validation text is 3.5" in command("models", project.out).out

    assert "no commit of entry 1" in command("models", project.recipe, "--release", 1, status=1).err
    command("models", project.recipe, "--release", 2)
    command("retrain", project.recipe)
    assert scripted.trained[-1][0] == [([[2, 2]], 0.5), ([[1, 1], [3, 3]], 0.5)]
    state = json.loads(command("models", project.recipe, "--json").out)
    assert (state["current"], state["accepted"], state["held"]) == (5, [[1, 3]], [])


def test_small_steps_cannot_drift_from_the_best_model_which_is_kept(project, command, scripted):
    for seed, loss in enumerate([3.0, 3.02, 3.04, 3.05]):
        project.arrive(good(seed))
        scripted.loss = loss
        command("retrain", project.recipe)
    assert (project.current, project.models) == (4, [1, 3, 4])
    assert sorted(p.name for p in (project.out / "retrain").iterdir()) == [
        MARKER,
        "ledger",
        "models",
    ]
    scripted.loss = 3.08
    project.arrive(good(8))
    assert "the best model so far is 3.0" in command("retrain", project.recipe, status=3).out
    project.arrive(good(9))
    command("retrain", project.recipe, "--set", "retrain.against=current")


def test_a_rollback_holds_what_the_older_model_has_not_learned(project, command, scripted):
    for seed in range(2):
        project.arrive(good(seed))
        command("retrain", project.recipe)
    assert "model 7 is not kept" in command("models", project.out, "--rollback", 7, status=1).err
    assert "held commits      2" in command("models", project.out, "--rollback").out
    assert project.current == 1
    assert "Nothing was trained" in command("retrain", project.recipe).out
    shown = command("models", project.out, "--rollback", 2)
    assert "held commits      none" in shown.out and "to model 2\n" in shown.out
    assert "warning" not in shown.err
    assert project.current == 2


def test_an_interrupted_cycle_keeps_to_its_commits_and_a_lost_pointer_is_mended(
    project, command, scripted
):
    project.arrive(good(0))
    scripted.crash = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        command("retrain", project.recipe)
    project.arrive(good(1))
    scripted.crash = None
    assert "was interrupted" in command("retrain", project.recipe).err
    assert project.decisions == [("promoted", [[1, 1]])]

    (project.out / "current").unlink()
    (project.out / "retrain/models/000002").mkdir()
    scripted.crash = cycle.Diverged("the loss is not finite at step 3: nan.", advice="Train again.")
    assert "not finite at step 3" in command("retrain", project.recipe, status=3).out
    assert (project.current, project.models) == (1, [1])


@pytest.mark.parametrize("keeps_links", [True, False])
def test_a_copy_goes_on_by_itself_and_finishes_an_interrupted_cycle(
    project, command, scripted, tmp_path_factory, keeps_links
):
    project.arrive(good(0))
    command("retrain", project.recipe)
    project.arrive(good(1))
    scripted.crash = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        command("retrain", project.recipe)
    copy = shutil.copytree(project.out.parent, tmp_path_factory.mktemp("to") / "p", keeps_links)
    scripted.crash = None
    assert "was interrupted" in command("retrain", copy / "recipe.yaml").err
    assert (copy / "out/current").readlink() == Path("retrain/models/000002")
    assert project.current == 1


def test_another_model_in_the_place_of_the_link_is_left_alone(project, command, scripted):
    project.arrive(good(0))
    command("retrain", project.recipe)
    (project.out / "current").unlink()
    (project.out / "current").mkdir()
    (project.out / "current/config.json").write_text("mine")
    assert "is in the way" in command("retrain", project.recipe, status=1).err
    assert (project.out / "current/config.json").read_text() == "mine"


def test_cycles_exclude_each_other_and_another_dataset_is_refused(project, command, scripted):
    project.arrive(good(0))
    with ModelRegistry(str(project.out)).locked():
        assert "another job" in command("retrain", project.recipe, status=4).err
    command("retrain", project.recipe)
    project.arrive(good(1))
    inbox = project.out.with_name("inbox")
    command("prepare", inbox, "--out", project.out / "dataset", "--tokenizer=bytes", "--overwrite")
    refusal = command("retrain", project.recipe, "--set", "prepare.inputs=null", status=1)
    assert "is not the dataset" in refusal.err


def test_a_newcomer_s_slips_are_told_the_way_on(project, command, scripted):
    project.arrive(good(0))
    with open_storage(str(project.out / "dataset")).lock():  # as `stream` holds it
        assert "--set prepare.inputs=null" in command("retrain", project.recipe, status=4).err
    assert "does not exist" in command("models", project.out / "recipe.yaml", status=1).err
    command("retrain", project.recipe)
    refusal = command("generate", project.out, "The", status=1).err
    assert f"Did you mean {project.out}/current?" in refusal
    (project.out / "current").unlink()
    (project.out / "current.json").write_text("{")
    assert "is damaged" in command("generate", project.out / "current", "The", status=1).err
    command("retrain", project.recipe)
    assert project.current == 1


def test_the_recipe_sets_the_share_of_old_rows_and_the_margin(project, command, scripted):
    project.arrive(good(0))
    command("retrain", project.recipe)
    project.arrive(good(1))
    scripted.loss *= 1.05
    command("retrain", project.recipe, "--set=retrain.replay=0.25", "--set=retrain.margin=0.06")
    assert scripted.trained[-1][0] == [([[2, 2]], 0.75), ([[1, 1]], 0.25)]
    project.arrive(good(2))
    changes = ["--set=retrain.replay=0", "--set=retrain.margin=0.04"]
    assert "the margin is 4.0%" in command("retrain", project.recipe, *changes, status=3).out
    assert scripted.trained[-1][0] == [([[3, 3]], 1.0)]


def test_nothing_of_the_users_is_swept_and_nothing_of_ours_is_read(project, command, scripted):
    mine = project.out / "retrain/candidate/notes"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "is not tokenloom's" in command("retrain", project.recipe, status=1).err
    mine.parent.rename(project.out / "elsewhere")
    words = ["retrain", project.recipe, "--set", f"prepare.inputs={project.out.parent}"]
    project.arrive(good(0))
    command(*words)
    (project.out / "retrain/models/stable").symlink_to("000001")
    assert "Too little new text: 0 of" in command(*words).out
    assert (project.out / "retrain/models/stable/config.json").exists()


def test_a_backlog_replays_an_old_row_four_times_at_most(project, command, scripted):
    project.arrive(good(0))
    scripted.crash = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        command("retrain", project.recipe)
    shutil.rmtree(project.out / "dataset")  # which must not leave that cycle in the way
    scripted.crash = None
    command("retrain", project.recipe)
    project.arrive(good(1, 3000))
    command("retrain", project.recipe)
    (_, (old, share)), settings = scripted.trained[-1]
    rows = Dataset.open(project.out / "dataset").only(old).totals("train")["rows"]
    assert settings.steps * settings.batch_size * share / rows == pytest.approx(4, rel=0.01)


def test_steps_counted_for_a_batch_keep_it_on_any_replicas(project, command, scripted):
    for number in range(2):
        project.arrive(good(number))
        command("retrain", project.recipe, "--set", "train.batch_size=null")
    assert [settings.batch_size for _, settings in scripted.trained] == [None, 16]


def test_the_state_can_live_in_a_bucket(project, command, scripted, gcs):
    words = ["retrain", project.recipe, "--set", f"out={gcs.url}/out"]
    words += ["--set", f"retrain.dataset={project.out}/dataset", "--set", "retrain.keep_models=1"]
    for seed in range(3):
        project.arrive(good(seed))
        scripted.loss -= 0.1
        command(*words)
    storage = ModelRegistry(f"{gcs.url}/out").ledger.storage
    assert (storage.names(), storage.names("models")) == (
        [MARKER, "ledger", "models"],
        ["models/000002", "models/000003"],
    )
    assert "model 3" in command("models", f"{gcs.url}/out").out


@pytest.mark.slow
def test_real_cycles_promote_to_a_bucket(project, command, gcs):
    out, changes = f"{gcs.url}/out", ["train.steps=20", "train.optimizer=adamw", "retrain.steps=5"]
    changes += [f"out={out}", f"retrain.dataset={project.out}/dataset"]
    for seed in range(2):
        project.arrive(good(seed))
        command("retrain", project.recipe, *(f"--set={change}" for change in changes))
    command("export", f"{out}/current", "--out", project.out / "copy")
    stored = gcs.files("out/retrain")
    copied = (project.out / "copy/model.safetensors").read_bytes()
    assert stored["models/000001/model.safetensors"] != copied
    assert stored["models/000002/model.safetensors"] == copied
    assert not [name for name in stored if name.startswith("candidate")]


@pytest.mark.parametrize(
    ("candidate", "refusals"),
    [
        ({"old": 2.03, "reference": 3.0, "new": 2.0}, []),
        ({"old": 2.05, "reference": 3.0, "new": 0.1}, ["validation text"]),
        ({"old": 1.5, "reference": 3.1, "new": 1.0}, ["reference text"]),
        ({"old": 1.5, "reference": 2.0, "new": 2.3}, ["max_surprise"]),
        ({"old": float("nan"), "reference": 3.0, "new": 1.0}, ["validation text", "max_surprise"]),
    ],
)
def test_no_gain_on_new_text_makes_up_for_a_loss(prepared, monkeypatch, candidate, refusals):
    losses = {"candidate": candidate, "current": {"old": 2.0, "reference": 3.0}}
    old, new = Dataset.open(prepared), Dataset.open(prepared)

    def scored(model, text):
        return Score(losses[model][text], 0, losses[model][text], 9)

    def sampled(model, dataset, split, tokens):
        """The new text's validation split happens to look like the old text."""
        return scored(model, "new" if dataset is new and split == "train" else "old")

    monkeypatch.setattr(gate, "score_sample", sampled)
    monkeypatch.setattr(gate, "score_texts", lambda model, *_: scored(model, "reference"))
    verdict = gate.judge("candidate", "current", {}, old, new, ["x"], RetrainSettings(), 257)
    assert len(verdict.reasons) == len(refusals)
    assert all(phrase in reason for phrase, reason in zip(refusals, verdict.reasons, strict=True))


def test_forgetting_goes_back_past_every_model_that_learned_removed_text(
    project, command, scripted
):
    project.recipe.write_text(RECIPE.replace("keep_models: 2", "keep_models: 9"))
    dataset, secrets = project.out / "dataset", [f"secret {n}" for n in range(9)]
    for texts in good(0), good(1) + secrets, good(2):
        project.arrive(texts)
        command("retrain", project.recipe)
    assert "nothing was changed" in command("models", project.out, "--forget").err
    command("remove", dataset, "--matching", "secret", "--yes")
    project.arrive(good(3))
    assert "model 3 has learned text that was removed" in command("retrain", project.recipe).err

    state = json.loads(command("models", project.out, "--json").out)
    assert state["learned_removed"] == {"2": [4], "3": [4], "4": [4]}
    assert state["sources"]["2"] == [str(project.recipe.with_name("inbox") / "1.jsonl")]
    shown = command("models", project.recipe).out
    assert shown.count("has learned text that commit 4 removed") == 3
    assert "commit 2 came from" in shown

    command("models", project.out, "--forget")
    assert project.current == 1
    command("retrain", project.recipe)
    parts, settings = scripted.trained[-1]
    assert ([ranges for ranges, _ in parts], settings.init[-6:]) == ([[[2, 5]], [[1, 1]]], "000001")
    assert "6" not in json.loads(command("models", project.out, "--json").out)["learned_removed"]

    command("remove", dataset, "--matching", f"^{good(0)[0]}|^the the", "--yes")
    assert "to the start" in command("models", project.out, "--forget").out
    assert not {"current", "current.json"} & {path.name for path in project.out.iterdir()}
    command("retrain", project.recipe)
    assert (scripted.trained[-1][1].init, project.current) == (None, 8)


@pytest.mark.parametrize("is_beside", [True, False], ids=["ledger beside", "ledger elsewhere"])
def test_held_text_stays_out_after_a_rebuild(project, command, scripted, is_beside):
    dataset = project.out / "dataset" if is_beside else project.out.with_name("data")
    project.recipe.write_text(RECIPE.replace("retrain: {", f"retrain: {{dataset: {dataset}, "))
    for loss, texts in (3, good(0)), (9, garbage()):
        project.arrive(texts)
        scripted.loss = loss
        command("retrain", project.recipe, status=3 * (loss == 9))
    for seed in 1, 2:
        project.arrive(good(seed))
        command("retrain", project.recipe, "--set=retrain.min_tokens=1000000")
    command("rebuild", dataset, "--augment", "typo")
    assert len(Dataset.open(dataset).shards("train")) == (3 if is_beside else 1)

    project.arrive(good(3))
    scripted.loss = 2
    command("retrain", project.recipe, "--set=prepare.augment=typo")
    trained = [ranges for ranges, _ in scripted.trained[-1][0]]
    assert trained == ([[[3, 6]], [[1, 1]]] if is_beside else [[[5, 6]]])


@pytest.mark.slow
def test_cycles_go_on_with_longer_rows_and_begin_again_with_another_tokenizer(project, command):
    quick = ["--set=train.steps=20", "--set=retrain.steps=20", "--set=train.debug=true"]
    project.arrive(good(0))
    command("retrain", project.recipe, *quick)
    command("rebuild", project.out / "dataset", "--seq-len", 48)
    project.arrive(good(1))
    command("retrain", project.recipe, *quick, "--set=prepare.seq_len=48")
    assert json.loads((project.out / "current/config.json").read_text())["n_positions"] == 48

    command("rebuild", project.out / "dataset", "--tokenizer", "train:270")
    quick.append("--set=prepare.inputs=null")
    assert "--forget" in command("retrain", project.recipe, *quick, status=1).err
    command("models", project.out, "--forget")
    assert "Promoted model 4" in command("retrain", project.recipe, *quick).out


def start(*words):
    command = [sys.executable, "-m", "tokenloom", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_schedule_outlives_a_failed_cycle(project, command):
    assert (
        "no cron expression" in command("retrain", project.recipe, "--schedule=3am", status=1).err
    )
    missing = "retrain.reference=missing.txt"
    with start("retrain", project.recipe, "--set", missing, "--schedule", "* * * * * *") as process:
        try:
            failures = (line for line in process.stdout if "the cycle ended with status 1" in line)
            assert next(failures) and next(failures)
        finally:
            process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_text_arrives_garbage_is_refused_and_good_text_is_promoted_again(project, cli, write_jsonl):
    """`stream` writes the dataset, and each cycle is a process. The first is killed once."""
    folder, dataset = project.out.parent, project.out / "dataset"
    write_jsonl(folder / "reference.jsonl", good(99, 20))
    retrain = ["retrain", project.recipe, "--set", "prepare.inputs=null"]
    retrain += ["--set", f"retrain.reference={folder / 'reference.jsonl'}"]
    retrain += ["--set", "train.checkpoint_every=20"]
    options = ["--tokenizer=bytes", "--seq-len=32", "--val-fraction=0.2", "--flush-every=1"]

    with start("stream", folder / "inbox", "--out", dataset, *options) as service:
        try:
            project.arrive(good(0, 600))
            wait_until((dataset / "commits/1.json").exists)
            with start(*retrain) as doomed:
                wait_until(lambda: list(project.out.glob("retrain/candidate/checkpoints/*0")))
                doomed.kill()
            assert "Resuming after step" in cli(*retrain).stderr
            assert project.current == 1

            project.arrive(garbage())
            wait_until((dataset / "commits/2.json").exists)
            assert cli(*retrain, ok=False).returncode == 3
            assert project.current == 1

            project.arrive(good(1))
            wait_until((dataset / "commits/3.json").exists)
            cli(*retrain)
        finally:
            service.terminate()
    assert project.decisions == [
        ("promoted", [[1, 1]]),
        ("refused", [[2, 2]]),
        ("promoted", [[3, 3]]),
    ]
    scored = cli("eval", project.out / "current", folder / "reference.jsonl", "--json").stdout
    judged = ModelRegistry(str(project.out)).ledger.entry(3).figures["reference"]
    assert json.loads(scored)["loss"] == pytest.approx(judged["loss"], rel=1e-5)


def test_a_rollback_to_a_model_that_learned_removed_text_warns(project, command, scripted):
    for texts in good(0) + [f"secret {n}" for n in range(9)], good(1):
        project.arrive(texts)
        command("retrain", project.recipe)
    command("remove", project.out / "dataset", "--matching", "secret", "--yes")
    said = command("models", project.out, "--rollback", 1, "--json").err
    assert "warning: model 1 has learned text that was removed" in said


def test_changed_settings_are_answered_with_the_recipe_s_keys(project, command, scripted):
    project.arrive(good(0))
    command("retrain", project.recipe)
    said = command("retrain", project.recipe, "--set", "prepare.seq_len=77", status=1).err
    assert "To go on as before, set prepare.seq_len: " in said and "--" not in said.replace(
        str(project.out), ""
    )
