"""A watched folder, glob or prefix: which of its files are finished, and when they are due."""

import contextlib
import fcntl
import json
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import BinaryIO

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say
from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import MAX_RECORD_BYTES
from tokenloom.pipeline.formats import compression
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.changes import Positions, is_untouched
from tokenloom.pipeline.inputs.digests import Pinned
from tokenloom.pipeline.inputs.listing import UNREAD, suffixes, warn_of_documents
from tokenloom.pipeline.job import Fault
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.storage import absolute_storage
from tokenloom.pipeline.storage.base import SourceChanged, scheme
from tokenloom.pipeline.streaming.flush import (
    CUT_SHORT,
    LARGEST_FLUSH,
    UNAVAILABLE,
    Flushed,
    NotYet,
    describe,
    validation_files,
)
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.incoming import Incoming
from tokenloom.pipeline.streaming.sources.messages import flush_batches
from tokenloom.pipeline.streaming.sources.scanner import (
    BucketScanner,
    FolderScanner,
    Stamp,
    is_temporary,
)

# For how many seconds a local file must have stayed the same before it is taken:
QUIET = 2.0  # as a whole
PATIENCE = 20.0  # as a whole, although it looks unfinished
LAST_LINE = 60.0  # with a last line that has no newline
HELD_OPEN = 600.0  # as a whole, although a process has it open for writing

_SCANNING_SHARE = 0.05  # the share of one core that scans may use
_SLOWEST_SCAN = 1.5  # the most seconds between two scans, unless --flush-every leaves more
_RETRY_SECONDS, _LONGEST_PAUSE = 3.0, 30.0
_MENTION_AFTER_SECONDS = 30.0
_BLOCK = 1 << 16


@dataclass
class _WaitingFile:
    """A file with text that is not yet committed. Its times are by `time.monotonic`."""

    stamp: Stamp
    arrived: float  # when the oldest of that text came
    changed: float
    taken: int  # how many of its bytes are committed, as far as is known
    settled: int = -1  # how many were flushed while it had this stamp
    offer: Source | None = None  # as much of it as is finished, if that is more
    look_at: float = 0.0  # when to find that out again
    is_new: bool = True  # False once it has proved too little for a first commit
    trouble: str = ""
    pause: float = _RETRY_SECONDS  # before the next try; it grows, since each try reads the file
    is_mentioned: bool = False  # whether the log has said that it is still being written

    @property
    def unread(self) -> int:
        return self.stamp[0] - self.taken if self.stamp[0] > self.taken else self.stamp[0]


class WatchedFiles:
    """A stream's source that scans for files. `known` says how far the dataset has read each.

    The messages in `incoming` are flushed with the files, so both count towards a first commit.
    """

    def __init__(self, item: str, out: str, settings: StreamSettings, known: Positions) -> None:
        self._settings, self._is_remote = settings, bool(scheme(item))
        scanner = BucketScanner if self._is_remote else FolderScanner
        self._scanner = scanner(item, out, settings.format)
        # A passage or a paragraph may go on after a newline, so such text is only taken whole.
        by_line = settings.document == "line"
        self._growing = settings if by_line else replace(settings, document="file")
        self._validation = {source.name: source for source in validation_files(settings, out)}
        self._waiting: dict[str, _WaitingFile] = {}
        self.incoming = Incoming(absolute_storage(out), settings)
        self._said: set[str] = set()  # the suffixes of skipped files that the log has named
        self._failure = ""
        self._scanned = self._scan_at = time.monotonic()
        self._stamps: dict[str, Stamp] = {name: (at.size,) for name, at in known.items()}
        self._scan()
        for name in self._waiting.keys() & known.keys():
            if is_untouched(self._scanner.source(name, self._stamps[name]), known[name]):
                del self._waiting[name]
        self._look()

    @property
    def backlog(self) -> int:
        return sum(file.unread for file in self._waiting.values()) + self.incoming.backlog

    @property
    def troubles(self) -> list[str]:
        of_files = (file.trouble for file in self._waiting.values())
        of_folders = map(describe, self._scanner.troubles)
        return list(filter(None, (self._failure, *of_folders, *of_files)))

    def poll(self, seconds: float) -> None:
        time.sleep(seconds)
        if time.monotonic() >= self._scan_at:
            try:
                self._scan()
                self._failure = ""
            except (TokenloomError, OSError) as error:
                self._failure = describe(error)
                self._scan_at = time.monotonic() + _RETRY_SECONDS
        self._look()

    def look_again(self) -> None:
        self._scan_at = 0.0
        self.poll(0)

    def due(self, at_once: bool = False) -> list[Source]:
        ready = [file for file in self._waiting.values() if file.offer]
        new = [file for file in ready if file.is_new]
        oldest = min((file.arrived for file in new), default=math.inf)
        is_time = at_once or time.monotonic() >= oldest + self._settings.flush_every
        is_full = sum(file.unread for file in new) >= self._settings.flush_bytes
        if not (new and (is_time or is_full)) and not self.incoming.is_due(at_once):
            return []
        files, room = self.incoming.batches, max(self._settings.flush_bytes, LARGEST_FLUSH)
        for file in sorted(ready, key=lambda file: file.arrived):
            if file.offer and (room > 0 or not file.is_new):
                files.append(file.offer)
                room -= file.unread * file.is_new
        return files

    def flush(self, writer: Writer, files: Sequence[Source]) -> Flushed:
        def may_go_on(source: Source) -> bool:
            file = self._waiting.get(source.name)
            is_recent = file is not None and began < file.changed + PATIENCE
            return is_recent and not self._is_remote

        began, every = time.monotonic(), [*self._validation.values(), *files]
        files = [source for source in files if source.is_file]
        try:
            with self.incoming.flushing(every):
                flushed = flush_batches(writer, every, self._listed, may_go_on)
        except NotYet as waiting:
            for source in files:
                self._waiting[source.name].is_new = False
                if fault := waiting.left.get(source.name):
                    self._put_back(source, fault)
            raise
        for source in files:
            if fault := flushed.left.get(source.name):
                self._put_back(source, fault)
            else:
                self._settle(source)
        if flushed.number:  # files that were too little for a first commit may still be waiting
            for file in self._waiting.values():
                file.is_new = True
        return flushed

    def close(self) -> None:
        pass

    def _listed(self, name: str) -> Source | None:
        if stamp := self._stamps.get(name):
            return self._scanner.source(name, stamp)
        return self._validation.get(name)

    def _scan(self) -> None:
        began, stamps = time.monotonic(), self._scanner.scan()
        for name in self._validation:
            stamps.pop(name, None)
        if stamps != self._stamps:
            for name, stamp in stamps.items():
                if self._stamps.get(name) != stamp:
                    self._notice(name, stamp)
            self._waiting = {name: file for name, file in self._waiting.items() if name in stamps}
        self._stamps, self._scanned = stamps, began
        self._say_skipped()
        now, every = time.monotonic(), self._settings.flush_every
        # A bucket is scanned less often, since each listing costs money.
        soonest = max(every / 4, 1.0) if self._is_remote else 0.0
        pause = min((now - began) / _SCANNING_SHARE, max(_SLOWEST_SCAN, every / 2))
        self._scan_at = now + max(pause, soonest)

    def _notice(self, name: str, stamp: Stamp) -> None:
        """Note that a file is new or has changed."""
        now, last = time.monotonic(), self._waiting.get(name)
        taken = last.taken if last else self._stamps.get(name, (0, 0))[0]
        # It came at some time since the last scan.
        arrived = last.arrived if last and last.is_new and last.settled < 0 else self._scanned
        # Where scans are slow, the file's own time says how long it has been quiet. That may be
        # another machine's clock, so the file is still looked at twice.
        age = time.time() - stamp[1] / 1e9
        quiet = max(min(age, now - self._scanned, QUIET - 0.5), 0)
        self._waiting[name] = _WaitingFile(stamp, arrived, now - quiet, taken)
        self._waiting[name].is_mentioned = bool(last and last.is_mentioned)
        self._stamps[name] = stamp

    def _look(self) -> None:
        """Find out how much of each waiting file is finished."""
        for name, file in list(self._waiting.items()):
            if (now := time.monotonic()) < file.look_at:
                continue
            stamp = self._scanner.stamp(name, file.stamp)
            if stamp is None or not stamp[0]:
                del self._waiting[name]
                if stamp is None:
                    del self._stamps[name]
                else:
                    self._stamps[name] = stamp
                continue
            if stamp != file.stamp:
                self._notice(name, stamp)
                file = self._waiting[name]
            self._offer(self._scanner.source(name, stamp), file, now - file.changed)

    def _offer(self, source: Source, file: _WaitingFile, quiet: float) -> None:
        file.offer, now = None, time.monotonic()
        try:
            offer = source if self._is_remote else finished_part(source, self._growing, quiet)
        except (FileNotFoundError, SourceChanged):
            return
        except OSError as error:
            file.trouble, file.look_at = describe(error), now + _RETRY_SECONDS
            return
        file.offer = offer if offer and offer.size > file.settled else None
        if offer and offer.size == source.size:
            file.look_at = math.inf  # a scan will tell if it changes
        else:
            file.look_at = now + max(QUIET - quiet, 0.5)
        if not file.offer and not file.is_mentioned and now > file.arrived + _MENTION_AFTER_SECONDS:
            file.is_mentioned = True
            say(
                f"{source.name} is still being written, and waits. A log is taken as it grows if "
                "it is JSON Lines, or with --document line."
            )

    def _settle(self, source: Source) -> None:
        """Note that this much of a file is committed."""
        file = self._waiting[source.name]
        if source.size == file.stamp[0]:
            del self._waiting[source.name]
        else:  # its last line is unfinished
            file.taken = file.settled = source.size
            file.offer, file.trouble, file.is_mentioned = None, "", True

    def _put_back(self, source: Source, fault: Fault) -> None:
        """Decide when to try a file again that a flush has left."""
        file, now = self._waiting[source.name], time.monotonic()
        file.offer, file.is_new = None, True
        file.trouble = fault.cause if fault.kind == UNAVAILABLE else ""
        if fault.kind == CUT_SHORT:
            file.look_at = file.changed + PATIENCE
        elif file.trouble:
            file.look_at, file.pause = now + file.pause, min(2 * file.pause, _LONGEST_PAUSE)
        else:
            file.look_at = now + 0.5

    def _say_skipped(self) -> None:
        for path, reason in self._scanner.skipped.items():
            suffix = path.rpartition("/")[2].rpartition(".")[2].lower()
            is_news = reason in UNREAD and suffix not in self._said
            if is_news and len(self._said) < 10 and not is_temporary(path):
                self._said.add(suffix)
                warn_of_documents([], [path], format := self._settings.format)
                say(
                    f"Skipped {path} and any like it. A folder's files are read if they end in "
                    f"{' '.join(suffixes(format))}; a glob such as '*.log' names others."
                )


def finished_part(source: Source, settings: ReadSettings, quiet: float) -> Pinned | None:
    """Return as much as can be taken of a local file that has not changed for `quiet` seconds."""
    with source.open() as file:
        lines = _through_last_newline(file, source.size)
        if _grows_by_line(replace(source, size=lines or source.size), settings):
            is_abandoned = quiet >= LAST_LINE and not _is_being_written(file)
            if is_abandoned or (quiet >= QUIET and _ends_a_record(source, file, lines)):
                lines = source.size
            return Pinned.of(source, lines, may_grow=True) if lines else None
        if quiet < QUIET or (quiet < HELD_OPEN and _is_being_written(file)):
            return None
        if quiet < PATIENCE and _looks_unfinished(source, file):
            return None
    return Pinned.of(source, source.size, may_grow=False)


def _grows_by_line(source: Source, settings: ReadSettings) -> bool:
    try:
        return formats.can_continue(source, settings)
    except SourceChanged:
        raise
    except TokenloomError:  # once the file is quiet, reading it will say what is wrong
        return False


def _looks_unfinished(source: Source, file: BinaryIO) -> bool:
    """Whether a table ends within a row. Parsing it would not show that."""
    format = formats.format_by_name(source.path)
    if not format or not format.delimiter or source.path.lower().endswith(compression.SUFFIXES):
        return False
    file.seek(max(source.size - 4, 0))
    if not file.read(4).rstrip(b"\0").endswith((b"\n", b"\r")):
        return True
    file.seek(0)
    quotes = sum(block.count(b'"') for block in iter(lambda: file.read(1 << 20), b""))
    return format.delimiter == "," and quotes % 2 == 1 and _has_one_byte_quotes(file)


def _through_last_newline(file: BinaryIO, size: int) -> int:
    for end in range(size, 0, -_BLOCK):
        start = file.seek(max(end - _BLOCK, 0))
        if found := file.read(end - start).rfind(b"\n") + 1:
            return start + found
    return 0


def _ends_a_record(source: Source, file: BinaryIO, start: int) -> bool:
    """Whether the last line is whole JSON, and so is complete without its newline."""
    if not formats.may_have_fields(source.path) or source.size - start > MAX_RECORD_BYTES:
        return False
    file.seek(start)
    try:
        json.loads(file.read(source.size - start), strict=False)
    except (ValueError, RecursionError):
        return False
    return True


def _has_one_byte_quotes(file: BinaryIO) -> bool:
    """In UTF-16, a quote's byte may be half of another character."""
    file.seek(0)
    return b"\0" not in file.read(_BLOCK)


def _is_being_written(file: BinaryIO) -> bool:
    """Whether a process has the file open for writing, or False where that cannot be known.

    Linux grants no read lease on such a file.
    """
    if sys.platform != "linux":
        return False
    try:
        # A writer that comes during the lease causes a signal. SIGURG is ignored by default,
        # whereas the usual SIGIO would end this process.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        # NFS refuses a lease in the same way whenever it holds no delegation.
        return isinstance(error, BlockingIOError) and _is_local(os.fstat(file.fileno()).st_dev)
    return False


@cache
def _is_local(device: int) -> bool:
    """Whether a device is not a network file system."""
    number = f"{os.major(device)}:{os.minor(device)}"
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        kinds = [line.partition(" - ")[2] for line in mounts if line.split()[2] == number]
        return not any(kind.startswith(("nfs", "cifs", "smb")) for kind in kinds)
    return True
