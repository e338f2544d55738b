"""Reading the members of zip and tar archives, one at a time and by the rules of a folder.

A member is held in memory, or in a nameless temporary file if it is large. No name from an archive
ever becomes a path. A member that cannot be read is one drop, and so is the rest of a damaged
archive.
"""

import contextlib
import errno
import io
import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import IO, Any, BinaryIO, NamedTuple

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import DocumentBatch, Drop
from tokenloom.pipeline.extraction import BROKEN, ENCRYPTED, NO_TEXT, OVER_LIMIT, NoText
from tokenloom.pipeline.formats import compression, documents
from tokenloom.pipeline.formats.fields import NoSuchField
from tokenloom.pipeline.formats.lines import FileStream
from tokenloom.pipeline.formats.source import Damaged, Notes, Part, Source
from tokenloom.pipeline.inputs import layouts
from tokenloom.pipeline.storage.base import SourceChanged, StoreError

DEEPEST = 3  # archives within one another, counting the outermost
# An archive is refused if it unpacks to over both of these. Real text shrinks about tenfold.
_LARGE, _MOST_GROWTH = 500_000_000, 100
_IN_MEMORY = 64 << 20
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError)


class _Member(NamedTuple):
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]
    is_encrypted: bool = False


@dataclass
class _Room:
    """How many bytes an archive, with all those within it, may still unpack to."""

    limit: int
    used: int = 0

    def take(self, size: int) -> None:
        self.used += size
        if self.used > self.limit:
            raise NoText(OVER_LIMIT, f"it unpacks to over {self.limit:,} bytes")


def read_archive(
    stream: FileStream, purpose: layouts.Purpose, room: _Room | None = None, depth: int = 1
) -> Iterator[DocumentBatch]:
    """Yield the batches of an archive's members. A part of a zip file is a range of its members."""
    part, notes = stream.part, stream.notes
    room = room or _Room(max(_LARGE, part.source.size * _MOST_GROWTH))
    members = _zipped if formats.format_of(stream) is formats.ZIP else _tarred
    try:
        if depth > DEEPEST:
            raise NoText(OVER_LIMIT, f"it lies within {DEEPEST} other archives")
        names = list[str]()
        with contextlib.suppress(Damaged, *_DAMAGE):  # what precedes the damage is still read
            for member in members(part.source):
                room.take(member.size + tarfile.BLOCKSIZE)
                names.append(member.name)
        wanted = _wanted(names, purpose)
        for at, member in enumerate(members(part.source)):
            if not part.start <= at < (part.stop or at + 1):
                continue
            if member.name not in wanted:
                notes.repairs["skipped_members"] += 1
                if not formats.format_by_name(member.name) and not _is_hidden(member.name):
                    notes.unknown_members[os.path.splitext(member.name)[1].lower()] += 1
                continue
            notes.members += 1
            for batch in _read_member(stream, member, purpose, room, depth):
                batch.member = f"{member.name}/{batch.member}".removesuffix("/")
                yield batch
        if not wanted:
            raise NoText(NO_TEXT, "it holds no file of a known format")
    except NoText as failure:  # Every part of a zip file finds this, and the first one tells.
        yield DocumentBatch(drops=[Drop(1, *failure.args)] * (not part.start))
    except (Damaged, *_DAMAGE) as error:
        cause = f"the archive is cut short or damaged, and the rest is not read ({error})"
        yield DocumentBatch(drops=[Drop(1, BROKEN, cause.partition("\n")[0])])


def _wanted(names: list[str], purpose: layouts.Purpose) -> set[str]:
    def is_data(name: str) -> bool:
        folder, slash, base = name.rpartition("/")
        if _is_hidden(name):
            return False
        return bool(formats.format_by_name(name)) or layouts.is_data(
            base, lambda other: folder + slash + other in present
        )

    present = set(names)
    paths = [f"/{name}" for name in names if is_data(name)]
    left_out = layouts.left_out(paths, "", "", purpose, lambda path: b"")
    return {path[1:] for path in paths if path not in left_out}


def _is_hidden(name: str) -> bool:
    return any(map(layouts.is_hidden, name.split("/")))


def _read_member(
    outer: FileStream, member: _Member, purpose: layouts.Purpose, room: _Room, depth: int
) -> Iterator[DocumentBatch]:
    notes = Notes()
    try:
        if member.is_encrypted:
            raise NoText(ENCRYPTED, "it needs a password")
        with _held(member, f"{outer.name}/{member.name}") as source:
            stream = FileStream(Part(source), outer.settings, notes)
            if (format := formats.format_of(stream)).read:
                yield from format.read(stream)
            else:
                yield from read_archive(stream, purpose, room, depth + 1)
    except NoText as failure:
        yield DocumentBatch(drops=[Drop(1, *failure.args)])
    except NoSuchField as refusal:
        yield documents.lacking(refusal, notes)
    except (StoreError, SourceChanged):
        raise
    except TokenloomError as error:
        yield DocumentBatch(drops=[Drop(notes.lines + 1, BROKEN, error.problem)])
    finally:
        outer.notes.absorb(notes)


def _zipped(source: Source) -> Iterator[_Member]:
    with source.open(until=source.size) as file, formats.opened_zip(file) as archive:
        for info in archive.infolist():
            opener = lambda info=info: archive.open(info)  # noqa: E731
            if not info.is_dir():
                yield _Member(
                    _name(info.filename), info.file_size, opener, bool(info.flag_bits & 1)
                )


def _tarred(source: Source) -> Iterator[_Member]:
    with compression.opened(source) as file:
        archive = tarfile.open(fileobj=file, mode="r|", errors="replace", tarinfo=_Strict)  # noqa: SIM115
        while info := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            if info.isfile():
                yield _Member(_name(info.name), info.size, lambda: archive.extractfile(info))
        while file.read(1 << 20):  # a compressed file's checksum is at its end
            pass


class _Strict(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        """`tarfile` would take a damaged or missing header for the archive's end."""
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                raise
            raise tarfile.ReadError(str(error)) from None


def _name(stored: str) -> str:
    """Spell a member's name without what could make it look like a path outside the archive."""
    parts = stored.replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", ".", ".."))


@dataclass(frozen=True)
class _Held(Source):
    content: bytes | IO[bytes] = field(default=b"", repr=False)

    def open(self, until: int = 0) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        return io.BufferedReader(_View(self.content.fileno(), self.size))


@contextlib.contextmanager
def _held(member: _Member, name: str) -> Iterator[Source]:
    with contextlib.ExitStack() as stack:
        source = _Held(name, name, member.size, 0)
        try:
            with member.open() or io.BytesIO() as file:
                if member.size <= _IN_MEMORY:
                    source = replace(source, content=file.read())
                else:
                    source = replace(source, content=(copy := tempfile.TemporaryFile()))  # noqa: SIM115
                    stack.enter_context(copy).writelines(iter(lambda: file.read(1 << 20), b""))
                    copy.flush()
        except (NotImplementedError, ValueError, OSError, *_DAMAGE) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise  # the disk has failed, whereas bzip2 gives damage no number
            raise NoText(BROKEN, f"it cannot be unpacked ({error})") from None
        yield source


class _View(io.RawIOBase):
    """A position of its own in an open file, since a reader opens its source several times."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self._size, self._position = descriptor, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count
