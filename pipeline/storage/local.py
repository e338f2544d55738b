"""A folder on a disk. Renames and hard links make writes atomic, and `flock` keeps jobs apart.

These calls go straight to the system, since fsspec's local file system has no fsync and no lock.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_128

from tokenloom.base.errors import Busy
from tokenloom.pipeline.storage.base import WORK, R, Storage, T


class LocalStorage(Storage):
    """The files under a local folder, which need not exist yet."""

    @property
    def is_remote(self) -> bool:
        return False

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def exists(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def size(self, name: str) -> int:
        return os.path.getsize(self.path(name))

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        sizes, root = {}, self.path("")
        for name in names:
            try:
                sizes[name] = os.stat(root + name).st_size
            except (FileNotFoundError, NotADirectoryError):
                continue
        return sizes

    def open(self, name: str) -> BinaryIO:
        return open(self.path(name), "rb")

    def read(self, name: str, span: range | None = None) -> bytes:
        with self.open(name) as file:
            if span is None:
                return file.read()
            file.seek(span.start)
            return file.read(len(span))

    def checksum(self, name: str) -> str:
        with open(self.path(name), "rb") as file:
            digest = hashlib.file_digest(file, xxh3_128).hexdigest()
            if not name.startswith(WORK) and hasattr(os, "posix_fadvise"):
                # A job reads a shard no more. The next one can have its pages, which is quicker
                # than taking new ones, and pushes no spill out of the cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return digest

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return list(map(function, items))

    def names(self, folder: str = "") -> list[str]:
        start = os.path.join(folder, "")
        try:
            return [start + name for name in sorted(os.listdir(self.path(folder)))]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def write(self, name: str, data: bytes | memoryview) -> None:
        with self._staged(name, data) as staged:
            os.replace(staged, self.path(name))

    def write_pieces(self, name: str, pieces: Iterable[bytes]) -> None:
        path = self.path(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial := f"{path}.partial", "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)

    def create(self, files: dict[str, bytes], first: Callable[[], None] | None = None) -> bool:
        with contextlib.ExitStack() as stack:
            staged = {name: stack.enter_context(self._staged(name, d)) for name, d in files.items()}
            if first is not None:
                first()
            for name, data in files.items():
                try:
                    _link(staged[name], self.path(name))
                except FileExistsError:
                    if self.read(name) != data:
                        return False
                folder = os.open(os.path.dirname(self.path(name)), os.O_RDONLY)
                stack.callback(os.close, folder)
                os.fsync(folder)
        return True

    def delete(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)

    def clear_work(self) -> None:
        for name in self.names(WORK):
            self.delete(name)
        with contextlib.suppress(FileNotFoundError):
            os.rmdir(self.path(WORK))

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other jobs on this machine out. The system releases the lock if its holder dies."""
        os.makedirs(self.root, exist_ok=True)
        folder = os.open(self.root, os.O_RDONLY)
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(
                    f"another job is writing {self.root}.",
                    advice="Run this again when it has ended.",
                ) from None
            yield
        finally:
            os.close(folder)

    @contextlib.contextmanager
    def _staged(self, name: str, data: bytes | memoryview) -> Iterator[str]:
        """Write the data to a temporary file, from which it can be renamed or linked to `name`."""
        staged = self.path(f"{WORK}/{uuid.uuid4().hex}.partial")
        for path in (staged, self.path(name)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with open(staged, "wb") as file:
                file.write(data)
                if not name.startswith(WORK):  # scratch files are checked before they are reused
                    file.flush()
                    os.fsync(file.fileno())
            yield staged
        except OSError as error:
            error.filename = error.filename or self.path(name)
            raise
        finally:
            Path(staged).unlink(missing_ok=True)


def _link(staged: str, path: str) -> None:
    """Give the staged file its name, or raise FileExistsError if that name is taken.

    A hard link does this atomically. On a drive without links, such as exFAT, only the lock keeps
    two writers apart.
    """
    try:
        os.link(staged, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        if os.path.exists(path):
            raise FileExistsError(path) from None
        os.replace(staged, path)
