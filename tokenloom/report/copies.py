"""Augmented copies beside their originals, and marking where two texts differ."""

import os
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

import numpy as np
import regex

from tokenloom.pipeline.dataset import index
from tokenloom.report.sample import Document, Reader

_WANTED = {False: 3, True: 2}  # edited copies, and copies that `ngram` sampled
_MOST_SHARDS = 8
# A word is marked whole, since a mark within it would part joined letters. In a script without
# spaces each character stands alone.
_PIECE = regex.compile(r"(?:(?![\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])(?=\w)\X){1,30}|\X")
_COMPARED = 1200  # characters: the comparison is quadratic
_SHOWN = 500
_LINE_END = 10  # it counts as this many characters, so that short lines do not fill the page
_CONTEXT = 100

Marked = list[tuple[str, bool]]  # stretches of a text, and whether the other text lacks each


class Copy(NamedTuple):
    original: Document
    text: str
    is_sampled: bool


def copies_of(reader: Reader) -> list[Copy]:
    """Return a few edited copies and a few sampled ones, each of another original."""
    found, wanted = list[Copy](), dict(_WANTED)
    if not reader.dataset.commits.total("copies").get("kept"):
        return found
    shards = (drawn.shard for drawn in reader.decoded if drawn.shard.split == "train")
    for shard in islice(shards, _MOST_SHARDS):
        entries = reader.entries(shard)
        is_copy = entries["variant"].to_numpy() > 0
        has_sampled = index.SAMPLED in entries.column_names
        sampled = entries[index.SAMPLED].to_numpy() if has_sampled else np.zeros_like(is_copy)
        originals = np.flatnonzero(~is_copy)  # each is followed by its copies
        for kind, count in wanted.items():
            places = np.flatnonzero(is_copy & (sampled == kind))
            owners, firsts = np.unique(np.searchsorted(originals, places) - 1, return_index=True)
            pairs = np.column_stack([originals[owners], places[firsts]])[:count]
            documents = reader.decode(shard, entries.take(pairs.ravel()).to_pylist())
            for original, copy in zip(documents[::2], documents[1::2], strict=True):
                found.append(Copy(original, copy.text, kind))
            wanted[kind] -= len(pairs)
        if not wanted[False] and not (has_sampled and wanted[True]):
            break
    return sorted(found, key=lambda copy: copy.is_sampled)


def marked(before: str, after: str) -> tuple[Marked, Marked]:
    """Return a short passage of both texts, from just before their first difference."""
    shared = 0 if before == after else len(os.path.commonprefix([before, after]))  # noqa: RUF071
    start = shared - _CONTEXT if shared > 2 * _CONTEXT else 0
    old, new = (_PIECE.findall(text[start : start + _COMPARED]) for text in (before, after))
    changed = [True] * len(old), [True] * len(new)
    for a, b, count in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks():
        changed[0][a : a + count] = changed[1][b : b + count] = [False] * count
    return _passage(old, changed[0], start, before), _passage(new, changed[1], start, after)


def _passage(pieces: list[str], changed: list[bool], start: int, text: str) -> Marked:
    stretches, end, room = [("…", False)] * bool(start), start, _SHOWN
    for piece, is_changed in zip(pieces, changed, strict=True):
        if room <= 0:
            break
        same = stretches.pop()[0] if stretches and stretches[-1][1] == is_changed else ""
        stretches.append((same + piece, is_changed))
        end, room = end + len(piece), room - len(piece) - _LINE_END * piece.count("\n")
    return stretches + [("…", False)] * (end < len(text))
