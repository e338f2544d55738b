"""Choosing places at random, and changing the text there and nowhere else.

Candidates are found and chosen in array passes, so Python runs once per edit.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenloom.pipeline.augment.base import TextAugmenter
from tokenloom.pipeline.augment.graphemes import Classifier

Edit = tuple[int, int, str]  # text[start:end] gives way to the string
Places = NDArray[np.intp]


@dataclass(frozen=True)
class Editor(TextAugmenter):
    def edits(self, text: str, rng: np.random.Generator) -> Iterable[Edit]:
        """In the order of the text. One that overlaps an earlier one is left out."""
        raise NotImplementedError

    def __call__(self, text: str, rng: np.random.Generator) -> str:
        pieces, done = [], 0
        for start, end, new in self.edits(text, rng):
            if start >= done:
                pieces.append(text[done:start])
                pieces.append(new)
                done = end
        pieces.append(text[done:])
        return "".join(pieces)


def choose(count: int, rate: float, rng: np.random.Generator) -> tuple[Places, list[int]]:
    """Each of `range(count)` with probability `rate`, and for each a number to decide its edit."""
    draws = rng.random(count)
    chosen = (draws < rate).nonzero()[0]
    # A draw that fell below the rate is uniform below it, so it serves twice.
    return chosen, (draws[chosen] / rate * 2**30).astype(np.int64).tolist()


class Alphabet:
    """The characters that an augmenter can change."""

    def __init__(self, characters: Iterable[str]) -> None:
        codes = list(map(ord, characters))
        table = np.zeros(max(codes) + 2, np.uint8)
        table[codes] = 1
        self._classify = Classifier(table)

    def choose(self, text: str, rate: float, rng: np.random.Generator) -> Iterator[tuple[int, int]]:
        """Offsets of a share of them in the text, each with a number to decide its edit."""
        places = self._classify(text).view(np.bool_).nonzero()[0]
        chosen, draws = choose(len(places), rate, rng)
        return zip(places[chosen].tolist(), draws, strict=True)
