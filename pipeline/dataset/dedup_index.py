"""The index of content hashes and MinHash band keys that new documents are deduplicated against.

It consists of sorted runs, as a log-structured merge tree does. A commit's own runs are its shards'
indexes and its band files. The runs of neighbouring commits are merged into dedup/, so that a job
opens a few files however many commits there are. Merged runs are derived: a lookup finds the same
documents with or without them.

`dedup/v1-KIND-FIRST-LAST-DIGEST-NofM.parquet` holds sorted `hashes` or `bands`, each with its
document's source and line. DIGEST is that of its last commit. It covers 8 or more neighbouring
runs, once none is over a quarter of their sum, and is deleted once a wider one is written. Where
one is missing or damaged, the commits' own files are read, and a later commit writes it again.

A merge holds about a million rows in memory and takes at most 33 million, so larger commits keep
their own indexes as their runs. Runs and indexes have row groups of 4,096. A lookup reads the keys
of the groups that its own keys fall in, and the rest of a group only on a match.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.pipeline.dataset import index, revisions
from tokenloom.pipeline.dataset.commits import History, derived_damage, rows_of
from tokenloom.pipeline.dataset.index import Keys
from tokenloom.pipeline.dataset.schema import FORMAT
from tokenloom.pipeline.storage.base import Storage

Kind = Literal["hashes", "bands"]

KINDS: dict[str, tuple[Kind, ...]] = {"off": (), "exact": ("hashes",), "near": ("hashes", "bands")}
FOLDER = "dedup"
FAN_IN = 8  # the least number of runs that a merge takes
PART_ROWS = 1 << 20  # about how many rows a merge holds in memory

_GROWTH = 4  # a merged run is this many times its largest source or more, so rows seldom move
_LARGEST = 1 << 25  # the most rows in a run, since a merge is serial and holds up the next commit
_BANDS_PER_DOCUMENT = 14
_SCHEMAS = {"hashes": index.HASHES, "bands": index.BANDS}
_NAME = re.compile(rf"{FOLDER}/v(\d+)-(hashes|bands)-(\d+)-(\d+)-(\w+)-(\d+)of(\d+)\.parquet")


class RunFile(NamedTuple):
    """The part of a run from key `lowest` to `highest`. It covers commits `first` to `last`."""

    path: str
    lowest: int
    highest: int
    first: int
    last: int


class _SortedRun(NamedTuple):
    first: int
    last: int
    files: list[RunFile]


def files(storage: Storage, history: History, kind: Kind) -> list[RunFile]:
    """Return a few files that together hold the keys of the whole log."""
    return [file for run in _cover(listed(storage), history, kind) for file in run.files]


def find(storage: Storage, kind: Kind, among: Sequence[RunFile], keys: Keys) -> pa.Table:
    """Return the rows that have one of these keys. The key of a hash is its first half."""
    keys = np.sort(keys)  # `np.unique` takes many times as long
    keys = np.delete(keys, np.flatnonzero(keys[1:] == keys[:-1]))
    return _select(storage, kind, among, keys, keys)


def merge(storage: Storage, history: History, kind: Kind) -> None:
    """Merge the newest runs if there are enough of a size, and delete what is superseded."""
    names = listed(storage)
    runs = _cover(names, history, kind)
    documents = history.table["documents_kept"].to_numpy()
    rows = documents * (_BANDS_PER_DOCUMENT if kind == "bands" else 1) + 1
    count = total = largest = size = 0
    for taken, run in enumerate(reversed(runs), 1):
        weight = int(rows[run.first - 1 : run.last].sum())
        total, largest = total + weight, max(largest, weight)
        if total > _LARGEST:
            break
        if taken >= FAN_IN and largest * _GROWTH <= total:
            count, size = taken, total
    if count:
        runs[-count:] = [_merged(storage, history, kind, runs[-count:], -(-size // PART_ROWS))]
    used = {file.path for run in runs for file in run.files}
    ours = (m for m in map(_NAME.fullmatch, names) if m and m[2] == kind)
    storage.each(
        storage.delete, [m[0] for m in ours if int(m[4]) <= len(history) and m[0] not in used]
    )


def verify(storage: Storage, history: History) -> None:
    """Check each merged run that is in use against the commits' own runs."""
    for kind in ("hashes", "bands"):
        for file in files(storage, history, kind):
            if _NAME.fullmatch(file.path):
                own = _own_files(history.between(file.first, file.last), kind)
                expected = _sorted(storage, kind, own, file)
                try:
                    sound = index.read(storage, file.path).equals(expected)
                except index.Unreadable:
                    sound = not storage.exists(file.path)
                if not sound:
                    raise derived_damage(storage, file.path)


def listed(storage: Storage) -> list[str]:
    """Return the names of the files of all merged runs."""
    return list(filter(_NAME.fullmatch, storage.names(FOLDER)))


def _cover(names: list[str], history: History, kind: Kind) -> list[_SortedRun]:
    """Cover the log with runs: at each commit the longest whole merged run, or else its own."""
    longest: dict[int, _SortedRun] = {}
    present = set(names)
    for match in filter(None, map(_NAME.fullmatch, names)):
        first, last, part, parts = map(int, match.group(3, 4, 6, 7))
        if match[2] == kind and part == 1 and 0 < first <= last <= len(history):
            run = _planned(history, kind, first, last, parts)
            if present.issuperset(file.path for file in run.files):
                longest[first] = max(run, longest.get(first, run))
    runs, number = [], 1
    while number <= len(history):
        if number in longest:
            runs.append(longest[number])
        else:
            last = min((first - 1 for first in longest if first > number), default=len(history))
            own = defaultdict(list)
            for file in _own_files(history.between(number, last), kind):
                own[file.first].append(file)
            runs += [_SortedRun(n, n, own[n]) for n in range(number, last + 1)]
        number = runs[-1].last + 1
    return runs


def _own_files(history: History, kind: Kind) -> list[RunFile]:
    """Return the sorted files that the commits themselves wrote."""
    column, *names = (
        ("shards", "index", "lowest_hash", "highest_hash")
        if kind == "hashes"
        else ("bands", "path", "lowest_key", "highest_key")
    )
    counts = [n for chunk in history.table[column].chunks for n in np.diff(chunk.offsets)]
    numbers = np.repeat(history.numbers, counts).tolist()
    rows = zip(rows_of(history.records(column).select(names)), numbers, strict=True)
    return [RunFile(path, int(low, 16), int(high, 16), n, n) for (path, low, high), n in rows]


def _planned(history: History, kind: Kind, first: int, last: int, parts: int) -> _SortedRun:
    """Name the files of a merged run, which divide the range of keys evenly.

    The last commit's digest is in each name, so that no run of another log can pass for this one.
    """
    stem = f"{FOLDER}/v{FORMAT}-{kind}-{first}-{last}-{history.digest(last)}"
    cuts = [(n << 64) // parts for n in range(parts + 1)]
    planned = [
        RunFile(f"{stem}-{n + 1}of{parts}.parquet", cuts[n], cuts[n + 1] - 1, first, last)
        for n in range(parts)
    ]
    return _SortedRun(first, last, planned)


def _merged(
    storage: Storage, history: History, kind: Kind, runs: list[_SortedRun], parts: int
) -> _SortedRun:
    merged = _planned(history, kind, runs[0].first, runs[-1].last, parts)
    sources = [file for run in runs for file in run.files]
    for file in merged.files:
        storage.write(file.path, index.encode_sorted(_sorted(storage, kind, sources, file)))
    return merged


def _sorted(storage: Storage, kind: Kind, sources: list[RunFile], part: RunFile) -> pa.Table:
    """Return the rows that belong in `part`, sorted and with each hash or key once.

    Hashes repeat because an augmented copy has its original's hash, source and line.
    """
    bounds = (np.array([key], np.uint64) for key in (part.lowest, part.highest))
    table = _select(storage, kind, sources, *bounds)
    numbers = index.numbers_of(table.column(0))
    order = np.lexsort(numbers.T[::-1])
    distinct = np.ones(len(order), bool)
    distinct[1:] = np.diff(numbers[order], axis=0).any(axis=1)
    return table.take(order[distinct]).combine_chunks()


def _select(
    storage: Storage, kind: Kind, among: Sequence[RunFile], lows: Keys, highs: Keys
) -> pa.Table:
    """Return the rows whose key lies in one of some sorted, disjoint, inclusive ranges.

    Where a merged file cannot be read, the commits' own files are read in its place.
    """
    schema = _SCHEMAS[kind]
    starts = np.searchsorted(highs, np.array([file.lowest for file in among], np.uint64))
    stops = np.searchsorted(lows, np.array([file.highest for file in among], np.uint64), "right")

    def of_file(at: int) -> pa.Table:
        file, start, stop = among[at], starts[at], stops[at]
        wanted = (
            np.maximum(lows[start:stop], np.uint64(file.lowest)),
            np.minimum(highs[start:stop], np.uint64(file.highest)),
        )
        try:
            return index.read_ranges(storage, file.path, schema, *wanted)
        except index.Unreadable:
            if not _NAME.fullmatch(file.path):
                raise
        storage.delete(file.path)  # so that it is merged anew, unless it has been superseded
        history = revisions.load(storage).log.between(file.first, file.last)
        return _select(storage, kind, _own_files(history, kind), *wanted)

    found = storage.each(of_file, np.flatnonzero(starts < stops).tolist())
    return pa.concat_tables([schema.empty_table(), *filter(len, found)])
