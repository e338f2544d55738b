"""MinHash with banding. Two documents are near duplicates if they share a band's key.

With 14 bands of 12 hashes over runs of 5 words, a pair at Jaccard similarity J shares one with
probability 1 - (1 - J^12)^14: 99.0% at 0.9, 63% at 0.8, 18% at 0.7 and 0.34% at 0.5.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tokenloom.pipeline.words import Hashes, mixed, runs_of

BANDS, ROWS, SHINGLE_WORDS = 14, 12, 5
_BLOCK = 1 << 16  # shingles that are permuted at once, within the CPU's cache
# Multiplying by an odd number permutes the 32-bit numbers.
_MULTIPLIERS = mixed(np.arange(1, BANDS * ROWS + 1, dtype=np.uint64)).astype(np.uint32) | 1


def band_keys(texts: Sequence[str]) -> Hashes:
    """[texts, BANDS]. A text without words has zeros, and matches nothing."""
    hashes, owners = runs_of(texts, SHINGLE_WORDS, short_texts_too=True)
    shingles = hashes.astype(np.uint32)
    least = np.full((BANDS * ROWS, len(texts)), 2**32 - 1, np.uint32)
    for start, stop in pairwise([*range(0, len(shingles), _BLOCK), len(shingles)]):
        firsts = np.flatnonzero(np.diff(owners[start:stop], prepend=-1))
        found = np.empty((BANDS * ROWS, len(firsts)), np.uint32)
        permuted = np.empty(stop - start, np.uint32)
        for row, multiplier in zip(found, _MULTIPLIERS, strict=True):
            np.multiply(shingles[start:stop], multiplier, out=permuted)
            np.minimum.reduceat(permuted, firsts, out=row)
        present = owners[start + firsts]
        least[:, present] = np.minimum(least[:, present], found)
    keys = np.arange(1, BANDS + 1, dtype=np.uint64)[:, None] << np.uint64(32)
    for row in least.reshape(ROWS, BANDS, len(texts)):
        keys = mixed(keys ^ row)
    return (keys * (np.bincount(owners, minlength=len(texts)) > 0)).T


def band_table(documents: pa.Table, keys: Hashes) -> pa.Table:
    """A row for each band of each document, sorted by the band's key."""
    flat = keys.reshape(-1)
    order = np.argsort(flat, kind="stable")
    order = order[flat[order] != 0]
    rows = documents.select(["key", "order", "source", "line"]).take(order // BANDS)
    rows = rows.rename_columns(["document_key", "order", "source", "line"])
    return rows.add_column(0, "key", pa.array(flat[order]))
