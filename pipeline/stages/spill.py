"""Scratch Arrow files, sorted by key. A shuffle moves slices of them instead of the text itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.pipeline.dataset.index import Keys
from tokenloom.pipeline.dataset.storage import Storage
from tokenloom.pipeline.stages import ranged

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
    extent: ranged.Extent | None = None  # on gs://, the bytes that hold the rows

    def table(self, storage: Storage) -> pa.Table:
        """Locally mapped, not loaded: only the columns and rows that are used cost memory."""
        if self.extent:
            table = ranged.read(storage, self.name, self.extent, self.start, self.stop)
        else:
            table = pa.ipc.open_file(pa.memory_map(storage.path(self.name))).read_all()
            table = table.slice(self.start, self.stop - self.start)
        for column, before in (("line", self.lines_before), ("order", self.documents_before)):
            if before and column in table.column_names:
                placed = pa.array(table[column].to_numpy() + before)
                table = table.set_column(table.column_names.index(column), column, placed)
        return table

    def by_bucket(self, storage: Storage, buckets: int) -> Iterator[tuple[int, "Spill"]]:
        return self.by_key(storage, _first_keys(buckets))

    def by_key(self, storage: Storage, firsts: Keys) -> Iterator[tuple[int, "Spill"]]:
        """The rows from each of these keys up to the next, and that key's place, if it has any."""
        index = ranged.read_index(storage, self.name, self.extent) if self.extent else None
        keys = index.keys[self.start : self.stop] if index else self.table(storage)["key"]
        cuts = np.append(self.start + np.searchsorted(np.asarray(keys), firsts), self.stop)
        for place in np.flatnonzero(np.diff(cuts)).tolist():
            start, stop = cuts[place : place + 2].tolist()
            extent = index.extent(start, stop) if index else None
            yield place, replace(self, start=start, stop=stop, extent=extent)


def write_spill(storage: Storage, name: str, table: pa.Table) -> Spill:
    if storage.is_remote:
        return Spill(name, 0, len(table), extent=ranged.write(storage, name, table))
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

    return pa.concat_tables(storage.each(lambda spill: copied(spill.table(storage)), spills))


def key_range(bucket: int, buckets: int) -> tuple[int, int]:
    """The first key of a bucket, and the first of the next."""
    return (bucket << 64) // buckets, ((bucket + 1) << 64) // buckets


@lru_cache(maxsize=4)
def _first_keys(buckets: int) -> Keys:
    return np.array([key_range(bucket, buckets)[0] for bucket in range(buckets)], np.uint64)


def first_of_equals(ordered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each of some sorted rows, the place of the first row that equals it."""
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    return np.flatnonzero(is_first)[np.cumsum(is_first) - 1]
