"""`tokenloom tune`: run the search, write its recipe and its page, and clear the trials away."""

import math
import os
import shutil
import time
from pathlib import Path

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import rewrites
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.text.ngram import NgramModel
from tokenloom.recipe.keys import SECTIONS
from tokenloom.recipe.load import Recipe
from tokenloom.recipe.paths import relative
from tokenloom.recipe.write import Choice, create, lines, opening, out_of
from tokenloom.report.page import check_page_path, write_page
from tokenloom.tuning.candidates import Candidate
from tokenloom.tuning.findings import Findings
from tokenloom.tuning.rewriting import is_rewrite
from tokenloom.tuning.search import Search
from tokenloom.tuning.trials import DATASET, SCORES, Trials

_NGRAM_CHARACTERS = 5_000_000  # the most that the n-gram model counts, to bound its memory
# The tuned recipe drops these, unless it gives them anew. It needs a dataset of its own.
_REPLACED = (
    "prepare.augment",
    "prepare.copies",
    "train.shares",
    "train.token_noise",
    "train.model",
    "train.patience",  # no trial stops early, and a long run can be flat until its rate falls
    "retrain.dataset",
)


def page_of(file: str) -> Path:
    return Path(file).with_suffix(".html")


def tune(recipe: Recipe, file: str, seconds: float, augment: bool) -> Findings:
    """Search for this many seconds, and write the best recipe to `file`."""
    began = time.monotonic()
    if recipe.prepare.chat:
        raise TokenloomError(
            "tune cannot search a recipe with prepare.chat: its trials train on plain text.",
            advice="Run the recipe with other settings, by --set, and score each model with "
            "tokenloom eval --chat.",
        )
    check_page_path(str(page_of(file)), "other.yaml")
    # It is hidden, so that it is not read as input where the recipe lies among the text.
    folder = Path(file).with_name(f".{Path(file).name}.trials")
    with open_storage(os.path.abspath(folder)).lock():
        try:
            trials = Trials(recipe, folder)
        except TokenloomError:
            if not (folder / SCORES).exists() and not (folder / DATASET / rewrites.FOLDER).exists():
                shutil.rmtree(folder)
            raise
        start = Candidate.of(recipe, trials.plan.learning_rate)
        ngram_bits = _ngram_bits(trials)
        budget = trials.budget(seconds, time.monotonic() - began)
        if augment:
            trials.fetch_rewrites()
        search = Search(trials, start, budget, augment)
        search.run()
        held_out = sum(len(text.encode()) for text in trials.texts["val"])
        findings = Findings(search, ngram_bits, held_out)
        if not math.isfinite(findings.winner.bits):
            raise TokenloomError(
                "every trial diverged.", advice="Lower train.learning_rate in the recipe."
            )
        gains = [abs(step.gain or 0) for steps in findings.arms.values() for step in steps]
        reach = min(max(*gains, 0.01), 0.1)
        write_page(page_of(file), "tune", Path(file).name, findings=findings, reach=reach)
        epochs = trials.epochs(findings.chosen, trials.training_bytes)
        if findings.chosen.mix.edited and any(map(is_rewrite, findings.chosen.mix.edits)):
            dataset = Path(file).parent / out_of(file) / "dataset"
            rewrites.copy(trials.storage, open_storage(str(dataset)))
        create(Path(file), _recipe_text(recipe, file, findings, epochs))
        shutil.rmtree(folder)
    return findings


def _ngram_bits(trials: Trials) -> float:
    texts, room = [], _NGRAM_CHARACTERS
    for text in trials.texts["train"]:
        texts.append(text[:room])
        if (room := room - len(text)) <= 0:
            break
    return NgramModel(texts).bits_per_byte(trials.texts["val"])


def _recipe_text(recipe: Recipe, file: str, findings: Findings, epochs: float) -> str:
    """Keep the recipe's own keys, and say beside each tuned one what it bought."""
    chosen, folder = findings.chosen, Path(file).parent.resolve()
    tuned = {"prepare": chosen.prepare_choices(epochs), "train": chosen.train_choices()}
    bought: dict[str, list[str]] = {}
    for step in findings.winning_arm.steps:
        if step.is_kept and step.gain:
            bought.setdefault(step.key, []).append(f"{step.label} gained {step.gain:.1%}")
    tried = {key: value for key, value, _ in findings.winner.candidate.train_choices()}
    for key, value, _ in tuned["train"]:
        if value != tried.get(key):
            before = f"; the best trial had {tried[key]}" if key in tried else ""
            bought[key] = [f"for a longer run{before}"]
    if (recipe.train.warmup_steps or 0) > chosen.steps // 10:
        tuned["train"].append(Choice("warmup_steps", chosen.steps // 10, "as in the trials"))
    text = opening(file, "Tuned by `tokenloom tune`", out_of(file))
    text += ["", *(f"# {sentence}" for sentence in findings.sentences)]
    for section in SECTIONS:
        choices = {
            key.removeprefix(f"{section}."): Choice(key.removeprefix(f"{section}."), value)
            for key, value in recipe.values.items()
            if key.startswith(f"{section}.") and key not in _REPLACED and value not in (None, [])
        }
        for key, value, reason in tuned.get(section, ()):
            choices[key] = Choice(key, value, "; ".join(bought.get(key, [reason])))
        placed = [
            c._replace(value=relative(f"{section}.{c.key}", c.value, folder))
            for c in choices.values()
        ]
        text += ["", f"{section}:", *lines("  ", *placed)] if placed else []
    return "\n".join(text) + "\n"
