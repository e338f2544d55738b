"""Typing mistakes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import numpy as np

from tokenloom.options import option
from tokenloom.pipeline.augment.edits import Alphabet, Edit, Editor
from tokenloom.pipeline.augment.graphemes import lone_characters

# The three rows of letters. A key that is no letter is a dot.
LAYOUTS = {
    "qwerty": ("qwertyuiop", "asdfghjkl", "zxcvbnm"),
    "qwertz": ("qwertzuiopü", "asdfghjklöä", "yxcvbnm"),
    "azerty": ("azertyuiop", "qsdfghjklmù", "wxcvbn"),
    "dvorak": ("...pyfgcrl", "aoeuidhtns", ".qjkxbmwvz"),
    "colemak": ("qwfpgjluy", "arstdhneio", "zxcvbkm"),
    "jcuken": ("йцукенгшщзхъ", "фывапролджэ", "ячсмитьбю"),
    "ukrainian": ("йцукенгшщзхї", "фівапролджє", "ячсмитьбю"),
    "greek": (".ςερτυθιοπ", "ασδφγηξκλ", "ζχψωβνμ"),
    "hebrew": ("..קראטוןםפ", "שדגכעיחלךף", "זסבהנמצתץ"),
    "arabic": ("ضصثقفغعهخحجد", "شسيبلاتنمكط", "ئءؤر.ىةوزظ"),
}
_KINDS = ("substitute", "insert", "drop", "transpose")
# Rows and columns away. Each row lies a little to the right of the one above it.
_TOUCHING = ((-1, 0), (-1, 1), (0, -1), (0, 1), (1, -1), (1, 0))


@dataclass(frozen=True)
class Typo(Editor):
    """Hits a neighbouring key instead or as well, misses a key, or transposes two."""

    name: ClassVar[str] = "typo"
    rate: float = option(0.02, "share of letters that are mistyped", minimum=0, maximum=1)
    layout: str = option("qwerty", "the keyboard", choices=tuple(LAYOUTS))
    kind: str = option("any", "the mistake", choices=("any", *_KINDS))

    def edits(self, text: str, rng: np.random.Generator) -> Iterator[Edit]:
        letters, neighbours = _keyboard(self.layout)
        kinds = _KINDS if self.kind == "any" else (self.kind,) * 4
        text = lone_characters(text)
        for at, draw in letters.choose(text, self.rate, rng):
            kind, key = kinds[draw & 3], text[at]
            if kind == "drop":
                yield at, at + 1, ""
            elif kind == "transpose" and key != (then := text[at + 1 : at + 2]) in neighbours:
                yield at, at + 2, then + key
            elif self.kind != "transpose":
                near = neighbours[key]
                wrong = near[(draw >> 2) % len(near)]
                yield at, at + 1, key + wrong if kind == "insert" else wrong


@cache
def _keyboard(layout: str) -> tuple[Alphabet, dict[str, str]]:
    keys = {
        (row, column): key
        for row, letters in enumerate(LAYOUTS[layout])
        for column, key in enumerate(letters)
        if key != "."
    }
    neighbours = {}
    for (row, column), key in keys.items():
        near = "".join(keys.get((row + down, column + right), "") for down, right in _TOUCHING)
        neighbours[key.upper()] = near.upper()
        neighbours[key] = near
    return Alphabet(neighbours), neighbours
