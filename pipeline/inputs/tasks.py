"""Dealing the inputs into tasks of even size, and reading them as batches of valid text."""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say, warn
from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import MALFORMED, TOO_LARGE, DocumentBatch, Drop
from tokenloom.pipeline.extraction import LOSSES, NO_TEXT
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import Notes, Part
from tokenloom.pipeline.inputs import feeds, generators
from tokenloom.pipeline.inputs.archives import read_archive
from tokenloom.pipeline.inputs.layouts import Purpose
from tokenloom.pipeline.inputs.listing import list_inputs
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.storage.base import StoreOutage
from tokenloom.pipeline.storage.objects import prefetch

EMPTY, UNREADABLE = "empty", "unreadable"
_COST_OF_A_FILE = 16 << 10  # opening one takes about as long as reading this many bytes
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Task:
    """One worker's share of the reading: a part of a large file, or many small files."""

    number: int
    parts: list[Part]
    size: int


class Document(NamedTuple):
    text: str
    source: str
    line: int


def make_tasks(wholes: Sequence[Part], settings: ReadSettings) -> list[Task]:
    """Give each part of a large file a task of its own, and group small files, in their order."""
    tasks: list[Task] = []
    group: list[Part] = []
    size = cost = 0
    splits = iter(formats.split_all(list(filter(_can_split, wholes)), settings))
    for whole in wholes:
        parts = next(splits) if _can_split(whole) else [whole]
        left = whole.source.size - whole.start
        work = left * formats.cost_of(whole.source, settings)
        if group and (len(parts) > 1 or cost + work > formats.PART_BYTES):
            tasks.append(Task(len(tasks), group, size))
            group, size, cost = [], 0, 0
        if len(parts) > 1:
            for part in parts:
                tasks.append(Task(len(tasks), [part], left // len(parts)))
        else:
            group.append(whole)
            size, cost = size + left, cost + work + _COST_OF_A_FILE
    return tasks + [Task(len(tasks), group, size)] * bool(group)


def prefetch_objects(task: Task) -> None:
    sources = (part.source for part in task.parts)
    try:
        prefetch((source.path, source.stored) for source in sources if not source.fault)
    except StoreOutage:  # Every further object would fail too, each after minutes of retries.
        raise
    except TokenloomError:  # Reading will find out which object is at fault.
        pass


def read_batches(
    part: Part, settings: ReadSettings, notes: Notes, purpose: Purpose = "training"
) -> Iterator[DocumentBatch]:
    """Yield the part's documents. Blank ones are dropped, and the rest are valid Unicode."""
    for batch in _batches(part, settings, notes, "scoring" if part.source.validation else purpose):
        _replace_surrogates(batch.texts, notes)
        if settings.id_field:
            _replace_surrogates(batch.ids, notes)
        if not all(batch.texts) or any(map(str.isspace, batch.texts)):
            batch.drop_where([not text or text.isspace() for text in batch.texts], EMPTY)
        yield batch


def documents(
    inputs: Sequence[Any],
    settings: ReadSettings,
    generator_items: int | None = None,
    purpose: Purpose = "training",
) -> Iterator[Document]:
    """Yield every document of the inputs in order, read in this process and without dedup."""
    listing = list_inputs(inputs, purpose=purpose, format=settings.format)
    if listing.skipped and purpose == "scoring":
        say(f"Skipped {listing.describe_skipped()}.")
    with tempfile.TemporaryDirectory() as folder:
        staged = (
            generators.stage(generator, os.path.join(folder, f"{number}.jsonl"), generator_items)
            for number, generator in enumerate(listing.generators)
        )
        fed = (feeds.stage(feed, folder) for feed in listing.feeds)
        for source in chain(listing.files, fed, staged):
            for batch in read_batches(Part(source), settings, Notes(), purpose):
                name = batch.source_name(source.name)
                for drop in batch.drops:
                    if drop.reason in (MALFORMED, TOO_LARGE, *LOSSES):
                        warn(f"skipped {described(name, *drop).removesuffix('.')}.")
                for text, line in zip(batch.texts, batch.lines, strict=True):
                    yield Document(text, name, line)


def described(name: str, line: int, reason: str, cause: str) -> str:
    """Say where and why a record or a whole file could not be read."""
    if reason == UNREADABLE or cause.startswith(name):  # the cause names the file
        return cause
    is_whole_file = reason in (*LOSSES, NO_TEXT) and line == 1
    return f"{name}: {cause}" if is_whole_file else f"{name}, line {line}: {cause}"


def texts(inputs: Sequence[Any], settings: ReadSettings) -> Iterator[str]:
    """Yield the texts to score a model on. Of a folder with splits, that is a held-out one."""
    return (document.text for document in documents(inputs, settings, purpose="scoring"))


def _can_split(whole: Part) -> bool:
    return whole.source.is_file and not whole.source.fault and not _skips_lines(whole)


def _skips_lines(part: Part) -> bool:
    """Return whether the lines of earlier commits must be read again and skipped.

    That is so where reading cannot start at a byte, as in a table or a compressed file.
    """
    return part.start == 0 and part.lines_before > 0


def _read(
    part: Part, settings: ReadSettings, notes: Notes, purpose: Purpose
) -> Iterator[DocumentBatch]:
    stream = FileStream(part, settings, notes)
    read = formats.format_of(stream).read
    return read(stream) if read else read_archive(stream, purpose)


def _batches(
    part: Part, settings: ReadSettings, notes: Notes, purpose: Purpose
) -> Iterator[DocumentBatch]:
    if part.source.fault:
        yield DocumentBatch(drops=[Drop(1, UNREADABLE, part.source.fault)])
    elif not part.source.is_file:
        yield from part.source.batches(settings, notes)
    elif _skips_lines(part):
        old = part.lines_before
        for batch in _read(part, settings, notes, purpose):
            batch.shift_lines(-old)
            batch.drop_where([line <= 0 for line in batch.lines], "read before")
            batch.drops = [drop for drop in batch.drops if drop.line > 0]
            yield batch
        notes.lines -= old
    else:
        yield from _read(part, settings, notes, purpose)


def _replace_surrogates(strings: list[Any], notes: Notes) -> None:
    for at, text in enumerate(strings):
        if text and not text.isascii():
            try:
                text.encode("utf-16-le")  # the quickest way to find a surrogate
            except UnicodeEncodeError:
                strings[at], count = _SURROGATE.subn("\ufffd", text)
                notes.repairs["lone_surrogates"] += count
