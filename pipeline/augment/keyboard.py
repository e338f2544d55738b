"""Typing mistakes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokenloom.options import Settings, option

_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {
    case(key): case(row[max(at - 1, 0) : at] + row[at + 1 : at + 2])
    for row in _ROWS
    for at, key in enumerate(row)
    for case in (str.lower, str.upper)
}


@dataclass(frozen=True)
class Typo(Settings):
    name: ClassVar[str] = "typo"
    rate: float = option(0.02, "share of letters that are mistyped", minimum=0, maximum=1)

    def __call__(self, text: str, rng: np.random.Generator) -> str:
        characters = list(text)
        for at in rng.choice(len(text), rng.binomial(len(text), self.rate), replace=False).tolist():
            if near := _NEIGHBOURS.get(text[at]):
                characters[at] = near[rng.integers(len(near))]
        return "".join(characters)

    def __str__(self) -> str:
        return f"{self.name}:rate={self.rate}"
