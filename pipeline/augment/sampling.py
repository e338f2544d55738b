"""The augmenter `ngram`, which writes new documents with an n-gram model of the training text.

- For speed, a document is written in passages of 256 characters, which are joined at the text's
  commonest character. The model forgets its context there.
- A copy ends where the model ends a document, if that is within 15% of the original's length. An
  earlier end becomes a line break.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import ClassVar

import numpy as np

from tokenloom.base.options import option
from tokenloom.pipeline.augment.base import BuiltIn
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.text.ngram import NgramModel, scrambled

SAMPLE_BYTES = 2_000_000  # the most text that the model learns from

# Shorter contexts are discounted less, towards this share, and commoner n-grams more, by this power
# of their count. That predicts new text 1 to 2% better than one discount for all does.
_LEAST_DISCOUNT, _GROWTH = 0.6, 0.35
# A document is written as passages of this many characters, which the model samples side by side.
_PASSAGE = 256
_PASSAGES_AT_ONCE = 8192
# A copy ends where the model ends a document, if that is between these multiples of its original.
_SHORTEST, _LONGEST = 0.85, 1.15


@dataclass(frozen=True)
class Ngram(BuiltIn):
    """Writes a new text of about the same length, from an n-gram model of the training split."""

    name: ClassVar[str] = "ngram"
    order: int = option(6, "characters in an n-gram", minimum=2, maximum=12)
    discount: float = option(
        0.85, "how far a context gives way to a shorter one; 0 never does", minimum=0, maximum=1
    )


class Sampler:
    """The step `ngram`, once it has learned from some texts."""

    def __init__(self, step: Ngram, texts: Sequence[str]) -> None:
        self.p, self._step = step.p, step
        discounts = np.linspace(_LEAST_DISCOUNT, 1, step.order) * step.discount
        self._model = model = NgramModel(texts, discounts.tolist(), _GROWTH)
        self._end = next(character for character in map(chr, count()) if character not in model)
        # Passages are joined at the commonest character. In most scripts that is the space.
        self._joint = model.commonest
        self._after_joint = model.state_after(self._joint)
        # Where the model ends a document too soon, the next one follows after this.
        self._gap = next(gap for gap in ("\n", " ", self._joint) if gap in model)

    def __str__(self) -> str:
        return str(self._step)

    def apply(self, batch: DocumentBatch, rngs: Sequence[np.random.Generator]) -> list[str]:
        wanted = list(map(len, batch.texts))
        sizes = np.ceil(np.array(wanted) * _LONGEST).astype(np.int64) + 1
        counts = -(-sizes // _PASSAGE)
        bounds = np.append(0, np.cumsum(counts))
        numbers = np.arange(bounds[-1]) - np.repeat(bounds[:-1], counts)  # within the document
        lengths = np.minimum(np.repeat(sizes, counts) - numbers * _PASSAGE, _PASSAGE)
        keys = np.array([rng.bit_generator.random_raw() for rng in rngs], np.uint64)
        seeds = scrambled(np.repeat(keys, counts) + numbers.astype(np.uint64))
        states = np.where(numbers == 0, self._model.start, self._after_joint)
        passages: list[str] = []
        for first in range(0, len(states), _PASSAGES_AT_ONCE):
            part = slice(first, first + _PASSAGES_AT_ONCE)
            passages += self._model.sample(states[part], lengths[part], seeds[part], self._end)
        spans = zip(pairwise(bounds.tolist()), wanted, strict=True)
        return [self._document(passages[start:stop], length) for (start, stop), length in spans]

    def _document(self, passages: list[str], length: int) -> str:
        joint = self._joint
        whole = [passage.rpartition(joint)[0] or passage for passage in passages[:-1]]
        text = joint.join([*whole, passages[-1]])
        shortest = max(int(length * _SHORTEST), 1)
        stop = text.find(self._end, max(shortest, length - _PASSAGE))
        if stop < 0:
            stop = text.rfind(joint, shortest, length + 2)
        return text[: length if stop < 0 else stop].replace(self._end, self._gap)
