"""Google Cloud Storage, through gcsfs. Conditional writes take the place of links and locks.

A commit is one write with `ifGenerationMatch=0`. Of two writers one wins, and the other dedups
again. The lock is the object `.tokenloom-lease`, which its holder rewrites every 5 s. A job that
resumes checks its scratch files by the server's checksums, without downloading them. A generator's
output passes through one local temporary file on its way to the bucket. A local job imports no
client.
"""

import base64
import contextlib
import functools
import gzip
import io
import logging
import mimetypes
import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import IO, Any, BinaryIO

import google_crc32c

from tokenloom.pipeline.storage.base import WORK, R, Storage, StoreError, StoreOutage, T
from tokenloom.pipeline.storage.bucket import (
    CRC32C,
    Bucket,
    ObjectFile,
    ObjectInfo,
    VersionMismatch,
    not_found,
    one_line,
    side_by_side,
)
from tokenloom.pipeline.storage.lease import ABSENT, Lease, request_timeout

EMULATOR = "STORAGE_EMULATOR_HOST"
CHUNK = 32 << 20  # the most that one request of an upload sends

_READ_AHEAD = 1 << 20
_LONGEST_LISTING = 10_000_000  # gcsfs ends a listing here, and does not say so
_OBJECT = "b/{}/o/{}"
_SIGN_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."


@dataclass(frozen=True)
class GcsStorage(Bucket, Storage):
    """The objects under a gs:// URL. A folder exists for as long as it holds an object."""

    timeout: float = field(default=60.0, repr=False, compare=False)  # for one request's answer
    _leases: list[Lease] = field(default_factory=list, init=False, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return GcsStorage, (self.root,)  # a lease stays with the process that holds it

    @property
    def is_remote(self) -> bool:
        return True

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return side_by_side(function, items)

    def stat(self, name: str) -> ObjectInfo | None:
        details = self.describe(name)
        return self._info(details) if details else None

    def describe(self, name: str) -> dict[str, Any] | None:
        """Return all that the server tells about an object, or None if there is no such object."""
        request = ("GET", _OBJECT, self.bucket, self.prefix + name)
        with contextlib.suppress(FileNotFoundError):
            return self._request("read", name, lambda fs: fs.call(*request, json_out=True))
        return None

    def exists(self, name: str) -> bool:
        if name and self.stat(name):
            return True
        # No folder of ours has a suffix, and a listing costs ten times as much as a lookup.
        return not os.path.splitext(name)[1] and bool(self._ls(name, delimiter="", max_results=1))

    def size(self, name: str) -> int:
        return self._existing(name).size

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        wanted = set(names)
        listings = map(self.find, sorted({os.path.join(os.path.dirname(n), "") for n in wanted}))
        return {n: info.size for found in listings for n, info in found.items() if n in wanted}

    def checksum(self, name: str) -> str:
        return self._existing(name).checksum.removeprefix(CRC32C)

    def find(self, start: str = "") -> dict[str, ObjectInfo]:
        if len(found := super().find(start)) >= _LONGEST_LISTING:
            raise StoreError(
                f"cannot list {self.path(start)}: it holds {_LONGEST_LISTING:,} objects or more.",
                advice="Name its folders one by one.",
            )
        return found

    def names(self, folder: str = "") -> list[str]:
        root = f"{self.bucket}/{self.prefix}"
        return sorted({path[len(root) :] for path in self._ls(folder) if path.startswith(root)})

    def open(self, name: str) -> BinaryIO:
        info = self._existing(name)
        if info.size <= _READ_AHEAD:
            return io.BytesIO(self.read(name))
        return io.BufferedReader(ObjectFile(self, name, info), _READ_AHEAD)

    def read(self, name: str, span: range | None = None) -> bytes:
        if span is not None:
            return self.read_version(name, span, None) if span else b""

        def send(fs: Any) -> bytes:
            headers, data = self._get(fs, name, {})
            told = re.search(r"crc32c=([^,]+)", ",".join(headers.getall("X-Goog-Hash", [])))
            if told and CRC32C + told[1] != checksum_of(data):
                raise StoreOutage("the download failed its checksum")
            return gzip.decompress(data) if headers.get("Content-Encoding") == "gzip" else data

        return self._request("read", name, send)

    def read_version(self, name: str, span: range, version: str | None) -> bytes:
        headers = {"Range": f"bytes={span.start}-{span.stop - 1}"}
        return self._request("read", name, lambda fs: self._get(fs, name, headers, version)[1])

    def download(self, name: str, path: Path) -> None:
        """Copy an object that may be larger than memory to a local file."""

        def send(fs: Any) -> None:
            fs.get_file(self.path(name), str(path), concurrency=1)
            with path.open("rb") as file:
                data, info = mapped(file, path.stat().st_size), self.stat(name)
            # The sizes differ if the server has undone a Content-Encoding.
            if info and info.size == len(data) and info.checksum not in (checksum_of(data), ""):
                raise StoreOutage("the download failed its checksum")

        self._request("read", name, send)

    def write(self, name: str, data: bytes | memoryview) -> None:
        self.upload(name, data)

    def write_pieces(self, name: str, pieces: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile() as file:  # a failed upload must be able to start again
            file.writelines(pieces)
            file.flush()
            self.upload(name, mapped(file, file.tell()))

    def create(self, files: dict[str, bytes], first: Callable[[], None] | None = None) -> bool:
        if first is not None:
            first()
        for name, data in files.items():
            try:
                self.upload(name, data, replacing=ABSENT)
            except VersionMismatch:
                if self.read(name) != data:
                    return False
        return True

    def upload(
        self,
        name: str,
        data: bytes | memoryview,
        *,
        replacing: str | None = None,
        labels: dict[str, str] | None = None,
    ) -> ObjectInfo:
        """Store an object, and check that the server computes the same checksum of it.

        If `replacing` is given, the object must be of that version, or be `ABSENT`. A request whose
        answer was lost is sent again, so a `VersionMismatch` may be caused by this very upload.
        """
        self._check_lease()
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        checksum = checksum_of(view)
        # gcsfs follows an object that it sends whole with a bare "\n", and a server may take a
        # final "\r" for part of that line break. A chunk is sent as it is.
        chunk = min(len(view), CHUNK) if view[-1:] == b"\r" else CHUNK

        def send(fs: Any) -> ObjectInfo:
            answer = fs.pipe_file(
                self.path(name),
                view,
                metadata=labels,
                content_type=mimetypes.guess_type(name)[0],
                if_generation_match=replacing,
                chunksize=chunk,
            )
            is_described = isinstance(answer, dict)  # an upload in chunks returns only its address
            info = self._info(answer) if is_described else self.stat(name)
            if info and info.checksum in (checksum, ""):
                return info
            if info and is_described:
                self.delete(name, info.version)
            raise StoreOutage("the upload failed its checksum")

        return self._request("write", name, send)

    def delete(self, name: str, version: str | None = None) -> None:
        """Delete an object if it exists and, where `version` is given, is of that version."""
        self._check_lease()
        request = ("DELETE", _OBJECT, self.bucket, self.prefix + name)
        with contextlib.suppress(FileNotFoundError, VersionMismatch):
            self._request("delete", name, lambda fs: fs.call(*request, ifGenerationMatch=version))

    def clear_work(self) -> None:
        self.each(self.delete, self.find(f"{WORK}/"))

    @contextlib.contextmanager
    def lock(self) -> Iterator[Lease]:
        """Keep out other jobs, on any machine. If the lease is lost, this object's writes fail."""
        with Lease(replace(self, timeout=request_timeout())) as lease:
            self._leases.append(lease)
            try:
                yield lease
            finally:
                self._leases.remove(lease)

    def _check_lease(self) -> None:
        for lease in self._leases:
            lease.check()

    def _existing(self, name: str) -> ObjectInfo:
        if info := self.stat(name):
            return info
        raise not_found(self.path(name))

    def _ls(self, folder: str, **query: Any) -> list[str]:
        start = os.path.join(folder, "")
        query["prefix"] = self.prefix + start
        return self._request("list", start, lambda fs: fs.ls(self.bucket, **query))

    def _get(self, fs: Any, name: str, headers: dict[str, str], version: str | None = None) -> Any:
        """Return the headers and the body of a download.

        Unlike `cat_file`, this gets the bytes as they are stored. If the server had to undo a
        Content-Encoding, it would ignore the range.
        """
        headers = {**headers, "Accept-Encoding": "gzip"}
        url = fs.url(f"{self.bucket}/{self.prefix}{name}")
        return fs.call("GET", url, headers=headers, ifGenerationMatch=version)

    def _file_system(self) -> Any:
        emulator = os.environ.get(EMULATOR)
        endpoint = None if emulator else os.environ.get("API_ENDPOINT_OVERRIDE")
        return _connect(os.getpid(), emulator, endpoint, self.timeout)

    def _info(self, details: dict[str, Any]) -> ObjectInfo:
        created = details.get("timeCreated")
        seconds = datetime.fromisoformat(created).timestamp() if created else 0.0
        checksum = CRC32C + details["crc32c"] if details.get("crc32c") else ""
        return ObjectInfo.of(int(details["size"]), seconds, str(details["generation"]), checksum)

    def _translate(self, error: Exception, verb: str) -> Exception:
        if isinstance(error, ImportError):
            advice = "Install it with: pip install 'tokenloom[gcp]'"
            return StoreError("gcsfs is not installed.", advice=advice)
        from gcsfs import retry
        from google.auth.exceptions import GoogleAuthError, TransportError

        reason, status = one_line(error), getattr(error, "code", None)
        if isinstance(error, FileExistsError | retry.GenerationMismatchError):
            return VersionMismatch()
        if isinstance(error, FileNotFoundError) and verb in ("list", "write"):
            advice = f"Make it with: gcloud storage buckets create gs://{self.bucket}"
            return StoreError(f"there is no bucket {self.bucket}.", advice=advice)
        # A TransportError arises on the way to a token, so the credentials may be good.
        if isinstance(error, TransportError | TimeoutError):
            return StoreOutage(reason)
        if isinstance(error, GoogleAuthError | retry.NonRetryableError) or status == 401:
            return StoreError(f"there are no valid Google credentials ({reason}).", advice=_SIGN_IN)
        if type(error) is OSError and reason.startswith("Forbidden"):  # gcsfs has no class for 403
            role = "objectUser" if verb in ("write", "delete") else "objectViewer"
            advice = f"The account needs the role roles/storage.{role} on gs://{self.bucket}."
            said = one_line(str(error).partition("\n")[2] or "Forbidden")
            return StoreError(f"permission denied (403 {said}).", advice=advice)
        if retry.is_retriable(error):
            return StoreOutage(reason)
        if isinstance(error, retry.HttpError):
            return StoreError(f"{status} {reason.removesuffix(f', {status}')}.")
        return StoreError(f"{reason}.") if isinstance(error, ValueError) else error


def checksum_of(data: bytes | memoryview) -> str:
    """Return the checksum that the `ObjectInfo` of an object with this content has."""
    checksum, view = google_crc32c.Checksum(), memoryview(data)
    for start in range(0, len(view), 1 << 20):
        checksum.update(bytes(view[start : start + (1 << 20)]))
    return CRC32C + base64.b64encode(checksum.digest()).decode()


def mapped(file: IO[bytes], size: int) -> memoryview:
    """Return the first `size` bytes of a file, without loading them into memory."""
    return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b"")


@functools.cache
def _connect(process: int, emulator: str | None, endpoint: str | None, timeout: float) -> Any:
    """Make one file system per process, since a fork must not share its parent's connections."""
    # gcsfs would ask the metadata address what kind of machine this is, for Google's statistics.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "true")
    from aiohttp import ClientTimeout

    # The class that `gcsfs` itself exports would first ask about each bucket over gRPC.
    from gcsfs.core import GCSFileSystem

    # gcsfs logs a traceback for each error that it raises, and we report those errors ourselves.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
    return GCSFileSystem(
        project="",
        # The search for credentials ends at the metadata address, which an emulator does not need.
        token="anon" if emulator else "google_default",
        endpoint_url=endpoint,
        requests_timeout=ClientTimeout(sock_connect=timeout, sock_read=timeout),
        session_kwargs={
            "trust_env": True,  # for HTTPS_PROXY
            "auto_decompress": False,  # see `_get`
            "headers": {"Accept-Encoding": "identity"},
        },
        use_listings_cache=False,
        skip_instance_cache=True,
    )
