"""The end of a user's own Beam pipeline: one commit, made of a PCollection's documents.

    documents -> Sort -> Decide -> the stages of `prepare` -> Retry -> Tidy

Sort writes the documents to scratch files, in an order that follows from their content, so that no
result depends on the runner's bundles. Decide makes the job that `prepare` would of those files.
A `Note` passes through every stage, so the last two steps run however the job ends.

The text passes through the runner's shuffle, into at most 1,024 scratch files in the dataset's
folder. A worker sorts one in memory. They are deleted at the end, also after a mistake such as a
missing field. If the pipeline is killed, the next job that ends there deletes them.
"""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import graph
from tokenloom.pipeline.dataset import housekeeping
from tokenloom.pipeline.dataset.schema import Position, commit_name
from tokenloom.pipeline.formats.source import Part, Source
from tokenloom.pipeline.inputs import feeds
from tokenloom.pipeline.inputs.listing import list_inputs
from tokenloom.pipeline.inputs.tables import json_line
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.prepare import (
    Writer,
    as_dataset_reads,
    check,
    is_mistake,
    open_writer,
    unread_parts,
)
from tokenloom.pipeline.runners import outcome
from tokenloom.pipeline.runners.beam import Gather, beam
from tokenloom.pipeline.runners.counters import count_stage
from tokenloom.pipeline.runners.deferred import Deferred, Ticket, defer, job_of, ticket_of
from tokenloom.pipeline.runners.parcel import Parcel
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.stages.accounting import TALLIES
from tokenloom.pipeline.stages.commit import Conflict
from tokenloom.pipeline.storage.base import WORK, Storage
from tokenloom.pipeline.storage.objects import stat

_FILES = 1024  # A worker sorts one in memory. Another number would give another order.

Keyed = tuple[int, Any]


@dataclass(frozen=True)
class Request:
    """What the launcher sends to the workers."""

    writer: Writer
    held_out: list[Part]  # what is new in `val`
    known: dict[str, Position | None]  # how far each of those had been read
    token: str  # so that a worker never takes an earlier pipeline's writer for this one

    def unread(self, files: Sequence[Source], known: Mapping[str, Position]) -> list[Part]:
        held_out = [
            p for p in self.held_out if known.get(p.source.name) == self.known[p.source.name]
        ]
        return [*held_out, *(Part(file) for file in files if file.name not in known)]


@dataclass(frozen=True)
class Note:
    """What the last two steps need to know."""

    files: Sequence[Source] = ()
    is_outrun: bool = False  # another writer has taken the commit's number, or swept its files
    mistake: dict[str, Any] | None = None  # the fields of an error that would come again

    @property
    def ends_job(self) -> bool:
        return self.is_outrun or self.mistake is not None


def write_dataset(
    documents: beam.PCollection, out: str, settings: PrepareSettings
) -> beam.PCollection:
    """Add the steps that commit these strings or dicts. The last gives the dataset's path."""
    parcel, stages = _send(out, settings)
    # An empty PCollection would call no step after a shuffle.
    start = documents.pipeline | "Start" >> beam.Create([None], reshuffle=False)
    files = (
        documents
        | "One window" >> beam.WindowInto(beam.window.GlobalWindows())
        | "Choose file" >> beam.Map(_in_file).with_output_types(tuple[int, bytes])
        | "Group for Sort" >> beam.GroupByKey()
        | "Sort" >> beam.Map(_sorted_file, parcel.storage).with_output_types(Any)
    )
    elements = (
        (start, files)
        | "Join" >> beam.Flatten()
        | "Gather for Decide" >> Gather()
        | "Decide" >> beam.FlatMap(_decide, parcel).with_output_types(Keyed)
    )
    for stage, takes in zip(stages, [*(s.takes for s in stages[1:]), "all"], strict=True):
        elements |= f"Group for {stage.name}" >> beam.GroupByKey()
        elements |= stage.name >> beam.FlatMap(_run, stage, takes, parcel).with_output_types(Keyed)
    return (
        elements
        | "Group for Retry" >> beam.GroupByKey()
        | "Retry" >> beam.FlatMap(_retry, parcel).with_output_types(Any)
        | "Gather for Tidy" >> Gather()
        | "Tidy" >> beam.Map(_tidy, parcel)
    )


def _send(out: str, settings: PrepareSettings) -> tuple[Parcel, list[graph.Stage]]:
    """Refuse what can be refused before the pipeline runs, and write what its workers need."""
    check(settings.val, out, settings)
    settings = as_dataset_reads(out, settings)
    with open_writer(out, settings, graph.run_inline) as writer:
        storage, held_out, known = writer.storage, [], {}
        if head := writer.head:
            head.check_quickly()
            known = dict(head.positions)
        sent = writer.for_workers()
        if settings.val:
            listing = list_inputs(settings.val, settings.val, out, "scoring", settings.format)
            listing.feeds = [feed for feed in listing.feeds if feed.validation]
            listing.generators = [g for g in listing.generators if g.source.validation]
            listing.files += [feeds.stage(feed, storage.path(WORK)) for feed in listing.feeds]
            held_out = unread_parts(listing, storage, settings, known)
        before = {part.source.name: known.get(part.source.name) for part in held_out}
        request = Request(sent, held_out, before, uuid.uuid4().hex)
        return Parcel.send(storage, request), graph.stages(writer.template)


def _in_file(document: Any) -> tuple[int, bytes]:
    try:
        line = json_line(document)
    except TypeError as error:
        raise TokenloomError(
            f"{error}.", place="WriteDataset", advice="Convert it first, with beam.Map."
        ) from None
    return xxh3_64_intdigest(line) % _FILES, line


def _sorted_file(group: Any, storage: Storage) -> Source:
    number, data = group[0], b"".join(sorted(group[1]))
    name = f"{WORK}/beam-{xxh3_128_hexdigest(data)}.jsonl"
    # An object is read as the version that was listed, so a second run must not replace it.
    if not (storage.is_remote and storage.exists(name)):
        storage.write(name, data)
    stored = stat(storage.path(name)) if storage.is_remote else None
    return Source(f"{number:04}", storage.path(name), len(data), 0, stored=stored, is_ours=True)


def _decide(found: list[Any], parcel: Parcel) -> list[Keyed]:
    """Make the job. The files are named after all documents, so the same ones are read once."""
    files = sorted(filter(None, found), key=lambda file: file.name)
    whole = xxh3_64_hexdigest(" ".join(map(_scratch_name, files)).encode())
    files = [replace(file, name=f"<beam-{whole}>/{file.name}") for file in files]
    outputs: list[Any] = [Note(files)]
    with parcel.opened() as request:
        writer = request.writer
        try:
            if not files and writer.head is None:
                raise TokenloomError(
                    "WriteDataset got no documents.", advice="Check the steps before it."
                )
            with writer.running_on(defer):
                writer.add(partial(request.unread, files))
        except Deferred as deferred:
            ticket = ticket_of(deferred.job, writer.template)
            outputs += [(ticket, task) for task in deferred.tasks]
        except TokenloomError as error:
            outputs.append(_noted(error, writer.settings))
    return list(enumerate(outputs))


def _run(group: Any, stage: graph.Stage, next_takes: str, parcel: Parcel) -> list[Keyed]:
    """Call a stage on a group of notes and of values with their tickets, and key what it gives."""
    notes, tickets, values = list[Note](), list[Ticket](), []
    for member in group[1]:
        if isinstance(member, Note):
            notes.append(member)
        else:
            tickets += [member[0]] * (member[0] not in tickets)
            values.append(member[1])
    if len(tickets) > 1:  # Decide ran again, after another writer's commit
        notes.append(Note(is_outrun=True))
    outputs: list[Any] = []
    if values and not any(note.ends_job for note in notes):
        elements = {"one": values, "group": [(group[0], values)], "all": [values]}[stage.takes]
        with parcel.opened() as request:
            job = job_of(tickets[0], request.writer.template)
            try:
                outputs = _outputs(job, stage.function, elements)
            except Exception as error:
                notes.append(_ending(job, error))
    if next_takes == "group":
        return [(TALLIES, note) for note in notes] + [(k, (tickets[0], v)) for k, v in outputs]
    members = [*notes, *((tickets[0], output) for output in outputs)]
    return list(enumerate(members)) if next_takes == "one" else [(0, one) for one in members]


def _outputs(job: Job, stage: Callable[[Job, Any], Iterable[Any]], elements: Any) -> list[Any]:
    outputs = []
    for element in elements:
        outputs += (own := list(stage(job, element)))
        count_stage(stage, element, own)
    return outputs


def _ending(job: Job, error: Exception) -> Note:
    # The winner of a race deletes the scratch files that the loser is using.
    has_lost = not job.settings.overwrite and job.storage.exists(commit_name(job.number))
    if has_lost or isinstance(error, Conflict | FileNotFoundError):
        return Note(is_outrun=True)
    return _noted(error, job.settings)


def _noted(error: Exception, settings: PrepareSettings) -> Note:
    """Note a mistake, to be raised once the text is deleted. The runner may retry anything else."""
    if isinstance(error, TokenloomError) and is_mistake(error, settings):
        return Note(mistake=error.fields())
    raise error


def _retry(group: Any, parcel: Parcel) -> list[Note]:
    """If the job was outrun, make it again here, since a graph cannot loop."""
    notes = [member for member in group[1] if isinstance(member, Note)]
    if any(note.is_outrun for note in notes):
        notes = [note for note in notes if not note.ends_job]
        with parcel.opened() as request:
            try:
                request.writer.add(partial(_still_there, request, _files_of(notes)))
            except TokenloomError as error:
                notes.append(_noted(error, request.writer.settings))
    return notes


def _still_there(
    request: Request, files: list[Source], known: Mapping[str, Position]
) -> list[Part]:
    storage = request.writer.storage
    names = [_scratch_name(file) for file in files if file.name not in known]
    if len(storage.sizes(names)) < len(names):
        raise TokenloomError(
            f"another job on {storage.root} has deleted this pipeline's scratch files, so nothing "
            "was committed.",
            advice="Run the pipeline again.",
        )
    return request.unread(files, known)


def _tidy(notes: list[Any], parcel: Parcel) -> str:
    storage = parcel.storage
    mistake = next((note.mistake for note in notes if note.mistake), None)
    if storage.exists(parcel.name):  # or else this step has run before
        if mistake is None:
            with parcel.opened() as request:
                writer = Writer(storage, replace(request.writer.settings, overwrite=False))
            writer.tidy(head.version if (head := writer.head) else 0)
        else:
            next_number = max(housekeeping.commit_numbers(storage), default=0) + 1
            housekeeping.clear_scratch(storage, version=next_number)
        housekeeping.sweep(storage)
        if storage.exists(WORK):  # `sweep` spares them while another job is alive
            storage.each(storage.delete, map(_scratch_name, _files_of(notes)))
        outcome.clear(storage)
    if mistake is not None:
        raise TokenloomError.from_fields(mistake)
    return storage.root


def _scratch_name(file: Source) -> str:
    return f"{WORK}/{file.path.rpartition('/')[2]}"


def _files_of(notes: Iterable[Note]) -> list[Source]:
    return [file for note in notes for file in note.files]
