"""Examples of each kind of drop, with their text where that can be had for certain.

rejects/ holds no text. A document that was repeated is in the dataset. Any other is read again from
its source, if that is a local file which has not changed since.

Up to 32 MB are read in all. No text is shown from a URL, a generator, an archive's member or a
record that could not be parsed, nor from a line at which several records start.
"""

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import orjson

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.batch import MALFORMED, TOO_LARGE
from tokenloom.pipeline.cleaning.masking import as_cleaned
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.dataset.commits import rows_of
from tokenloom.pipeline.dataset.revisions import REMOVED
from tokenloom.pipeline.dataset.schema import Position
from tokenloom.pipeline.extraction import LOSSES, NO_TEXT
from tokenloom.pipeline.formats import cost_of
from tokenloom.pipeline.formats.source import Notes, Part, Source
from tokenloom.pipeline.inputs.changes import is_untouched
from tokenloom.pipeline.inputs.digests import begins_with
from tokenloom.pipeline.inputs.listing import file_source
from tokenloom.pipeline.inputs.tasks import EMPTY, UNREADABLE, read_batches
from tokenloom.report.sample import HEAD_BYTES, Reader

# The reasons for which a whole file, or one record of a file, could not be read.
BAD_FILES = (UNREADABLE, *LOSSES, NO_TEXT)
BAD_RECORDS = (MALFORMED, TOO_LARGE)
_WITHOUT_TEXT = (*BAD_FILES, *BAD_RECORDS, EMPTY, REMOVED)

_EXAMPLES = 3  # of each reason
_MOST_REJECTS_READ = 500_000  # a rare reason is not worth reading gigabytes for
REREAD_BYTES = 32_000_000  # from all sources together


class Place(NamedTuple):
    source: str
    line: int


@dataclass(frozen=True)
class Drop:
    reason: str
    place: Place
    commit: int
    detail: str
    repeats: Place | None
    text: str | None = None
    repeated_text: str | None = None  # of the kept document that it repeats


def examples_of(dataset: Dataset) -> list[Drop]:
    """Return the first few drops of each reason, without text. The commonest reason comes first."""
    dropped = dataset.commits.total("dropped")
    wanted = Counter({reason: min(count, _EXAMPLES) for reason, count in dropped.items()})
    found = []
    for commit, reject in islice(_rejects(dataset, wanted), _MOST_REJECTS_READ):
        if wanted[reason := reject["reason"]]:
            wanted[reason] -= 1
            detail = reject.get("detail", "")
            if dataset.manifest.settings.get("mask"):
                # Further lines quote a raw message, in which an address may be escaped.
                detail = as_cleaned(detail.partition("\n")[0], dataset.manifest.settings)
            repeats = Place(**reject["duplicate_of"]) if "duplicate_of" in reject else None
            place = Place(reject["source"], reject["line"])
            found.append(Drop(reason, place, commit, detail, repeats))
            if not wanted.total():
                break
    return sorted(found, key=lambda drop: (-dropped[drop.reason], drop.reason))


def with_texts(drops: list[Drop], reader: Reader) -> list[Drop]:
    kept = _kept_texts(reader, {drop.repeats for drop in drops if drop.repeats})
    has_removals = any(revision.removed for revision in reader.dataset.revisions)
    lines = defaultdict[tuple[int, str], set[int]](set)
    for drop in drops:
        is_known = drop.reason == "duplicate" and drop.repeats in kept
        # What repeats a document that is gone may be the very text that was removed.
        is_hidden = drop.repeats and drop.repeats not in kept and has_removals
        if drop.reason not in _WITHOUT_TEXT and not is_known and not is_hidden:
            lines[drop.commit, drop.place.source].add(drop.place.line)
    sources = _Sources(reader.dataset)
    read = {key: sources.texts(*key, wanted) for key, wanted in lines.items()}

    def with_text(drop: Drop) -> Drop:
        if drop.reason in _WITHOUT_TEXT:
            return drop
        own = read.get((drop.commit, drop.place.source), {}).get(drop.place.line)
        repeated = kept.get(drop.repeats) if drop.repeats else None
        if drop.reason == "duplicate":
            return replace(drop, text=repeated or own)
        return replace(drop, text=own, repeated_text=repeated)

    return list(map(with_text, drops))


def _rejects(dataset: Dataset, wanted: Mapping[str, int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rejects of each commit that has a reason which is still wanted by then."""
    for batch in dataset.commits.table.select(["number", "dropped", "rejects"]).to_batches(1024):
        for commit in batch.to_pylist():
            for name in commit["rejects"]:
                if any(count and wanted[reason] for reason, count in commit["dropped"]):
                    yield from ((commit["number"], reject) for reject in _lines(dataset, name))


def _lines(dataset: Dataset, name: str) -> Iterator[dict[str, Any]]:
    # Training does not need rejects/, so it may have been left behind.
    with contextlib.suppress(OSError, ValueError), dataset.storage.open(name) as file:
        yield from map(orjson.loads, file)


def _kept_texts(reader: Reader, places: Collection[Place]) -> dict[Place, str]:
    """Find kept documents by their places.

    Several can have one place: those of a one-line file, or of a file that was rewritten. Such a
    place gives no text, and so every index has to be seen.
    """
    has_all_earlier_commits = reader.dataset.ranges == [[1, reader.dataset.version]]
    if not (places and reader.is_all_indexed and has_all_earlier_commits):
        return {}
    counts, found = Counter[Place](), {}
    for (shard, _), entries in reader.originals(reader.indexed):
        entries = entries.filter(np.isin(entries["line"].to_numpy(), [p.line for p in places]))
        for at, place in enumerate(map(Place._make, rows_of(entries.select(Place._fields)))):
            if place in places:
                counts[place] += 1
                if place not in found:
                    found[place] = shard, entries.slice(at, 1).to_pylist()
    return {place: reader.decode(*found[place])[0].text for place in found if counts[place] == 1}


class _Sources:
    """Reads a dataset's sources again, until REREAD_BYTES are spent."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._left = REREAD_BYTES
        self._positions: dict[int, dict[str, Position]] = {}

    def texts(self, commit: int, name: str, lines: set[int]) -> dict[int, str]:
        """Return the text at each of these lines at which exactly one record starts."""
        with contextlib.suppress(TokenloomError, OSError):
            if source := self._unchanged(commit, name):
                return self._read(source, lines)
        return {}

    def _unchanged(self, commit: int, name: str) -> Source | None:
        if commit not in self._positions:
            self._positions[commit] = self._dataset.commits.between(commit, commit).positions()
        position = self._positions[commit].get(name)
        if not position or not os.path.isabs(name) or not os.path.isfile(name):
            return None
        source = file_source(name)
        if is_untouched(source, position):
            return source
        if source.size != position.size or not self._spend(source.size // 10):  # hashing is quick
            return None
        is_same = begins_with(source, source.size, [position.digest.partition(" ")[0]])
        return source if is_same else None

    def _read(self, source: Source, lines: set[int]) -> dict[int, str]:
        stored, settings = self._dataset.manifest.settings, self._dataset.manifest.read_settings()
        # Text and tables are read only as far as needed, and other formats may be read whole.
        cost = cost_of(source, settings)
        if not self._spend(1 if cost == 1 else source.size * cost):
            return {}
        counts, found = Counter[int](), {}
        for batch in read_batches(Part(source), settings, Notes()):
            starts = [*batch.lines, *(drop.line for drop in batch.drops)]
            counts.update(filter(lines.__contains__, starts))
            for line, text in zip(batch.lines, batch.texts, strict=True):
                if line in lines:
                    found[line] = text[: 4 * HEAD_BYTES]
            self._left -= sum(map(len, batch.texts)) + 100 * len(starts)
            if (last := max(starts, default=0)) > max(lines):
                break
            if self._left < 0:
                found.pop(last, None)  # more records may start at that line
                break
        return {n: as_cleaned(text, stored) for n, text in found.items() if counts[n] == 1}

    def _spend(self, amount: int) -> bool:
        if amount > self._left:
            return False
        self._left -= amount
        return True
