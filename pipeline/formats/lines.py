"""Reading a file in any encoding and compression as lines of UTF-8, counting every repair."""

import codecs
import re
from collections.abc import Iterator
from functools import cached_property, partial

import numpy as np

from tokenloom.pipeline.batch import MAX_RECORD_BYTES
from tokenloom.pipeline.formats.compression import read_blocks
from tokenloom.pipeline.formats.encoding import (
    UTF8,
    WINDOWS_1252,
    Layout,
    guess_encoding,
    layout_of,
)
from tokenloom.pipeline.formats.source import CutShort, Notes, Part
from tokenloom.pipeline.settings import ReadSettings

_SURROGATE = re.compile(rb"\xed[\xa0-\xbf][\x80-\xbf]")
_LONE_CR = re.compile(rb"\r(?!\n)")
_NOT_ASCII_LINE = re.compile(rb"^[^\n\x80-\xff]*[\x80-\xff].*", re.MULTILINE)


class FileStream:
    """What a format's reader is called with: a part of a file, the settings, and the notes.

    The methods give the part as text. A binary format opens `part.source` itself.
    """

    def __init__(self, part: Part, settings: ReadSettings, notes: Notes) -> None:
        self.part, self.settings, self.notes = part, settings, notes
        self.name = part.source.name

    @cached_property
    def layout(self) -> Layout:
        source = self.part.source
        return layout_of(source, UTF8 if source.is_ours else self.settings.encoding)

    def byte_ranges(self, size: int) -> list[int]:
        """Return the starts of ranges of `size` bytes, if lines can be read from any byte on."""
        starts = range(self.part.start, self.part.source.size, size)
        return list(starts) if self.layout.seekable else []

    def line_chunks(self, is_table: bool = False) -> Iterator[tuple[int, bytes | None]]:
        """Yield chunks of whole lines, each after the number of its first line.

        In place of a line that is over the size limit, the chunk is None.
        """
        part = self.part
        # A line belongs to the part in which it begins, so look for a newline from one byte early.
        at = max(part.start - 1, 0)
        skipping = part.start > 0
        held: list[bytes] = []
        held_size = 0
        blocks = self._blocks(at, is_table)
        at += 0 if part.start else self.layout.hole + self.layout.mark
        for block in blocks:
            last = part.stop is not None and at + len(block) >= part.stop
            end = block.find(b"\n", max(part.stop - 1 - at, 0)) + 1 if last and part.stop else 0
            at += len(block)
            if end:
                block = block[:end]
            first_end = block.find(b"\n") + 1
            if not skipping and held_size + (first_end or len(block)) > MAX_RECORD_BYTES:
                held, held_size, skipping = [], 0, True
                self.notes.lines += 1
                yield self.notes.lines, None
            if skipping:
                if not first_end and last and not self.notes.lines:
                    return  # no line begins in this part
                block, skipping = (block[first_end:], False) if first_end else (b"", True)
            if cut := block.rfind(b"\n") + 1:
                chunk = b"".join([*held, memoryview(block)[:cut]])
                held, held_size = [], 0
                first_line = self.notes.lines + 1
                self.notes.lines += _count_lines(chunk)
                yield first_line, chunk
            held.append(block[cut:])
            held_size += len(block) - cut
            if end:
                return
        if held_size:
            self.notes.lines += 1
            chunk, held = b"".join(held), []
            yield self.notes.lines, chunk

    def text_blocks(self) -> Iterator[str]:
        """Yield all of the text in pieces of bounded size, however long its lines are."""
        held = b""
        for block in self._blocks(self.part.start):
            block = held + block
            # Hold back what may be half of a character or of a CRLF.
            cut = len(block) - 1
            while cut > max(len(block) - 4, 0) and block[cut] & 0xC0 == 0x80:
                cut -= 1
            cut -= block[cut - 1 : cut] == b"\r"
            held = block[cut:]
            yield self.decode_text(block[:cut])
        yield self.decode_text(held)

    def decode_text(self, raw: bytes) -> str:
        """Decode a chunk, with LF for CRLF, and U+FFFD for what cannot be decoded."""
        if b"\r\n" in raw:
            self.notes.repairs["line_ends"] += raw.count(b"\r\n")
            raw = raw.replace(b"\r\n", b"\n")
        try:
            return self.decode(raw, lenient=True)
        except UnicodeDecodeError:
            raw = self._without_surrogates(raw)
            text = raw.decode(UTF8, "replace")
            self.notes.repairs["invalid_utf8"] += text.count("\ufffd") - raw.count(b"\xef\xbf\xbd")
            return text

    def decode(self, raw: bytes, lenient: bool = False) -> str:
        """Decode UTF-8, or those lines that are in Windows-1252.

        Damage raises UnicodeDecodeError, except in Windows-1252 if `lenient` is set.
        """
        try:
            return raw.decode()
        except UnicodeDecodeError:
            if self._is_windows_1252:
                return _NOT_ASCII_LINE.sub(partial(self._from_windows_1252, lenient), raw).decode()
            text = _SURROGATE.sub("\ufffd".encode(), raw).decode()
            self._without_surrogates(raw)
            return text

    def _without_surrogates(self, raw: bytes) -> bytes:
        raw, count = _SURROGATE.subn("\ufffd".encode(), raw)
        self.notes.repairs["lone_surrogates"] += count
        return raw

    def _from_windows_1252(self, lenient: bool, line: re.Match[bytes]) -> bytes:
        try:
            return line[0].decode().encode()  # a UTF-8 line, in a file put together from both
        except UnicodeDecodeError:
            text = line[0].decode(WINDOWS_1252, "replace" if lenient else "strict")
            self.notes.repairs["windows_1252"] += 1
            self.notes.repairs["invalid_utf8"] += text.count("\ufffd")
            return text.encode()

    @cached_property
    def _is_windows_1252(self) -> bool:
        if self.layout.declared or self.layout.encoding != UTF8:
            return False
        guess = self.layout.guess or guess_encoding(self.part.source, can_recode=False)
        return guess == WINDOWS_1252

    def _blocks(self, start: int, is_table: bool = False) -> Iterator[bytes]:
        """Yield the bytes from `start` on, recoded, without the mark, and with LF for a lone CR."""
        hole, mark = (0, 0) if self.part.start else (self.layout.hole, self.layout.mark)
        self.notes.repairs["leading_zeros"] += bool(hole)
        self.notes.repairs["byte_order_marks"] += bool(mark)
        plain = not self.layout.compressed
        blocks = read_blocks(self.part.source, start, stop=self.part.stop, plain=plain)
        blocks = _without_first(blocks, hole + mark)
        if self.layout.encoding != UTF8:
            blocks = self._recoded(blocks)
        ends_lines_with_cr = self.layout.ends_lines_with_cr(is_table)
        for block in blocks:
            if ends_lines_with_cr and (is_table or b"\n" not in block):
                block, count = _LONE_CR.subn(b"\n", block)
                self.notes.repairs["line_ends"] += count
            if block:
                yield block

    def _recoded(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        encoding = self.layout.encoding
        line = 1 + (self.part.lines_before if self.part.start else 0)
        self.notes.repairs["recoded_files"] += 1
        self.notes.repairs["guessed_encodings"] += bool(self.layout.guess)
        errors = "surrogatepass" if encoding.startswith("utf-") else "strict"
        try:
            for text in codecs.iterdecode(blocks, encoding, errors):
                line += text.count("\n")
                yield text.encode(UTF8, "surrogatepass")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise CutShort(
                f"this is not valid {encoding} ({error.reason}).",
                place=f"{self.name}, line {line}",
                advice="The file is damaged or cut short, or needs another --encoding.",
            ) from None


def _count_lines(chunk: bytes) -> int:
    """Count newlines, several times as fast as `bytes.count` does."""
    return int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))


def _without_first(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        yield block[count:]
        count = max(count - len(block), 0)
