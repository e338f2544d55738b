"""Files to batches of documents. Each format has a module; this one chooses among them."""

import os
from collections.abc import Iterator

import orjson

from tokenloom.pipeline.formats import compression
from tokenloom.pipeline.formats.encoding import UTF8, Layout, layout_of
from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.json_array import read_json_array
from tokenloom.pipeline.formats.jsonl import read_jsonl
from tokenloom.pipeline.formats.source import Batch, Notes, Part, Source
from tokenloom.pipeline.formats.stream import TextStream
from tokenloom.pipeline.formats.text import read_text
from tokenloom.pipeline.settings import ReadSettings

PART_BYTES = 16 << 20

SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    ".json": "json",
}


def format_by_name(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    return SUFFIXES.get(os.path.splitext(stem)[1] if suffix in compression.SUFFIXES else suffix)


def read(part: Part, settings: ReadSettings, notes: Notes) -> Iterator[Batch]:
    layout = _layout(part.source, settings)
    stream, kind = TextStream(part, layout, notes), _text_format(part.source, layout)
    if kind == "text":
        return read_text(stream, settings.document)
    return (read_jsonl if kind == "jsonl" else read_json_array)(stream, Fields(settings))


def split(whole: Part, settings: ReadSettings) -> list[Part]:
    """Parts that workers can read side by side, where a record's start can be recognised."""
    source = whole.source
    if source.size - whole.start <= PART_BYTES:
        return [whole]
    layout = _layout(source, settings)
    kind = _text_format(source, layout)
    if not layout.seekable or not (
        kind == "jsonl" or (kind, settings.document) == ("text", "line")
    ):
        return [whole]
    starts = range(whole.start, source.size, PART_BYTES)
    stops = [*starts[1:], None]
    return [Part(source, a, b, whole.lines_before) for a, b in zip(starts, stops, strict=True)]


def can_continue(source: Source, settings: ReadSettings) -> bool:
    """Whether lines appended to this file can be read without what precedes them."""
    layout = _layout(source, settings)
    kind = _text_format(source, layout)
    return layout.seekable and (kind == "jsonl" or (kind == "text" and settings.document != "file"))


def _layout(source: Source, settings: ReadSettings) -> Layout:
    return layout_of(source, UTF8 if source.is_generator else settings.encoding)


def _text_format(source: Source, layout: Layout) -> str:
    """.json and .jsonl are often mixed up, and some files have no suffix: the content decides."""
    named = format_by_name(source.path)
    if named not in ("json", "jsonl", None):
        return str(named)
    first, _, rest = layout.head.replace("\r", "\n").lstrip().partition("\n")
    try:
        record = orjson.loads(first)
    except orjson.JSONDecodeError:
        if named == "jsonl":
            is_array = first.startswith("[") and (not rest.strip() or first.rstrip()[-1] in "[{,")
            return "json" if is_array or first.strip() == "{" else "jsonl"
        return named or "text"
    if isinstance(record, dict):
        return "jsonl"
    if named and isinstance(record, list) and not rest.strip():
        return "json"
    return named or "text"
