"""One shard in memory with its index: reading its documents back, editing it, and writing it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.packing import Packed
from tokenloom.pipeline.dataset.schema import Manifest, Shard
from tokenloom.pipeline.dataset.tfrecord import (
    Row,
    decode_row,
    encode_row,
    encode_shard,
    examples_of,
)
from tokenloom.pipeline.dataset.verify import verified_examples
from tokenloom.pipeline.storage.base import Storage

_PLACES = ("rows", "segments")


@dataclass(frozen=True)
class Contents:
    examples: list[bytes]  # the serialised rows
    entries: pa.Table  # the index
    tokens: int  # without padding

    @classmethod
    def read(cls, storage: Storage, shard: Shard) -> Self:
        entries = index.read(storage, shard.index).combine_chunks()
        return cls(verified_examples(storage, shard), entries, shard.tokens)

    @classmethod
    def of(cls, packed: Packed, entries: pa.Table, schema: pa.Schema) -> Self:
        """`entries` has a row for each packed document, and every column but its places."""
        starts = packed.document_starts.astype(np.int32)
        for name, values in zip(_PLACES, (packed.piece_rows, packed.piece_segments), strict=True):
            entries = entries.append_column(name, pa.ListArray.from_arrays(starts, values))
        entries = entries.select(schema.names).cast(schema).combine_chunks()
        return cls(examples_of(packed), entries, int(packed.segment_lengths.sum()))

    def ids(self, manifest: Manifest, entries: pa.Table) -> list[NDArray[np.integer]]:
        """Return these documents' tokens as the tokenizer or the chat template gave them."""

        @cache
        def segments(number: int) -> list[tuple[int, NDArray[np.integer]]]:
            row, start, found = decode_row(self.examples[number], manifest.token_dtype), 0, []
            for previous, length in zip(row.segment_previous, row.segment_lengths, strict=True):
                found.append((previous, row.tokens[start : (start := start + length)]))
            return found

        documents = []
        for rows, places in zip(*(entries[name].to_pylist() for name in _PLACES), strict=True):
            pieces = [segments(row)[place] for row, place in zip(rows, places, strict=True)]
            ids = np.concatenate([tokens for _, tokens in pieces])
            documents.append(np.append(pieces[0][0], ids) if manifest.is_chat else ids[:-1])
        return documents

    def without(self, unwanted: NDArray[np.bool_], manifest: Manifest) -> Self:
        """Take some entries out. Only their rows change, and a row that is left empty goes."""
        rows, segments = (_flat(self.entries.filter(unwanted), name) for name in _PLACES)
        gone = defaultdict[int, set[int]](set)
        for number, segment in zip(rows.tolist(), segments.tolist(), strict=True):
            gone[number].add(segment)
        examples, tokens, emptied = list(self.examples), self.tokens, []
        for number, places in sorted(gone.items()):
            row = decode_row(examples[number], manifest.token_dtype)
            tokens -= sum(row.segment_lengths[place] for place in places)
            if len(places) == len(row.segment_lengths):
                examples[number] = b""
                emptied.append(number)
            else:
                examples[number] = encode_row(_row_without(row, places, manifest.end_of_text_id))
        taken, kept = np.sort(rows << 32 | segments), self.entries.filter(~unwanted)
        rows, segments = (_flat(kept, name) for name in _PLACES)
        segments -= np.searchsorted(taken, rows << 32 | segments) - np.searchsorted(
            taken, rows << 32
        )
        entries = _placed(kept, rows - np.searchsorted(emptied, rows), segments)
        return type(self)(list(filter(None, examples)), entries, tokens)

    def __add__(self, more: Self) -> Self:
        rows, segments = (_flat(more.entries, name) for name in _PLACES)
        moved = _placed(more.entries, rows + len(self.examples), segments)
        entries = pa.concat_tables([self.entries, moved])
        hashes = index.numbers_of(entries["hash"])
        entries = entries.take(np.lexsort((entries["variant"].to_numpy(), *hashes.T[::-1])))
        return type(self)(self.examples + more.examples, entries, self.tokens + more.tokens)

    def write(self, storage: Storage, split: str, stem: str) -> tuple[Shard, index.ShardBlocks]:
        data, blocks = encode_shard(self.examples)
        checksum, listing = xxh3_128_hexdigest(data), index.encode_sorted(self.entries)
        shard = Shard(
            path=f"{split}/{stem}-{checksum[:16]}.tfrecord",
            index=f"index/{stem}-{xxh3_128_hexdigest(listing)[:16]}.parquet",
            split=split,
            rows=len(self.examples),
            tokens=self.tokens,
            documents=len(self.entries),
            text_bytes=int(self.entries["text_bytes"].to_numpy().sum()),
            size=len(data),
            checksum=checksum,
            lowest_hash=self.entries["hash"][0].as_py().hex()[:16],
            highest_hash=self.entries["hash"][-1].as_py().hex()[:16],
        )
        storage.write(shard.path, data)
        storage.write(shard.index, listing)
        return shard, index.shard_blocks(shard.path, blocks)


def originals_of(entries: pa.Table) -> pa.Table:
    """Return the entries of an index that are not augmented copies."""
    return entries.filter(entries["variant"].to_numpy() == 0)


def _row_without(row: Row, places: set[int], padding: int) -> Row:
    kept = [at for at in range(len(row.segment_lengths)) if at not in places]
    owners = np.repeat(np.arange(len(row.segment_lengths)), row.segment_lengths)
    stays = np.flatnonzero(np.isin(owners, kept))

    def moved_up(values: NDArray[np.integer], fill: int) -> NDArray[np.integer]:
        return np.pad(values[stays], (0, len(values) - len(stays)), constant_values=fill)

    return Row(
        moved_up(row.tokens, padding),
        [row.segment_lengths[at] for at in kept],
        [row.segment_previous[at] for at in kept],
        None if row.weights is None else moved_up(row.weights, 0).astype(np.uint8),
    )


def _flat(entries: pa.Table, name: str) -> NDArray[np.int64]:
    return np.array(entries[name].combine_chunks().flatten(), np.int64)


def _placed(entries: pa.Table, *places: Sequence[int] | NDArray[np.integer]) -> pa.Table:
    """Give the entries' pieces these rows and segments."""
    offsets = np.asarray(entries["rows"].combine_chunks().offsets)
    for name, values in zip(_PLACES, places, strict=True):
        at, lists = entries.column_names.index(name), pa.array(values, pa.int32())
        column = pa.ListArray.from_arrays(offsets - offsets[0], lists)
        entries = entries.set_column(at, entries.field(at), column.cast(entries.field(at).type))
    return entries
