"""Reading input files from a bucket, each in the version that was listed.

A reader opens a file several times, to tell its format and encoding and to take its digest. So the
start of each object is cached for a while, and for a small object that is all of it.

What reading costs:

- If nothing is new, one paged listing per folder or glob, and one request per object that is named.
  `--exclude` is read every time.
- An object of up to 16 MB takes one request, 32 objects at a time.
- A larger one takes ranged requests of up to 8 MB, split among workers as a local file is. Of
  Parquet, only the wanted columns are fetched.
- Text or JSON Lines on s3:// that is split among workers is downloaded a second time, for the
  digest by which it is known after it has grown.
- Of an object that has grown, the old part is downloaded, to check that it is unchanged.
- An object that has moved or was uploaded again, with the same checksum, costs nothing.
"""

import io
import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import BinaryIO, cast

from xxhash import xxh3_128

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.storage.base import SourceChanged, StoreOutage, scheme
from tokenloom.pipeline.storage.bucket import (
    Bucket,
    ObjectFile,
    ObjectInfo,
    VersionMismatch,
    not_found,
    side_by_side,
    split_url,
)
from tokenloom.pipeline.storage.gcs import GcsStorage
from tokenloom.pipeline.storage.hub import HubBucket
from tokenloom.pipeline.storage.s3 import S3Bucket

SMALL = 16 << 20  # an object up to this size takes one request

_BUCKETS: dict[str | None, type[Bucket]] = {"gs": GcsStorage, "s3": S3Bucket, "hf": HubBucket}
_HEAD = 128 << 10  # how much of a large object is cached
_LEAST_REQUEST = 64 << 10
_MOST_AHEAD = 8 << 20
_KEPT_BYTES = 2 * SMALL
_KEPT_OBJECTS = 2048  # a task has up to 1,024

_kept: OrderedDict[tuple[str, ObjectInfo], bytes] = OrderedDict()
_keeping = threading.Lock()
# The digest of the last large object that was read from its start to its end.
_read_through: dict[tuple[str, ObjectInfo], str] = {}


def locate(url: str) -> tuple[Bucket, str]:
    """Return the bucket that a URL names, and the key within it."""
    kind = scheme(url)
    if kind not in _BUCKETS:
        raise TokenloomError(
            f"{url} is a URL, but not gs://, s3://, hf:// or https://.", advice="Download it first."
        )
    bucket, key = split_url(url)
    return _BUCKETS[kind](f"{kind}://{bucket}"), key


def stat(url: str) -> ObjectInfo:
    """Look up the present version of an object, or raise FileNotFoundError."""
    bucket, key = locate(url)
    if info := bucket.stat(key):
        return info
    raise not_found(url)


def open_object(url: str, info: ObjectInfo | None, until: int = 0) -> BinaryIO:
    """Open one version of an object, by default the present one.

    A read before the offset `until` fetches ahead, but not beyond that offset.
    """
    info = info or stat(url)
    if info.size <= SMALL:
        return io.BytesIO(_start_of(url, info))
    return cast(BinaryIO, _LargeInput(url, info, until))


def digest_in_passing(url: str, info: ObjectInfo) -> str | None:
    """Return the XXH3-128 of a large object, if it has just been read from start to end."""
    return _read_through.get((url, info))


def prefetch(objects: Iterable[tuple[str, ObjectInfo | None]]) -> None:
    """Download one task's small objects side by side, before they are opened in turn."""
    wanted, room = list[tuple[str, ObjectInfo]](), _KEPT_BYTES
    for url, info in objects:
        if info and info.size <= min(SMALL, room) and len(wanted) < _KEPT_OBJECTS:
            wanted.append((url, info))
            room -= info.size
    if len(wanted) > 1:
        side_by_side(lambda one: _start_of(*one), wanted)


def _start_of(url: str, info: ObjectInfo) -> bytes:
    """Return all of a small object or the head of a large one, from the cache if it is there."""
    with _keeping:
        if (url, info) in _kept:
            _kept.move_to_end((url, info))
            return _kept[url, info]
    data = _fetch(url, info, 0, info.size if info.size <= SMALL else _HEAD)
    with _keeping:
        _kept[url, info] = data
        held = sum(map(len, _kept.values()))
        while held > _KEPT_BYTES or len(_kept) > _KEPT_OBJECTS:
            held -= len(_kept.popitem(last=False)[1])
    return data


def _fetch(url: str, info: ObjectInfo, start: int, stop: int) -> bytes:
    (bucket, key), span = locate(url), range(start, min(stop, info.size))
    try:
        data = bucket.read_version(key, span, info.version) if span else b""
    except (VersionMismatch, FileNotFoundError) as error:
        change = "replaced" if isinstance(error, VersionMismatch) else "deleted"
        raise SourceChanged(
            f"{url} was {change} while it was being read.", advice="Run the same command again."
        ) from None
    if len(data) != len(span):  # as from a proxy that ignores ranges
        raise StoreOutage(f"cannot read {url}: asked for {len(span):,} bytes, got {len(data):,}.")
    return data


class _LargeInput(ObjectFile):
    """Keeps the bytes of its last request, and digests the object if it is read in order."""

    def __init__(self, url: str, info: ObjectInfo, until: int) -> None:
        super().__init__(*locate(url), info)
        self._url, self._until = url, until
        self._held, self._held_from = b"", 0
        self._digest, self._digested = xxh3_128(), 0

    def _bytes(self, span: range) -> bytes:
        pieces, at = [], span.start
        while at < span.stop:
            if not 0 <= at - self._held_from < len(self._held):
                self._hold(at, span.stop)
            pieces.append(self._held[at - self._held_from : span.stop - self._held_from])
            at += len(pieces[-1])
        return b"".join(pieces)

    def _hold(self, start: int, stop: int) -> None:
        if start < _HEAD:
            self._held, self._held_from = _start_of(self._url, self._info), 0
        else:
            stop = max(stop, start + _LEAST_REQUEST, min(start + _MOST_AHEAD, self._until))
            self._held, self._held_from = _fetch(self._url, self._info, start, stop), start
        if self._held_from == self._digested:
            self._digest.update(self._held)
            self._digested += len(self._held)
            if self._digested == self._info.size:
                _read_through.clear()
                _read_through[self._url, self._info] = self._digest.hexdigest()
