"""JSON Lines, and JSON files that hold an array, one object, or records that span lines."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.batch import (
    BATCH_BYTES,
    MALFORMED,
    MAX_RECORD_BYTES,
    TOO_LARGE,
    DocumentBatch,
)
from tokenloom.pipeline.formats import wrapped
from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import CutShort

_TOO_DEEP = "the record is nested too deeply"
_CONTENT = re.compile(r"\S")
_MESSAGES = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_TOKEN = 32  # a value or an error this near the window's end may just be cut off by it

# Three bytes of JSON, "{},", take 72 in Python, so a record's size does not bound its memory.
_MOST_VALUES = 10_000_000
_TOO_MANY = f"the record is over the limit of {_MOST_VALUES:,} keys and values"
_BEFORE_A_VALUE = ",:[{"
_MOST_IN_A_BATCH = 4096  # for records inside an object, which do not move the window


def read_jsonl(stream: FileStream) -> Iterator[DocumentBatch]:
    """Read a record per line. A line that cannot be parsed costs that record alone."""
    fields, checked = Fields(stream.settings), stream.part.start > 0
    for number, chunk in stream.line_chunks():
        batch = DocumentBatch()
        if chunk is None:
            batch.drop_too_large(number)
            yield batch
            continue
        if len(chunk) > _MOST_VALUES:  # only a chunk's first line can be longer than a block
            end = chunk.find(b"\n") + 1 or len(chunk)
            if _has_too_many_values(chunk[:end]):
                batch.drop(number, TOO_LARGE, _TOO_MANY)
                number, chunk = number + 1, chunk[end:]
        unusual, plain = [], fields.plain
        texts, lines, ids = batch.texts, batch.lines, batch.ids
        for line, raw in enumerate(io.BytesIO(chunk), number):  # three times as fast as `split`
            try:
                record = orjson.loads(raw)
            except orjson.JSONDecodeError:
                if not raw.strip(b" \t\r\n\xef\xbb\xbf"):
                    continue
                try:
                    record = _parse_leniently(stream, raw.removesuffix(b"\n"))
                except ValueError as error:
                    batch.drop(line, MALFORMED, str(error))
                    continue
            if type(record) is dict and type(text := record.get(plain)) is str:
                texts.append(text)  # `batch.add`, without the cost of a call
                lines.append(line)
                ids.append(None)
                checked = True
            else:
                fields.add(batch, record, line)
                if not checked:
                    unusual.append(record)
        if unusual and not checked:
            fields.require(unusual, stream.name)
            checked = True
        yield batch


def _has_too_many_values(raw: bytes) -> bool:
    """Count the keys and values in a record, or in the start of one, without parsing it."""
    marks = _BEFORE_A_VALUE.encode()
    if sum(map(raw.count, marks)) <= _MOST_VALUES:
        return False
    # Those inside strings do not count. Without the escaped ones, each quote opens or closes one.
    data = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    count, in_string = 0, np.zeros(1, bool)
    for at in range(0, len(data), BATCH_BYTES):
        block = data[at : at + BATCH_BYTES]
        in_string = np.logical_xor.accumulate(block == ord('"')) ^ in_string[-1]
        if (count := count + sum(map(block[~in_string].tobytes().count, marks))) > _MOST_VALUES:
            return True
    return False


def _parse_leniently(stream: FileStream, raw: bytes) -> Any:
    """Parse what orjson refuses but real files hold: lone surrogates, NaN, raw tabs, a mark."""
    try:
        line = stream.decode(raw)
        if line.startswith("\ufeff"):
            stream.notes.repairs["byte_order_marks"] += 1
        return json.loads(line.removeprefix("\ufeff"), strict=False)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start + 1} is not valid UTF-8; another encoding needs --encoding"
        ) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {cause} at column {error.colno}") from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def read_json_array(stream: FileStream) -> Iterator[DocumentBatch]:
    """Read one record at a time. A syntax error is fatal: it hides where the next one begins."""
    fields, window, checked = Fields(stream.settings), _JsonBuffer(stream), False
    records = window.records(fields)
    while True:
        batch, first, full = DocumentBatch(), [], window.passed + BATCH_BYTES
        for line, record in records:
            fields.add(batch, record, line)
            if not checked:
                first.append(record)
            if window.passed > full or len(batch.texts) + len(batch.drops) >= _MOST_IN_A_BATCH:
                break
        fields.require(first, stream.name)
        checked = True
        if not batch.texts and not batch.drops:
            stream.notes.lines = window.line
            return
        yield batch


class _JsonBuffer:
    """The stretch of the text that is in memory, which `json` parses a record at a time.

    ijson would not do: it refuses NaN, which `json.dump` writes, as well as raw tabs and trailing
    commas. It also garbles lone surrogates, and gives no line numbers.
    """

    def __init__(self, stream: FileStream) -> None:
        self._name, self._blocks = stream.name, stream.text_blocks()
        self._text, self._at = "", 0
        self.line, self.passed = 1, 0

    def records(self, fields: Fields) -> Iterator[tuple[int, Any]]:
        """Yield each item of a top-level array, or other top-level value, after its line.

        If the file is one object that holds the records, each comes after its number instead. With
        --chat, an array of messages is one record.
        """
        if self._peek() == "{":
            line, first = self.line, self._value()
            inside = None if self._peek() else wrapped.records_in(first, fields, self._name)
            yield from [(line, first)] if inside is None else enumerate(inside, 1)
        while symbol := self._peek():
            if symbol != "[" or (fields.chat and _MESSAGES.match(self._text, self._at)):
                yield self.line, self._value()
                continue
            self._advance(self._at + 1)
            while self._peek() != "]":
                yield self.line, self._value()
                if (symbol := self._peek()) == ",":
                    self._advance(self._at + 1)
                elif symbol != "]":
                    raise self._fault("expected , or ]") if symbol else self._cut_short()
            self._advance(self._at + 1)

    def _peek(self) -> str:
        """Move to the next character that is not space and return it, or "" at the end."""
        while not (match := _CONTENT.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._grow():
                return ""
        self._advance(match.start())
        return match[0]

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end + _LONGEST_TOKEN > len(self._text) and self._grow():
                    continue
            except json.JSONDecodeError as error:
                in_string = error.msg.startswith("Unterminated")
                if (in_string or error.pos + _LONGEST_TOKEN > len(self._text)) and self._grow():
                    continue
                self._advance(error.pos)
                if in_string or error.pos >= len(self._text.rstrip()):
                    raise self._cut_short() from None
                raise self._fault(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self._fault(_TOO_DEEP) from None
            except ValueError as error:  # a number of thousands of digits
                raise self._fault(str(error)) from None
            self._advance(end)
            return value

    def _grow(self) -> bool:
        """Double what lies ahead, so that a long record is parsed only a few times."""
        ahead = len(self._text) - self._at
        if ahead > MAX_RECORD_BYTES:
            raise self._too_large(f"the record is over the limit of {MAX_RECORD_BYTES:,} bytes")
        if ahead > _MOST_VALUES and _has_too_many_values(self._text[self._at :].encode()):
            raise self._too_large(_TOO_MANY)
        pieces, size, values = [], 0, 0
        for block in self._blocks:
            pieces.append(block)
            if (size := size + len(block)) > min(ahead, MAX_RECORD_BYTES - ahead):
                break
            if (values := values + sum(map(block.count, _BEFORE_A_VALUE))) > _MOST_VALUES // 2:
                break
        if size:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return size > 0

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self.passed += to - self._at
        self._at = to

    def _fault(self, cause: str, kind: type[TokenloomError] = TokenloomError) -> TokenloomError:
        return kind(f"cannot read this JSON: {cause}.", place=f"{self._name}, line {self.line}")

    def _too_large(self, cause: str) -> TokenloomError:
        advice = "If it holds the records, save them as an array or as JSON Lines."
        return TokenloomError.from_fields(self._fault(cause).fields(), advice=advice)

    def _cut_short(self) -> TokenloomError:
        return self._fault("the file is cut short", CutShort)
