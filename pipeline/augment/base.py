"""What the built-in augmenters share: their base classes, and choosing places to edit at random.

Candidates are found and chosen in NumPy, so Python code runs only once for each edit.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokenloom.base.options import Settings, option
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.text.graphemes import Classifier, Places


@dataclass(frozen=True)
class BuiltIn(Settings):
    """An augmenter that ships with tokenloom. It declares its parameters as settings."""

    name: ClassVar[str]
    p: float = option(1.0, "probability that a copy passes through it", minimum=0, maximum=1)

    def __str__(self) -> str:
        """Spell out every parameter, so that a dataset notices when a default has changed."""
        return f"{self.name}:" + ",".join(f"{k}={v}" for k, v in self.result_values().items())


@dataclass(frozen=True)
class TextAugmenter(BuiltIn):
    """An augmenter that turns texts into other texts, many at a time."""

    def apply(self, batch: DocumentBatch, rngs: Sequence[np.random.Generator]) -> list[str]:
        """Return a new text for each document. A blank one discards the copy.

        The chain has drawn `p` already. All randomness for a document must come from its own
        generator, or the dataset would depend on which documents share a batch.
        """
        raise NotImplementedError


def places_of(batch: DocumentBatch) -> list[str]:
    """Name each document for an error's message."""
    pairs = zip(batch.column("source"), batch.lines, strict=True)
    return [source if line is None else f"{source}, line {line}" for source, line in pairs]


Edit = tuple[int, int, str]  # (start, end, new) replaces text[start:end] with `new`.


@dataclass(frozen=True)
class Editor(TextAugmenter):
    """A text augmenter that makes small edits to each text, and leaves the rest as it is."""

    def edits(self, text: str, rng: np.random.Generator) -> Iterable[Edit]:
        """Yield edits from left to right. An edit that overlaps an earlier one is ignored."""
        raise NotImplementedError

    def apply(self, batch: DocumentBatch, rngs: Sequence[np.random.Generator]) -> list[str]:
        return list(map(self, batch.texts, rngs))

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
    """Choose each of `range(count)` with probability `rate`.

    Returns the chosen numbers, and for each a random integer with which to decide its edit.
    """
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
        """Choose among these characters in the text. Yields offsets, with random integers."""
        places = self._classify(text).view(np.bool_).nonzero()[0]
        chosen, draws = choose(len(places), rate, rng)
        return zip(places[chosen].tolist(), draws, strict=True)
