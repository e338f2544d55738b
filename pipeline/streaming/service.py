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

from tokenloom.base.errors import Busy, TokenloomError, listed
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
from tokenloom.pipeline.streaming.sources import kafka, pubsub
from tokenloom.pipeline.streaming.sources.files import WatchedFiles
from tokenloom.pipeline.streaming.sources.incoming import Broker, Incoming, ReceivedMessages
from tokenloom.pipeline.streaming.sources.posts import Posts, token_for
from tokenloom.pipeline.usercode.load import names_code

_TICK_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 5.0
_REPEAT_SECONDS = 30.0
_RECOUNT_SECONDS = 5.0


class StreamSource(Protocol):
    """What the service needs of a source. `WatchedFiles` and `ReceivedMessages` are the two."""

    incoming: Incoming  # the messages that it flushes, whoever has put them there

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


def stream(
    name: str | None,
    out: str,
    settings: StreamSettings,
    stopping: Callable[[], bool],
    listen: bool = False,
) -> Totals:
    """Commit the text of source `name`, and with `listen` of POSTs, until `stopping` says so."""
    _check(name, out, settings)
    token = token_for(settings.host) if listen else ""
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
        broker = broker_for(name, writer) if name else None
        if broker or not name:
            source = ReceivedMessages(broker, writer, settings)
        else:
            source = WatchedFiles(name, out, settings, head.positions if head else {})
        stack.callback(source.close)
        status.totals, status.backlog = _totals(head), source.backlog
        posts = Posts(source.incoming, settings, status, token) if listen else None
        if monitor:
            stack.enter_context(monitor.start(*posts.routes if posts else ()))
            say(f"Serving {monitor.url}/healthz and /metrics")
        if not source.due():  # with a backlog, the first flush loads Beam while its workers read
            importlib.import_module("tokenloom.pipeline.runners.beam")
        watched = [name] if name else []
        watched += [f"{monitor.url}/documents"] if monitor and posts else []
        say(f"Watching {listed(watched)}, and committing to {out} every {settings.flush_every:g} s")
        _Service(writer, source, status, posts).run(stopping)
    return status.totals


def broker_for(name: str, writer: Writer) -> Broker | None:
    """Connect to the broker that a SOURCE names, or return None if it names files."""
    if scheme(name) == kafka.SCHEME:
        return kafka.Topic(name, kafka.offsets_in(writer))
    return pubsub.Subscription(name) if pubsub.names_subscription(name) else None


class _Service:
    """The loop that polls and flushes. After a flush has failed, it pauses and tries again."""

    def __init__(
        self, writer: Writer, source: StreamSource, status: Status, posts: Posts | None
    ) -> None:
        self._writer, self._source, self._status, self._posts = writer, source, status, posts
        self._failure = ""  # why the last flush failed
        self._waits_for = ""
        self._pause = self._retry_at = self._wait_said_at = self._recount_at = 0.0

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
                if stopping() and not self._posts:  # or else more was acknowledged meanwhile
                    return
            else:
                self._failure = ""
                self._recount()
            self._report()
            if not self._failure:
                self._source.poll(0 if files else _TICK_SECONDS)
                self._report()
        if self._posts:
            self._posts.close()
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
        if number != head.version or head.version != old.commits + 1:
            self._status.totals = _totals(head)
        else:
            last = head.commits[-1]
            self._status.totals = Totals(
                head.version,
                old.read + last.documents_read,
                old.kept + last.documents_kept,
                old.dropped + Counter(last.dropped),
                time.time(),
            )
        if number is None:
            return
        commit = head.commits[number - 1]
        self._waits_for = self._status.waiting = ""
        drops = "".join(f", {count:,} {reason}" for reason, count in commit.dropped.items())
        tokens = sum(shard.tokens for shard in commit.shards)
        _log(
            f"commit {number}: {commit.documents_kept:,} kept{drops}; {tokens:,} tokens, "
            f"in {duration(time.monotonic() - began)}"
        )

    def _recount(self) -> None:
        """Notice the commits of other processes while there is nothing to flush."""
        if (now := time.monotonic()) >= self._recount_at:
            self._recount_at = now + _RECOUNT_SECONDS
            with contextlib.suppress(TokenloomError, OSError):  # the next flush will report it
                self._count(None, now)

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
        self._status.backlog, self._status.paused = self._source.backlog, self._failure
        trouble = self._failure or next(iter(self._source.troubles), "")
        trouble = trouble or (self._posts.trouble if self._posts else "")
        if trouble != self._status.trouble:
            self._status.trouble = trouble
            _log(
                f"warning: {trouble}\nNothing is rejected or lost; it is tried again."
                if trouble
                else "healthy again"
            )


def _check(source: str | None, out: str, settings: StreamSettings) -> None:
    if source is None or scheme(source) == kafka.SCHEME:
        return check([], out, settings)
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
