"""Character noise that needs no table, and so suits any script."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokenloom.options import option
from tokenloom.pipeline.augment.edits import Edit, Editor, choose
from tokenloom.pipeline.augment.graphemes import cuts

_KINDS = ("delete", "double", "swap", "replace")


@dataclass(frozen=True)
class Noise(Editor):
    """Deletes or doubles a grapheme, swaps it with the next, or puts another of the text there."""

    name: ClassVar[str] = "noise"
    rate: float = option(0.02, "share of graphemes, whitespace aside", minimum=0, maximum=1)
    kind: str = option("any", "the change", choices=("any", *_KINDS))

    def edits(self, text: str, rng: np.random.Generator) -> Iterator[Edit]:
        bounds = cuts(text).nonzero()[0]
        count, kinds = len(bounds) - 1, _KINDS if self.kind == "any" else (self.kind,) * 4
        chosen, draws = choose(count, self.rate, rng)
        donors = rng.integers(max(count, 1), size=len(chosen))
        places = np.array([chosen, chosen + 1, chosen + 2, donors, donors + 1])
        rows = bounds.take(places.T, mode="clip").tolist()
        for (start, end, next_end, donor, donor_end), draw in zip(rows, draws, strict=True):
            kind, old = kinds[draw & 3], text[start:end]
            if old.isspace():
                continue
            if kind in ("delete", "double"):
                yield start, end, "" if kind == "delete" else old * 2
            elif kind == "swap":
                if (following := text[end:next_end]).strip():
                    yield start, next_end, following + old
            elif (new := text[donor:donor_end]).strip():
                yield start, end, new
