"""Accounting: the tally of what a job read, kept and wrote, and a reject for each drop."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import orjson
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from tokenloom.pipeline.dataset import Manifest, Shard
from tokenloom.pipeline.dataset.index import ShardBlocks
from tokenloom.pipeline.dataset.schema import BandRun, Position
from tokenloom.pipeline.job import Job

# The key under which tallies pass through a shuffle.
TALLIES = -1


@dataclass
class Tally:
    """What the stages have counted and written. It is data, since some runners lack metrics."""

    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    repairs: Counter[str] = field(default_factory=Counter)
    copies: Counter[str] = field(default_factory=Counter)
    fit: Counter[str] = field(default_factory=Counter)  # How well the tokenizer suits the text.
    shards: list[Shard] = field(default_factory=list)
    blocks: list[ShardBlocks] = field(default_factory=list)
    bands: list[BandRun] = field(default_factory=list)
    rejects: list[str] = field(default_factory=list)
    inputs: list[tuple[str, Position]] = field(default_factory=list)
    # Only a first commit has an entry here: the manifest, and the files that go with it, by their
    # names in the dataset and then as scratch files.
    frozen: list[tuple[Manifest, dict[str, str]]] = field(default_factory=list)

    @classmethod
    def merged(cls, tallies: Iterable[Self]) -> Self:
        total = cls()
        for tally in tallies:
            for name in vars(tally):
                value = getattr(total, name)
                value += getattr(tally, name)
                setattr(total, name, value)
        return total


DUPLICATE, AUGMENTER_FAILED = "duplicate", "augmenter_failed"

REJECTS = pa.schema(
    [
        ("source", pa.dictionary(pa.int32(), pa.string())),
        ("line", pa.int64()),
        ("reason", pa.string()),
        ("detail", pa.string()),
        ("first_source", pa.dictionary(pa.int32(), pa.string())),
        ("first_line", pa.int64()),
    ]
)

# A row of REJECTS. The last two fields name the document that this one repeats, or are "" and 0.
# It is a plain tuple, because a corpus can have millions of duplicates.
Reject = tuple[str, int, str, str, str, int]


def write_rejects(job: Job, rejects: Iterable[Reject]) -> list[str]:
    """Write a line of JSON for each to rejects/. Returns the file's name, if there were any."""
    data = bytearray()
    for source, line, reason, detail, first_source, first_line in rejects:
        entry: dict[str, object] = {"source": source, "line": line, "reason": reason}
        if detail:
            entry["detail"] = detail
        if first_source:
            entry["duplicate_of"] = {"source": first_source, "line": first_line}
        data += orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)
    if not data:
        return []
    name = f"rejects/{job.number}-{xxh3_64_hexdigest(data)}.jsonl"
    job.storage.write(name, memoryview(data))
    return [name]
