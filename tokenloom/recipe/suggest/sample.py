"""Reading the start of some inputs, to estimate how much text there is and how to read it.

`settle` chooses the settings that the user left open: whether these are conversations, the text's
column, and what a document is.
"""

import contextlib
import dataclasses
import os
import random
import re
import shlex
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import BinaryIO

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.progress import warn
from tokenloom.pipeline.formats import cost_of, format_by_magic, may_have_fields
from tokenloom.pipeline.formats.conversations import SPEAKERS, layout_among, role_of
from tokenloom.pipeline.formats.fields import NoSuchField
from tokenloom.pipeline.formats.source import Notes, Part, Source
from tokenloom.pipeline.inputs import feeds, generators
from tokenloom.pipeline.inputs.listing import Generator, Listing
from tokenloom.pipeline.inputs.tasks import EMPTY, described, read_batches
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.text.chat import ASSISTANT, USER

_BYTES = 8_000_000  # of text
_BYTES_OF_A_FILE = 1_000_000
_SECONDS = 3.0  # the time allowed for a generator, or for many small files
_EXTRACTING_SECONDS = 20.0  # and for documents, which are slow to read
_FEW_DOCUMENTS = 10
_MOST_FIELDS = 40
_REGROUP = 'To learn the replies, make each conversation one record, as {"messages": [...]}.'
_NO_TEXT_FIELD = 'no field is named "text", and this one holds the most prose'


@dataclass
class Sample:
    texts: list[str]  # without repeats
    text_bytes: int  # in the whole input
    is_whole: bool  # or else `text_bytes` is an estimate
    is_open_ended: bool  # a generator had more, so `text_bytes` is a lower bound
    malformed: list[str]  # a file, a line and a cause each
    notes: Notes = field(default_factory=Notes)  # on the files that were read
    is_chat: bool = False


class Sampler:
    """Takes samples under various settings. A generator runs only once, into a temporary file."""

    def __init__(self, listing: Listing) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._is_open_ended = False
        files = random.Random(0).sample(listing.files, len(listing.files))
        fed = [feeds.stage(feed, self._folder.name) for feed in listing.feeds]
        self.sources = [*map(self._staged, listing.generators), *fed, *files]

    def __enter__(self) -> "Sampler":
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def take(self, settings: ReadSettings) -> Sample:
        heads: list[Head] = []
        is_slow = any(cost_of(source, settings) > 1 for source in self.sources)
        deadline, seen = time.monotonic() + (_EXTRACTING_SECONDS if is_slow else _SECONDS), 0
        for source in self.sources:
            heads.append(head_of(source, settings))
            seen += heads[-1].text_bytes
            if seen > _BYTES or (seen and time.monotonic() > deadline):
                break
        texts = list(dict.fromkeys(text for head in heads for text in head.texts))
        malformed = [fault for head in heads for fault in head.faults]
        notes = Notes()
        for head in heads:
            notes.absorb(head.notes)
        if not texts:
            if notes.refusal:
                raise notes.refusal
            if malformed:
                raise TokenloomError(
                    f"{malformed[0]}.",
                    advice="Nothing else gave a document either. Mend the input, or name another.",
                )
            raise TokenloomError("the input has no document.", advice="Name one that holds text.")
        distinct = sum(len(text.encode()) for text in texts) / seen
        in_files_opened = sum(head.text_bytes / head.share for head in heads)
        sizes = [source.size for source in self.sources]
        total = in_files_opened * distinct * sum(sizes) / sum(sizes[: len(heads)])
        is_whole = len(heads) == len(sizes) and all(head.is_whole for head in heads)
        is_whole &= not self._is_open_ended
        return Sample(
            texts, round(total), is_whole, self._is_open_ended, malformed, notes, settings.chat
        )

    def _staged(self, generator: Generator) -> Source:
        path = os.path.join(self._folder.name, f"{len(os.listdir(self._folder.name))}.jsonl")
        with open(path, "wb") as file:
            file.writelines(self._first_lines(generator))
        return generators.stage(generator, path)  # which finds the file there

    def _first_lines(self, generator: Generator) -> Iterator[bytes]:
        size, deadline = 0, None
        for line in generators.json_lines(generator):
            yield line
            size, deadline = size + len(line), deadline or time.monotonic() + _SECONDS
            if size > _BYTES or time.monotonic() > deadline:
                self._is_open_ended = True
                return


@dataclass
class Head:
    """The first documents of a file."""

    texts: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # a file, a line and a cause each
    notes: Notes = field(default_factory=Notes)
    text_bytes: int = 0
    share: float = 1.0  # of the file
    is_whole: bool = True


def head_of(source: Source, settings: ReadSettings, enough: int = _BYTES_OF_A_FILE) -> Head:
    head = Head()
    watched = _Watched(**{f.name: getattr(source, f.name) for f in dataclasses.fields(source)})
    deadline = time.monotonic() + _EXTRACTING_SECONDS
    for count, batch in enumerate(read_batches(Part(watched), settings, head.notes), 1):
        head.texts += batch.texts
        name = batch.source_name(source.name)
        head.faults += [
            described(name, *d).removesuffix(".") for d in batch.drops if d.reason != EMPTY
        ]
        head.text_bytes += sum(len(text.encode()) for text in batch.texts)
        is_enough = head.text_bytes > enough or (count > 32 and head.texts)
        if cost_of(source, settings) > 1:  # only an archive or a crawl is still open by now
            is_late = head.text_bytes > _BYTES or (head.texts and time.monotonic() > deadline)
            is_enough = is_late and not all(file.closed for file in watched.opened)
        if is_enough and source.size > _BYTES_OF_A_FILE / 4:
            head.share = min(_share_read(watched, head), 1)
            head.is_whole = False
            break
    return head


@dataclass(frozen=True)
class _Watched(Source):
    """A source that keeps the files it opens, whose positions tell how much has been read."""

    opened: list[BinaryIO] = field(default_factory=list, compare=False)

    def open(self, until: int = 0) -> BinaryIO:
        self.opened.append(super().open(until))
        return self.opened[-1]


def _share_read(source: _Watched, head: Head) -> float:
    places = [file.tell() for file in source.opened if not file.closed]
    if format := format_by_magic(source):
        if format.count:  # Parquet's columns lie one after the other
            return (len(head.texts) + len(head.faults)) / format.count(source)
        return head.text_bytes / source.size  # Arrow's batches are read whole, however large
    return max(places, default=source.size) / source.size


def settle(sampler: Sampler, given: ReadSettings) -> tuple[ReadSettings, Sample, dict[str, str]]:
    """Return the settings, the sample that they give, and the reason for each one chosen here."""
    if given.chat:
        return given, sampler.take(given), {}
    if not (given.text_field or given.template) and (found := _conversations(sampler, given)):
        return *found, {"chat": "the records are conversations, of which the replies are learned"}
    settings, reasons = given, {}
    try:
        sample = sampler.take(settings)
        lacking = sample.notes.refusal  # a workbook or a member is dropped for this, not refused
        if isinstance(lacking, NoSuchField) and not (given.text_field or given.template):
            with contextlib.suppress(TokenloomError):
                other = dataclasses.replace(given, text_field=_text_field(sampler, given, lacking))
                if (more := sampler.take(other)).text_bytes > sample.text_bytes:
                    settings, sample, reasons["text_field"] = other, more, _NO_TEXT_FIELD
    except NoSuchField as refusal:
        if given.text_field or given.template or refusal.option == "id_field":
            raise
        settings = dataclasses.replace(given, text_field=_text_field(sampler, given, refusal))
        reasons["text_field"] = _NO_TEXT_FIELD
        try:
            sample = sampler.take(settings)
        except NoSuchField as second:
            raise TokenloomError(
                f"{refusal.problem}\n{second.problem}\n"
                "One recipe reads one field from all files, so give it the same name in each."
            ) from None
    first = sampler.sources[0]
    is_default = not (settings.text_field or settings.template)
    if is_default and may_have_fields(first.path) and _has_single_messages(first, given, "text"):
        warn(
            f"{first.name} has one message in each record, which is read as plain text. {_REGROUP}"
        )
    if given.document == "auto" and sample.is_whole and len(sample.texts) < _FEW_DOCUMENTS:
        for document in ("paragraph", "line"):
            finer = dataclasses.replace(settings, document=document)
            if len((cut := sampler.take(finer)).texts) >= _FEW_DOCUMENTS:
                reasons["document"] = "whole files would be too few to hold some out for validation"
                return finer, cut, reasons
    return settings, sample, reasons


def _conversations(sampler: Sampler, given: ReadSettings) -> tuple[ReadSettings, Sample] | None:
    """Read the files as conversations, if that is what most of their records are."""
    if all(may_have_fields(source.path) for source in sampler.sources):
        with contextlib.suppress(TokenloomError):
            sample = sampler.take(settings := dataclasses.replace(given, chat=True))
            if len(sample.texts) > len(sample.malformed):
                return settings, sample
    return None


def _text_field(sampler: Sampler, given: ReadSettings, refusal: NoSuchField) -> str:
    """Find the one field whose prose is several times as long as any other's."""
    if layout_among(name.partition(".")[0] for name in refusal.names):
        raise refusal  # one field of a conversation would be its questions without the replies
    source = next(s for s in sampler.sources if f"{refusal.source}/".startswith(f"{s.name}/"))
    lengths = {}
    for name in refusal.names[:_MOST_FIELDS]:
        if (texts := _values(source, given, name)) and fmean(map(_is_prose, texts)) >= 0.5:
            lengths[name] = sum(map(len, texts))
    rivals = [name for name, length in lengths.items() if length * 3 > max(lengths.values())]
    if not rivals:
        raise refusal
    if len(rivals) > 1:
        template = shlex.quote("\\n".join(f"{{{name}}}" for name in rivals))
        raise TokenloomError(
            f'{source.name} has no field "text", and has prose in {listed(rivals)}.',
            advice=f"Choose one with --text-field, or join them with --template {template}.",
            option="text_field",
        )
    _refuse_part_of_a_conversation(source, given, rivals[0])
    return rivals[0]


def _refuse_part_of_a_conversation(source: Source, given: ReadSettings, name: str) -> None:
    """Refuse a field that is only the first item of a list, or a message without its neighbours."""
    naming = f"--text-field {shlex.quote(name)}"
    for item in re.finditer(r"\.0(?=\.|$)", name):
        outer = name[: item.start()]
        if _values(source, given, f"{outer}.1{name[item.end() :]}"):
            raise TokenloomError(
                f'{source.name} has its prose in the list "{outer}", and a field is only one item.',
                advice=f"If the items are messages, add --chat --text-field {shlex.quote(outer)}. "
                f"To learn the first item alone, add {naming}.",
                option="text_field",
            )
    if _has_single_messages(source, given, name):
        raise TokenloomError(
            f"{source.name} has one message in each record, and not a whole conversation.",
            advice=f"{_REGROUP} To learn each message as plain text, add {naming}.",
            option="text_field",
        )


def _has_single_messages(source: Source, given: ReadSettings, name: str) -> bool:
    """Whether a field beside this one says that now the user speaks, and now the assistant."""
    outer, dot, _ = name.rpartition(".")
    return cost_of(source, given) <= 1 and any(
        {USER, ASSISTANT} <= set(map(role_of, _values(source, given, f"{outer}{dot}{speaker}")))
        for speaker in (*SPEAKERS, "speaker", "author")
    )


def _values(source: Source, given: ReadSettings, name: str) -> list[str]:
    """Return a field's texts in the first records, or none if there is no such field."""
    try:
        return head_of(source, dataclasses.replace(given, text_field=name), 0).texts
    except TokenloomError:
        return []


def _is_prose(text: str) -> bool:
    """Tell prose from a number, a date, an id or a URL, also in scripts that have no spaces."""
    start = text.strip()[:200]
    return (" " in start or not start.isascii()) and sum(map(str.isalpha, start)) * 3 > len(start)
