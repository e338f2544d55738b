"""The log of commits, and the snapshots that make it quick to open.

In memory the commits are one Arrow table, so that 100,000 of them are summed without an object for
each. A snapshot stores many rows of that table in one file, so that opening a dataset reads dozens
of files and not all. Any writer may write a snapshot, and a reader can do without any of them.

`snapshots/FIRST-LAST.parquet` covers 16, 256 or 4,096 commits, and has a row for each: its fields,
its file's digest and its block index. The digest of its last commit ties it to its log. Opening
lists `snapshots/` alone, and reads a few dozen snapshots and at most 15 commits. Looking for a new
commit is one request. A snapshot is deleted once a wider one is written. A reader that finds one
gone or damaged takes the wider one or the commits, and a later commit writes it again.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, fields
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import TokenloomError, check_format
from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.schema import (
    REVISION_FORMAT,
    BandRun,
    Commit,
    Position,
    Shard,
    commit_name,
)
from tokenloom.pipeline.storage.base import Storage

T = TypeVar("T")
Ranges = list[list[int]]  # of commits, each from a first to a last

_AT_ONCE = 256  # how many commits are held as Python objects at a time
_MOST_CHUNKS = 64  # a table's small chunks are joined when it has more of them
_FULL_CHUNK = 4096  # a chunk with this many commits is not small

SNAPSHOTS = "snapshots"
# The numbers of commits that a snapshot can hold. With three sizes a commit is copied three times,
# and no commit has to wait for a larger file to be written than one of the first size.
SNAPSHOT_SIZES = (4096, 256, 16)

_SNAPSHOT_NAME = re.compile(rf"{SNAPSHOTS}/(\d+)-(\d+)\.parquet")
_LISTINGS = 3  # how often a reader starts over because a writer replaces the snapshots meanwhile
_LOOK_AHEAD = 8  # how many commits past the end of the log are looked for


def _struct(record: type) -> pa.DataType:
    return pa.struct(
        [(f.name, pa.int64() if f.type is int else pa.string()) for f in fields(record)]
    )


_COUNTS = pa.map_(pa.string(), pa.int64())

# The columns are the fields of `Commit`, and two more.
SCHEMA = pa.schema(
    [
        ("number", pa.int64()),
        ("shards", pa.list_(_struct(Shard))),
        ("blocks", pa.string()),
        ("rejects", pa.list_(pa.string())),
        ("inputs", pa.map_(pa.string(), _struct(Position))),
        ("documents_read", pa.int64()),
        ("documents_kept", pa.int64()),
        ("dropped", _COUNTS),
        ("repairs", _COUNTS),
        ("copies", _COUNTS),
        ("bands", pa.list_(_struct(BandRun))),
        ("format", pa.int64()),
        ("digest", pa.string()),  # of the commit's file
        ("block_index", pa.list_(pa.struct(index.BLOCKS))),  # what the file `blocks` holds
    ]
)


class History:
    """A sequence of commits in the order of their numbers, which may have gaps."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    @classmethod
    def joined(cls, parts: Iterable["History"]) -> Self:
        tables = [part.table for part in parts if len(part)]
        table = pa.concat_tables(tables) if tables else SCHEMA.empty_table()
        # A reader that follows the log adds a chunk per commit. Small chunks are joined now and
        # then, and full ones are not copied again.
        sizes = list(map(len, table["number"].chunks))
        full = list(takewhile(lambda size: size >= _FULL_CHUNK, sizes))
        if len(sizes) - len(full) > _MOST_CHUNKS:
            table = pa.concat_tables([table[: sum(full)], table[sum(full) :].combine_chunks()])
        return cls(table)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, at: int) -> Commit:
        return next(iter(History(self.table.slice(range(len(self))[at], 1))))

    def __iter__(self) -> Iterator[Commit]:
        for batch in self.table.drop_columns(["digest", "block_index"]).to_batches(_AT_ONCE):
            yield from map(Commit.from_json, batch.to_pylist())

    @cached_property
    def numbers(self) -> NDArray[np.int64]:
        return self.table["number"].to_numpy()

    def between(self, first: int, last: int) -> Self:
        """Return the commits with numbers from `first` to `last`, both included."""
        start, stop = np.searchsorted(self.numbers, [first, last + 1]).tolist()
        return type(self)(self.table.slice(start, max(stop - start, 0)))

    def digest(self, number: int) -> str:
        """Return the digest of a commit's file, which tells this log from any other."""
        return str(self.table["digest"][int(np.searchsorted(self.numbers, number))].as_py())

    def entries(self, column: str) -> pa.ChunkedArray:
        """Return the items of a column's lists or maps, one commit's after another's."""
        kind = SCHEMA.field(column).type.field(0)
        chunks = [chunk.view(pa.list_(kind)).flatten() for chunk in self.table[column].chunks]
        return pa.chunked_array(chunks, kind.type)

    def records(self, column: str) -> pa.Table:
        """Return the `entries` as a table. That of a map has the columns `key` and `value`."""
        entries = self.entries(column)
        return pa.table(entries.flatten(), [field.name for field in entries.type]).flatten()

    def total(self, column: str) -> dict[str, int]:
        """Sum a column of counts by name over all the commits."""
        total = Counter[str]()
        for name, count in rows_of(self.records(column)):
            total[name] += count
        return dict(sorted((+total).items()))

    def positions(self) -> dict[str, Position]:
        """Return how far each input was read, according to the last commit that names it."""
        newest = {row[0]: row for row in rows_of(self.records("inputs"))}
        return {name: Position(*row[1:]) for name, row in newest.items()}

    def files(self) -> set[str]:
        """Return the names of all the files that the commits refer to."""
        shards, bands = self.records("shards"), self.records("bands")
        columns = shards["path"], shards["index"], bands["path"], self.table["blocks"]
        return {name for names in (*columns, self.entries("rejects")) for name in values_of(names)}


class Snapshot(NamedTuple):
    """The file that holds the commits from `first` to `last`."""

    first: int
    last: int

    @property
    def name(self) -> str:
        return f"{SNAPSHOTS}/{self.first}-{self.last}.parquet"


def ranges(commits: Collection[int] | NDArray[np.int64]) -> list[list[int]]:
    """Group commits' numbers into inclusive [first, last] ranges. An array must be sorted."""
    numbers = commits if isinstance(commits, np.ndarray) else np.array(sorted(commits), np.int64)
    stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [[int(stretch[0]), int(stretch[-1])] for stretch in stretches if len(stretch)]


def spelled(commits: Iterable[Iterable[int]]) -> str:
    """Write ranges of commits for people to read, as in "1-4, 7"."""
    return ", ".join(f"{a}-{b}" if a < b else str(a) for a, b in commits) or "none"


def values_of(column: pa.ChunkedArray) -> list[Any]:
    """Return a column as a list, several times as fast as `to_pylist` does."""
    return [value for chunk in column.chunks for value in chunk.to_numpy(False).tolist()]


def rows_of(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    return zip(*map(values_of, table.columns), strict=True)


def read_commits(storage: Storage, first: int, last: int | None = None) -> History:
    """Read commits from their own files.

    Without `last`, this reads to the end of the log, which costs one more request if it is near.
    """
    parts: list[History] = []
    number = first
    while last is None or number <= last:
        count = max(number - first, 1) if last is None else last + 1 - number
        wanted = range(number, number + min(count, _AT_ONCE))
        rows = list(takewhile(bool, storage.each(partial(_row, storage), wanted)))
        number += len(rows)
        if rows:
            parts.append(History(table_of(rows)))
        if number in wanted:
            if last is not None:
                raise missing_commit(storage, number)
            break
    return History.joined(parts)


def digest_of_commit(storage: Storage, number: int) -> str | None:
    """Return the digest of the commit that is stored now, or None if there is none."""
    try:
        return xxh3_64_hexdigest(storage.read(commit_name(number)))
    except FileNotFoundError:
        return None


def missing_commit(storage: Storage, number: int) -> TokenloomError:
    return index.damage(storage, commit_name(number), "is missing.")


def parse_json(
    storage: Storage,
    name: str,
    data: bytes,
    build: Callable[[dict[str, Any]], T],
    newest: int = REVISION_FORMAT,
) -> T:
    """Build a record from a manifest or a commit, and refuse a later format or a damaged file."""
    try:
        fields = orjson.loads(data)
        check_format(storage.path(name), fields["format"], newest)
        if fields["format"] < 1:
            raise ValueError(f"there is no format {fields['format']}")
        return build(fields)
    except KeyError as error:
        raise index.damage(storage, name, f"is damaged: it has no field {error}.") from None
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise index.damage(storage, name, f"is damaged: {error}.") from None


def load_log(storage: Storage, version: int | None) -> tuple[History, list[str]]:
    """Return the commits up to `version` or the newest, and the names of unsound snapshots."""
    for _ in range(_LISTINGS):
        snapshots = _widest(
            snapshot
            for snapshot in list_snapshots(storage)
            if version is None or snapshot.first <= version
        )
        found = dict(
            zip(snapshots, storage.each(partial(_read_snapshot, storage), snapshots), strict=True)
        )
        unsound = [snapshot.name for snapshot, part in found.items() if part is None]
        if all(map(storage.exists, unsound)):  # otherwise a writer has just replaced one
            break
    parts, number = [], 1
    for snapshot, part in found.items():
        if part is not None:
            parts += [read_commits(storage, number, snapshot.first - 1), part]
            number = snapshot.last + 1
    history = History.joined([*parts, read_commits(storage, number, version)])
    if version is not None:
        return history.between(1, version), unsound
    # A lost commit must not pass for the end of the log.
    later = (commit_name(len(history) + 2 + n) for n in range(_LOOK_AHEAD))
    if any(storage.each(storage.exists, later)) and not storage.exists(
        commit_name(len(history) + 1)
    ):
        raise missing_commit(storage, len(history) + 1)
    return history, unsound


def update_snapshots(storage: Storage, history: History, unsound: Collection[str] = ()) -> None:
    """Write the snapshots that the whole log should have, and then delete those they supersede."""
    present, wanted = list_snapshots(storage), _snapshots_for(len(history))
    for snapshot in wanted:
        if snapshot not in present or snapshot.name in unsound:
            table = history.between(*snapshot).table.combine_chunks()
            storage.write(snapshot.name, index.encode(table.replace_schema_metadata(_stamp(table))))
    storage.each(
        storage.delete, [s.name for s in present if s not in wanted and s.last <= len(history)]
    )


def verify_snapshots(storage: Storage, history: History) -> None:
    """Compare each snapshot with `history`, the whole log as read from the commits' files."""
    for snapshot in list_snapshots(storage):
        if snapshot.last > len(history):
            continue
        found, own = _snapshot_as_stored(storage, snapshot), history.between(*snapshot)
        if found is not None:
            # A snapshot has checksums. If it knows most of the files, the others have changed.
            changed = [n for n in own.numbers.tolist() if found.digest(n) != own.digest(n)]
            if 0 < 2 * len(changed) <= len(own):
                cause = f"is damaged: it has changed since {snapshot.name} was made from it."
                raise index.damage(storage, commit_name(changed[0]), cause)
        if not (found and found.table.equals(own.table)) and storage.exists(snapshot.name):
            raise derived_damage(storage, snapshot.name)


def derived_damage(storage: Storage, name: str) -> TokenloomError:
    return TokenloomError(
        f"{storage.path(name)} is damaged.",
        advice="Delete it. It is derived from the commits, so nothing is lost.",
    )


def list_snapshots(storage: Storage) -> list[Snapshot]:
    matches = filter(None, map(_SNAPSHOT_NAME.fullmatch, storage.names(SNAPSHOTS)))
    return [Snapshot(int(match[1]), int(match[2])) for match in matches]


def table_of(rows: list[Any]) -> pa.Table:
    """Make a table of commits. The blocks bypass `from_pylist`, which takes each one apart."""
    blocks = [row.pop("block_index") for row in rows]
    starts = np.cumsum([0, *map(len, blocks)], dtype=np.int32)
    field = SCHEMA.field("block_index")
    column = pa.ListArray.from_arrays(starts, pa.concat_arrays(blocks), field.type)
    return pa.Table.from_pylist(rows, SCHEMA).set_column(
        SCHEMA.names.index(field.name), field, column
    )


def _row(storage: Storage, number: int) -> dict[str, Any] | None:
    """Read a commit and the index of its blocks as one row of `SCHEMA`, if the commit exists."""

    def checked(fields: dict[str, Any]) -> dict[str, Any]:
        if fields["format"] == REVISION_FORMAT:
            del fields["revision"]  # see revisions.py
        commit = Commit.from_json(fields)
        commit.check()
        row = asdict(commit)
        pa.Table.from_pylist([row], SCHEMA)  # raises if a field has the wrong type
        if row["number"] != number:
            raise ValueError(f"it holds commit {row['number']}")
        return row

    try:
        data = storage.read(commit_name(number))
    except FileNotFoundError:
        return None
    row = parse_json(storage, commit_name(number), data, checked)
    blocks = index.read_whole(storage, row["blocks"]).to_struct_array().combine_chunks()
    for name in ("rows", "size"):
        if np.asarray(blocks.field(name)).sum() != sum(shard[name] for shard in row["shards"]):
            cause = f"is damaged: it disagrees with {row['blocks']} on the shards' {name}."
            raise index.damage(storage, commit_name(number), cause)
    return row | {"digest": xxh3_64_hexdigest(data), "block_index": blocks}


def _stamp(table: pa.Table) -> dict[bytes, bytes]:
    """A snapshot has its newest commit's format, so a release that lacks that reads the commits."""
    return {b"format": b"%d" % table["format"].to_numpy().max()}


def _snapshots_for(version: int) -> list[Snapshot]:
    """Return the snapshots that a log of this length should have."""
    snapshots, done = [], 0
    for size in SNAPSHOT_SIZES:
        while done + size <= version:
            snapshots.append(Snapshot(done + 1, done + size))
            done += size
    return snapshots


def _widest(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    """Choose snapshots that do not overlap, the widest of those that start at one commit."""
    chosen: list[Snapshot] = []
    for snapshot in sorted(snapshots, key=lambda snapshot: (snapshot.first, -snapshot.last)):
        if snapshot.first > (chosen[-1].last if chosen else 0):
            chosen.append(snapshot)
    return chosen


def _read_snapshot(storage: Storage, snapshot: Snapshot) -> History | None:
    """Return None if the snapshot is gone, damaged, of another format, or from another log."""
    part = _snapshot_as_stored(storage, snapshot)
    is_ours = part and part.digest(snapshot.last) == digest_of_commit(storage, snapshot.last)
    return part if is_ours else None


def _snapshot_as_stored(storage: Storage, snapshot: Snapshot) -> History | None:
    try:
        table = index.read_whole(storage, snapshot.name)
        if table.schema.metadata != _stamp(table):
            return None
        part = History(table.cast(SCHEMA))
    except (index.Unreadable, ValueError, TypeError, KeyError):
        return None
    return part if part.numbers.tolist() == list(range(snapshot.first, snapshot.last + 1)) else None
