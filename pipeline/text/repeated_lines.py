"""Finding the lines that recur across documents.

A census holds pairs of a line's hash and a document's hash, and for each line only the lowest few
documents. So two censuses merge into that of all their documents, in any order, and a document
that is seen again, or has exact copies, counts once.

Documents are extracted once, though the inputs are read twice. The counts pass from commit to
commit in at most 13 MB, which hold the commonest lines and the newest 32,768 that were seen once.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenloom.pipeline.text.boilerplate import removable

MANY = 8  # a line recurs if it is in this many documents
_FEWEST = 3  # or if it is in nearly all, and those are at least this many
# A census forgets the rarest lines beyond these many, so that it takes 13 MB at most.
_MOST_PAIRS, _MOST_SINGLES = 1 << 20, 1 << 15
_EVERY_DOCUMENT = np.uint64(0)  # a line that all documents are taken to have

Keys = NDArray[np.uint64]


@dataclass(frozen=True)
class Census:
    """Which documents have each line. The pairs are sorted by line, and then by document."""

    lines: Keys
    documents: NDArray[np.uint32]

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        """Count every line, however rare. `merged` then bounds the result."""
        encoded = list(map(str.encode, texts))
        keys, counts = _line_keys(encoded)
        owners = np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64).astype(np.uint32)
        lines = np.concatenate([keys, np.full(len(owners), _EVERY_DOCUMENT)])
        documents = np.concatenate([np.repeat(owners, counts), owners])
        return cls(lines[lines != _BLANK], documents[lines != _BLANK])

    @classmethod
    def merged(cls, censuses: Sequence["Census"]) -> Self:
        """Join censuses, the oldest first. Of lines that are equally rare, the newest stay."""
        lines = np.concatenate([np.empty(0, np.uint64), *(census.lines for census in censuses)])
        documents = np.concatenate([np.empty(0, np.uint32), *(c.documents for c in censuses)])
        # One sort by both is several times as quick as `lexsort`, so the lines are numbered first.
        distinct, numbers = np.unique(lines, return_inverse=True)
        ages = np.zeros(len(distinct), np.int64)
        ages[numbers] = np.arange(len(lines), 0, -1)
        pairs = np.sort(numbers.astype(np.uint64) << np.uint64(32) | documents)
        pairs = np.delete(pairs, np.flatnonzero(pairs[1:] == pairs[:-1]))
        numbers = (pairs >> np.uint64(32)).astype(np.int64)
        counts = np.bincount(numbers, minlength=len(distinct))
        is_low = np.arange(len(pairs)) - (np.cumsum(counts) - counts)[numbers] < MANY
        kept = is_low & _remembered(np.minimum(counts, MANY), ages, distinct)[numbers]
        return cls(distinct[numbers[kept]], pairs[kept].astype(np.uint32))

    @cached_property
    def _recurring(self) -> tuple[Keys, set[int]]:
        """Return the sorted lines that recur, and those of them that nearly all documents have."""
        sample = self.documents[self.lines == _EVERY_DOCUMENT]
        lines, counts = np.unique(self.lines[np.isin(self.documents, sample)], return_counts=True)
        everywhere = lines[counts >= max(len(sample) - 1, _FEWEST)]
        lines, counts = np.unique(self.lines, return_counts=True)
        return np.union1d(lines[counts >= MANY], everywhere), set(everywhere.tolist())

    def boilerplate(self, texts: Sequence[str]) -> list[list[int]]:
        """Return for each text the places of the lines to remove, counted from 0."""
        recurring, everywhere = self._recurring
        found: list[list[int]] = [[] for _ in texts]
        if not len(recurring):
            return found
        keys, counts = _line_keys(list(map(str.encode, texts)))
        hits = np.flatnonzero(recurring[np.searchsorted(recurring, keys) % len(recurring)] == keys)
        starts = np.cumsum(counts) - counts
        owners = np.searchsorted(starts, hits, "right") - 1
        for owner, place in zip(owners.tolist(), (hits - starts[owners]).tolist(), strict=True):
            found[owner].append(place)

        def is_everywhere(line: str) -> bool:
            return xxh3_64_intdigest(line.encode().strip()) in everywhere

        return [
            places and removable(text, places, is_everywhere)
            for text, places in zip(texts, found, strict=True)
        ]


def boilerplate_of(texts: Sequence[str]) -> Counter[str]:
    """Return the lines that would be removed from these texts, each with its number of texts."""
    census, found = Census.merged([Census.of(texts)]), Counter[str]()
    for text, places in zip(texts, census.boilerplate(texts), strict=True):
        lines = text.split("\n") if places else []
        found.update(dict.fromkeys((lines[place].strip() for place in places), 1))
    return found


def without_lines(text: str, places: Sequence[int]) -> str:
    """Remove these lines, and the blank ones that this would leave doubled or at either end."""
    lines, removed, kept = text.split("\n"), set(places), list[str]()
    follows_removed = False
    for place, line in enumerate(lines):
        if place in removed:
            follows_removed = True
        elif line.strip() or not follows_removed or (kept and kept[-1].strip()):
            kept.append(line)
            follows_removed &= not line.strip()
    if follows_removed:
        return "\n".join(kept).rstrip() + "\n" * text.endswith("\n")
    return "\n".join(kept)


_BLANK = np.uint64(xxh3_64_intdigest(b""))


def _line_keys(texts: Sequence[bytes]) -> tuple[Keys, NDArray[np.int64]]:
    """Hash each line without the space around it, and count each text's lines."""
    split = [text.split(b"\n") for text in texts]
    keys = map(xxh3_64_intdigest, map(bytes.strip, chain.from_iterable(split)))
    return np.fromiter(keys, np.uint64), np.fromiter(map(len, split), np.int64)


def _remembered(
    counts: NDArray[np.int64], ages: NDArray[np.int64], lines: Keys
) -> NDArray[np.bool_]:
    """Choose the lines that fit into a census: the commonest first, and then the newest."""
    kept = np.zeros(len(counts), bool)
    singles, others = np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)
    if len(singles) > _MOST_SINGLES:
        singles = singles[np.argpartition(ages[singles], _MOST_SINGLES)[:_MOST_SINGLES]]
    others = others[np.lexsort((ages[others], -counts[others]))]
    kept[singles] = kept[others[np.cumsum(counts[others]) <= _MOST_PAIRS]] = True
    return kept | (lines == _EVERY_DOCUMENT)
