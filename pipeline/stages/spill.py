"""Spills: scratch Arrow files, sorted by key. The shuffle moves slices of them, not the text.

On a local disk a spill is an Arrow file. On gs:// that would take a request for each column, so
there it is a series of small Arrow streams, and any stretch of rows is one ranged request. An index
of unsigned 64-bit numbers follows the streams: the rows per stream, the number of streams, where
each begins and the last ends, and every row's key. A spill lives for one job, so this layout has no
version.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenloom.pipeline.dataset.index import Keys
from tokenloom.pipeline.storage.base import Storage

# A document weighs its bytes and this much more, which is about what it costs to handle one.
DOCUMENT_WEIGHT = 128
_STREAM_BYTES = 32 << 10  # A request fetches about this much beyond the rows that it is for.
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class Extent(NamedTuple):
    """The range of bytes on gs:// that holds some whole streams of a spill."""

    start: int
    stop: int
    first_row: int
    index_place: tuple[int, int]  # Where the spill's index starts and stops.


@dataclass(frozen=True)
class Spill:
    """The rows `start:stop` of a scratch file.

    In the file, `line` and `order` count within one task. `table` adds what came before that task.
    """

    name: str
    start: int
    stop: int
    lines_before: int = 0
    documents_before: int = 0
    extent: Extent | None = None  # On gs://, the bytes that hold the rows.

    def table(self, storage: Storage) -> pa.Table:
        """Return the rows. A local file is mapped, so only what is used costs memory."""
        if self.extent:
            table = _read_streams(storage, self.name, self.extent, self.start, self.stop)
        else:
            # Given the file and not its bytes, Arrow would wait for a thread to read the footer.
            mapped = pa.memory_map(storage.path(self.name)).read_buffer()
            table = pa.ipc.open_file(mapped, options=_ONE_THREAD).read_all()
            table = table.slice(self.start, self.stop - self.start)
        for column, before in (("line", self.lines_before), ("order", self.documents_before)):
            if before and column in table.column_names:
                placed = pa.array(table[column].to_numpy() + before)
                table = table.set_column(table.column_names.index(column), column, placed)
        return table

    def by_bucket(self, storage: Storage, buckets: int) -> Iterator[tuple[int, "Spill"]]:
        return self.by_key(storage, _first_keys(buckets))

    def by_key(self, storage: Storage, firsts: Keys) -> Iterator[tuple[int, "Spill"]]:
        """Cut the rows at these keys. Yields each slice that has rows, with its key's place."""
        index = _read_index(storage, self.name, self.extent) if self.extent else None
        keys = index.keys[self.start : self.stop] if index else self.table(storage)["key"]
        cuts = np.append(self.start + np.searchsorted(np.asarray(keys), firsts), self.stop)
        for place in np.flatnonzero(np.diff(cuts)).tolist():
            start, stop = cuts[place : place + 2].tolist()
            extent = index.extent(start, stop) if index else None
            yield place, replace(self, start=start, stop=stop, extent=extent)


def write_spill(storage: Storage, name: str, table: pa.Table) -> Spill:
    if storage.is_remote:
        return Spill(name, 0, len(table), extent=_write_streams(storage, name, table))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    storage.write(name, memoryview(sink.getvalue()))
    return Spill(name, 0, len(table))


def gather(storage: Storage, spills: Sequence[Spill]) -> pa.Table:
    """Join the rows of all these slices, with each source's name spelled out.

    Each slice is copied, so that one file is mapped at a time: the system maps megabytes around
    every page that is touched.
    """

    def copied(table: pa.Table) -> pa.Table:
        columns = [pa.concat_arrays(column.chunks) for column in table.columns]
        source = table.schema.get_field_index("source")
        columns[source] = columns[source].cast(pa.large_string())
        return pa.Table.from_arrays(columns, table.schema.names)

    return pa.concat_tables(storage.each(lambda spill: copied(spill.table(storage)), spills))


def key_range(bucket: int, buckets: int) -> tuple[int, int]:
    """Return a bucket's first key, and the first key of the next bucket."""
    return (bucket << 64) // buckets, ((bucket + 1) << 64) // buckets


@lru_cache(maxsize=4)
def _first_keys(buckets: int) -> Keys:
    return np.array([key_range(bucket, buckets)[0] for bucket in range(buckets)], np.uint64)


def first_of_equals(ordered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each of some sorted rows, return the place of the first row that equals it."""
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    return np.flatnonzero(is_first)[np.cumsum(is_first) - 1]


class _Index(NamedTuple):
    rows_per_stream: int
    offsets: NDArray[np.uint64]
    keys: NDArray[np.uint64]
    place: tuple[int, int]

    def extent(self, start: int, stop: int) -> Extent:
        """Return the smallest extent that holds these rows."""
        first, end = start // self.rows_per_stream, -(-stop // self.rows_per_stream)
        offsets = int(self.offsets[first]), int(self.offsets[end])
        return Extent(*offsets, first * self.rows_per_stream, self.place)


def _write_streams(storage: Storage, name: str, table: pa.Table) -> Extent:
    # With dictionary columns, each stream would repeat the names of all the task's files.
    spelled = [
        field.with_type(pa.large_string()) if pa.types.is_dictionary(field.type) else field
        for field in table.schema
    ]
    table = table.cast(pa.schema(spelled)).combine_chunks()
    rows = max(len(table) * _STREAM_BYTES // max(table.nbytes, 1), 1)
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
    sink, offsets = pa.BufferOutputStream(), [0]
    for start in range(0, len(table) or 1, rows):
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table.slice(start, rows))
        offsets.append(sink.tell())
    sink.write(np.array([rows, len(offsets) - 1, *offsets], "<u8").tobytes())
    if "key" in table.column_names:
        sink.write(table["key"].to_numpy().astype("<u8").tobytes())
    data = sink.getvalue()
    storage.write(name, memoryview(data))
    return Extent(0, offsets[-1], 0, (offsets[-1], len(data)))


def _read_streams(storage: Storage, name: str, extent: Extent, start: int, stop: int) -> pa.Table:
    data = storage.read(name, range(extent.start, extent.stop))
    source, tables = pa.BufferReader(data), []
    while source.tell() < len(data):
        tables.append(pa.ipc.open_stream(source, options=_ONE_THREAD).read_all())
    return pa.concat_tables(tables).slice(start - extent.first_row, stop - start)


def _read_index(storage: Storage, name: str, extent: Extent) -> _Index:
    numbers = np.frombuffer(storage.read(name, range(*extent.index_place)), "<u8")
    offsets, keys = np.split(numbers[2:], [int(numbers[1]) + 1])
    return _Index(int(numbers[0]), offsets, keys, extent.index_place)
