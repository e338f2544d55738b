"""The Read stage: parse, clean and hash one task's documents, and spill them sorted by hash."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_digest

from tokenloom.pipeline.batch import MALFORMED, TOO_LARGE, DocumentBatch
from tokenloom.pipeline.dataset.index import Keys, numbers_of
from tokenloom.pipeline.extraction import LOSSES, NO_TEXT
from tokenloom.pipeline.formats.source import Notes, Part, Source
from tokenloom.pipeline.inputs.digests import content_of
from tokenloom.pipeline.inputs.tasks import UNREADABLE, Task
from tokenloom.pipeline.job import Fault, Job, shared_tokenizer
from tokenloom.pipeline.stages import conversations
from tokenloom.pipeline.stages.accounting import DUPLICATE, REJECTS, Reject, Tally
from tokenloom.pipeline.stages.receipts import once
from tokenloom.pipeline.stages.spill import DOCUMENT_WEIGHT, Spill, first_of_equals, write_spill
from tokenloom.pipeline.stages.survey import parts_of, shared_census
from tokenloom.pipeline.text.chat import prose_of
from tokenloom.pipeline.text.repeated_lines import Census
from tokenloom.pipeline.text.shingles import BANDS, band_keys

SPILL_WEIGHT = 24 << 20  # A task spills whenever it holds about this many bytes.
SHOWN_FAULTS = 3
FAULTS = (MALFORMED, TOO_LARGE, UNREADABLE)  # The drops that count as records that cannot be read.
_UNEXTRACTED = (*LOSSES, NO_TEXT)


class PartRead(NamedTuple):
    """How much of a source one part held. It has plain values only, since a receipt stores it."""

    name: str
    size: int  # This and the time are 0 for a generator, which is known by its digest alone.
    modified_ns: int
    lines_before: int
    lines: int
    digest: str | None  # The whole file's digest, which only its last part has.


@dataclass
class TaskRead:
    """What one task has read and spilled, for the Plan stage."""

    number: int
    parts: list[PartRead] = field(default_factory=list)
    spills: list[Spill] = field(default_factory=list)
    bands: list[Spill] = field(default_factory=list)  # Band keys, with --dedup near.
    drops: list[Spill] = field(default_factory=list)  # Rejects. Plan settles their line numbers.
    tally: Tally = field(default_factory=Tally)
    # These two count the documents that cleaning kept, before dedup.
    documents: int = 0
    text_bytes: int = 0
    key_bounds: list[int] = field(default_factory=list)  # Each spill's lowest and highest key.
    # The first bad records, each with its source, line, reason and cause.
    faults: list[tuple[str, int, str, str]] = field(default_factory=list)
    repaired: dict[str, str] = field(default_factory=dict)  # The first file with each repair.
    failed: dict[str, Fault] = field(default_factory=dict)  # The files that the policy read past.

    def placed(self, lines: int, documents: int) -> "TaskRead":
        """Count lines from the start of the file, and documents from the start of the job."""

        def moved(spills: list[Spill]) -> list[Spill]:
            return [replace(s, lines_before=lines, documents_before=documents) for s in spills]

        return replace(
            self,
            spills=moved(self.spills),
            bands=moved(self.bands),
            drops=moved(self.drops),
            faults=[
                (name, lines + line, reason, cause) for name, line, reason, cause in self.faults
            ],
        )


def read(job: Job, task: Task) -> list[TaskRead]:
    def files(done: TaskRead) -> list[str]:
        return [spill.name for spill in (*done.spills, *done.bands, *done.drops)]

    try:
        return [once(job, f"read-{task.number}", TaskRead, lambda: _read(job, task), files)]
    except _Failed as failure:  # It gets no receipt, since the cause may pass.
        return [TaskRead(task.number, failed=failure.args[0])]


class _Failed(Exception):
    """The task read past files that failed. The argument is their faults, by name."""


def _read(job: Job, task: Task) -> TaskRead:
    result, buffer, census = TaskRead(task.number), _SpillBuffer(), shared_census(job)
    for part, notes, batches in parts_of(job, task):
        source = part.source
        # Where a part of a split file begins is known only when all before it have been counted.
        offset = part.lines_before if len(task.parts) > 1 else 0
        for batch in _cleaned(job, part, notes, batches, census, result):
            name = batch.source_name(source.name)
            for line, reason, detail in batch.drops:
                is_shown = reason in FAULTS or reason in _UNEXTRACTED
                if is_shown and sum(f[2] == reason for f in result.faults) < SHOWN_FAULTS:
                    cause = detail.partition("\n")[0]  # Further lines may hold a whole message.
                    result.faults.append((name, offset + line, reason, cause))
            if job.settings.dedup == "near":
                said = list(map(prose_of, batch.texts)) if job.settings.chat else batch.texts
                buffer.band_keys.append(band_keys(said))
            buffer.add(source, offset, batch)
            if buffer.weight > SPILL_WEIGHT:
                buffer.spill(job, result)
                buffer = _SpillBuffer()
        result.tally.repairs += notes.repairs
        result.repaired = dict.fromkeys(+notes.repairs, source.name) | result.repaired
    if result.failed:
        raise _Failed(result.failed)
    buffer.spill(job, result)
    return result


def _cleaned(
    job: Job,
    part: Part,
    notes: Notes,
    batches: Iterator[DocumentBatch],
    census: Census | None,
    result: TaskRead,
) -> Iterator[DocumentBatch]:
    """Yield the part's cleaned batches. If the file fails, the policy may let the task go on."""
    try:
        for batch in batches:
            result.tally.read += len(batch.texts) + len(batch.drops)
            job.cleaning.apply(
                job.settings, batch, part, notes, job.policy.tolerates_bad_records, census
            )
            if job.settings.chat and job.tokenizer:  # A learned one's template takes anything.
                conversations.drop_refused(batch, shared_tokenizer(job.storage, job.tokenizer))
            yield batch
        digest = None if part.stop else content_of(part.source)
        source = part.source
        stamp = (0, 0) if source.is_generator else (source.size, source.stamp_ns)
        result.parts.append(PartRead(source.name, *stamp, part.lines_before, notes.lines, digest))
    except Exception as error:
        result.failed[part.source.name] = job.policy.on_bad_file(part, job.settings, error)


@dataclass
class _SpillBuffer:
    """The documents and rejects of a task that have not been spilled yet."""

    documents: DocumentBatch = field(default_factory=DocumentBatch)  # The texts are UTF-8 bytes.
    # Each name, with whether it is for validation. They are numbered in the order of reading.
    sources: dict[tuple[str, bool], int] = field(default_factory=dict)
    source_numbers: list[int] = field(default_factory=list)  # One for each document.
    band_keys: list[Keys] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    text_bytes: int = 0

    @property
    def weight(self) -> int:
        rows = len(self.documents.texts) * (4 if self.band_keys else 1) + len(self.rejects)
        return self.text_bytes + DOCUMENT_WEIGHT * rows

    def add(self, source: Source, lines_before: int, batch: DocumentBatch) -> None:
        if lines_before:
            batch.shift_lines(lines_before)
        texts = list(map(str.encode, batch.texts))
        self.text_bytes += sum(map(len, texts))
        self.documents.extend(DocumentBatch(texts, batch.columns))
        name = batch.source_name(source.name)
        number = self.sources.setdefault((name, source.validation), len(self.sources))
        self.source_numbers += [number] * len(texts)
        self.rejects += [(name, *drop, "", 0) for drop in batch.drops]

    def spill(self, job: Job, result: TaskRead) -> None:
        """Write out all that is held, and record the files in `result`."""
        name = job.scratch(f"{result.number}-{len(result.spills)}-{len(result.drops)}")
        if self.documents.texts:
            table = self._sorted_table(job, result.documents)
            result.spills.append(write_spill(job.storage, f"{name}.documents", table))
            if self.band_keys:
                places = table["order"].to_numpy() - result.documents
                bands = _band_table(table, np.concatenate(self.band_keys)[places])
                result.bands.append(write_spill(job.storage, f"{name}.bands", bands))
            result.key_bounds += [table["key"][0].as_py(), table["key"][-1].as_py()]
            result.documents += len(self.documents.texts)
            result.text_bytes += self.text_bytes
        if self.rejects:
            table = pa.table(list(zip(*self.rejects, strict=True)), schema=REJECTS)
            result.drops.append(write_spill(job.storage, f"{name}.drops", table))
            result.tally.dropped += Counter(reject[2] for reject in self.rejects)

    def _sorted_table(self, job: Job, documents_before: int) -> pa.Table:
        """Return the documents sorted by hash, with their own columns and those of the shuffle."""
        texts = self.documents.texts
        hashes = pa.chunked_array([list(map(xxh3_128_digest, texts))], pa.binary(16))
        numbers, names = numbers_of(hashes), [name for name, _ in self.sources]
        order = np.lexsort(numbers.T[::-1])
        if job.settings.dedup != "off":
            # Repeats go before the shuffle too, or all copies of a text would crowd one bucket.
            firsts = order[first_of_equals(numbers[order])]
            repeats = np.flatnonzero(firsts != order)
            repeats = repeats[np.argsort(order[repeats])]
            files, lines = self.source_numbers, self.documents.lines
            self.rejects += [
                (names[files[at]], lines[at], DUPLICATE, "", names[files[first]], lines[first])
                for at, first in zip(order[repeats].tolist(), firsts[repeats].tolist(), strict=True)
            ]
            order = np.delete(order, repeats)
        sources = np.array(self.source_numbers, np.int32)[order]
        own = self.documents.table().take(order)
        return pa.table(
            {
                "key": numbers[order, 0],  # The first half of the hash, which decides the bucket.
                "hash": hashes.take(order),
                "order": documents_before + order,  # The place in the order of reading.
                "source": pa.DictionaryArray.from_arrays(sources, names),
                "validation": np.array([held_out for _, held_out in self.sources])[sources],
                **dict(zip(own.column_names, own.columns, strict=True)),
                "text": _binary([texts[at] for at in order.tolist()]),
            }
        )


def _band_table(documents: pa.Table, keys: Keys) -> pa.Table:
    """Return a row for each band of each document, sorted by the band's key."""
    flat = keys.reshape(-1)
    order = np.argsort(flat, kind="stable")
    order = order[flat[order] != 0]
    rows = documents.select(["key", "order", "source", "line"]).take(order // BANDS)
    rows = rows.rename_columns(["document_key", "order", "source", "line"])
    return rows.add_column(0, "key", pa.array(flat[order]))


def _binary(texts: list[bytes]) -> pa.Array:
    """Make an Arrow array with one copy. `pa.array` would copy again whenever its buffer grows."""
    offsets = np.fromiter(accumulate(map(len, texts), initial=0), np.int64)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(texts))]
    return pa.Array.from_buffers(pa.large_binary(), len(texts), buffers)
