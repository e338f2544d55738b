"""Whether a candidate may be promoted. The new text can count against it, and never for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tokenloom.pipeline.dataset import SPLITS, Dataset
from tokenloom.recipe.keys import RetrainSettings
from tokenloom.trainer.inference.score import Score, score_sample, score_texts

VALIDATION, REFERENCE = "validation", "reference"
_SAMPLE_TOKENS = 262_144  # so that a cycle's cost does not grow with the dataset


@dataclass
class Verdict:
    figures: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)  # why the candidate is refused, if it is
    best: dict[str, str] = field(default_factory=dict)  # per text, the model with the lowest loss


def judge(
    candidate: str,
    current: str | None,
    best: Mapping[str, str],
    accepted: Dataset | None,
    unchecked: Dataset | None,
    reference: Sequence[str],
    settings: RetrainSettings,
    vocab_size: int,
    chat: bool = False,
) -> Verdict:
    """Compare the candidate with the current model and the best ones.

    Every model is scored anew on today's texts, so no stored figure can be out of date. `accepted`
    is None if it has too little validation text. `unchecked` is the new text, without what the user
    has released.
    """
    scorers: dict[str, Callable[[str], Score]] = {}
    if accepted is not None:
        scorers[VALIDATION] = cache(lambda m: score_sample(m, accepted, "val", _SAMPLE_TOKENS))
    if reference:
        scorers[REFERENCE] = cache(lambda model: score_texts(model, reference, chat))

    verdict = Verdict()
    for text, score in scorers.items():
        own = score(candidate)
        rivals = {model: score(model).loss for model in (current, best.get(text)) if model}
        verdict.best[text] = min(losses := {candidate: own.loss, **rivals}, key=losses.__getitem__)
        if current is None:
            name, baseline, margin = "an even guess", math.log(vocab_size), 0.0
        else:
            rival = min(rivals, key=rivals.__getitem__) if settings.against == "best" else current
            name = "the current model" if rival == current else "the best model so far"
            baseline, margin = rivals[rival], settings.margin
        verdict.figures[text] = {
            "loss": own.loss,
            "baseline": baseline,
            "against": name,
            "tokens": own.tokens,
        }
        if not own.loss <= baseline * (1 + margin):
            verdict.reasons.append(
                f"its loss on the {text} text is {own.loss:.4f}, and that of {name} is "
                f"{baseline:.4f}: {own.loss / baseline - 1:+.1%}, where the margin is {margin:.1%}"
            )

    if unchecked is not None and unchecked.shards() and settings.max_surprise:
        # With replay, noise may do the old text no harm. It shows in what the model cannot learn.
        # Both splits are scored, since a few large documents may all fall in either.
        splits = [split for split in SPLITS if unchecked.shards(split)]
        new = max(
            score_sample(candidate, unchecked, s, _SAMPLE_TOKENS).bits_per_byte for s in splits
        )
        surprise = new / (next(iter(scorers.values()))(candidate).bits_per_byte or math.ulp(1))
        verdict.figures["new"] = {"bits_per_byte": new, "surprise": surprise}
        if not surprise <= settings.max_surprise:
            verdict.reasons.append(
                f"even after training on it, the new text takes {surprise:.2f} times the bits per "
                f"byte of the accepted text, where max_surprise is {settings.max_surprise:g}"
            )
    return verdict
