"""Recognising a file's content, also while the file is being written.

For each file, a commit stores a `Position`: how much was read, and a digest by which to recognise
that content after the file has grown or moved. The digest is the content's XXH3-128, the checksum
that an object store lists for it, or both with a comma between. A space and a short hash of the
first line follow, to find the candidates for a renamed file quickly.
"""

import base64
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, Self

import google_crc32c
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128

from tokenloom.pipeline.formats import format_by_name
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.listing import stamp_of
from tokenloom.pipeline.storage import objects as files
from tokenloom.pipeline.storage.base import SourceChanged
from tokenloom.pipeline.storage.bucket import CRC32C, ETAG

LARGE_LOG = 16 << 20  # bytes, above which a growing file is not hashed from its start each time
_MOST_LOGS = 256
_MARK_BYTES = 4096
FIRST_LINE_BYTES = 256


@dataclass(frozen=True)
class Pinned(Source):
    """A file that may still be written, renamed or replaced, held to what it was when chosen.

    Opening it raises `SourceChanged` if it is no longer that. Reading ends by opening the file once
    more for its digest, so no change slips through.
    """

    length: int = 0  # of the whole file, whereas `size` leaves out an unfinished last line
    may_grow: bool = False
    mark: int = 0

    @classmethod
    def of(cls, source: Source, size: int, may_grow: bool) -> Self:
        with open(source.path, "rb") as file:
            mark = _mark_of(file, size)
        name, path, modified = source.name, source.path, source.modified_ns
        pin = {"length": source.size, "may_grow": may_grow, "mark": mark}
        return cls(name, path, size, modified, source.validation, identity=source.identity, **pin)  # type: ignore[arg-type]

    def open(self, until: int = 0) -> BinaryIO:
        file = super().open(until)
        same = stamp_of(os.fstat(file.fileno())) == (self.length, self.modified_ns, *self.identity)
        if (same or self.may_grow) and _mark_of(file, self.size) == self.mark:
            return file
        file.close()
        raise SourceChanged(f"{self.name} changed while it was being read.")


@dataclass(frozen=True)
class Displaced(Source):
    """A position that a commit stores without reading, as of a file that another has replaced."""

    is_file = False
    content: str = ""


def content_of(source: Source) -> str:
    """Return what a `Position` stores: the digests of all that was read and of the first line."""
    if isinstance(source, Displaced):
        return source.content
    return source.digest or f"{digest_of(source)} {first_line_key(start_of(source))}"


def digest_of(source: Source) -> str:
    """Return the digest of a source's content.

    A large object is downloaded for this only if it may grow and its store lists no CRC, because
    an ETag cannot be computed from the start of a longer object.
    """
    if source.digest is not None:
        return source.digest
    if _is_large_log(source):
        return _log_digest(source, source.size)
    if not source.stored or not (checksum := _checksum(source, source.size)):
        return _xxh3(source)
    cannot_grow = (format := format_by_name(source.path)) and format.magic
    if source.size > files.SMALL and (cannot_grow or checksum.startswith(CRC32C)):
        return checksum
    return f"{files.digest_in_passing(source.path, source.stored) or _xxh3(source)},{checksum}"


def begins_with(source: Source, size: int, digests: Collection[str]) -> bool:
    """Return whether the source's first `size` bytes have one of these digests."""
    if _is_large_log(source):
        return _log_digest(source, size) in digests
    checksum, known = _checksum(source, size), [digest.split(",") for digest in digests]
    if checksum and any(checksum in kinds for kinds in known):
        return True
    # Unlike a CRC, an ETag may differ for the same content.
    if checksum.startswith(CRC32C):
        known = [kinds for kinds in known if not kinds[-1].startswith(CRC32C)]
    wanted = {kinds[0] for kinds in known if not kinds[0].startswith(ETAG)}
    if not wanted:
        return False
    digest, crc = xxh3_128(), google_crc32c.Checksum()
    needs_crc = any(one.startswith(CRC32C) for one in wanted)
    with source.open(until=size) as file:
        _hash_up_to(file, size, [digest, crc] if needs_crc else [digest])
    return bool(wanted & {digest.hexdigest(), CRC32C + base64.b64encode(crc.digest()).decode()})


def _checksum(source: Source, size: int) -> str:
    """Return the checksum that the store lists, if it covers exactly `size` bytes."""
    return source.stored.checksum if source.stored and source.stored.size == size else ""


def _xxh3(source: Source) -> str:
    digest = xxh3_128()
    with source.open(until=source.size) as file:
        _hash_up_to(file, source.size, [digest])
    return digest.hexdigest()


def _hash_up_to(file: BinaryIO, size: int, digests: Sequence[Any]) -> None:
    """Update each digest with the bytes from the file's position up to the offset `size`."""
    while block := file.read(min(size - file.tell(), 1 << 20)):
        for digest in digests:
            digest.update(block)


class _Hashed(NamedTuple):
    size: int
    mark: int
    state: xxh3_128
    source: Source


_hashed: dict[str, _Hashed] = {}  # how far each large log has been hashed, by path


def _is_large_log(source: Source) -> bool:
    return isinstance(source, Pinned) and source.may_grow and source.size > LARGE_LOG


def _log_digest(source: Source, size: int) -> str:
    """Hash a growing file on from where the last call stopped, so that only its growth costs time.

    An edit goes unnoticed if the file also grows, and both ends of what was hashed stay the same.
    """
    last, state = _hashed.pop(source.path, None), xxh3_128()
    with source.open() as file:
        if (
            last
            and last.size <= size
            and _may_have_grown(last.source, source)
            and _mark_of(file, last.size) == last.mark
        ):
            state = last.state
            file.seek(last.size)
        _hash_up_to(file, size, [state])
        if file.tell() == size:
            _hashed[source.path] = _Hashed(size, _mark_of(file, size), state, source)
    if len(_hashed) > _MOST_LOGS:
        del _hashed[next(iter(_hashed))]
    return state.hexdigest()


def _may_have_grown(old: Source, new: Source) -> bool:
    """Return whether these are one file, either as it was or longer."""
    is_longer = old.identity[0] == new.identity[0] and old.size < new.size
    return is_longer or old.identity == new.identity


def _mark_of(file: BinaryIO, size: int) -> int:
    """Hash both ends of a file's first `size` bytes, as a quick check that they are unchanged."""
    count = min(size, _MARK_BYTES)
    ends = (os.pread(file.fileno(), count, start) for start in (0, size - count))
    return xxh3_64_intdigest(b"".join(ends))


def start_of(source: Source) -> bytes:
    with source.open() as file:
        return file.read(min(source.size, FIRST_LINE_BYTES))


def first_line_key(start: bytes) -> str:
    """Hash the first line of a file that begins with these bytes."""
    return xxh3_64_hexdigest(start.partition(b"\n")[0].rstrip(b"\r"))[:12]
