"""The Plan stage, which sees every task's counts and decides all that depends on the whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap
from typing import Literal

import numpy as np
from xxhash import xxh3_128_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import counted, size, warn
from tokenloom.pipeline.augment import sampling
from tokenloom.pipeline.dataset import Manifest
from tokenloom.pipeline.dataset.index import Keys
from tokenloom.pipeline.dataset.schema import (
    NGRAM,
    TOKENIZER,
    Position,
    manifest_format,
    ngram_file,
)
from tokenloom.pipeline.extraction import LOSSES, NO_TEXT
from tokenloom.pipeline.inputs.tasks import UNREADABLE, described
from tokenloom.pipeline.job import Faulty, Job, share_tokenizer, shared_tokenizer
from tokenloom.pipeline.stages.accounting import Tally
from tokenloom.pipeline.stages.read import FAULTS, SHOWN_FAULTS, TaskRead
from tokenloom.pipeline.stages.receipts import once
from tokenloom.pipeline.stages.spill import DOCUMENT_WEIGHT, Spill
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.vocabulary import SAMPLE_BYTES

_VALIDATION_BYTES = 2_000_000  # The default validation split aims at this size.
# A small corpus holds out this much, to compare runs by, but no more than a tenth of its text.
_LEAST_VALIDATION_BYTES = 10_000
SMALLEST_CORPUS = 20_000  # Below this, no split would be enough for that.
_MB = 1 << 20
_MOST_COPIED_BYTES = 4_000_000_000  # A worker holds all copies of a document, several times over.
_DOUBTFUL_REPAIRS = {
    "windows_1252": "is not UTF-8 and was read as Windows-1252. If that is wrong, use --encoding",
    "guessed_encodings": "is not UTF-8, and was read in the encoding that it looks like. If "
    "tokenloom preview shows garbled text, use --encoding",
    "invalid_utf8": "has bytes that are not UTF-8; each became U+FFFD. If it is in another "
    "encoding, use --encoding",
    "unjoined_rows": "has quotes that span whole rows, and these were read as rows. If they are "
    "one cell, save the table as CSV",
}


@dataclass(frozen=True)
class Plan:
    """What the later stages need to know of the decisions."""

    buckets: int
    band_buckets: int
    threshold: int  # A document whose key is below this is for validation.
    tokenizer: str  # The name of its file.
    token_dtype: str
    ngram: str  # The name of the file that `ngram` learns from, if it has a checksum.
    ngram_checksum: str | None


@dataclass(frozen=True)
class Placed:
    """A spill whose place in the whole job is known, as it travels through the shuffle."""

    plan: Plan
    spill: Spill
    holds: Literal["documents", "bands", "matches", "drops"]


def plan(job: Job, results: Iterable[TaskRead]) -> list[Placed | Tally]:
    tasks = sorted(results, key=lambda task: task.number)
    if failed := {name: fault for task in tasks for name, fault in task.failed.items()}:
        raise Faulty(failed)
    tally = Tally.merged(task.tally for task in tasks)
    tally.inputs = _place(tasks)
    warnings = _judge(job, tasks, tally)
    _check_copies(job.settings.copies or 0, tasks)

    documents = [spill for task in tasks for spill in task.spills]
    text_bytes = sum(task.text_bytes for task in tasks)
    manifest, tokenizer, ngram = job.manifest, job.tokenizer, job.ngram
    if manifest is None or tokenizer is None:
        threshold = _threshold(job, tasks, text_bytes)
        job.policy.require_text(job, partial(_training_bytes, job, documents, threshold))

        def learn() -> str:
            sample = _sample(job.storage, documents, threshold, text_bytes, SAMPLE_BYTES)
            entries = job.settings.vocabulary_to_learn or 0
            learned = job.augmentation.learn_tokenizer(sample, entries, job.settings.chat)
            job.policy.require_vocabulary(job.settings, learned.vocab_size, text_bytes)
            return share_tokenizer(job.storage, learned)

        tokenizer = tokenizer or once(job, "tokenizer", str, learn, lambda name: [name])
        files, checksum = {TOKENIZER: tokenizer}, None
        if job.augmentation.samples:
            ngram = files[NGRAM] = job.scratch(NGRAM)
            sample = _sample(job.storage, documents, threshold, text_bytes, sampling.SAMPLE_BYTES)
            job.storage.write(ngram, data := ngram_file(sample))
            checksum = xxh3_128_hexdigest(data)
        manifest = _manifest(job, tokenizer, threshold, checksum)
        tally.frozen.append((manifest, files))
    for warning in warnings:  # These waited, since the policy may have put the commit off.
        warn(warning)
    count = sum(task.documents for task in tasks)
    decided = Plan(
        buckets=_buckets((text_bytes + DOCUMENT_WEIGHT * count) * (1 + (job.settings.copies or 0))),
        band_buckets=_buckets(4 * DOCUMENT_WEIGHT * count),
        threshold=int(manifest.val_threshold, 16),
        tokenizer=tokenizer,
        token_dtype=manifest.token_dtype,
        ngram=ngram,
        ngram_checksum=manifest.ngram_checksum,
    )
    return [
        tally,
        *(Placed(decided, spill, "documents") for spill in documents),
        *(Placed(decided, spill, "bands") for task in tasks for spill in task.bands),
        *(Placed(decided, spill, "drops") for task in tasks for spill in task.drops),
    ]


def _check_copies(copies: int, tasks: list[TaskRead]) -> None:
    """Refuse more copies of a document than a worker could hold."""
    mean = max((task.text_bytes // task.documents for task in tasks if task.documents), default=0)
    if mean * copies > _MOST_COPIED_BYTES:
        raise TokenloomError(
            f"{copies:,} copies of a document of {size(mean)} are over the limit of "
            f"{size(_MOST_COPIED_BYTES)}, since one worker holds them all.",
            advice=f"Use --copies {_MOST_COPIED_BYTES // mean} at most, or shorter documents.",
            option="copies",
        )


def _place(tasks: list[TaskRead]) -> list[tuple[str, Position]]:
    """Tell each task what came before it, and return how far each input has now been read."""
    positions, documents = [], 0
    lines_read: dict[str, int] = {}
    for at, task in enumerate(tasks):
        part = task.parts[0]
        before = lines_read.get(part.name, part.lines_before) * (len(task.parts) == 1)
        tasks[at] = task.placed(before, documents)
        documents += task.documents
        for name, length, modified_ns, lines_before, lines, digest in task.parts:
            lines = lines_read[name] = lines_read.get(name, lines_before) + lines
            if digest is not None:
                positions.append((name, Position(length, lines, modified_ns, digest)))
    return positions


def _buckets(weight: int) -> int:
    """Choose the number of buckets for documents of this total weight.

    There should be enough to keep 16 cores busy, each small enough to hold and large enough to pack
    well. A huge corpus gets larger ones, because the shuffle carries spills × buckets slices.
    """
    each = max(min(weight // 16, 16 * _MB), min(weight // 512, 64 * _MB), 2 * _MB)
    return max(round(weight / each), 1)


def _threshold(job: Job, tasks: list[TaskRead], text_bytes: int) -> int:
    """Choose the key below which a document is for validation."""
    fraction = job.settings.val_fraction
    if fraction is None:
        fraction = 0 if job.settings.val else min(max(_VALIDATION_BYTES / text_bytes, 0.001), 0.05)
    if fraction == 0 or job.policy.is_increment:  # A first increment says little of the rest.
        return int(fraction * 2**64)
    # However few the documents are, the lowest is for validation and the highest for training.
    keys = [key for task in tasks for key in task.key_bounds]
    threshold = max(int(fraction * 2**64), min(keys) + 1)
    if job.settings.val_fraction is None and SMALLEST_CORPUS <= text_bytes < _VALIDATION_BYTES:
        threshold = max(threshold, _enough_to_decide_by(job.storage, tasks))
    return min(threshold, max(keys))


def _enough_to_decide_by(storage: Storage, tasks: list[TaskRead]) -> int:
    """Return the lowest threshold that holds out enough text, since a share may be few documents.

    A document that would bring the split to over a fifth of the text is left for training.
    """
    sizes: dict[int, int] = {}
    for table in storage.each(lambda s: s.table(storage), [s for t in tasks for s in t.spills]):
        sizes.update(
            zip(table["key"].to_pylist(), map(len, table["text"].to_pylist()), strict=True)
        )
    total, held_out, threshold = sum(sizes.values()), 0, 0
    for key in sorted(sizes):
        if (
            held_out >= min(_LEAST_VALIDATION_BYTES, total / 10)
            or held_out + sizes[key] > total / 5
        ):
            break
        held_out, threshold = held_out + sizes[key], key + 1
    return threshold


def _manifest(
    job: Job, tokenizer_file: str, threshold: int, ngram_checksum: str | None
) -> Manifest:
    tokenizer = shared_tokenizer(job.storage, tokenizer_file)
    return Manifest(
        settings=job.recorded,
        seq_len=job.settings.seq_len,
        token_dtype="uint16" if tokenizer.vocab_size <= 1 << 16 else "uint32",
        vocab_size=tokenizer.vocab_size,
        end_of_text_id=tokenizer.end_of_text_id,
        tokenizer_sha256=tokenizer.sha256,
        val_threshold=f"{threshold:016x}",
        format=manifest_format(tokenizer, ngram_checksum),
        ngram_checksum=ngram_checksum,
        first_id=None if tokenizer.first_id == tokenizer.end_of_text_id else tokenizer.first_id,
    )


def _judge(job: Job, tasks: list[TaskRead], tally: Tally) -> list[str]:
    """Refuse input that is too faulty or holds nothing, and return what the user should check."""
    examples = _examples(tasks, FAULTS)
    bad = sum(tally.dropped[reason] for reason in FAULTS)
    share = f"{bad:,} of {tally.read:,} records ({bad / max(tally.read, 1):.1%})"
    is_too_faulty = bad / max(tally.read, 1) > job.settings.max_reject_fraction
    if is_too_faulty and not job.policy.tolerates_bad_records:
        raise TokenloomError(
            f"{share} cannot be read, so nothing was committed. The first:",
            advice=f"{examples}\nMend them, or skip them with a --max-reject-fraction above "
            f"{job.settings.max_reject_fraction:g}.",
            option="max_reject_fraction",
        )
    is_empty = job.manifest is None and not any(task.documents for task in tasks)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in tally.dropped.items())
    if is_empty:
        job.policy.on_no_documents(reasons, examples or _examples(tasks, LOSSES))
    warnings = []
    if is_too_faulty or tally.dropped[UNREADABLE] or (bad and not job.policy.is_increment):
        warnings.append(
            f"skipped {share} that cannot be read; rejects/ lists all. The first:\n{examples}"
        )
    if lost := sum(tally.dropped[reason] for reason in LOSSES):
        warnings.append(
            f"{counted(lost, 'document')} gave no text; rejects/ lists all. The first:\n"
            + _examples(tasks, LOSSES)
        )
    if is_empty:
        names = list(dict.fromkeys(part.name for task in tasks for part in task.parts))
        what = names[0] if len(names) == 1 else f"the input ({len(names):,} files)"
        raise TokenloomError(
            f"{what} has no documents to keep: "
            + (f"every record was dropped ({reasons})." if reasons else "it is empty."),
            advice=_examples(tasks, (*LOSSES, NO_TEXT)),
        )
    for repair, message in _DOUBTFUL_REPAIRS.items():
        if name := next((t.repaired[repair] for t in tasks if repair in t.repaired), None):
            warnings.append(f"{name} {message}.")
    return warnings


def _examples(tasks: list[TaskRead], reasons: Sequence[str]) -> str:
    faults = [fault for task in tasks for fault in task.faults if fault[2] in reasons]
    return "\n".join(starmap(described, faults[:SHOWN_FAULTS]))


def _training_bytes(job: Job, spills: Sequence[Spill], threshold: int, enough: int) -> int:
    """Count the bytes of distinct training text, and stop at `enough`.

    Inputs for validation come first, so a document that repeats one of theirs does not count.
    """
    seen, found = set[bytes](), 0
    for spill in spills:
        table = spill.table(job.storage).sort_by([("validation", "descending")])
        columns = (table[name].to_pylist() for name in ("key", "hash", "validation", "text"))
        for key, hash, validation, text in zip(*columns, strict=True):
            if hash not in seen and key >= threshold and not validation:
                found += len(text)
            if found >= enough:
                return found
            seen.add(hash)
    return found


def _sample(
    storage: Storage, spills: Sequence[Spill], threshold: int, total: int, wanted: int
) -> list[bytes]:
    """Draw `wanted` bytes of text, for `--tokenizer train:N` or `--augment ngram` to learn from.

    It is the training documents with the lowest hashes, which is a fair draw from all inputs.
    """
    longest = total if total <= wanted else wanted // 16
    # Reading the keys in small steps spares memory. On gs:// each step costs two requests per
    # spill, so there the first step is made large enough to fill the sample.
    eighths = 9 if storage.is_remote else 1
    step = max(2**64 * wanted * eighths // total // 8, 1)
    sample: list[bytes] = []
    room = wanted
    for low in range(threshold, 2**64, step):
        bounds = np.array([low, min(low + step, 2**64 - 1)], np.uint64)
        found: dict[bytes, bytes] = {}
        held_out = set()
        rows = storage.each(partial(_rows_between, storage, bounds, longest), spills)
        for hash, text, validation in chain.from_iterable(rows):
            found[hash] = text
            if validation:
                held_out.add(hash)
        for hash in sorted(found.keys() - held_out):
            sample.append(found[hash])
            if (room := room - len(found[hash])) <= 0:
                return sample
    return sample


def _rows_between(
    storage: Storage, bounds: Keys, longest: int, spill: Spill
) -> list[tuple[bytes, bytes, bool]]:
    """Return the hash, the start of the text and `validation` of the rows between two keys."""
    if (rows := dict(spill.by_key(storage, bounds)).get(0)) is None:
        return []
    table = rows.table(storage)
    hashes, texts, held_out = (table[name].to_pylist() for name in ("hash", "text", "validation"))
    return list(zip(hashes, (text[:longest] for text in texts), held_out, strict=True))
