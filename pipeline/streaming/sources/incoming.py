"""Taking messages in: pulling them from a broker, and holding them until a flush is due.

A `Broker` or the HTTP server only delivers messages. They are acknowledged once they are in a raw
batch, and messages.py commits those.
"""

import contextlib
import math
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.streaming.flush import (
    LARGEST_FLUSH,
    Flushed,
    NotYet,
    describe,
    validation_files,
)
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.messages import (
    Message,
    RawBatch,
    flush_batches,
    waiting_batches,
    write_batch,
)

_RETRY_SECONDS = 2.0
_HOLD_EVERY_SECONDS = 3.0  # Pub/Sub's shortest deadline is 10 s


class BrokerRefusal(TokenloomError):
    """The broker knows no such source, or denies access. At the start, this ends the command."""


class Broker(ABC):
    """Where messages come from. Any that was pulled and not acknowledged must come again.

    Any `TokenloomError` that it raises shows in /healthz, and the next pull follows after a pause.
    """

    @abstractmethod
    def pull(self) -> Sequence[Message]:
        """Return the next messages, if any. It may block, since it runs in a thread of its own."""

    @abstractmethod
    def acknowledge(self) -> None:
        """Note that the messages of the last pull are safe, even from a power cut."""

    def hold(self) -> None:  # noqa: B027
        """Keep the last pull's messages from coming again, if the broker sets them a deadline.

        It is called every few seconds for as long as they cannot be written.
        """

    @abstractmethod
    def close(self, hand_back: bool) -> None:
        """Disconnect. With `hand_back`, release the last pull's messages for the next reader."""


class Incoming:
    """The raw batches that wait for a flush. Any thread may add one, also during a flush."""

    def __init__(self, storage: Storage, settings: StreamSettings) -> None:
        self._storage, self._settings = storage, settings
        self._lock = threading.Lock()
        self._batches = {batch.name: batch for batch in waiting_batches(storage)}
        # When each batch arrived, until a flush has been tried with it.
        self._arrivals = dict.fromkeys(self._batches, -math.inf)
        self._unclaimed = self.backlog  # the bytes of those that no flush has begun on

    @property
    def batches(self) -> list[Source]:
        with self._lock:
            return list(self._batches.values())

    @property
    def backlog(self) -> int:
        return sum(batch.size for batch in self.batches)

    @property
    def is_full(self) -> bool:
        """Whether the next flush has all that it should take."""
        return self._unclaimed >= LARGEST_FLUSH

    def keep(self, messages: Sequence[Message]) -> None:
        """Write the messages. Once this returns, they outlast a power cut."""
        batch = write_batch(self._storage, messages)
        with self._lock:
            self._batches[batch.name] = batch
            self._arrivals.setdefault(batch.name, time.monotonic())
            self._unclaimed += batch.size

    def is_due(self, at_once: bool) -> bool:
        with self._lock:
            if (oldest := next(iter(self._arrivals.values()), None)) is None:
                return False
        is_time = time.monotonic() >= oldest + self._settings.flush_every
        return at_once or is_time or self.is_full or self._unclaimed >= self._settings.flush_bytes

    @contextlib.contextmanager
    def flushing(self, sources: Sequence[Source]) -> Iterator[None]:
        """Forget the batches among these if the flush in the `with` succeeds."""
        names = {source.name for source in sources if isinstance(source, RawBatch)}
        with self._lock:
            self._unclaimed = sum(self._batches[n].size for n in self._arrivals.keys() - names)
        try:
            yield
        except NotYet:
            self._forget(names, self._arrivals)
            raise
        self._forget(names, self._arrivals, self._batches)

    def _forget(self, names: set[str], *tables: dict[str, Any]) -> None:
        with self._lock:
            for table, name in product(tables, names):
                table.pop(name, None)


class ReceivedMessages:
    """A stream's source of the messages in `incoming`, to which it adds those of a broker, if any.

    One pull is in flight at a time, in a thread. The caller's thread does all the writing. Until a
    pull's messages are written, its thread holds them and no other pull begins: each delivery
    counts towards the limit at which a broker gives a message up as a dead letter.
    """

    def __init__(self, broker: Broker | None, writer: Writer, settings: StreamSettings) -> None:
        self._broker, self.incoming = broker, Incoming(writer.storage, settings)
        self._validation = validation_files(settings, writer.storage.root)
        self._answers: queue.SimpleQueue[Sequence[Message] | Exception] = queue.SimpleQueue()
        self._puller: threading.Thread | None = None
        self._unwritten: Sequence[Message] = ()
        self._released = threading.Event()  # it ends the puller's hold
        self._has_answered = False
        self._next_try = 0.0
        self._failure = ""

    @property
    def backlog(self) -> int:
        return self.incoming.backlog

    @property
    def troubles(self) -> list[str]:
        return [self._failure] if self._failure else []

    def poll(self, seconds: float) -> None:
        if self._broker is None or time.monotonic() < self._next_try:
            return time.sleep(seconds)
        self._unwritten = self._unwritten or self._receive(self._broker, seconds)
        if self._unwritten:
            self._keep(self._broker)

    def look_again(self) -> None:
        pass

    def due(self, at_once: bool = False) -> list[Source]:
        return self.incoming.batches if self.incoming.is_due(at_once) else []

    def flush(self, writer: Writer, files: Sequence[Source]) -> Flushed:
        with self.incoming.flushing(files):
            return flush_batches(writer, [*self._validation, *files])

    def close(self) -> None:
        has_answer = not self._answers.empty() and not isinstance(self._answers.get(), Exception)
        self._released.set()
        if hand_back := has_answer or bool(self._unwritten):
            self._end_pull()
        if self._broker:
            self._broker.close(hand_back)

    def _receive(self, broker: Broker, seconds: float) -> Sequence[Message]:
        if self._puller is None:
            self._released.clear()
            self._puller = threading.Thread(target=self._pull, args=[broker], daemon=True)
            self._puller.start()
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            return ()
        if isinstance(answer, BrokerRefusal) and not self._has_answered:
            raise answer
        if isinstance(answer, Exception):
            self._fail(answer)
        else:
            self._has_answered = True
            if answer:
                return answer
            # Some brokers answer at once when they have nothing.
            self._failure, self._next_try = "", time.monotonic() + seconds
        self._end_pull()
        return ()

    def _pull(self, broker: Broker) -> None:
        try:
            self._answers.put(broker.pull())
        except Exception as error:
            return self._answers.put(error)
        while not self._released.wait(_HOLD_EVERY_SECONDS):
            with contextlib.suppress(TokenloomError):  # at worst, the messages come again
                broker.hold()

    def _end_pull(self) -> None:
        self._released.set()
        if self._puller is not None:
            self._puller.join()
        self._puller, self._unwritten = None, ()

    def _keep(self, broker: Broker) -> None:
        # If acknowledging fails, the messages come again and are known by their hashes.
        try:
            self.incoming.keep(self._unwritten)
            self._end_pull()
            broker.acknowledge()
            self._failure = ""
        except (OSError, TokenloomError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._failure, self._next_try = describe(error), time.monotonic() + _RETRY_SECONDS
