"""The scarce training text, and the held-out texts beside it."""

import string
from collections.abc import Iterator

import numpy as np

PASSAGES = 80
PASSAGE_BYTES = 900
TYPO_RATE = 0.05

# Passages are dealt in turn, so that every part has the same speakers and topics.
_DEAL = ("train", "test", "train", "choice", "test")


def parts(text: str) -> dict[str, list[str]]:
    """Documents for `train`, `choice` and `test`, and for `choice_typos` and `test_typos`."""
    passages = list(_passages(text))[:PASSAGES]
    if len(passages) < PASSAGES:
        raise SystemExit(f"The text has {len(passages)} of the {PASSAGES} passages needed.")
    dealt: dict[str, list[str]] = {name: [] for name in _DEAL}
    for number, passage in enumerate(passages):
        dealt[_DEAL[number % len(_DEAL)]].append(passage)
    rng = np.random.default_rng(0)
    for name in ("choice", "test"):
        dealt[f"{name}_typos"] = [_mistyped(passage, rng) for passage in dealt[name]]
    return dealt


def _passages(text: str) -> Iterator[str]:
    """Runs of whole paragraphs."""
    paragraphs: list[str] = []
    for paragraph in text.split("\n\n"):
        paragraphs.append(paragraph)
        if sum(map(len, paragraphs)) >= PASSAGE_BYTES:
            yield "\n\n".join(paragraphs)
            paragraphs = []


def _mistyped(text: str, rng: np.random.Generator) -> str:
    """Damerau's four errors, equally often. Unlike the `typo` augmenter, it knows no keyboard."""
    typed = list(text)
    for place in np.flatnonzero(rng.random(len(text) - 1) < TYPO_RATE):
        letter, following = typed[place : place + 2]
        if not letter.isalpha():
            continue
        other = string.ascii_lowercase[rng.integers(26)]
        errors = [
            ["", following],
            [letter + other, following],
            [other, following],
            [following, letter],
        ]
        typed[place : place + 2] = errors[rng.integers(len(errors))]
    return "".join(typed)
