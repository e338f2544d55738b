"""Plain text and Markdown, in which a document is the file, a passage, a paragraph or a line."""

import re
from collections.abc import Iterable, Iterator

from tokenloom.pipeline.batch import MAX_RECORD_BYTES, DocumentBatch
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import Notes

# Whole lines, each chunk after the number of its first. None stands for a line that is too long.
Chunks = Iterable[tuple[int, str | None]]

# These count characters. A passage is long enough to fill a row, and short enough that one novel
# gives hundreds of them to shuffle and to split.
SMALL_FILE = 32_768
SHORTEST_PASSAGE = 4_096
LONGEST_PASSAGE = 16_384

_BLANK_LINES = re.compile(r"\n(?:[^\S\n]*\n)+")
# Where a passage may end, from the best place to the worst.
_CUTS = (_BLANK_LINES, re.compile(r"\n"), re.compile(r"[.!?]\s+|[。！？।]"), re.compile(r"\s+"))


def read_text(stream: FileStream) -> Iterator[DocumentBatch]:
    if (document := stream.settings.document) == "auto":
        return _passages(stream.text_blocks(), stream.notes)
    if document == "file":
        return _file(stream.text_blocks())
    chunks = (
        (number, None if chunk is None else stream.decode_text(chunk))
        for number, chunk in stream.line_chunks()
    )
    return _paragraphs(chunks) if document == "paragraph" else _lines(chunks)


def cut(text: str, document: str, whole: int = SMALL_FILE) -> Iterator[DocumentBatch]:
    """Cut extracted text as a file of it would be. "auto" leaves up to `whole` characters uncut."""
    if document == "file" or (document == "auto" and len(text) <= whole):
        return _file([text])
    if document == "auto":
        return _passages(iter([text]), Notes())
    return _paragraphs([(1, text)]) if document == "paragraph" else _lines([(1, text)])


def split_text(stream: FileStream, size: int) -> list[int]:
    """Split only if each line is a document. Otherwise a cut depends on all that precedes it."""
    return stream.byte_ranges(size) if stream.settings.document == "line" else []


def _file(blocks: Iterable[str]) -> Iterator[DocumentBatch]:
    batch, pieces, size = DocumentBatch(), [], 0
    for piece in blocks:
        pieces.append(piece)
        if (size := size + len(piece.encode())) > MAX_RECORD_BYTES:
            batch.drop_too_large(1)
            break
    else:
        batch.add("".join(pieces), 1)
    yield batch


def _passages(blocks: Iterator[str], notes: Notes) -> Iterator[DocumentBatch]:
    """Yield a small file whole, and a large one as passages that, joined, are the file.

    Where the blocks end does not affect the cuts.
    """
    text, line, large = "", 1, False
    while True:
        block = next(blocks, None)
        text += block or ""
        large = large or len(text) > SMALL_FILE
        batch, at = DocumentBatch(), 0
        while large and len(text) - at > (SHORTEST_PASSAGE if block is None else SMALL_FILE):
            end = _end_of_passage(text, at)
            batch.add(text[at:end], line)
            line += text.count("\n", at, end)
            at = end
        text = text[at:]
        if block is None:
            if text or not large:
                batch.add(text, line)
            notes.lines = line + text.count("\n") - (not text or text.endswith("\n"))
            yield batch
            return
        yield batch


def _end_of_passage(text: str, start: int) -> int:
    latest = min(start + LONGEST_PASSAGE, len(text))
    for cut in _CUTS:
        if match := cut.search(text, start + SHORTEST_PASSAGE, latest):
            end = match.end()
            # Trailing space would be a passage of its own, and be dropped as empty.
            is_last = len(text) - start <= SMALL_FILE and text[end:].isspace()
            return len(text) if is_last else end
        if latest == len(text):
            break
    return latest


def _paragraphs(chunks: Chunks) -> Iterator[DocumentBatch]:
    held: list[str] = []
    first_line = size = 0

    def close(batch: DocumentBatch) -> None:
        nonlocal size
        if size > MAX_RECORD_BYTES:
            batch.drop_too_large(first_line)
        elif size:
            batch.add("\n".join(held), first_line)
        held.clear()
        size = 0

    for number, chunk in chunks:
        batch = DocumentBatch()
        if chunk is None:
            first_line, size = first_line if size else number, MAX_RECORD_BYTES + 1
            continue
        for line, text in enumerate(_split(chunk), number):
            if not text or text.isspace():
                close(batch)
                continue
            first_line, size = first_line if size else line, size + len(text)
            if size <= MAX_RECORD_BYTES:
                held.append(text)
        yield batch
    close(batch := DocumentBatch())
    yield batch


def _lines(chunks: Chunks) -> Iterator[DocumentBatch]:
    for number, chunk in chunks:
        batch = DocumentBatch()
        if chunk is None:
            batch.drop_too_large(number)
        else:
            for line, text in enumerate(_split(chunk), number):
                if text and not text.isspace():
                    batch.add(text, line)
        yield batch


def _split(chunk: str) -> list[str]:
    """Split at LF alone. `splitlines` would also cut at U+2028 and at form feeds."""
    return chunk.removesuffix("\n").split("\n")
