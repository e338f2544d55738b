"""Web pages, crawls, PDFs, Word files, e-books and workbooks.

Nothing here ends a job over a file's content: a file that gives no text is one drop with a reason.
These formats count no lines, so a file that has changed is read again as a whole.
"""

import codecs
import contextlib
from collections.abc import Callable, Iterator
from email.message import Message
from functools import wraps
from typing import Any, BinaryIO

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.batch import MAX_RECORD_BYTES, DocumentBatch, Drop
from tokenloom.pipeline.extraction import BROKEN, INSTALL, NO_TEXT, OVER_LIMIT, NoText, process
from tokenloom.pipeline.formats import compression, pages, text
from tokenloom.pipeline.formats.fields import Fields, NoSuchField, matching
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import Damaged, Notes
from tokenloom.pipeline.settings import CleanSettings

Reader = Callable[[FileStream], Iterator[DocumentBatch]]

_LARGEST_PAGE = 20_000_000  # bytes of markup
_WHOLE_PAGE = 131_072  # characters. A longer page is a book, and is cut into passages as one.
_HEADER_WITHIN = 30  # rows
_OUR_TITLE = " · tokenloom</title>".encode()
_PAGE_TYPES = ("text/html", "application/xhtml+xml")


def _never_fatal(read: Reader) -> Reader:
    @wraps(read)
    def guarded(stream: FileStream) -> Iterator[DocumentBatch]:
        try:
            yield from read(stream)
        except NoText as failure:
            yield DocumentBatch(drops=[Drop(1, *failure.args)])
        except Damaged as error:
            yield DocumentBatch(drops=[Drop(1, BROKEN, error.problem)])

    return guarded


@_never_fatal
def read_html(stream: FileStream) -> Iterator[DocumentBatch]:
    data = _whole(stream, _LARGEST_PAGE)
    if _OUR_TITLE in data[:4096]:  # it quotes the corpus and the model's samples
        raise NoText(NO_TEXT, "it is a report of tokenloom's")
    found = _page_text(stream, data, stream.settings.encoding)
    return text.cut(found, stream.settings.document, _WHOLE_PAGE)


@_never_fatal
def read_pdf(stream: FileStream) -> Iterator[DocumentBatch]:
    return text.cut(_pdf_text(stream, _whole(stream)), stream.settings.document)


@_never_fatal
def read_docx(stream: FileStream) -> Iterator[DocumentBatch]:
    return text.cut(process.call("office.word_text", _whole(stream)), stream.settings.document)


@_never_fatal
def read_epub(stream: FileStream) -> Iterator[DocumentBatch]:
    """A chapter begins a new document, unless the whole file is to be one."""
    chapters = process.call("office.chapters", _whole(stream))
    line, document = 0, stream.settings.document
    for chapter in ["\n\n".join(chapters)] if document == "file" else chapters:
        for batch in text.cut(chapter, document):
            batch.shift_lines(line)
            yield batch
        line += chapter.count("\n") + 2


@_never_fatal
def read_xlsx(stream: FileStream) -> Iterator[DocumentBatch]:
    """Read the rows of each sheet that has the wanted columns."""
    fields, sheets = Fields(stream.settings), process.call("office.sheets", _whole(stream))
    sheets = [(name, rows) for name, rows in sheets if any(map(any, rows))]
    tables = [(name, rows, at) for name, rows in sheets if (at := _header(rows, fields))]
    if not sheets:
        raise NoText(NO_TEXT, "its sheets are empty")
    if not tables:
        top = sheets[0][1][:_HEADER_WITHIN]
        names = [name.strip()[:40] for name in max(top, key=_filled) if name.strip()]
        missing = next(name for name in fields.among(names) if not matching(name, names))
        yield lacking(fields.refusal(stream.name, missing, names, "column"), stream.notes)
        return
    stream.notes.repairs["skipped_members"] += len(sheets) - len(tables)
    for name, rows, header in tables:
        stream.notes.repairs["title_lines"] += sum(map(any, rows[: header - 1]))
        batch = DocumentBatch(member=name * (len(tables) > 1))
        for line, cells in enumerate(rows[header:], header + 1):
            if _filled(cells):  # of two columns with one name, the first counts
                record = zip(map(str.strip, rows[header - 1][::-1]), cells[::-1], strict=True)
                fields.add(batch, dict(record), line)
        yield batch


def lacking(refusal: NoSuchField, notes: Notes) -> DocumentBatch:
    """Drop a workbook or an archive's member that lacks the text's field, and note the refusal."""
    notes.refusal = notes.refusal or refusal
    return DocumentBatch(drops=[Drop(1, BROKEN, f"{refusal.problem} {refusal.advice}")])


def _header(rows: list[list[str]], fields: Fields) -> int | None:
    """Return the number of the first row that has the wanted columns."""
    for number, row in enumerate(rows[:_HEADER_WITHIN], 1):
        if all(matching(name, [cell.strip() for cell in row]) for name in fields.among(row)):
            return number
    return None


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def read_warc(stream: FileStream) -> Iterator[DocumentBatch]:
    """Read a crawl's pages and PDFs, or a WET file's texts. The id is the URL."""
    try:
        from warcio.archiveiterator import ArchiveIterator
    except ImportError:
        raise TokenloomError(f"{stream.name} needs: {INSTALL}") from None
    from warcio.exceptions import ArchiveLoadFailed

    number = 0
    try:
        with compression.opened(stream.part.source) as file:
            for number, record in enumerate(ArchiveIterator(file), 1):
                if record.rec_type in ("response", "resource", "conversion"):
                    yield from _crawled(stream, record, number)
                while record.raw_stream.read(1 << 20):
                    pass
                if record.length is None or record.raw_stream.limit:
                    raise EOFError
    except Damaged as error:
        yield DocumentBatch(drops=[Drop(number + 1, BROKEN, error.problem)])
    except (ArchiveLoadFailed, EOFError, ValueError, AttributeError):
        cause = "the crawl is cut short or damaged here, and the rest is not read"
        yield DocumentBatch(drops=[Drop(max(number, 1), BROKEN, cause)])


def _crawled(stream: FileStream, record: Any, number: int) -> Iterator[DocumentBatch]:
    url, http = record.rec_headers.get_header("WARC-Target-URI"), record.http_headers
    kind = Message()
    kind["Content-Type"] = (http or record.rec_headers).get_header("Content-Type", "text/html")
    media, encoding = kind.get_content_type(), None
    with contextlib.suppress(LookupError):
        encoding = codecs.lookup(kind.get_content_charset("")).name
    try:
        if http and http.get_statuscode() != "200":
            raise NoText(NO_TEXT, f"the answer has the status {http.get_statuscode()}")
        if media not in (*_PAGE_TYPES, "text/plain", "application/pdf"):
            raise NoText(NO_TEXT, f"it is {media}")
        data = _limited(record.content_stream(), _LARGEST_PAGE)
        if len(data) < _LARGEST_PAGE and record.raw_stream.limit and not record.raw_stream.read(1):
            return  # the file ends within this record
        if media in _PAGE_TYPES:
            found = _page_text(stream, data, encoding)
        elif media == "text/plain":
            found = process.call("html.decoded", data, encoding).replace("\r\n", "\n")
        else:
            found = _pdf_text(stream, data)
    except NoText as failure:
        yield DocumentBatch(drops=[Drop(number, failure.args[0], f"{url}: {failure.args[1]}")])
        return
    for batch in text.cut(found, stream.settings.document, _WHOLE_PAGE):
        batch.columns = {"line": [number] * len(batch.texts), "id": [url] * len(batch.texts)}
        yield batch


def _page_text(stream: FileStream, data: bytes, encoding: str | None) -> str:
    if data.startswith(b"%PDF-"):  # a browser may save one under a page's name
        return _pdf_text(stream, data)
    found: str = process.call("html.main_text", data, encoding)
    if b"\xef\xbf\xbd" not in data:
        stream.notes.repairs["invalid_utf8"] += found.count("\ufffd")
    return found


def _pdf_text(stream: FileStream, data: bytes) -> str:
    found = process.call("pdf.pages", data)
    stream.notes.repairs["scanned_pages"] += found.count(None)
    printed = list(filter(None, found))
    bare = pages.without_running_heads(printed)
    stream.notes.running_heads += (heads := sum(map(len, printed)) - sum(map(len, bare)))
    if isinstance(stream.settings, CleanSettings) and stream.settings.drop_repeated_lines:
        stream.notes.repairs["repeated_lines"] += heads
        return pages.paragraphs(bare)
    return pages.paragraphs(printed)


def _whole(stream: FileStream, most: int = MAX_RECORD_BYTES) -> bytes:
    with compression.opened(stream.part.source) as file:
        data = _limited(file, most)
    stream.part.source.refuse_pointer(data[:1024])
    return data


def _limited(file: BinaryIO, most: int) -> bytes:
    pieces, size = [], 0
    while piece := file.read(1 << 20):
        pieces.append(piece)
        if (size := size + len(piece)) > most:
            raise NoText(OVER_LIMIT, f"it is over the limit of {most:,} bytes")
    return b"".join(pieces)
