"""A JSON array of records, or records that each span lines, read one at a time.

There is no telling where the next record begins after a syntax error, so one is fatal.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.jsonl import TOO_DEEP
from tokenloom.pipeline.formats.source import BATCH_BYTES, MAX_RECORD_BYTES, Batch, CutShort
from tokenloom.pipeline.formats.stream import TextStream

_CONTENT = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)
_LONGEST_TOKEN = 32  # a value or an error this near the window's end may be due to the window


def read_json_array(stream: TextStream, fields: Fields) -> Iterator[Batch]:
    window, checked = _Window(stream), False
    records = window.records()
    while True:
        batch, first, full = Batch(), [], window.passed + BATCH_BYTES
        for line, record in records:
            fields.add(batch, record, line)
            if not checked:
                first.append(record)
            if window.passed > full:
                break
        fields.require(first, stream.name)
        checked = True
        if not batch.texts and not batch.drops:
            stream.notes.lines = window.line
            return
        yield batch


class _Window:
    """The stretch of the text that is in memory, and a place in it."""

    def __init__(self, stream: TextStream) -> None:
        self._name, self._blocks = stream.name, stream.text_blocks()
        self._text, self._at = "", 0
        self.line, self.passed = 1, 0

    def records(self) -> Iterator[tuple[int, Any]]:
        while symbol := self._peek():
            if symbol != "[":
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
                raise self._fault(TOO_DEEP) from None
            except ValueError as error:  # a number of thousands of digits
                raise self._fault(str(error)) from None
            self._advance(end)
            return value

    def _grow(self) -> bool:
        """Double what lies ahead, so that a long record is parsed only a few times."""
        ahead = len(self._text) - self._at
        if ahead > MAX_RECORD_BYTES:
            raise self._fault(f"the record is over the limit of {MAX_RECORD_BYTES:,} bytes")
        pieces, size = [], 0
        for block in self._blocks:
            pieces.append(block)
            if (size := size + len(block)) > min(ahead, MAX_RECORD_BYTES - ahead):
                break
        if size:
            self._text, self._at = "".join([self._text[self._at :], *pieces]), 0
        return size > 0

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self.passed += to - self._at
        self._at = to

    def _fault(self, cause: str, kind: type[TokenloomError] = TokenloomError) -> TokenloomError:
        return kind(f"{self._name}, line {self.line}: cannot read this JSON: {cause}.")

    def _cut_short(self) -> TokenloomError:
        return self._fault("the file is cut short", CutShort)
