"""Where the words of a text lie, in array passes.

A word is a run of letters and digits, with their marks and inner apostrophes. Scripts without
spaces would need a dictionary, so a few graphemes of one script stand for a word there.
"""

from functools import cache

import numpy as np

from tokenloom.pipeline.augment.edits import Places
from tokenloom.pipeline.augment.graphemes import Classifier, joins
from tokenloom.pipeline.words import UNSPACED

# The other kinds are the keys of UNSPACED: how many sixths of a word a character is.
_APOSTROPHE, _SPACED = 1, 6


def word_spans(text: str, shortest: bool = False) -> tuple[Places, Places]:
    """Starts and ends. With `shortest`, each grapheme of a script without spaces is a word."""
    kinds, bounds = _classifier()(text), None
    if (joined := joins(text)) is not None:
        bounds = (~joined).nonzero()[0]
        kinds = kinds[bounds[:-1]]
    present = kinds.tobytes()
    kinds = np.frombuffer(bytearray(b"\0" + present + b"\0"), np.uint8)
    if _APOSTROPHE in present:
        at = (kinds == _APOSTROPHE).nonzero()[0]
        kinds[at] = _SPACED * ((kinds[at - 1] == _SPACED) & (kinds[at + 1] == _SPACED))
    before, after = kinds[:-1], kinds[1:]
    changes = before != after
    if not text.isascii() and any(kind in present for kind in UNSPACED):
        at = ((after != 0) & (after != _SPACED)).nonzero()[0]
        into_run = at - np.maximum.accumulate(at * changes[at])
        lengths = 1 if shortest else (_SPACED + after[at] - 1) // after[at]
        changes[at] = into_run % lengths == 0
        starts, ends = (changes & (after != 0)).nonzero()[0], (changes & (before != 0)).nonzero()[0]
    else:
        edges = changes.nonzero()[0]
        starts, ends = edges[::2], edges[1::2]
    return (starts, ends) if bounds is None else (bounds[starts], bounds[ends])


@cache
def _classifier() -> Classifier:
    unspaced = {kind: rf"[{scripts}]&&\p{{L}}" for kind, scripts in UNSPACED.items()}
    return Classifier.of_classes({_SPACED: r"\p{L}\p{N}_", _APOSTROPHE: "'’", **unspaced})
