"""What reading from Google Cloud Storage, S3 and the Hugging Face hub have in common.

gcsfs and s3fs send the requests, follow a listing's pages and repeat a failed request a few times.
This module adds what they lack: errors that tell an outage from a refusal, patience for a longer
outage, and a file that stays on one version of an object.
"""

import errno
import io
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, Self

from xxhash import xxh3_64_intdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.storage.base import R, StoreError, StoreOutage, T, scheme

RETRY_SECONDS = 120.0  # how long a request that fails for a passing reason is sent again
PAUSE_SECONDS = 2.0  # between two rounds of the client's own retries
# At 30 ms each, these keep one core busy, and are about the 1,000 writes a second of a new bucket.
PARALLEL_REQUESTS = 32
# A checksum begins with its kind.
CRC32C, ETAG = "crc32c:", "etag:"

_QUEUED = 4096  # a waiting call takes 2 kB, and a terabyte leaves 350,000 files to delete
_URL = re.compile(r"\w+://([a-z0-9][-_.a-z0-9]*[a-z0-9]|(?<=^hf://)[-\w.]+)(?:/(.*))?", re.DOTALL)

_connecting = threading.Lock()


class VersionMismatch(Exception):
    """The object is not of the version that a request was conditional on."""


class ObjectInfo(NamedTuple):
    """What a listing tells about one version of an object."""

    size: int
    modified_ns: int
    version: str  # a generation on Google Cloud Storage, an ETag on S3
    checksum: str

    @classmethod
    def of(cls, size: int, seconds: float, version: str, checksum: str) -> Self:
        """Make the record of an object that was written `seconds` after 1970.

        An input counts as unchanged if its size and time are, but S3 gives only whole seconds. So
        the digits below a millisecond are taken from the version. Datasets store this time.
        """
        fine = xxh3_64_intdigest(version.encode()) % 1_000_000
        return cls(size, round(seconds * 1000) * 1_000_000 + fine, version, checksum)


@dataclass(frozen=True)
class Bucket(ABC):
    """Reads the objects under a URL, by names relative to it.

    A request that is refused raises `StoreError`, and one that keeps failing `StoreOutage`.
    """

    root: str

    @cached_property
    def bucket(self) -> str:
        return split_url(self.root)[0]

    @cached_property
    def prefix(self) -> str:
        """What every key begins with. It is empty, or it ends in a slash."""
        return "".join(f"{part}/" for part in split_url(self.root)[1].split("/") if part)

    def path(self, name: str) -> str:
        return f"{scheme(self.root)}://{self.bucket}/{self.prefix}{name}".rstrip("/")

    def find(self, start: str = "") -> dict[str, ObjectInfo]:
        """List every object whose name begins with `start`, however deep it lies."""
        query = {"prefix": self.prefix + start, "detail": True}
        found = self._request("list", start, lambda fs: fs.find(self.bucket, **query))
        skip = len(f"{self.bucket}/{self.prefix}")
        return {path[skip:]: self._info(details) for path, details in found.items()}

    @abstractmethod
    def stat(self, name: str) -> ObjectInfo | None:
        """Look one object up.

        fsspec's `info` would list the bucket too, which costs ten times as much and needs a right
        that reading does not.
        """

    @abstractmethod
    def read_version(self, name: str, span: range, version: str) -> bytes:
        """Return some bytes of an object as they are stored, in one request.

        Raises `VersionMismatch` if the object was replaced, and FileNotFoundError if it is gone.
        """

    @abstractmethod
    def _file_system(self) -> Any:
        """Return this process's fsspec file system, which all its threads share."""

    @abstractmethod
    def _info(self, details: dict[str, Any]) -> ObjectInfo:
        """Convert the store's description of an object."""

    @abstractmethod
    def _translate(self, error: Exception, verb: str) -> Exception:
        """Return what an error of the client means, or the same error if it is not the store's."""

    def _request(self, verb: str, name: str, send: Callable[[Any], R]) -> R:
        """Call `send` with the file system, again and again for as long as an outage may last."""
        url, deadline = self.path(name), time.monotonic() + RETRY_SECONDS
        while True:
            try:
                with _connecting:
                    fs = self._file_system()
                return send(fs)
            except Exception as error:
                fault = self._translate(error, verb)
            if not isinstance(fault, StoreOutage) or time.monotonic() >= deadline:
                break
            time.sleep(PAUSE_SECONDS)
        if isinstance(fault, StoreOutage):
            cause = f"it kept failing for {RETRY_SECONDS:.0f} s ({fault.cause})."
            raise StoreOutage(f"cannot {verb} {url}: {cause}")
        if isinstance(fault, StoreError):
            raise StoreError(f"cannot {verb} {url}: {fault.cause}", advice=fault.advice)
        raise not_found(url) if isinstance(fault, FileNotFoundError) else fault


class ObjectFile(io.RawIOBase):
    """One version of an object as a seekable file. Each read is a request.

    fsspec's files look the object up again as they open, so they may read a later version than the
    one that was listed.
    """

    def __init__(self, bucket: Bucket, name: str, info: ObjectInfo) -> None:
        self._bucket, self._name, self._info, self._position = bucket, name, info, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._info.size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL), self._bucket.path(self._name))
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = self._info.size - self._position
        count = left if size is None or size < 0 else min(size, left)
        data = self._bytes(range(self._position, self._position + count)) if count > 0 else b""
        self._position += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()  # the default would make a request for every 8 kB

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _bytes(self, span: range) -> bytes:
        try:
            return self._bucket.read_version(self._name, span, self._info.version)
        except VersionMismatch:
            url = self._bucket.path(self._name)
            raise TokenloomError(f"{url} was replaced while it was being read.") from None


def split_url(url: str) -> tuple[str, str]:
    """Return the bucket that a URL names, and the key within it."""
    if match := _URL.fullmatch(url):
        return match[1], match[2] or ""
    advice = f"Write {scheme(url)}://BUCKET/PATH, the bucket in lower case."
    raise TokenloomError(f"{url} does not name a bucket.", advice=advice)


def side_by_side(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map a function that waits for a server over items, in threads. The first error ends it."""
    results, left = list[R](), iter(items)
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
        while some := list(islice(left, _QUEUED)):
            results += threads.map(function, some)
    return results


def not_found(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url)


def one_line(reason: object) -> str:
    """Return a client's own words in a form that fits into one of our sentences."""
    return " ".join(str(reason).split()).rstrip(".") or type(reason).__name__
