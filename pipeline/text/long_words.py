"""Cutting up words that are too long for BPE, such as a genome or a line of a million dashes.

A word here is what a tokenizer splits no further: a run of letters, of spaces or of symbols.

For `train:N`, a run of more than 500 letters, symbols or spaces is learned from in pieces of 500,
and such runs count up to a million characters in all, because each merge has to walk through them.
With any byte-level tokenizer, a run of over 1 MiB is encoded in pieces of 64 KiB, which decode to
the same text.
"""

from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise

import numpy as np

from tokenloom.pipeline.text.graphemes import Classifier

_PIECE = 1 << 16  # `tokenizers` needs about 100 times its input in memory
_DIGIT = 3
# Each merge walks through every word that has its pair, so learning from long words is very slow.
# They are cut to this many characters, and only so many characters of them count in all.
_LONGEST_LEARNED, _MOST_LEARNED = 500, 1_000_000
LONGEST_ENCODED = 16 * _PIECE  # bytes, beyond which a word's merges no longer fit the CPU's cache


def pieces_to_learn(sample: list[bytes]) -> Iterator[str]:
    """Cut a sample into texts that are quick to learn from."""
    room = _MOST_LEARNED
    for document in sample:
        text = document.decode(errors="ignore")  # it may have been cut within a character
        for start in range(0, len(text), _PIECE):
            piece, done = text[start : start + _PIECE], 0
            if len(piece) > _LONGEST_LEARNED:
                kinds = _classifier()(piece)
                edges = np.flatnonzero(np.r_[True, kinds[1:] != kinds[:-1], True])
                is_long = (np.diff(edges) > _LONGEST_LEARNED) & (kinds[edges[:-1]] != _DIGIT)
                for first, stop in zip(edges[:-1][is_long], edges[1:][is_long], strict=True):
                    yield piece[done:first]
                    word, done = piece[first:stop][:room], stop
                    room -= len(word)
                    for at in range(0, len(word), _LONGEST_LEARNED):
                        yield word[at : at + _LONGEST_LEARNED]
            yield piece[done:]


def pieces_to_encode(text: bytes) -> list[bytes]:
    """Cut UTF-8 text between characters, and only within words longer than LONGEST_ENCODED."""

    def kind_at(start: int) -> int | None:
        """Return the kind that all characters of a piece share. Its start mostly shows none."""
        for size in (64, _PIECE):
            kinds = set(_classifier()(text[start : start + size].decode(errors="ignore")).tobytes())
            if len(kinds) != 1:
                return None
        return kinds.pop()

    cuts = []
    for kind, group in groupby(range(0, len(text), _PIECE), kind_at):
        starts = list(group)
        if kind is not None and len(starts) * _PIECE > LONGEST_ENCODED:
            # A byte that continues a character has the bits 10 in front.
            cuts += [next(n for n in range(at, 0, -1) if text[n] >> 6 != 2) for at in starts[1:]]
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


@cache
def _classifier() -> Classifier:
    """Symbols are of kind 0."""
    return Classifier.of_classes({1: r"\p{L}\p{M}", 2: r"\s", _DIGIT: r"\p{N}"})
