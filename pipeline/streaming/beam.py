"""`tokenloom stream` on a cluster: a Beam job that runs until it is drained.

    subscription -> Window -> raw batch -> Reshuffle -> Decide -> the stages -> Commit
    clock --------------------------------------------> Decide, which lists the watched files

Only Decide and Commit are serial. rounds.py spreads the stages between them over all workers.

A retried bundle may group its messages differently, and a drained job forgets its state. So Beam
holds only what has yet to be written down, and only the dataset says what has been committed.

Messages gather by arrival in 8 windows side by side. Each closes after `--flush-every`, or at its
share of `--flush-bytes`, and writes an immutable raw batch. The Reshuffle makes a retried commit
see the same batches. Decide drops the messages that have landed, and makes a job of up to
`--flush-bytes`; for files, the clock wakes it every `--flush-every`. The stages take a call for
each 16 MB to clean, and about 16 calls to dedup, augment, tokenize and pack a full flush. Commit
deletes the raw batches. The next job begins up to 2 s later.

Two kinds of flush run on one core: what still waits at a drain, and one whose job has failed, as on
a file that cannot be read. If another process commits first, the job is spread again.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from tokenloom.base.errors import Busy, Detached, TokenloomError
from tokenloom.base.progress import say, warn
from tokenloom.pipeline import graph
from tokenloom.pipeline.dataset import housekeeping
from tokenloom.pipeline.dataset.schema import commit_name
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.changes import is_untouched
from tokenloom.pipeline.inputs.feeds import is_feed
from tokenloom.pipeline.inputs.listing import NothingYet, list_inputs
from tokenloom.pipeline.prepare import Writer, as_dataset_reads, check, open_writer
from tokenloom.pipeline.runners.beam import (
    beam,
    last_line,
    options_from,
    pipeline_from,
    quiet_logging,
)
from tokenloom.pipeline.runners.dataflow.state import StreamIsRunning, settings_digest
from tokenloom.pipeline.runners.deferred import Deferred
from tokenloom.pipeline.runners.parcel import Parcel
from tokenloom.pipeline.storage.base import Storage, scheme
from tokenloom.pipeline.streaming import rounds
from tokenloom.pipeline.streaming.flush import (
    UNAVAILABLE,
    Flushed,
    NotYet,
    StreamPolicy,
    validation_files,
)
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.messages import (
    Message,
    flush_batches,
    waiting_batches,
    write_batch,
)
from tokenloom.pipeline.streaming.sources.pubsub import Subscription, names_subscription
from tokenloom.pipeline.streaming.sources.scanner import is_temporary

LANES = 8  # how many windows fill side by side
END_OF_TIME = 9 * 10**12  # only a drain takes the watermark here; the global window ends later
_MOST_IN_A_WINDOW = 16 << 20  # Dataflow moves 80 MB at a time at most
_GATHER_SECONDS = 2.0  # the lanes' windows close at about the same time, and share a commit
_SHORTEST_POLL_SECONDS = 1.0
_DRAIN = "drain"  # what Decide sends to Commit as the job ends

_state = beam.transforms.userstate


def submit(source: str, out: str, settings: StreamSettings) -> None:
    """Send the job. On Dataflow this raises `Detached`, and elsewhere it waits for its end."""
    _check(source, out, settings)
    settings = as_dataset_reads(out, settings)
    try:
        with open_writer(out, settings, graph.run_inline, StreamPolicy()) as writer:
            housekeeping.sweep(writer.storage)
            writer.check()
            with quiet_logging():
                _run(source, writer, settings)
    except StreamIsRunning as running:
        raise _answer_to(running, source, settings) from None


def _answer_to(running: StreamIsRunning, source: str, settings: StreamSettings) -> Exception:
    """Succeed only if the job that runs is the one that was asked for."""
    from tokenloom.pipeline.runners.dataflow.submit import stream_digest

    job = running.job
    with quiet_logging():
        is_the_same = (job.source, job.settings) == (source, stream_digest(settings))
    if (job.source, job.settings) == (source, settings_digest(settings)):
        warn(
            "release 0.1.0 sent the job, so a change to --flush-every or to Beam's options is "
            "not noticed. The job keeps those that it has."
        )
    elif not is_the_same:
        return Busy(
            f"{running.cause} It has another source or other options, and nothing was changed.",
            advice=f"To change them, drain the job and run this again.\n{job.how_to_stop}",
        )
    return Detached(f"The job is already running.\n{job.how_to_stop}")


def _check(source: str, out: str, settings: StreamSettings) -> None:
    if settings.runner == "dask":
        raise TokenloomError(
            "Dask cannot run a job that never ends.",
            advice="Use --runner local or dataflow.",
            option="runner",
        )
    if settings.overwrite:  # every worker that restarts would do it again
        raise TokenloomError(
            "a stream on a cluster cannot --overwrite.",
            advice=f"Delete {out} first.",
            option="overwrite",
        )
    if names_subscription(source):
        if settings.runner != "dataflow":
            raise TokenloomError(
                "Beam reads Pub/Sub on Dataflow only.",
                advice="Use --runner dataflow.",
                option="runner",
            )
        watched = []
    else:
        watched = [source]
    for item in (*watched, *settings.val):
        if not scheme(item) or is_feed(item):
            raise TokenloomError(
                f"a stream on a cluster cannot read {item}.",
                advice="Its files must be on gs:// or s3://, and a subscription is written "
                "projects/PROJECT/subscriptions/NAME.",
            )
    check([*watched, *settings.val], out, settings)
    if watched:
        with contextlib.suppress(NothingYet):
            list_inputs(watched, out=out)  # a job would retry a missing bucket for ever
    else:
        _check_subscription(source, settings)


def _check_subscription(name: str, settings: StreamSettings) -> None:
    from tokenloom.pipeline.runners.dataflow.client import credentials
    from tokenloom.pipeline.runners.dataflow.submit import cloud_options

    with quiet_logging():
        cloud = cloud_options(settings)
        if cloud.no_auth and not os.environ.get("PUBSUB_EMULATOR_HOST"):
            return  # Pub/Sub itself answers nobody without credentials
        subscription = Subscription(name, None if cloud.no_auth else credentials(cloud))
    try:
        subscription.check()
    finally:
        subscription.close(hand_back=False)


def _run(source: str, writer: Writer, settings: StreamSettings) -> None:
    if settings.runner == "dataflow":
        from tokenloom.pipeline.runners.dataflow.submit import send

        job = send(writer.storage, settings, partial(_build, source, writer, settings), source)
        raise Detached(f"Sent the Dataflow job {job.name}.\n{job.how_to_stop}")
    root = pipeline_from(options_from(settings.beam_options, streaming=True))
    _build(source, writer, settings, root)
    try:
        root.run().wait_until_finish()
    except Exception as error:  # each runner has its own type
        raise TokenloomError(f"the job failed: {last_line(str(error))}.") from None


def _build(source: str, writer: Writer, settings: StreamSettings, root: beam.Pipeline) -> None:
    from apache_beam.io import ReadFromPubSub
    from apache_beam.transforms.periodicsequence import PeriodicImpulse, RebaseMode

    if names_subscription(source):
        # Only with attributes does a message come with its id.
        read = ReadFromPubSub(subscription=source, with_attributes=True)
        commit_messages(root | "Receive" >> read, writer, settings)
    else:
        seconds = max(settings.flush_every, _SHORTEST_POLL_SECONDS)
        clock = PeriodicImpulse(fire_interval=seconds, rebase=RebaseMode.REBASE_START)
        commit_files(root | "Clock" >> clock, source, writer, settings)


def commit_messages(messages: beam.PCollection, writer: Writer, settings: StreamSettings) -> None:
    """Commit `PubsubMessage`s, with a writer that has been checked."""
    size = min(settings.flush_bytes // LANES, _MOST_IN_A_WINDOW)
    sizes = (
        messages
        | "Choose lane" >> beam.Map(_in_lane).with_output_types(tuple[int, Any])
        | "Write batch" >> beam.ParDo(WriteBatch(writer.storage, settings.flush_every, size))
        | "Fix batches" >> beam.Reshuffle()  # a retry beyond here gets the same batches again
        | "One key" >> beam.Map(lambda batch: (0, batch.size)).with_output_types(tuple[int, int])
    )
    _commit(sizes, Backlog(writer, settings), writer, settings)


def commit_files(
    ticks: beam.PCollection, source: str, writer: Writer, settings: StreamSettings
) -> None:
    """List the source at every tick, and commit what is new.

    Beam's `MatchContinuously` would keep every file's name in its state, and lose them on a drain.
    """
    sizes = ticks | "One key" >> beam.Map(lambda _: (0, 0)).with_output_types(tuple[int, int])
    _commit(sizes, FileBacklog(writer, settings, source), writer, settings)


def _commit(
    sizes: beam.PCollection, backlog: "Backlog", writer: Writer, settings: StreamSettings
) -> None:
    parcel = Parcel.send(writer.storage, writer)
    calls = sizes | "Decide" >> beam.ParDo(Decide(parcel, backlog, settings))
    calls = rounds.spread_stages(calls, parcel, writer.template)
    keyed = calls | "Same key" >> beam.Map(lambda c: (0, c)).with_output_types(tuple[int, Any])
    _ = keyed | "Commit" >> beam.ParDo(Commit(parcel, backlog))


def _in_lane(received: Any, published: Any = beam.DoFn.TimestampParam) -> tuple[int, Message]:
    """Key a message by its lane. Without an id, it is known by its data and publication time."""
    data = received.data or b""
    id = received.message_id or xxh3_128_hexdigest(b"%d %b" % (published.micros, data))
    time = received.publish_time
    milliseconds = int(time.timestamp()) * 1000 + time.microsecond // 1000 if time else 0
    return xxh3_64_intdigest(id.encode()) % LANES, Message(id, data, milliseconds)


def _after(seconds: float) -> Any:
    return beam.utils.timestamp.Timestamp.now() + seconds


class WriteBatch(beam.DoFn):
    """Holds a lane's messages until the first has waited `seconds`, or they come to `size` bytes.

    It goes by arrival, so nothing is ever late. Beam's own windows go by the time of the event and
    drop what comes after them, and its triggers cannot count bytes.
    """

    HELD = _state.BagStateSpec("held", beam.coders.PickleCoder())
    SIZE = _state.ReadModifyWriteStateSpec("size", beam.coders.VarIntCoder())
    DUE = _state.TimerSpec("due", beam.TimeDomain.REAL_TIME)
    DRAINED = _state.TimerSpec("drained", beam.TimeDomain.WATERMARK)
    _held, _size = beam.DoFn.StateParam(HELD), beam.DoFn.StateParam(SIZE)
    _due, _drained = beam.DoFn.TimerParam(DUE), beam.DoFn.TimerParam(DRAINED)

    def __init__(self, storage: Storage, seconds: float, size: int) -> None:
        self._storage, self._seconds, self._limit = storage, seconds, size

    def process(
        self,
        keyed: tuple[int, Any],
        held: Any = _held,
        size: Any = _size,
        due: Any = _due,
        drained: Any = _drained,
    ) -> Iterator[Any]:
        message = keyed[1]
        if (before := size.read()) is None:
            due.set(_after(self._seconds))
            drained.set(END_OF_TIME)
        held.add(message)
        size.write(total := (before or 0) + len(message.id) + len(message.data))
        if total >= self._limit:
            yield from self._emptied(held, size)

    @_state.on_timer(DUE)
    def when_due(self, held: Any = _held, size: Any = _size) -> Iterator[Any]:
        yield from self._emptied(held, size)

    @_state.on_timer(DRAINED)
    def when_drained(self, held: Any = _held, size: Any = _size) -> Iterator[Any]:
        yield from self._emptied(held, size)

    def _emptied(self, held: Any, size: Any) -> list[Source]:
        messages = list(held.read())
        batches = [write_batch(self._storage, messages)] if messages else []
        held.clear()
        size.clear()
        return batches


class Decide(beam.DoFn):
    """Begins a round for what waits, unless one is under way. An element is a size that wakes it.

    All have the same key, so a runner calls it on one worker at a time. No step can send it word
    that a round has ended, so it looks for the round's marker every few seconds.
    """

    # The last round, None if that is dealt with, or `_DRAIN` once the job is being drained.
    LAST = _state.ReadModifyWriteStateSpec("last", beam.coders.PickleCoder())
    SIZE = _state.ReadModifyWriteStateSpec("size", beam.coders.VarIntCoder())
    DUE = _state.TimerSpec("due", beam.TimeDomain.REAL_TIME)
    DRAINED = _state.TimerSpec("drained", beam.TimeDomain.WATERMARK)
    _last, _size = beam.DoFn.StateParam(LAST), beam.DoFn.StateParam(SIZE)
    _due, _drained = beam.DoFn.TimerParam(DUE), beam.DoFn.TimerParam(DRAINED)

    def __init__(self, writer: Parcel, backlog: "Backlog", settings: StreamSettings) -> None:
        self._writer, self._backlog, self._limit = writer, backlog, settings.flush_bytes
        self._seconds = min(settings.flush_every, _GATHER_SECONDS)

    def process(
        self,
        keyed: tuple[int, int],
        last: Any = _last,
        size: Any = _size,
        due: Any = _due,
        drained: Any = _drained,
    ) -> Iterator[Any]:
        drained.set(END_OF_TIME)
        if (before := size.read()) is None:
            due.set(_after(self._seconds))
        size.write(total := (before or 0) + keyed[1])
        if total >= self._limit and last.read() is None:
            yield from self.when_due(last, size, due)

    @_state.on_timer(DUE)
    def when_due(self, last: Any = _last, size: Any = _size, due: Any = _due) -> Iterator[Any]:
        storage, round, calls = self._writer.storage, last.read(), []
        if round == _DRAIN:
            return
        if round is None or not storage.exists(round.marker):
            has_failed = round is not None and not storage.exists(commit_name(round.number))
            with self._writer.opened() as writer:
                calls = self._backlog.flush(writer, by_itself=int(has_failed))
            last.write(round := calls[0].round if calls else None)
        if round is None:
            size.clear()
        else:
            size.write(0)
            due.set(_after(max(self._seconds, _SHORTEST_POLL_SECONDS)))
        yield from calls

    @_state.on_timer(DRAINED)
    def when_drained(self, last: Any = _last) -> Iterator[Any]:
        """It cannot wait for a round now, so Commit does the rest. They never flush at once."""
        last.write(_DRAIN)
        yield _DRAIN


class Commit(beam.DoFn):
    """Ends each round, and at a drain commits whatever still waits."""

    # A runner calls a step with state on one worker at a time.
    ALONE = _state.ReadModifyWriteStateSpec("alone", beam.coders.BooleanCoder())
    _alone = beam.DoFn.StateParam(ALONE)

    def __init__(self, writer: Parcel, backlog: "Backlog") -> None:
        self._writer, self._backlog = writer, backlog

    def process(self, keyed: tuple[int, Any], alone: Any = _alone) -> None:
        with self._writer.opened() as writer:
            if keyed[1] == _DRAIN:
                self._backlog.flush(writer, by_itself=math.inf)
            else:
                rounds.end(writer, keyed[1])


class Backlog:
    """What waits for a commit: every raw batch, also of a cancelled job or a bundle that failed."""

    def __init__(self, writer: Writer, settings: StreamSettings) -> None:
        self._limit = settings.flush_bytes
        self._held_out = validation_files(settings, writer.storage.root)

    def waiting(self, writer: Writer) -> list[Source]:
        return waiting_batches(writer.storage)

    def listed(self, name: str) -> Source | None:
        """Find a file of the source by name, so that a moved file can be told from a copy."""
        return None

    def taken(self, files: Sequence[Source]) -> None:
        """Note that all the text of these files is in the dataset."""

    def flush(self, writer: Writer, by_itself: float) -> list[rounds.Call]:
        """Make up to `by_itself` commits here, and then begin a round if there is more to do."""
        waiting, piece, size = self.waiting(writer), [], 0
        for source in waiting:
            piece.append(source)
            size += source.size
            if size < self._limit and source is not waiting[-1]:
                continue
            try:
                with writer.running_on(graph.run_inline if by_itself else rounds.keep_and_defer):
                    flushed = take_in(writer, [*piece, *self._held_out], self.listed)
            except Deferred as deferred:
                return rounds.begin(writer, deferred, piece)
            rounds.report(writer, flushed.number)
            by_itself, size = by_itself - bool(flushed.number), 0
            if writer.head is not None:  # or else it was too little for a first commit
                self.taken([file for file in piece if file.name not in flushed.left])
                self._held_out = [f for f in self._held_out if f.name in flushed.left]
                piece = []
        return []


class FileBacklog(Backlog):
    """The files of a watched folder or glob that have text to commit."""

    def __init__(self, writer: Writer, settings: StreamSettings, source: str) -> None:
        super().__init__(writer, settings)
        self._source = source
        self._taken: set[Source] = set()  # so that a file that added nothing is not read again
        self._listed: dict[str, Source] = {}

    def waiting(self, writer: Writer) -> list[Source]:
        try:
            files = list_inputs(
                [self._source], out=writer.storage.root, format=writer.settings.format
            ).files
        except NothingYet:
            files = []
        files = [source for source in files if not is_temporary(source.path)]
        self._listed = {source.name: source for source in files}
        self._taken &= set(files)
        known = head.positions if (head := writer.head) else {}
        return [
            source
            for source in files
            if source not in self._taken
            and not (source.name in known and is_untouched(source, known[source.name]))
        ]

    def listed(self, name: str) -> Source | None:
        return self._listed.get(name)

    def taken(self, files: Sequence[Source]) -> None:
        self._taken.update(files)


def take_in(
    writer: Writer, files: Sequence[Source], listed: Callable[[str], Source | None] | None = None
) -> Flushed:
    """Flush these files and raw batches, and log what has to wait.

    Before the first commit there may be too little text. A later call then finds the raw batches
    by itself, but other files have to be passed again, as do those that are `left`.
    """
    if writer.head is None:
        files = [*files, *waiting_batches(writer.storage)]
    try:
        flushed = flush_batches(writer, files, listed)
    except NotYet as waiting:
        say(f"Waiting: {waiting}")
        return Flushed()
    for fault in flushed.left.values():
        if fault.kind == UNAVAILABLE:
            warn(f"{fault.cause} It will be tried again.")
    return flushed
