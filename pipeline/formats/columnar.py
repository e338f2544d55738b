"""Parquet and Arrow, read a few rows at a time and only in the needed columns.

Parquet and Arrow are decoded a page or a batch at a time, so there an oversized record is loaded
before it is dropped. Such a file is refused if repeated values unpack to over 500 MB and over 1,000
times its size.
"""

import contextlib
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.batch import BATCH_BYTES, MALFORMED, MAX_RECORD_BYTES, DocumentBatch
from tokenloom.pipeline.formats.fields import Fields, matching
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import CutShort, Part, Source

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_MOST_ROWS = 1024  # a dictionary's encoded size says little about what its rows decode to
_MOST_DECODED = 512 << 20  # bytes in one batch, if each of its rows were the longest there can be
# A file is refused if its text is over both of these. Real text shrinks about tenfold at most.
_LARGE_TEXT, _MOST_GROWTH = 500_000_000, 1000


def read_parquet(stream: FileStream) -> Iterator[DocumentBatch]:
    return _read(stream, "Parquet", _parquet)


def read_arrow(stream: FileStream) -> Iterator[DocumentBatch]:
    return _read(stream, "Arrow", _arrow)


def split_parquet(stream: FileStream, size: int) -> list[int]:
    """Return the first row group of each stretch of `size` uncompressed bytes."""
    metadata = _metadata(stream.part.source)
    sizes = [metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups)]
    firsts: dict[int, int] = {}
    for group, before in enumerate(accumulate(sizes[:-1], initial=0)):
        firsts.setdefault(before // size, group)
    return list(firsts.values())


def count_parquet(source: Source) -> int:
    return _metadata(source).num_rows


def _metadata(source: Source) -> pq.FileMetaData:
    with _opened(source, "Parquet") as file:
        return pq.read_metadata(file)


def _read(
    stream: FileStream,
    kind: str,
    tables: Callable[[pa.NativeFile, Part, Fields], Iterator[pa.RecordBatch]],
) -> Iterator[DocumentBatch]:
    """Yield the tables' rows in batches of bounded size. Each row counts as a line."""
    fields, notes = Fields(stream.settings), stream.notes
    left = max(_LARGE_TEXT, stream.part.source.size * _MOST_GROWTH)
    with _opened(stream.part.source, kind) as file:
        for table in tables(file, stream.part, fields):
            size = _decoded_bytes(*table.columns)
            if (left := left - size) < 0:
                raise TokenloomError(
                    f"{stream.name} unpacks to over {_LARGE_TEXT:,} bytes, which is over "
                    f"{_MOST_GROWTH:,} times its size: its rows repeat the same text.",
                    advice="Remove the repeated rows, or save it as JSON Lines.",
                )
            for rows, rows_size in _slices(table, size):
                yield from _batches(rows, rows_size, fields, notes.lines + 1)
                notes.lines += len(rows)


def _slices(table: pa.RecordBatch, size: int) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Cut a table that decodes to `size` bytes into small ones, and give each with its size."""
    if len(table) <= 1 or (len(table) <= _MOST_ROWS and size <= 2 * BATCH_BYTES):
        yield table, size
        return
    step = min(max(len(table) * BATCH_BYTES // max(size, 1), 1), _MOST_ROWS)
    for start in range(0, len(table), step):
        rows = table.slice(start, step)
        yield from _slices(rows, _decoded_bytes(*rows.columns))


def _decoded_bytes(*columns: pa.Array) -> int:
    """Return the size of the values, counting a dictionary's entry for each row that has it."""
    total = 0
    for column in columns:
        if isinstance(column, pa.StructArray):
            total += _decoded_bytes(*column.flatten())
        elif type(column) in (pa.ListArray, pa.LargeListArray):
            total += _decoded_bytes(column.flatten())
        elif isinstance(column, pa.DictionaryArray) and column.type.value_type in _TEXT_TYPES:
            import pyarrow.compute as pc  # Loading it takes time that few files should pay.

            total += pc.sum(pc.binary_length(column.dictionary).take(column.indices)).as_py() or 0
        else:
            total += column.nbytes
    return total


@contextlib.contextmanager
def _opened(source: Source, kind: str) -> Iterator[pa.NativeFile]:
    with source.open() as file:
        try:
            yield pa.PythonFile(file, "r")
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise CutShort(
                f"{source.name} is cut short, damaged or no {kind} file: {error}"
            ) from None


def _parquet(file: pa.NativeFile, part: Part, fields: Fields) -> Iterator[pa.RecordBatch]:
    at_once = 8 << 20 if part.source.stored else 1 << 20  # an object takes a request per read
    parquet = pq.ParquetFile(
        file, buffer_size=at_once, pre_buffer=False, page_checksum_verification=True
    )
    columns = list(map(".".join, _columns(parquet.schema_arrow, fields, part.source.name)))
    within = tuple(f"{column}." for column in columns)
    leaves = [n for n, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(within)]
    for group in range(parquet.num_row_groups)[part.start : part.stop]:
        about = parquet.metadata.row_group(group)
        rows = min(about.num_rows * BATCH_BYTES // max(about.total_byte_size, 1) + 1, _MOST_ROWS)
        longest = sum(_repeated_bytes(file, about.column(leaf), at_once) for leaf in leaves)
        rows = max(min(rows, _MOST_DECODED * about.num_rows // max(longest, 1)), 1)
        yield from parquet.iter_batches(rows, [group], columns, False)


def _repeated_bytes(file: pa.NativeFile, chunk: pq.ColumnChunkMetaData, small: int) -> int:
    """Return the most that a column's repeated values can decode to.

    No such value is longer than the dictionary page. pyarrow does not tell that page's size, so it
    is taken from the page's Thrift header, unless the whole column is `small`.
    """
    size = chunk.total_uncompressed_size
    if not chunk.has_dictionary_page:
        # This encoding repeats the start of the value before. It shows in how well it compresses.
        may_repeat = (
            "DELTA_BYTE_ARRAY" in chunk.encodings and size > 20 * chunk.total_compressed_size
        )
        return size * chunk.num_values * may_repeat
    if size > small:
        size = 0
        # Three bytes give the page's type and begin the size, a varint that is stored doubled.
        for place, byte in enumerate(file.read_at(5, chunk.dictionary_page_offset + 3)):
            size |= (byte & 0x7F) << 7 * place >> 1
            if byte < 0x80:
                break
    return size * chunk.num_values


def _arrow(file: pa.NativeFile, part: Part, fields: Fields) -> Iterator[pa.RecordBatch]:
    def reader(**options: Any) -> Any:
        file.seek(0)
        opener = pa.ipc.open_file if is_file else pa.ipc.open_stream
        return opener(file, options=pa.ipc.IpcReadOptions(use_threads=False, **options))

    is_file = file.read(6) == b"ARROW1"
    if not is_file:  # pyarrow takes a stream that is cut between batches for a whole one
        file.seek(max(file.size() - len(_END_OF_STREAM), 0))
        if file.read() != _END_OF_STREAM:
            raise OSError("its end-of-stream marker is missing")
    schema = reader().schema
    tops = {path[0] for path in _columns(schema, fields, part.source.name)}
    batches = reader(included_fields=sorted(map(schema.get_field_index, tops)))
    for batch in map(batches.get_batch, range(batches.num_record_batches)) if is_file else batches:
        batch.validate()
        yield batch


def _columns(schema: pa.Schema, fields: Fields, file: str) -> list[tuple[str, ...]]:
    """Return the path of each wanted field, as far as it runs through structs."""

    def path_of(name: str, members: Any) -> tuple[str, ...] | None:
        types = {member.name: member.type for member in members}
        first, _, rest = name.partition(".")
        if key := matching(name, types):
            return (key,)
        if not (key := matching(first, types)):
            return None
        if not pa.types.is_struct(types[key]):
            return (key,) if pa.types.is_nested(types[key]) else None
        inner = path_of(rest, types[key])
        return inner and (key, *inner)

    paths = {name: path_of(name, schema) for name in fields.among(schema.names)}
    for name, path in paths.items():
        if path is None:
            known = (leaf.name for member in schema for leaf in member.flatten())
            raise fields.refusal(file, name, known, "column")
        if schema.names.count(path[0]) > 1:
            raise TokenloomError(
                f'several columns are named "{path[0]}".', place=file, advice="Keep one."
            )
    return list(dict.fromkeys(filter(None, paths.values())))


def _batches(
    rows: pa.RecordBatch, size: int, fields: Fields, first_line: int
) -> Iterator[DocumentBatch]:
    batch = DocumentBatch()
    columns, too_large = None, size > MAX_RECORD_BYTES
    if not too_large:
        with contextlib.suppress(UnicodeDecodeError):
            columns = list(map(_values, rows.columns))
    if columns is not None:
        for line, values in enumerate(zip(*columns, strict=True), first_line):
            if fields.plain and type(values[0]) is str:
                batch.add(values[0], line)
            else:
                fields.add(batch, dict(zip(rows.schema.names, values, strict=True)), line)
    elif len(rows) > 1:  # find out which row is at fault
        for at in range(len(rows)):
            row = rows.slice(at, 1)
            yield from _batches(row, _decoded_bytes(*row.columns), fields, first_line + at)
    elif too_large:
        batch.drop_too_large(first_line)
    else:
        batch.drop(first_line, MALFORMED, "the text is not valid UTF-8")
    yield batch


def _values(column: pa.Array) -> list[Any]:
    if (wanted := _with_times_as_text(column.type)) != column.type:
        column = column.cast(wanted)
    return list(map(_decoded, column.to_pylist()))


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    """Make times strings, as Python's datetime lacks nanoseconds and some of Arrow's years."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_times_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        list_of = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return list_of(kind.value_field.with_type(_with_times_as_text(kind.value_type)))
    return pa.string() if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else kind


def _decoded(value: Any) -> Any:
    """Decode the bytes in a value, because older writers store text as plain binary."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeDecodeError):  # it may be an id
            return value.decode()
    elif isinstance(value, dict):
        return {key: _decoded(item) for key, item in value.items()}
    elif isinstance(value, list):
        return list(map(_decoded, value))
    return value
