"""The Parquet files in index/: where each document and each block of rows lies.

A commit's block index has the `shard`, `offset`, `size` and `rows` of every 128 rows, so that a
reader can start at any block. With `--dedup near`, a commit also lists files of sorted MinHash band
keys (`key`, `source`, `line`), against which later commits match.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.storage.base import Storage

# Each shard has one file of its documents, sorted by hash and variant.
DOCUMENTS = pa.schema(
    [
        ("hash", pa.binary(16)),  # of the text; an augmented copy has that of its original
        ("source", pa.string()),
        ("line", pa.int64()),
        ("id", pa.string()),
        ("variant", pa.int32()),
        ("text_bytes", pa.int64()),
        ("rows", pa.list_(pa.int32())),  # the row of the shard in which each piece lies
        ("segments", pa.list_(pa.int32())),  # each piece's place among that row's segments
    ]
)

# With --augment ngram, that file has this column too. It tells which copies the model wrote.
SAMPLED = "sampled"

# With --chat, it has these two. They measure the part of a conversation that counts in the loss.
REPLIES = pa.schema([("reply_tokens", pa.int64()), ("reply_bytes", pa.int64())])

# Each commit has one file of the blocks of its shards.
BLOCKS = pa.schema(
    [("shard", pa.string()), ("offset", pa.int64()), ("size", pa.int64()), ("rows", pa.int32())]
)

# With --dedup near, these files hold sorted MinHash band keys and the first document that had each.
BANDS = pa.schema([("key", pa.uint64()), ("source", pa.string()), ("line", pa.int64())])

# A merged run of the dedup index keeps these columns of DOCUMENTS.
HASHES = pa.schema([DOCUMENTS.field(name) for name in ("hash", "source", "line")])

GROUP_ROWS = 4096  # the least that a lookup reads of a sorted file
_FIRST_KEYS = b"first_keys"

# A shard's path, and the offset, size and rows of each of its blocks, packed into bytes. As Python
# numbers, those of a terabyte would take gigabytes in the process that commits.
ShardBlocks = tuple[str, bytes]
Keys = NDArray[np.uint64]


class Unreadable(TokenloomError):
    """A file that a commit names is missing or damaged."""


def damage(storage: Storage, name: str, cause: str) -> Unreadable:
    return Unreadable(
        f"{storage.path(name)} {cause}",
        advice="Restore it from a copy, or prepare the dataset again with --overwrite.",
    )


def encode(table: pa.Table, group_rows: int | None = None) -> memoryview:
    """Return a table as the bytes of a Parquet file."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=group_rows,
        compression="zstd",
        compression_level=1,
        use_dictionary=["source", "shard"],
        write_statistics=["hash"],
        write_page_checksum=True,
    )
    return memoryview(sink.getvalue())


def encode_sorted(table: pa.Table) -> memoryview:
    """Encode a table that is sorted by its first column, so that `read_ranges` can search it.

    The first keys of all row groups go into one string, which is read far faster than statistics.
    """
    firsts = numbers_of(table.column(0))[::GROUP_ROWS, 0].astype(">u8").tobytes().hex()
    return encode(table.replace_schema_metadata({_FIRST_KEYS: firsts}), GROUP_ROWS)


def shard_blocks(path: str, blocks: Sequence[Sequence[int]]) -> ShardBlocks:
    return path, np.array(blocks, "<i8").tobytes()


def blocks_by_shard(table: pa.Table, paths: Container[str]) -> dict[str, ShardBlocks]:
    """Take these shards' blocks from a table of `BLOCKS`."""
    found = defaultdict(list)
    for path, *block in zip(*table.to_pydict().values(), strict=True):
        if path in paths:
            found[path].append(block)
    return {path: shard_blocks(path, blocks) for path, blocks in found.items()}


def encode_blocks(shards: Sequence[ShardBlocks]) -> memoryview:
    numbers = np.frombuffer(b"".join(blocks for _, blocks in shards), "<i8").reshape(-1, 3)
    paths = [path for path, blocks in shards for _ in range(len(blocks) // numbers.strides[0])]
    return encode(pa.table([paths, *numbers.T], schema=BLOCKS))


def numbers_of(column: pa.ChunkedArray) -> Keys:
    """Return hashes as [count, 2] numbers, or band keys as [count, 1]. Column 0 holds the keys."""
    if column.type == pa.uint64():
        return column.to_numpy()[:, None]
    halves = [
        np.frombuffer(chunk.buffers()[1], ">u8", 2 * len(chunk), 16 * chunk.offset)
        for chunk in column.chunks
        if len(chunk)
    ]
    return np.concatenate([np.empty(0, np.uint64), *halves], dtype=np.uint64).reshape(-1, 2)


def is_among(hashes: pa.ChunkedArray, wanted: Collection[bytes]) -> NDArray[np.bool_]:
    whole = np.ascontiguousarray(numbers_of(hashes), ">u8").view("S16")[:, 0]
    return np.isin(whole, np.array(list(wanted), "S16"))


def read(storage: Storage, name: str) -> pa.Table:
    """Read a Parquet file without holding all its bytes at once. Raises `Unreadable`."""
    with _naming_damage(storage, name), storage.open(name) as file:
        return _parquet(file).read(use_threads=False)


def read_whole(storage: Storage, name: str) -> pa.Table:
    """Read a Parquet file in one request. Raises `Unreadable`."""
    with _naming_damage(storage, name):
        return _parquet(pa.BufferReader(storage.read(name))).read(use_threads=False)


def read_ranges(
    storage: Storage, name: str, schema: pa.Schema, lows: Keys, highs: Keys
) -> pa.Table:
    """Return the rows whose key lies in one of some sorted, disjoint, inclusive ranges.

    It reads the keys of those row groups that may hold one, and the other columns of those that do.
    """
    with _naming_damage(storage, name), storage.open(name) as file:
        parquet = _parquet(file)
        firsts = np.frombuffer(
            bytes.fromhex(parquet.metadata.metadata[_FIRST_KEYS].decode()), ">u8"
        )
        starts = np.maximum(np.searchsorted(firsts, lows) - 1, 0)
        groups = np.unique(_spread(starts, np.searchsorted(firsts, highs, "right")))
        if len(groups) == 0:
            return schema.empty_table()
        found = parquet.read_row_groups(groups.tolist(), schema.names[:1], use_threads=False)
        keys = np.ascontiguousarray(numbers_of(found.column(0))[:, 0])
        rows = _spread(np.searchsorted(keys, lows), np.searchsorted(keys, highs, "right"))
        if len(rows) == 0:
            return schema.empty_table()
        hit, places = np.unique(rows // GROUP_ROWS, return_inverse=True)
        table = parquet.read_row_groups(groups[hit].tolist(), schema.names, use_threads=False)
        return table.take(places * GROUP_ROWS + rows % GROUP_ROWS).cast(schema)


def _spread(starts: NDArray[np.intp], stops: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return all the numbers in some half-open ranges, one range after another."""
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)


def _parquet(file: Any) -> pq.ParquetFile:
    return pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)


@contextlib.contextmanager
def _naming_damage(storage: Storage, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise damage(storage, name, "is missing.") from None
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
        raise damage(storage, name, f"is damaged: {error}") from None
