"""A stream's job, spread over the workers of a Beam graph that never ends.

    Decide -> Spread -> a stage -> Collect -> Spread -> the next stage ... -> Commit

Such a graph cannot wait for all elements, as the one of `prepare` does. So each call of a stage
says how many there are, and Collect counts them. It sees references to files, and never text.

A round is one attempt at a job. It has a marker among the job's scratch files, by which Decide
knows that it goes on. Any error ends the round without a commit, and Decide then runs the flush by
itself, which sets a bad file aside, waits for more text, or raises.
"""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NoReturn

from tokenloom.pipeline import graph
from tokenloom.pipeline.dataset import housekeeping
from tokenloom.pipeline.dataset.schema import commit_name
from tokenloom.pipeline.formats.source import Part, Source
from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.runners.beam import beam
from tokenloom.pipeline.runners.counters import count_commit
from tokenloom.pipeline.runners.deferred import Deferred, Ticket, job_of, ticket_of
from tokenloom.pipeline.runners.parcel import Parcel

_state = beam.transforms.userstate


@dataclass(frozen=True)
class Round:
    ticket: Ticket
    number: int  # of the commit
    marker: str
    batches: Sequence[str]  # the raw batches that the commit makes needless


@dataclass(frozen=True)
class Call:
    """One of `count` calls of a stage: before it with its input, and after it with its outputs."""

    round: Round
    at: int
    count: int
    value: Any  # None once the round has failed


def begin(writer: Writer, deferred: Deferred, sources: Sequence[Source]) -> list[Call]:
    """Mark a round of a job that is made of these sources, and return its first calls."""
    job = deferred.job
    marker = job.scratch(f"round-{uuid.uuid4().hex}")
    job.storage.write(marker, b"")
    batches = [source.name for source in sources if source.is_transient]
    round = Round(ticket_of(job, writer.template), job.number, marker, batches)
    return _calls(round, deferred.tasks)


def keep_and_defer(job: Job, tasks: list[Task]) -> NoReturn:
    """A runner that defers the job. A flush deletes its messages as it ends, so they are copied."""

    def kept(part: Part) -> Part:
        if not part.source.is_transient:
            return part
        name = job.scratch(part.source.path.rpartition("/")[2])
        with part.source.open(until=part.source.size) as file:
            job.storage.write(name, file.read())
        return replace(part, source=replace(part.source, path=job.storage.path(name)))

    raise Deferred(job, [replace(t, parts=job.storage.each(kept, t.parts)) for t in tasks])


def spread_stages(calls: beam.PCollection, writer: Parcel, template: Job) -> beam.PCollection:
    """Apply all stages but the commit, and give that one's calls. Anything else passes through."""
    for stage, following in pairwise(graph.stages(template)):
        calls = (
            calls
            | f"Spread for {stage.name}" >> beam.Reshuffle()
            | stage.name >> beam.Map(_run, stage, writer).with_output_types(tuple[int, Any])
            | f"Collect for {following.name}" >> beam.ParDo(Collect(following.takes))
        )
    return calls


def _run(call: Any, stage: graph.Stage, parcel: Parcel) -> tuple[int, Any]:
    if isinstance(call, Call) and call.value is not None:
        with parcel.opened() as writer:
            job = job_of(call.round.ticket, writer.template)
            try:
                call = replace(call, value=list(stage.function(job, call.value)))
            except Exception:  # if it is no passing one, the flush that follows meets it again
                call = replace(call, value=None)
    return 0, call


class Collect(beam.DoFn):
    """Waits for all calls of a stage, and gives those of the next."""

    DONE = _state.BagStateSpec("done", beam.coders.PickleCoder())
    SEEN = _state.ReadModifyWriteStateSpec("seen", beam.coders.PickleCoder())
    _done, _seen = beam.DoFn.StateParam(DONE), beam.DoFn.StateParam(SEEN)

    def __init__(self, takes: str) -> None:
        self._takes = takes

    def process(
        self, keyed: tuple[int, Any], done: Any = _done, seen: Any = _seen
    ) -> Iterator[Any]:
        if not isinstance(call := keyed[1], Call):
            yield call
            return
        # A round that another writer has outrun may still be under way as the next one begins.
        places: dict[str, set[int]] = seen.read() or {}
        places.setdefault(marker := call.round.marker, set()).add(call.at)
        done.add(call)
        if len(places[marker]) == call.count:
            calls = list(done.read())
            done.clear()
            del places[marker]
            for other in (one for one in calls if one.round.marker != marker):
                done.add(other)
            results = {one.at: one.value for one in calls if one.round.marker == marker}
            yield from _calls(call.round, self._inputs([results[at] for at in sorted(results)]))
        seen.write(places)

    def _inputs(self, results: list[Any]) -> list[Any]:
        if any(outputs is None for outputs in results):
            return [None]
        return graph.inputs_of(self._takes, [one for outputs in results for one in outputs])


def _calls(round: Round, values: Sequence[Any]) -> list[Call]:
    return [Call(round, at, len(values), value) for at, value in enumerate(values)]


def end(writer: Writer, call: Call) -> None:
    """Commit if the round has not failed, and delete its marker."""
    storage, round = writer.storage, call.round
    job = job_of(round.ticket, writer.template)
    if storage.exists(round.marker) and _has_committed(job, call.value):
        storage.each(storage.delete, round.batches)
        writer.tidy(round.number)
        report(writer, round.number)
    elif storage.exists(commit_name(round.number)):
        housekeeping.delete_unnamed(storage)  # its files may hold text that has been removed
    storage.delete(round.marker)


def _has_committed(job: Job, tallies: Any) -> bool:
    commit = graph.stages(job)[-1].function
    try:
        return tallies is not None and bool(commit(job, tallies))
    except Exception:  # as in any other stage
        return False


def report(writer: Writer, number: int | None) -> None:
    """Add a commit to the job's counters."""
    if number and (head := writer.head):
        count_commit(head.commits[number - 1])
