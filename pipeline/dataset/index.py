"""The Parquet files in index/: where each document and each block of rows lies."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.dataset.storage import Storage

# One file per shard, sorted by hash and variant.
DOCUMENTS = pa.schema(
    [
        ("hash", pa.binary(16)),  # of the original's text, for its copies too
        ("source", pa.string()),
        ("line", pa.int64()),
        ("id", pa.string()),
        ("variant", pa.int32()),
        ("text_bytes", pa.int64()),
        ("rows", pa.list_(pa.int32())),  # per piece, its row in the shard
        ("segments", pa.list_(pa.int32())),  # and its place among that row's segments
    ]
)

# One file per commit.
BLOCKS = pa.schema(
    [("shard", pa.string()), ("offset", pa.int64()), ("size", pa.int64()), ("rows", pa.int32())]
)

# With --dedup near: sorted MinHash band keys, and the first document that had each.
BANDS = pa.schema([("key", pa.uint64()), ("source", pa.string()), ("line", pa.int64())])

BlockEntry = tuple[str, int, int, int]


def encode(table: pa.Table) -> memoryview:
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        compression="zstd",
        compression_level=1,
        use_dictionary=["source", "shard"],
        write_statistics=["hash"],
        write_page_checksum=True,
    )
    return memoryview(sink.getvalue())


def encode_blocks(blocks: Sequence[BlockEntry]) -> memoryview:
    rows = [dict(zip(BLOCKS.names, block, strict=True)) for block in blocks]
    return encode(pa.Table.from_pylist(rows, BLOCKS))


def read(storage: Storage, name: str, columns: list[str] | None = None) -> pa.Table:
    try:
        with storage.open(name) as file:
            parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
            return parquet.read(columns, use_threads=False)
    except FileNotFoundError:
        raise TokenloomError(f"{storage.path(name)} is missing.") from None
    except (pa.ArrowException, OSError) as error:
        raise TokenloomError(f"{storage.path(name)} is damaged: {error}") from None


def read_blocks(storage: Storage, name: str) -> list[Any]:
    return list(zip(*read(storage, name).to_pydict().values(), strict=True))
