import os
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

from tokenloom.pipeline.prepare import prepare
from tokenloom.recipe.load import load_recipe
from tokenloom.tuning.trials import Trials

LANGUAGE_MODEL = Path(__file__).parents[2] / "pipeline/augment/language_model.py"

RECIPE = """\
out: out
prepare:
  inputs: [text.jsonl]
  tokenizer: train:300
  seq_len: 16
  min_chars: 3
  augment: [own.py:shout, "ngram:order=4,p=0.5"]
  copies: 2
train: {layers: 1, heads: 1, width: 8, steps: 3, batch_size: 2, debug: true, sample_tokens: 0}
generate: {prompts: ["no"], max_new_tokens: 0}
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch, sentences, write_jsonl):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "text.jsonl", sentences[:20])
    Path("own.py").write_text("def shout(text, rng):\n    return text.upper()\n")
    Path("r.yaml").write_text(RECIPE)


def scoring(monkeypatch, score):
    """Give each trial's score by a function of its candidate, and return the trials that run."""
    ran = []
    monkeypatch.setattr(Trials, "_run", lambda _, one, *__: (score(one), ran.append(one) or 1e-3))
    return ran


def test_a_stopped_search_goes_on_and_leaves_only_a_recipe_and_a_page(command, monkeypatch):
    def score(candidate):
        if len(ran) == stop_at:
            raise KeyboardInterrupt
        return 3 - min(candidate.mix.sampled, 0.5)

    stop_at, ran = 5, scoring(monkeypatch, score)
    words = ("tune", "r.yaml", "--out", "tuned.yaml", "--minutes", 10)
    with pytest.raises(KeyboardInterrupt):
        command(*words)
    stop_at = None
    result = command(*words)
    assert "Going on after 5 finished trials" in result.err and "Trial 5:" not in result.err
    assert {n for n in os.listdir() if n != "__pycache__"} == {
        *("own.py", "r.yaml", "text.jsonl", "tuned.html", "tuned.yaml")
    }
    text, tuned = Path("tuned.yaml").read_text(), load_recipe("tuned.yaml")
    assert tuned.train.shares == "original=25,edited=25,sampled=50"
    assert tuned.prepare.augment == (os.path.abspath("own.py:shout"), "ngram:order=4,p=0.67")
    assert "# 50% of rows sampled gained 6.2%" in text and os.getcwd() not in text
    assert (tuned.out, tuned.prompts, tuned.prepare.min_chars) == ("tuned-out", ["no"], 3)
    assert "50% of rows sampled" in result.out and "Counting 6-grams" in result.out
    assert "50% of rows sampled" in Path("tuned.html").read_text()


def test_a_winning_baseline_leaves_no_augmentation_in_a_recipe_elsewhere(command, monkeypatch):
    scoring(monkeypatch, lambda candidate: 2.0 + bool(candidate.mix.edits))
    command("tune", "r.yaml", "--out", "far/t.yaml", "--minutes", 0)
    tuned = load_recipe("far/t.yaml")
    assert (tuned.prepare.augment, tuned.prepare.copies, tuned.train.shares) == ((), 0, None)
    assert tuned.inputs == [os.path.abspath("text.jsonl")]


def test_the_recipe_warms_up_and_stops_as_its_trials_did(command, monkeypatch):
    scoring(monkeypatch, lambda candidate: 3.0 - bool(candidate.mix.edits))
    changes = ("steps=400", "warmup_steps=300", "patience=2")
    command(
        "tune", "r.yaml", "--out", "t.yaml", "--minutes", 1, *(f"--set=train.{c}" for c in changes)
    )
    tuned = load_recipe("t.yaml").train
    assert (tuned.warmup_steps, tuned.patience) == (tuned.steps // 10, None)


def test_what_cannot_be_tuned_is_refused_and_leaves_nothing(command):
    assert "exists already" in command("tune", "r.yaml", "--out", "r.yaml", status=1).err
    words = ("tune", "r.yaml", "--out", "t.yaml", "--set", "prepare.val_fraction=0")
    assert "holds none out" in command(*words, status=1).err
    assert sorted(os.listdir()) == ["own.py", "r.yaml", "text.jsonl"]


@pytest.mark.slow
def test_real_trials_give_a_recipe_that_runs_and_can_be_tuned_further_with_init(command):
    command("tune", "r.yaml", "--out", "t.yaml", "--minutes", 0)
    assert "Exported the model to t-out/model" in command("run", "t.yaml").out
    changes = [f"train.{name}=null" for name in ("layers", "heads", "width")]
    changes += ["train.init=t-out/model", "prepare.tokenizer=t-out/model"]
    command("tune", "r.yaml", "--out", "u.yaml", "--minutes", 0, *(f"--set={c}" for c in changes))
    further = load_recipe("u.yaml")
    assert further.train.init == further.prepare.tokenizer == os.path.abspath("t-out/model")


def test_a_recipe_of_conversations_is_refused(command):
    words = ("tune", "r.yaml", "--out", "t.yaml", "--set=prepare.chat=true")
    words += ("--set=prepare.augment=null",)
    assert "cannot search a recipe with prepare.chat" in command(*words, status=1).err


@pytest.mark.slow
def test_rewriting_is_judged_and_paid_for_once(command, monkeypatch, sentences):
    def run(trials, candidate, seed, text):
        if len(prepared) < 3 and candidate.mix.edited and candidate.mix not in prepared:
            prepared.append(candidate.mix)
            choices = candidate.prepare_choices(epochs=10 * len(prepared))
            trials._dataset({key: value for key, value, _ in choices}, text)
        return 3.0 - any("rewrite" in spec for spec in candidate.mix.edits), 1e-3

    prepared = []
    monkeypatch.setattr(Trials, "_run", run)
    with runpy.run_path(str(LANGUAGE_MODEL))["serving"]() as model:
        spec = f"{model.spec},p=0.9"
        Path("r.yaml").write_text(
            RECIPE.replace('own.py:shout, "ngram:order=4,p=0.5"', f'typo, "{spec}"')
        )
        shown = command("tune", "r.yaml", "--out", "t.yaml", "--minutes", 10).out
        tuned = load_recipe("t.yaml")
        dataset = prepare(tuned.inputs, tuned.dataset, tuned.prepare).dataset
    assert re.search(r"without rewrite +3.0000 +\+50.0%", shown) and len(prepared) == 3
    assert tuned.prepare.augment == (f"{spec},versions=2", "typo")
    held_out = {document["text"] for document in dataset.documents("val")}
    assert held_out and Counter(model.texts) == dict.fromkeys(set(sentences[:20]) - held_out, 2)
