"""`tokenloom stream` on one machine: poll the source, and run the batch graph on what is new.

All state is in the dataset, so the process may be killed at any moment.
"""

import contextlib
import errno
import importlib
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from tokenloom.base.errors import Busy, TokenloomError
from tokenloom.base.progress import duration, say
from tokenloom.pipeline import runners
from tokenloom.pipeline.dataset import Dataset, housekeeping
from tokenloom.pipeline.dataset.schema import commit_name
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.feeds import feed_of, is_feed
from tokenloom.pipeline.inputs.listing import file_source
from tokenloom.pipeline.prepare import Writer, as_dataset_reads, check, open_writer
from tokenloom.pipeline.storage.base import scheme
from tokenloom.pipeline.streaming.flush import Flushed, NotYet, StreamPolicy, describe
from tokenloom.pipeline.streaming.monitor import Monitor, Status, Totals
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources import pubsub
from tokenloom.pipeline.streaming.sources.files import WatchedFiles
from tokenloom.pipeline.streaming.sources.messages import Broker, ReceivedMessages
from tokenloom.pipeline.usercode.load import names_code

_TICK_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 5.0
_REPEAT_SECONDS = 30.0


class StreamSource(Protocol):
    """What the service needs of a source. `WatchedFiles` and `ReceivedMessages` are the two."""

    @property
    def backlog(self) -> int:
        """How many bytes have arrived and are not committed."""

    @property
    def troubles(self) -> list[str]:
        """What keeps some of the source from being read."""

    def poll(self, seconds: float) -> None:
        """Learn what has arrived, waiting about this long."""

    def look_again(self) -> None:
        """Learn what has arrived, but only as far as that takes no writing."""

    def due(self, at_once: bool = False) -> list[Source]:
        """Return what to flush, if anything. `at_once` waits for neither time nor size."""

    def flush(self, writer: Writer, files: Sequence[Source]) -> Flushed:
        """Commit what was due. After `NotYet`, it is due again only together with new text."""

    def close(self) -> None: ...


def stream(name: str, out: str, settings: StreamSettings, stopping: Callable[[], bool]) -> Totals:
    """Commit the text of the source that `name` names, until `stopping` says so."""
    _check(name, out, settings)
    settings = as_dataset_reads(out, settings)
    status = Status()
    with contextlib.ExitStack() as stack:
        monitor = None
        if settings.port is not None:
            monitor = stack.enter_context(Monitor(settings.host, settings.port, status))
        runner = stack.enter_context(runners.LocalRunner(progress=False))
        writer = stack.enter_context(open_writer(out, settings, runner, StreamPolicy()))
        writer.check()
        _sweep(writer)
        stack.callback(_sweep, writer)
        head = writer.head
        source: StreamSource
        if broker := broker_for(name):
            source = ReceivedMessages(broker, writer, settings)
        else:
            source = WatchedFiles(name, out, settings, head.positions if head else {})
        stack.callback(source.close)
        status.totals, status.backlog = _totals(head), source.backlog
        if monitor:
            stack.enter_context(monitor.start())
            say(f"Serving {monitor.url}/healthz and /metrics")
        if not source.due():  # with a backlog, the first flush loads Beam while its workers read
            importlib.import_module("tokenloom.pipeline.runners.beam")
        say(f"Watching {name}, and committing to {out} every {settings.flush_every:g} s")
        _Service(writer, source, status).run(stopping)
    return status.totals


def broker_for(name: str) -> Broker | None:
    """Connect to the broker that a SOURCE names, or return None if it names files."""
    return pubsub.Subscription(name) if pubsub.names_subscription(name) else None


class _Service:
    """The loop that polls and flushes. After a flush has failed, it pauses and tries again."""

    def __init__(self, writer: Writer, source: StreamSource, status: Status) -> None:
        self._writer, self._source, self._status = writer, source, status
        self._failure = ""  # why the last flush failed
        self._waits_for = ""
        self._pause = self._retry_at = self._wait_said_at = 0.0

    def run(self, stopping: Callable[[], bool]) -> None:
        self._status.trouble = ""
        while not stopping():
            if self._failure:  # nothing more is taken in until what is there has been committed
                time.sleep(_TICK_SECONDS)
                if time.monotonic() < self._retry_at:
                    continue
                self._source.look_again()
            if files := self._source.due(at_once=bool(self._failure)):
                self._flush(files)
                if stopping():
                    return
            else:
                self._failure = ""
            self._report()
            if not self._failure:
                self._source.poll(0 if files else _TICK_SECONDS)
                self._report()
        self._source.look_again()
        if not self._failure and (files := self._source.due(at_once=True)):
            self._flush(files)
            self._report()

    def _flush(self, files: Sequence[Source]) -> None:
        began = time.monotonic()
        try:
            number = self._source.flush(self._writer, files).number
            self._count(number, began)
        except NotYet as waiting:
            self._wait(waiting)
        except Busy:  # another job has taken over the bucket's lease
            raise
        except (TokenloomError, OSError, MemoryError) as error:
            self._fail(error)
            return
        self._failure, self._pause = "", 0.0

    def _count(self, number: int | None, began: float) -> None:
        """Add a commit to the totals and log it. If others wrote too, count everything again."""
        head, old = self._writer.head, self._status.totals
        if head is None or head.version == old.commits:
            return
        if number is None or number != head.version or number != old.commits + 1:
            self._status.totals = _totals(head)
            return
        commit = head.commits[-1]
        self._waits_for = self._status.waiting = ""
        self._status.totals = Totals(
            number,
            old.read + commit.documents_read,
            old.kept + commit.documents_kept,
            old.dropped + Counter(commit.dropped),
            time.time(),
        )
        drops = "".join(f", {count:,} {reason}" for reason, count in commit.dropped.items())
        tokens = sum(shard.tokens for shard in commit.shards)
        _log(
            f"commit {number}: {commit.documents_kept:,} kept{drops}; {tokens:,} tokens, "
            f"in {duration(time.monotonic() - began)}"
        )

    def _wait(self, waiting: NotYet) -> None:
        is_news = waiting.waits_for != self._waits_for
        if is_news or time.monotonic() > self._wait_said_at + _REPEAT_SECONDS:
            self._wait_said_at = time.monotonic()
            _log(f"waiting: {waiting}")
        self._waits_for, self._status.waiting = waiting.waits_for, str(waiting)

    def _fail(self, error: Exception) -> None:
        self._failure = describe(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            self._failure = f"the disk is full: no space is left for {self._writer.storage.root}."
        _sweep(self._writer)
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self._retry_at = time.monotonic() + self._pause

    def _report(self) -> None:
        self._status.backlog = self._source.backlog
        trouble = self._failure or next(iter(self._source.troubles), "")
        if trouble != self._status.trouble:
            self._status.trouble = trouble
            _log(
                f"warning: {trouble}\nNothing is rejected or lost; it is tried again."
                if trouble
                else "healthy again"
            )


def _check(source: str, out: str, settings: StreamSettings) -> None:
    if not scheme(source) and names_code(source) and not os.path.exists(source):
        raise TokenloomError(
            f"{source} is a generator, which cannot be watched.",
            advice="Read it with tokenloom prepare, or have it append to a .jsonl file.",
        )
    if is_feed(source):
        raise TokenloomError(
            f"{feed_of(source, False).name} cannot be watched.",
            advice="Read it with tokenloom prepare, or save it into a folder and watch that.",
        )
    check([source], out, settings)


def _totals(head: Dataset | None) -> Totals:
    if head is None:
        return Totals()
    summary, last = head.summary(), file_source(head.storage.path(commit_name(head.version)))
    counts = summary["documents_read"], summary["documents_kept"], Counter(summary["dropped"])
    return Totals(head.version, *counts, last.modified_ns / 1e9)


def _sweep(writer: Writer) -> None:
    """Give back the space of a flush that failed or was killed."""
    with contextlib.suppress(TokenloomError, OSError):
        head = writer.head
        housekeeping.clear_scratch(writer.storage, version=head.version + 1 if head else 1)
        housekeeping.sweep(writer.storage)


def _log(message: str) -> None:
    with contextlib.suppress(OSError):  # the log may lie on the disk that is full
        say(time.strftime("%Y-%m-%d %H:%M:%S ") + message)
