"""Inputs that workers cannot open: standard input, a web address, and a table in memory.

Each is copied to a scratch file once, and is then a file like any other, known by its content.
"""

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit, urlunsplit

from xxhash import xxh3_64, xxh3_64_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.formats import format_by_name
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.tables import Table
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import StoreError, scheme
from tokenloom.pipeline.storage.bucket import one_line
from tokenloom.pipeline.storage.objects import stat

STDIN = "-"
_SUFFIXES = {"text/csv": ".csv", "text/tab-separated-values": ".tsv", "application/json": ".json"}
_PIECE = 1 << 20
_PATIENCE = 60  # seconds for which a server may be silent


class Feed(NamedTuple):
    name: str
    # Returns a file's name, whose suffix may tell the format, and the content.
    open: Callable[[], tuple[str, Iterator[bytes]]]
    validation: bool
    is_ours: bool = False


def is_feed(item: Any) -> bool:
    is_web = isinstance(item, str) and scheme(item) in ("http", "https")
    return is_web or isinstance(item, Table) or (isinstance(item, str) and item == STDIN)


def feed_of(item: str | Table, validation: bool) -> Feed:
    if isinstance(item, Table):
        return Feed(item.name, lambda: ("table.jsonl", item.json_lines()), validation, is_ours=True)
    if item == STDIN:
        return Feed("<stdin>", lambda: ("stdin", _standard_input()), validation)
    # A password, or the signature in a query, must not end up in the dataset or in a message.
    parts = urlsplit(item)
    query = parts.query and xxh3_64_hexdigest(parts.query.encode())[:8]
    name = urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, query, ""))
    return Feed(name, partial(_download, item, name), validation)


def stage(feed: Feed, folder: str) -> Source:
    """Copy a feed into a folder, which may be a gs:// URL.

    A hash of the content takes the place of the file's time. So equal data is known to be read,
    and an interrupted job finds its finished work.
    """

    def hashed() -> Iterator[bytes]:
        for piece in pieces:
            digest.update(piece)
            yield piece

    storage, digest, (file, pieces) = open_storage(folder), xxh3_64(), feed.open()
    name = f"input-{xxh3_64_hexdigest(feed.name.encode())}-{file}"
    storage.write_pieces(name, hashed())
    path = storage.path(name)
    stored = stat(path) if storage.is_remote else None
    size, stamp = stored.size if stored else os.path.getsize(path), digest.intdigest() >> 2
    return Source(
        feed.name, path, size, stamp, feed.validation, stored=stored, is_ours=feed.is_ours
    )


def _standard_input() -> Iterator[bytes]:
    if sys.stdin is None or sys.stdin.closed:
        raise TokenloomError("standard input can be read only once.", advice="Save it to a file.")
    if sys.stdin.isatty():
        raise TokenloomError(
            "the input - is standard input, and nothing is piped into it.",
            advice="Use it as in: cat notes.jsonl | tokenloom prepare - --out DATASET",
        )
    yield from iter(partial(sys.stdin.buffer.read, _PIECE), b"")
    sys.stdin.close()


def _download(url: str, name: str) -> tuple[str, Iterator[bytes]]:
    import requests

    def pieces() -> Iterator[bytes]:
        with _naming_failure(url, name), answer:
            yield from answer.iter_content(_PIECE)

    with _naming_failure(url, name):
        answer = requests.get(url, stream=True, timeout=_PATIENCE)
    if answer.status_code != 200:
        answer.close()
        status = f"{answer.status_code} {answer.reason}".strip()
        raise StoreError(f"cannot download {name}: the server answered {status}.")
    media = answer.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    file = re.sub(r"[^\w.-]", "_", urlsplit(url).path.rpartition("/")[2], flags=re.ASCII)[-100:]
    named = format_by_name(file)
    if media == "text/html" and not (named and named.is_binary):  # a page may be about a .md file
        return "page.html", pieces()
    return file if named else f"download{_SUFFIXES.get(media, '')}", pieces()


@contextlib.contextmanager
def _naming_failure(url: str, name: str) -> Iterator[None]:
    import requests

    try:
        yield
    except (requests.RequestException, ValueError) as error:
        root: BaseException = error  # the outer errors quote the whole address
        while inner := root.__cause__ or root.__context__:
            root = inner
        raise StoreError(f"cannot download {name}: {one_line(root).replace(url, name)}.") from None
