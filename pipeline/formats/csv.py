"""CSV and TSV, for inputs and for the tables of `substitute`.

Every cell is text, so "null", "NA" and "007" mean what they say.
"""

import contextlib
import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.batch import BATCH_BYTES, MALFORMED, MAX_RECORD_BYTES, DocumentBatch
from tokenloom.pipeline.formats.fields import Fields, NoSuchField, matching
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import Notes

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # for one column, in which commas need no quotes
_HEADER_WITHIN = 30  # lines
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_MOST_LINES = 1_000_000  # in one row, since each takes memory however short it is

# Spark writes no header, and calls the columns _c0, _c1 and so on. In a quoted cell, it puts a
# backslash before a quote or a backslash.
_SPARK_PART = re.compile(r"/part-\d{5,}-[-\w]+[-.]c\d{3}\.csv[^/]*$")
_QUOTED = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ESCAPE = re.compile(r'\\([\\"])')
_ESCAPED_QUOTE = re.compile(rf'\\"[^{_DELIMITERS}"\r\n]')
_DOUBLED_QUOTE = re.compile(rf'[^{_DELIMITERS}\\\n]""|\\""[^{_DELIMITERS}\r\n]')
_NO_NAME = re.compile(r"-?[\d.]+|.{41,}|.*[.!。]", re.DOTALL)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    last_line: int


class _TooLarge(Exception):
    """One line is over the size limit."""


class _Unclosed(csv.Error):
    """A quote stays open for so long that reading on from its line would be a guess."""


def read_csv(stream: FileStream) -> Iterator[DocumentBatch]:
    return _read_documents(stream, ",")


def read_tsv(stream: FileStream) -> Iterator[DocumentBatch]:
    return _read_documents(stream, "\t")


def read_ragged(lines: list[str], file: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the stripped cells of each row, in a table that needs no header.

    The delimiter is the one that comes first on the most lines, since a later one may stand inside
    a cell. Empty rows are skipped, and a quote that is not closed is an error.
    """
    firsts = re.findall(rf'(?m)^(?:"[^"\n]*")?[^\n{_DELIMITERS}]*(.)', "\n".join(lines))
    delimiter = max("\t;" + _DELIMITERS, key=firsts.count)
    ended = _Lines(file, (f"{line}\n" for line in lines))
    for line, cells in _rows(ended, delimiter, 0, Notes(), spaced=True, strict=False):
        if not isinstance(cells, list) or any("\n" in cell and delimiter in cell for cell in cells):
            raise TokenloomError(
                'a " is not closed.', place=f"{file}, line {line}", advice="Close or remove it."
            )
        if any(map(str.strip, cells)):
            yield line, [cell.strip() for cell in cells]


def _read_documents(stream: FileStream, delimiter: str) -> Iterator[DocumentBatch]:
    """Read the rows below the header, which may overrule the delimiter that the suffix suggests."""
    fields = Fields(stream.settings)
    lines = _Lines(
        stream.name,
        itertools.chain.from_iterable(
            [None] if chunk is None else _LINE.findall(stream.decode_text(chunk))
            for _, chunk in stream.line_chunks(is_table=True)
        ),
    )
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    start, head = stream.layout.head, lines.peek(_HEADER_WITHIN)
    is_sparks = bool(_SPARK_PART.search(stream.name) or _ESCAPED_QUOTE.search(start))
    if escaped := is_sparks and not _DOUBLED_QUOTE.search(start):
        head = [*_LINE.findall(_unescaped("".join(line or "\n" for line in head)))]
    header = _find_header(head, fields, delimiter, stream.name)
    if header is None:
        return
    stream.notes.repairs["title_lines"] += sum(map(_has_content, lines.peek(header.line - 1)))
    lines.skip(header.last_line)
    names = [name.strip() for name in header.names]
    places = {name: names.index(matching(name, names) or "") for name in fields.among(names)}
    needed = max(at for at, name in enumerate(names) if name) + 1
    batch, size = DocumentBatch(), 0
    spaced = len(names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    rows = _rows(lines, header.delimiter, len(names), stream.notes, spaced, escaped=escaped)
    for line, cells in rows:
        if cells is None:
            batch.drop_too_large(line)
        elif isinstance(cells, str):
            batch.drop(line, MALFORMED, cells)
        elif not any(map(str.strip, cells)):
            continue
        elif len(cells) < needed or any(map(str.strip, cells[len(names) :])):
            cause = f"the row has {len(cells)} cells, and the header {len(names)}"
            batch.drop(line, MALFORMED, cause)
        elif needed > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header.names:
            stream.notes.repairs["repeated_headers"] += 1  # files joined end to end
        elif fields.plain:
            batch.add(cells[places[fields.plain]], line)
        else:
            fields.add(batch, {name: cells[at] for name, at in places.items()}, line)
        if (size := size + lines.size + 64) > BATCH_BYTES:
            yield batch
            batch, size = DocumentBatch(), 0
    yield batch


def _rows(
    lines: "_Lines",
    delimiter: str,
    width: int,
    notes: Notes,
    spaced: bool,
    strict: bool = True,
    escaped: bool = False,
) -> Iterator[tuple[int, list[str] | str | None]]:
    """Yield each row's first line with its cells, or with its fault, or with None if too large.

    `width` is the number of columns, and `spaced` says that a space follows each delimiter.
    `escaped` says that the file has Spark's backslashes. Otherwise they are tried on a faulty row.
    A stray quote costs its own line only, because the lines that it swallowed are read again.
    """

    def unescaped(line: str) -> str:
        return _unescaped(f'"{line}')[1:] if len(lines.row) > 1 else _unescaped(line)

    def parse() -> list[str]:
        if not escaped:
            try:
                cells = next(usual)
                if len(cells) == width or not strict or not has_escapes('\\"'):
                    return cells
            except csv.Error:
                if not has_escapes('\\"'):
                    raise
            lines.restart_row()
        cells = next(spark)
        notes.repairs["backslash_escapes"] += has_escapes('\\"') or has_escapes("\\\\")
        return cells

    def has_escapes(escape: str) -> bool:
        return any(escape in (line or "") for line in lines.row)

    usual, spark = (
        csv.reader(source, delimiter=delimiter, strict=strict, skipinitialspace=spaced)
        for source in (lines, map(unescaped, lines))
    )
    while first := lines.peek(1):
        line, text = lines.begin_row(), first[0]
        if text is not None and '"' not in text and not spaced:
            yield line, next(lines).removesuffix("\n").split(delimiter)
            continue
        try:
            cells = parse()
            if delimiter == "\t" and _are_whole_rows(lines.row, width):
                notes.repairs["unjoined_rows"] += 1
                lines.keep_first_line()
                cells = (text or "").removesuffix("\n").split("\t")
            yield line, cells
        except _TooLarge:
            lines.keep_first_line()
            yield line, None
        except csv.Error as error:
            if isinstance(error, _Unclosed) and delimiter != "\t":
                raise lines.unclosed() from None
            lines.keep_first_line()
            # Tab-separated files often have no quoting, and a quote is then just a character.
            literal = (text or "").removesuffix("\n").split(delimiter)
            if delimiter in ("\t", _NO_DELIMITER) and len(literal) == width:
                yield line, literal
            elif "new-line" in str(error):
                yield line, "a carriage return stands outside quotes"
            else:
                yield line, 'a quoted cell is not closed, or has a " that is not doubled'


def _unescaped(text: str) -> str:
    """Rewrite Spark's quoted cells in the usual way. `csv` would unescape the other cells too."""

    def rewritten(cell: re.Match[str]) -> str:
        return _ESCAPE.sub(lambda escape: '""' if escape[1] == '"' else "\\", cell[0])

    return _QUOTED.sub(rewritten, text) if "\\" in text else text


def _are_whole_rows(lines: list[str | None], width: int) -> bool:
    """Return whether what was parsed as one row is several rows of a TSV without quoting.

    There, a quote that opens one row and a quote that ends a later row look like a cell that spans
    lines. What gives them away is that each of those lines has every column.
    """
    if len(lines) < 2:
        return False
    rows = [line.split("\t") for line in lines if line and not line.isspace()]
    return all(len(row) == width and row[0].strip() for row in rows)


def _first_rows(head: list[str | None], delimiter: str) -> Iterator[_Header]:
    """Yield each row at the top of the file as a possible header."""
    lines, at = [(text or "")[:65536] for text in head], 0
    while at < len(lines):
        reader = csv.reader(lines[at:], delimiter=delimiter, strict=True)
        try:
            names, count = next(reader), reader.line_num
        except csv.Error:  # a stray quote, which must not swallow the lines below
            names, count = [], 1
            with contextlib.suppress(csv.Error):
                names = next(csv.reader([lines[at]], delimiter=delimiter), [])
        names = [re.sub(r'^( +)"(.*)"$', r"\1\2", name) for name in names]
        yield _Header(at + 1, delimiter, names, at + count)
        at += count


def _find_header(head: list[str | None], fields: Fields, usual: str, file: str) -> _Header | None:
    """Find the first row that has the wanted columns and only narrower title rows above it."""

    def wanted(header: _Header) -> list[str]:
        return fields.among(header.names)

    candidates: list[_Header] = []
    for delimiter in dict.fromkeys(usual + _DELIMITERS):
        widest = 0
        for row in _first_rows(head, delimiter):
            if (width := sum(bool(name.strip()) for name in row.names)) > widest:
                candidates.append(row)
                widest = width
    fitting = [
        header
        for header in candidates
        if all(matching(name, [n.strip() for n in header.names]) for name in wanted(header))
    ]
    if not fitting:
        if not candidates:
            return None
        if header := _numbered_header(candidates, fields):
            return header
        # The likeliest header is the first row with several cells that are filled.
        likely = min(
            candidates, key=lambda h: (not any(map(str.strip, h.names[1:])), h.line, -len(h.names))
        )
        names = [name.strip()[:40] for name in likely.names if name.strip()]
        first = candidates[0]
        is_no_title = first.line == likely.line or _SPARK_PART.search(file)
        if is_no_title and any(map(_NO_NAME.fullmatch, first.names)):
            raise _no_header(first, fields, file)
        missing = next(name for name in fields.among(names) if not matching(name, names))
        raise fields.refusal(file, missing, names, "column")
    header = min(fitting, key=lambda h: (h.line, -len(h.names)))
    names = [name.strip() for name in header.names]
    for name in wanted(header):
        if names.count(matching(name, names) or "") > 1:
            raise TokenloomError(
                f'several columns are named "{name}".',
                place=f"{file}, line {header.line}",
                advice="Keep one.",
            )
    return header._replace(delimiter=_NO_DELIMITER) if len(names) == 1 else header


def _numbered_header(candidates: list[_Header], fields: Fields) -> _Header | None:
    """If the fields are named as in _c1, make up a header that takes no line of the file."""
    for row in candidates:
        names = [f"_c{at}" for at in range(len(row.names))]
        if set(fields.among(names)) <= set(names):
            return _Header(1, row.delimiter, names, 0)
    return None


def _no_header(first: _Header, fields: Fields, file: str) -> TokenloomError:
    """Make the error for a table whose first row looks like data, and suggest its longest cell."""
    names = [f"_c{at}" for at in range(len(first.names))]
    longest = names[first.names.index(max(first.names, key=len))]
    missing = next((name for name in fields.among(names) if name not in names), fields.of_text[0])
    error = fields.refusal(file, missing, names, "column", longest)
    cells = listed(repr(cell[:40]) for cell in first.names[:10])
    cause = f"{error.cause} It seems to have no header, since its first row is {cells}."
    return NoSuchField.from_fields(error.fields(), cause=cause, source=file, names=names)


def _has_content(line: str | None) -> bool:
    return line is None or bool(line.strip(f'{_DELIMITERS} "\n'))


class _Lines:
    """Lines for `csv.reader` that can be looked at early and handed back.

    None stands for a line that is over the size limit.
    """

    def __init__(self, file: str, lines: Iterable[str | None]) -> None:
        self._file, self._unread = file, iter(lines)
        self._ahead: deque[str | None] = deque()
        self.row: list[str | None] = []  # the lines of the current row
        self._before_row = self._handed_back = self.size = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        line = self._ahead.popleft() if self._ahead else next(self._unread)
        self.row.append(line)
        self.size += len(line or "")
        if line is None:
            raise _TooLarge
        if self.size > MAX_RECORD_BYTES or len(self.row) > _MOST_LINES:
            raise _Unclosed
        return line

    def peek(self, count: int) -> list[str | None]:
        self._ahead.extend(itertools.islice(self._unread, max(count - len(self._ahead), 0)))
        return list(itertools.islice(self._ahead, count))

    def skip(self, count: int) -> None:
        for _ in range(count):
            self._ahead.popleft()
        self._before_row += count

    def begin_row(self) -> int:
        """Start a row, and return the number of its first line."""
        self._before_row += len(self.row)
        self.row, self.size = [], 0
        return self._before_row + 1

    def keep_first_line(self) -> None:
        """End the row after its first line, and hand the others back to be read again."""
        self._hand_back(1)

    def restart_row(self) -> None:
        self._hand_back(0)
        self.size = 0

    def unclosed(self) -> TokenloomError:
        return TokenloomError(
            f'a " is not closed within {len(self.row):,} lines.',
            place=f"{self._file}, line {self._before_row + 1}",
            advice="Close or remove it.",
        )

    def _hand_back(self, kept: int) -> None:
        # If every row left a quote open, reading them all again and again would never end.
        self._handed_back += len(self.row) - kept
        if self._handed_back > 2 * _MOST_LINES + 10 * self._before_row:
            raise self.unclosed()
        self._ahead.extendleft(reversed(self.row[kept:]))
        del self.row[kept:]
