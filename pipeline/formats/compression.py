"""Reading a file's bytes, decompressed as its first bytes say, whatever its name is."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from tokenloom.pipeline.batch import BATCH_BYTES
from tokenloom.pipeline.formats.source import CutShort, Damaged, Source
from tokenloom.pipeline.storage.base import SourceChanged

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
)
_MAGIC_BYTES = 10
_PAST_THE_STOP = 1 << 16  # bytes, for the rest of a line that begins before the stop
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


def compression_of(source: Source) -> str | None:
    """Return "gzip", "zstd", "bzip2" or "xz", or None for a file that is not compressed."""
    with source.open() as file:
        head = file.read(_MAGIC_BYTES)
    if match := _MAGIC.match(head):
        return match.lastgroup
    if len(head) < _MAGIC_BYTES and source.path.lower().endswith(SUFFIXES):
        raise _cut_short(source)
    return None


def read_blocks(
    source: Source,
    start: int = 0,
    size: int = BATCH_BYTES,
    stop: int | None = None,
    plain: bool = False,
) -> Iterator[bytes]:
    """Yield blocks of at most `size` bytes. Only an uncompressed file can have a `start`.

    The caller expects to need little beyond `stop`, so the blocks become small there.
    If it knows that the file is not compressed, it sets `plain`, which saves opening it twice.
    """
    kind = None if plain else compression_of(source)
    stop = source.size if stop is None else stop
    with source.open(until=stop + _PAST_THE_STOP) as file:
        if kind is None:
            file.seek(start)
            while (left := source.size - file.tell()) > 0:
                wanted = min(size, left, abs(stop - file.tell()) + _PAST_THE_STOP)
                if not (block := file.read(wanted)):
                    raise SourceChanged(f"{source.name} was shortened while it was being read.")
                yield block
            return
        try:
            if kind == "gzip":
                unzipped = gzip.GzipFile(fileobj=file)
                yield from iter(lambda: unzipped.read(size), b"")
            else:
                yield from _members(file, _DECOMPRESSORS[kind], size)
        except EOFError:
            raise _cut_short(source) from None
        except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise Damaged(f"{source.name} is a damaged {kind} file: {error}") from None


def opened(source: Source) -> BinaryIO:
    """Open the decompressed bytes as a file that cannot seek."""
    return io.BufferedReader(_Blocks(read_blocks(source)))


class _Blocks(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._held = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._held))
        buffer[:count], self._held = self._held[:count], self._held[count:]
        return count


def _members(file: BinaryIO, decompressor: Callable[[], Any], size: int) -> Iterator[bytes]:
    """Decompress every member of an archive, and raise an error if any is damaged.

    The standard library's file objects would take a damaged member for the end of the file.
    """
    data = b""
    while data := data or file.read(size):
        if not (data := data.lstrip(b"\0")):  # padding between members
            continue
        member = decompressor()
        while not member.eof:
            if member.needs_input and not (data := data or file.read(size)):
                raise EOFError
            if block := member.decompress(data, size):
                yield block
            data = b""
        data = member.unused_data


def _cut_short(source: Source) -> CutShort:
    return CutShort(
        f"{source.name} is cut short: the archive ends too early.",
        advice="Copy or download it again.",
    )
