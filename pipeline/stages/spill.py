"""Scratch Arrow files, sorted by key. A shuffle moves slices of them instead of the text itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.pipeline.dataset.storage import Storage

Keys = NDArray[np.uint64]

# A document weighs its bytes and this much more, which is about what it costs to handle one.
DOCUMENT_WEIGHT = 128


@dataclass(frozen=True)
class Spill:
    """Rows of a scratch file, in which `line` and `order` count within one task."""

    name: str
    start: int
    stop: int
    lines_before: int = 0
    documents_before: int = 0

    def table(self, storage: Storage) -> pa.Table:
        """Mapped, not loaded: only the columns and rows that are used cost memory."""
        table = pa.ipc.open_file(pa.memory_map(storage.path(self.name))).read_all()
        table = table.slice(self.start, self.stop - self.start)
        for column, before in (("line", self.lines_before), ("order", self.documents_before)):
            if before and column in table.column_names:
                placed = pa.array(table[column].to_numpy() + before)
                table = table.set_column(table.column_names.index(column), column, placed)
        return table

    def by_bucket(self, storage: Storage, buckets: int) -> Iterator[tuple[int, "Spill"]]:
        firsts = np.array([key_range(b, buckets)[0] for b in range(buckets)], np.uint64)
        keys = self.table(storage)["key"].to_numpy()
        cuts = [*(self.start + np.searchsorted(keys, firsts)).tolist(), self.stop]
        for bucket, (start, stop) in enumerate(pairwise(cuts)):
            if start < stop:
                yield (
                    bucket,
                    Spill(self.name, start, stop, self.lines_before, self.documents_before),
                )


def write_spill(storage: Storage, name: str, table: pa.Table) -> Spill:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    storage.write(name, memoryview(sink.getvalue()))
    return Spill(name, 0, len(table))


def gather(storage: Storage, spills: Sequence[Spill]) -> pa.Table:
    """The rows of all, with each source's name spelled out.

    Each slice is copied, so that one file is mapped at a time: the system maps megabytes around
    every page that is touched.
    """

    def copied(table: pa.Table) -> pa.Table:
        columns = {name: pa.concat_arrays(table[name].chunks) for name in table.column_names}
        return pa.table(columns | {"source": columns["source"].cast(pa.large_string())})

    return pa.concat_tables([copied(spill.table(storage)) for spill in spills])


def key_range(bucket: int, buckets: int) -> tuple[int, int]:
    """The first key of a bucket, and the first of the next."""
    return (bucket << 64) // buckets, ((bucket + 1) << 64) // buckets


def halves(hashes: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """128-bit hashes as [count, 2] numbers. The first of each is its key."""
    if len(hashes) == 0:
        return np.empty((0, 2), np.uint64)
    array = hashes.combine_chunks() if isinstance(hashes, pa.ChunkedArray) else hashes
    numbers = np.frombuffer(array.buffers()[1], ">u8", 2 * len(array), 16 * array.offset)
    return numbers.astype(np.uint64).reshape(-1, 2)


def first_of_equals(ordered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each of some sorted rows, the place of the first row that equals it."""
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    return np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
