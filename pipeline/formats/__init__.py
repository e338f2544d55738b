"""The table of file formats, and the functions that read a file in whichever format it has.

To add a format, write a module with its reader and give it a line in `FORMATS`, and its name
a place among the choices of --format.
"""

import os
import re
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import BinaryIO

import orjson

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import extraction
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.formats import (
    columnar,
    compression,
    csv,
    documents,
    json,
    text,
    wiki,
)
from tokenloom.pipeline.formats.fields import Fields, NoSuchField
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import Damaged, Notes, Part, Source
from tokenloom.pipeline.settings import AUTO, BASIC, ReadSettings
from tokenloom.pipeline.storage.bucket import side_by_side

PART_BYTES = 16 << 20
# A task has this many times fewer bytes of documents. They are slower still, but each task's output
# costs a slice for every bucket.
DOCUMENT_COST = 16
_MAGIC_BYTES = 1024  # enough for a Git LFS pointer
# What rotation adds to a log's name, as in .1, .2.gz, -20260301.gz and .2026-03-01. A number with
# leading zeros marks a piece of a split file instead.
_ROTATION = re.compile(
    r"(?<=[^/])(\.(0|[1-9]\d*)|[-._][12]\d{3}[-._T\d]*)"
    rf"({'|'.join(map(re.escape, compression.SUFFIXES))})?\Z"
)
_JSON_OBJECT = re.compile(r'\s*(?P<array>\[\s*)?\{\s*"[^"\n]*"\s*:')


def _always(settings: ReadSettings) -> bool:
    return True


def _never(settings: ReadSettings) -> bool:
    return False


@dataclass(frozen=True)
class Format:
    """A kind of input file. Only its name, its suffixes and its reader are required."""

    name: str
    suffixes: tuple[str, ...]
    read: Callable[[FileStream], Iterator[DocumentBatch]] | None  # None for an archive
    # Returns where parts of about this many bytes start. Without it, one worker reads the file.
    split: Callable[[FileStream, int], list[int]] | None = None
    # The first bytes of a binary format. Such a file is neither compressed nor appended to.
    magic: tuple[bytes, ...] = ()
    # Returns the number of records, for a format that stores it.
    count: Callable[[Source], int] | None = None
    # Whether its records have fields, among which --text-field chooses.
    has_fields: bool = True
    # Whether appending lines leaves the earlier documents as they were.
    grows_by_line: Callable[[ReadSettings], bool] = _never
    # Whether appended lines can be read without what precedes them.
    continues: Callable[[ReadSettings], bool] = _never
    # The usual delimiter of a table.
    delimiter: str = ""
    # Whether it is a document or an archive, which is read only with the extra `documents`.
    is_document: bool = False

    @property
    def is_binary(self) -> bool:
        return bool(self.magic) or (self.is_document and self.name != "html")


def _split_zip(stream: FileStream, size: int) -> list[int]:
    """Return the first member of each stretch of about `size` bytes of the archive."""
    firsts: dict[int, int] = {}
    with suppress(Damaged), stream.part.source.open() as file, opened_zip(file) as archive:
        before = 0
        for at, member in enumerate(m for m in archive.infolist() if not m.is_dir()):
            firsts.setdefault(before // size, at)
            before += member.compress_size
    return list(firsts.values())


def opened_zip(file: BinaryIO) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise Damaged(str(error)) from None


_document = partial(Format, has_fields=False, is_document=True)

FORMATS = (
    TEXT := Format(
        "text",
        (".txt", ".text", ".md", ".markdown", ".rst"),
        text.read_text,
        text.split_text,
        has_fields=False,
        grows_by_line=lambda settings: settings.document == "line",
        continues=lambda settings: settings.document != "file",
    ),
    JSONL := Format(
        "jsonl",
        (".jsonl", ".ndjson"),
        json.read_jsonl,
        FileStream.byte_ranges,
        grows_by_line=_always,
        continues=_always,
    ),
    JSON := Format("json", (".json",), json.read_json_array),
    Format("csv", (".csv",), csv.read_csv, grows_by_line=_always, delimiter=","),
    Format("tsv", (".tsv",), csv.read_tsv, grows_by_line=_always, delimiter="\t"),
    Format(
        "parquet",
        (".parquet",),
        columnar.read_parquet,
        columnar.split_parquet,
        magic=(b"PAR1",),
        count=columnar.count_parquet,
    ),
    Format(
        "arrow", (".arrow", ".feather"), columnar.read_arrow, magic=(b"ARROW1", b"\xff\xff\xff\xff")
    ),
    WIKI := Format("wiki", (), wiki.read_articles),
    HTML := _document("html", (".html", ".htm", ".xhtml", ".shtml"), documents.read_html),
    WARC := _document("warc", (".warc", ".wet"), documents.read_warc),
    PDF := _document("pdf", (".pdf",), documents.read_pdf),
    DOCX := _document("docx", (".docx",), documents.read_docx),
    EPUB := _document("epub", (".epub",), documents.read_epub),
    XLSX := _document("xlsx", (".xlsx", ".xlsm"), documents.read_xlsx, has_fields=True),
    ZIP := _document("zip", (".zip",), None, _split_zip),
    TAR := _document("tar", (".tar", ".tgz", ".tbz2", ".txz"), None),
)
SUFFIXES = {suffix: format for format in FORMATS for suffix in format.suffixes}
_NAMES = {format.name: format for format in FORMATS}
_DOCUMENT_STARTS = {
    PDF: re.compile(rb"%PDF-"),
    WARC: re.compile(rb"WARC/\d\.\d+\r?\n"),
    ZIP: re.compile(rb"PK\x03\x04"),
    TAR: re.compile(rb".{257}ustar[\0 ]", re.DOTALL),
}
_ZIPPED = {"word/document.xml": DOCX, "xl/workbook.xml": XLSX, "META-INF/container.xml": EPUB}
_PAGE = re.compile(r"(?is)(?:\s|<\?xml[^>]*>|(?><!--.*?-->))*+<(?:!doctype html|html)[\s>]")


def format_by_name(path: str) -> Format | None:
    """Return the format that a file's suffix names, looking past a suffix such as .gz or .1."""
    stem, suffix = os.path.splitext(path.lower())
    if format := SUFFIXES.get(
        os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix
    ):
        return format
    format = SUFFIXES.get(os.path.splitext(unrotated(path).lower())[1])
    return None if format and format.magic else format


def reads_documents(choice: str | None) -> bool:
    """Return whether documents and archives are read as such, given the value of --format."""
    return choice == AUTO or (choice != BASIC and extraction.is_installed())


def chosen_format(path: str, choice: str | None) -> Format | None:
    """Return the format that a file's name and --format give, or None if its content must tell.

    So that a folder may hold several, --format never overrules a suffix with a binary format, nor
    the suffix of a binary format.
    """
    named, forced = format_by_name(path), _NAMES.get(choice or "")
    if forced and not (named and (named.is_binary or forced.is_binary)):
        return forced
    return None if named and named.is_document and not reads_documents(choice) else named


def cost_of(source: Source, settings: ReadSettings) -> int:
    """Return how many times as long a byte of this file is taken to need as one of plain text."""
    format = chosen_format(source.path, settings.format)
    return DOCUMENT_COST if format and format.is_document else 1


def unrotated(path: str) -> str:
    """Return the path that a rotated log had before, or the same path for any other file."""
    return _ROTATION.sub("", path)


def may_have_fields(path: str) -> bool:
    """Return False if the suffix says that the file is prose."""
    return not (format := format_by_name(path)) or format.has_fields


def format_by_magic(source: Source) -> Format | None:
    """Return the binary format that a file's first bytes announce."""
    with source.open() as file:
        head = file.read(_MAGIC_BYTES)
    source.refuse_pointer(head)
    return next((format for format in FORMATS if head.startswith(format.magic)), None)


def split(whole: Part, settings: ReadSettings) -> list[Part]:
    """Cut a large file into parts that workers can read side by side, if its format allows."""
    size = PART_BYTES // cost_of(whole.source, settings)
    if whole.source.size - whole.start <= size:
        return [whole]
    stream = FileStream(whole, settings, Notes())
    format = format_of(stream)
    if not (starts := format.split(stream, size) if format.split else []):
        return [whole]
    stops = [*starts[1:], None]
    return [replace(whole, start=a, stop=b) for a, b in zip(starts, stops, strict=True)]


def split_all(wholes: Sequence[Part], settings: ReadSettings) -> list[list[Part]]:
    """Split each file. That takes requests for every large object, so those run side by side."""
    large = [w for w in wholes if w.source.stored and w.source.size - w.start > PART_BYTES]
    done = dict(zip(large, side_by_side(partial(split, settings=settings), large), strict=True))
    return [done[w] if large and w in done else split(w, settings) for w in wholes]


def lines_before(part: Part, settings: ReadSettings) -> int:
    """Count the lines before a part by reading them.

    This is slow. It is for an error message, which cannot wait for the earlier parts' counts.
    """
    notes = Notes()
    if part.lines_before and not FileStream(part, settings, notes).layout.seekable:
        return part.lines_before  # such a file is never split, so earlier commits read them all
    if part.start:
        earlier = Part(part.source, 0, part.start)
        stream = FileStream(earlier, replace(settings, document="line"), notes)
        if read := format_of(stream).read:  # an archive's members count their own lines
            deque(read(stream), maxlen=0)
    return notes.lines


def can_continue(source: Source, settings: ReadSettings) -> bool:
    """Return whether lines appended to this file can be read without what precedes them."""
    stream = FileStream(Part(source), settings, Notes())
    return format_of(stream).continues(settings) and stream.layout.continues


def grows_by_line(source: Source, settings: ReadSettings) -> bool:
    """Return whether lines appended to this file leave its earlier documents as they were."""
    return format_of(FileStream(Part(source), settings, Notes())).grows_by_line(settings)


def format_of(stream: FileStream) -> Format:
    format = _format_of(stream)
    if stream.settings.chat and format.read and not format.has_fields:
        raise NoSuchField(
            f"{stream.name} is read as {format.name}, which has no conversations.",
            advice="--chat reads records, as in JSON Lines, CSV or Parquet. To learn from plain "
            "text too, prepare it apart, and name both datasets to train.",
            option="chat",
        )
    return format


def _format_of(stream: FileStream) -> Format:
    source = stream.part.source
    if source.is_ours:
        return JSONL
    choice = stream.settings.format
    named = chosen_format(source.path, choice)
    if named is ZIP or (not named and reads_documents(choice)):  # a Word file is a zip file too
        with suppress(Damaged):
            named = _document_by_content(source) or named
    if named and named.magic and (archive := compression.compression_of(source)):
        raise TokenloomError(f"{source.name} must be unpacked first: it is a {archive} archive.")
    if (not named or named.magic) and (binary := format_by_magic(source) or named):
        return binary
    if named and named not in (JSON, JSONL):
        return named
    return _format_by_text(stream, named)


def _document_by_content(source: Source) -> Format | None:
    with compression.opened(source) as file:
        head = file.read(_MAGIC_BYTES)
    found = next((format for format, start in _DOCUMENT_STARTS.items() if start.match(head)), None)
    if found is ZIP:
        with suppress(Damaged), source.open() as file, opened_zip(file) as archive:
            return next((_ZIPPED[name] for name in archive.namelist() if name in _ZIPPED), ZIP)
    return found


def _format_by_text(stream: FileStream, named: Format | None) -> Format:
    """Let the content decide, as .json and .jsonl are often mixed up, or the suffix is missing."""
    head, path = stream.layout.head, stream.part.source.path
    first, _, rest = head.replace("\r", "\n").lstrip().partition("\n")
    # A suffix such as .js or .ipynb says that the file is meant as text.
    suffix = os.path.splitext(path)[1].lower()
    bare = not suffix[1:].isalpha() or suffix in compression.SUFFIXES
    if named is None and _PAGE.match(head) and reads_documents(stream.settings.format):
        return HTML
    if named is None and bare and wiki.START.match(first + "\n"):
        return WIKI
    if named is None and bare and (start := _JSON_OBJECT.match(head)):
        if start["array"]:
            return JSON
        if not rest:  # the first record is longer than the head
            return JSONL
    try:
        record = orjson.loads(first)
    except orjson.JSONDecodeError:
        if named is JSONL:
            is_array = first.startswith("[") and (not rest.strip() or first.rstrip()[-1] in "[{,")
            return JSON if is_array or first.strip() == "{" else JSONL
        return named or TEXT
    if isinstance(record, dict):
        if named is not JSON or rest.strip():
            return JSONL
        return JSONL if Fields(stream.settings).is_record(record) else JSON
    if named and isinstance(record, list) and not rest.strip():
        return JSON
    return named or TEXT
