"""Drawing shards and documents from a dataset, and decoding them without reading all of it.

A shard holds a stretch of one commit's hashes, in their order. So its first documents are a fair
draw of that commit, and nothing here needs a random number.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tokenloom.pipeline.dataset import SPLITS, BlockTable, Dataset, Shard, index
from tokenloom.pipeline.dataset.contents import originals_of
from tokenloom.pipeline.dataset.dataset import RowBlock
from tokenloom.pipeline.dataset.tfrecord import DamagedRecord, decode_row, split_records

SAMPLE_BYTES = 2_000_000  # decoding this and telling its languages takes about three seconds
SAMPLE_DOCUMENTS = 10_000
HEAD_BYTES = 32_000  # of a longer document, a sample has only about this much
INDEX_ENTRIES = 2_000_000  # up to this many, sizes are exact
_SHARD_BYTES = 100_000_000  # the shards that a sample comes from hold about this much
_FEWEST_SHARDS, MOST_SHARDS, _MOST_REMOTE_SHARDS = 4, 1000, 100
_GOLDEN = 0.6180339887  # its multiples spread evenly between whole numbers


class Drawn(NamedTuple):
    shard: Shard
    weight: float  # how many shards like it it stands for


@dataclass(frozen=True)
class Document:
    source: str
    line: int
    size: int  # in bytes, of the whole document
    text: str  # all of it, or its start
    tokens: int  # of that text
    is_cut: bool
    is_altered: bool  # whether an original decodes to other text than was encoded
    weight: float = 1.0  # how many documents of the dataset it stands for

    @property
    def mass(self) -> float:
        """How many bytes of the dataset it stands for."""
        return self.weight * self.size


class _Segment(NamedTuple):
    previous: int  # the token before it
    tokens: NDArray[np.integer]


class Reader:
    """Reads the parts of one dataset that a report looks at."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._shards = dataset.shards()

    @cached_property
    def indexed(self) -> list[Drawn]:
        """The shards whose indexes are read. They are all, unless that would take long."""
        entries = sum(shard.documents for shard in self._shards)
        return self._draw(len(self._shards) * INDEX_ENTRIES // max(entries, 1))

    @property
    def is_all_indexed(self) -> bool:
        return len(self.indexed) == len(self._shards)

    @cached_property
    def decoded(self) -> list[Drawn]:
        """The shards that text is taken from."""
        stored = sum(shard.size for shard in self._shards)
        if stored <= _SHARD_BYTES:
            return self._draw(len(self._shards))
        # Large shards are drawn more often, so they count for more in the usual size.
        usual = sum(shard.size**2 for shard in self._shards) // stored
        return self._draw(_SHARD_BYTES // usual)

    def _draw(self, count: int) -> list[Drawn]:
        most = _MOST_REMOTE_SHARDS if self.dataset.storage.is_remote else MOST_SHARDS
        return _drawn(self._shards, min(max(count, _FEWEST_SHARDS), most))

    def entries(self, shard: Shard) -> pa.Table:
        return index.read(self.dataset.storage, shard.index)

    def originals(self, shards: Sequence[Drawn]) -> Iterator[tuple[Drawn, pa.Table]]:
        """Yield each shard's index without its augmented copies."""
        step = 8  # a bucket answers these requests side by side
        for start in range(0, len(shards), step):
            some = shards[start : start + step]
            tables = self.dataset.storage.each(self.entries, [drawn.shard for drawn in some])
            for drawn, table in zip(some, tables, strict=True):
                yield drawn, originals_of(table)

    def sample(self, sizes: NDArray[np.int64], weights: NDArray[np.float64]) -> list[Document]:
        """Draw original documents, given the sizes that `indexed` has and what each stands for."""
        head = None if sizes @ weights <= SAMPLE_BYTES else HEAD_BYTES
        heads = float(np.minimum(sizes, head or SAMPLE_BYTES) @ weights)
        share = min(
            SAMPLE_BYTES / max(heads, 1), SAMPLE_DOCUMENTS / max(float(weights.sum()), 1), 1
        )
        documents, owed = [], 0.5
        for (shard, weight), entries in self.originals(self.decoded):
            owed += len(entries) * min(share * weight, 1)  # a fraction goes on to the next shard
            count, owed = int(owed), owed % 1
            chosen = entries.slice(0, count).to_pylist()
            documents += self.decode(shard, chosen, head, max(1 / share, weight))
        return documents

    def decode(
        self,
        shard: Shard,
        entries: Sequence[dict[str, Any]],
        head: int | None = HEAD_BYTES,
        weight: float = 1.0,
    ) -> list[Document]:
        """Decode entries of a shard's index, each up to about `head` bytes."""
        places = []
        for entry in entries:
            pieces = list(zip(entry["rows"], entry["segments"], strict=True))
            wanted = -(-len(pieces) * head // max(entry["text_bytes"], 1)) if head else None
            places.append(pieces[:wanted])
        segments = self._segments(shard, [place for pieces in places for place in pieces])
        documents = []
        for entry, pieces in zip(entries, places, strict=True):
            ids = np.concatenate([segments[place].tokens for place in pieces])
            if self.dataset.is_chat:  # a conversation's first token is only an input
                ids = np.append(segments[pieces[0]].previous, ids)
            is_cut = len(pieces) < len(entry["rows"])
            is_whole = not is_cut and not self.dataset.is_chat  # a template has rendered that
            ids = ids[:-1] if is_whole else ids  # without end-of-text
            text = self.dataset.tokenizer.decode(ids)
            text = text.rstrip("\ufffd") if is_cut else text  # a cut may fall within a character
            is_altered = is_whole and xxh3_128_digest(text.encode()) != entry["hash"]
            about = entry["source"], entry["line"], entry["text_bytes"]
            documents.append(Document(*about, text, len(ids), is_cut, is_altered, weight))
        return documents

    def _segments(
        self, shard: Shard, places: Sequence[tuple[int, int]]
    ) -> dict[tuple[int, int], _Segment]:
        """Return the tokens at each row and segment. Only the blocks that hold one are read."""
        blocks, storage = self._blocks(shard), self.dataset.storage
        starts = np.cumsum([0, *(block.rows for block in blocks)])
        wanted = defaultdict[int, list[tuple[int, int]]](list)
        for place in places:
            wanted[int(np.searchsorted(starts, place[0], "right")) - 1].append(place)

        def of_block(at: int) -> dict[tuple[int, int], _Segment]:
            span = range(blocks[at].offset, blocks[at].offset + blocks[at].size)
            try:
                examples = list(split_records(storage.read(shard.path, span)))
            except FileNotFoundError:
                raise index.damage(storage, shard.path, "is missing.") from None
            except DamagedRecord:
                examples = []
            if len(examples) != blocks[at].rows:
                cause = f"is damaged in the block at byte {span.start:,}."
                raise index.damage(storage, shard.path, cause)
            found = {}
            for number, segment in wanted[at]:
                row = decode_row(examples[number - starts[at]], self.dataset.manifest.token_dtype)
                start = sum(row.segment_lengths[:segment])
                tokens = row.tokens[start:][: row.segment_lengths[segment]].copy()
                found[number, segment] = _Segment(row.segment_previous[segment], tokens)
            return found

        return {k: v for found in storage.each(of_block, list(wanted)) for k, v in found.items()}

    def _blocks(self, shard: Shard) -> list[RowBlock]:
        table = self._block_tables[shard.split]
        number = table.paths.index(self.dataset.storage.path(shard.path))
        return [table[int(at)] for at in np.flatnonzero(table.shards == number)]

    @cached_property
    def _block_tables(self) -> dict[str, BlockTable]:
        return {split: self.dataset.blocks(split) for split in SPLITS}


def typical(documents: Sequence[Document], count: int) -> list[Document]:
    """Pick documents by their share of the text, and then the first of the others.

    Half are picked each way, so that neither long documents nor short ones crowd out the rest.
    """
    ends = np.cumsum([document.mass for document in documents])
    half = (count + 1) // 2
    places = np.searchsorted(ends, (np.arange(half) + 0.5) * ends[-1] / half).tolist()
    distinct = dict.fromkeys([*places, *range(min(count, len(documents)))])
    return [documents[place] for place in list(distinct)[:count]]


def _drawn(shards: Sequence[Shard], count: int) -> list[Drawn]:
    """Draw the shards under `count` bytes spread over the text, or all if they are no more."""
    if len(shards) <= count:
        return [Drawn(shard, 1.0) for shard in shards]
    sizes = np.array([shard.text_bytes for shard in shards])
    step = sizes.sum() / count
    # With even steps alone, commits that alternate between two inputs could show only one.
    points = (np.arange(count) + np.arange(1, count + 1) * _GOLDEN % 1) * step
    places, hits = np.unique(np.searchsorted(sizes.cumsum(), points), return_counts=True)
    return [Drawn(shards[at], n * step / sizes[at]) for at, n in zip(places, hits, strict=True)]
