"""The two stages that precede Read with --drop-repeated-lines, to learn which lines recur.

A line must go before its document is hashed, so the inputs are read twice. Survey takes a census of
one task's lines, and Count merges those with that of the earlier commits. Documents are slow to
extract, so Survey also keeps what they gave, as lines of JSON, and Read takes it from there.
"""

import io
import json
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import BATCH_BYTES, DocumentBatch, Drop
from tokenloom.pipeline.dataset import census
from tokenloom.pipeline.formats.source import Notes, Part
from tokenloom.pipeline.inputs.tasks import Task, prefetch_objects, read_batches
from tokenloom.pipeline.job import Fault, Faulty, Job
from tokenloom.pipeline.stages.receipts import once
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.repeated_lines import Census

CENSUS = "census.parquet"
_PAIRS_AT_ONCE = 1 << 21  # A census forgets rare lines when it is merged, so that waits for these.


def survey(job: Job, task: Task) -> list[Task]:
    def work() -> list[str]:
        pending, extracts = list[Census](), _extracts_of(job, task)
        records = _surveyed(job, task, pending)
        if extracts:
            job.storage.write_pieces(extracts, (f"{json.dumps(r)}\n".encode() for r in records))
        else:
            deque(records, maxlen=0)
        census.write(job.storage, _census_of(job, task), Census.merged(pending))
        return list(filter(None, [_census_of(job, task), extracts]))

    once(job, f"survey-{task.number}", list[str], work, lambda names: names)
    return [task]


def count(job: Job, tasks: Iterable[Task]) -> list[Task]:
    surveyed, pending = sorted(tasks, key=lambda task: task.number), list[Census]()
    for name in filter(None, [job.census, *(_census_of(job, task) for task in surveyed)]):
        _add(pending, census.read(job.storage, name))
    census.write(job.storage, job.scratch(CENSUS), Census.merged(pending))
    return surveyed


def shared_census(job: Job) -> Census | None:
    """Return what Count found. It is loaded once per process."""
    if not job.settings.drop_repeated_lines:
        return None
    name = job.scratch(CENSUS)
    return _loaded(job.storage, name, job.storage.checksum(name))


def parts_of(job: Job, task: Task) -> Iterator[tuple[Part, Notes, Iterator[DocumentBatch]]]:
    """Yield each part with its batches, which must be used up before the next part is taken."""
    if not (extracts := _extracts_of(job, task)):
        prefetch_objects(task)
        for part in task.parts:
            notes = Notes()
            yield part, notes, read_batches(part, job.settings, notes)
        return
    with io.BufferedReader(job.storage.open(extracts), BATCH_BYTES) as file:  # type: ignore[type-var]
        for at, part in enumerate(task.parts):
            notes = Notes()
            yield part, notes, _replayed(file, at, notes)


def _surveyed(job: Job, task: Task, pending: list[Census]) -> Iterator[dict[str, Any]]:
    """Count the lines, and yield a record for each batch and for the end of each part."""
    failed: dict[str, Fault] = {}
    prefetch_objects(task)
    for at, part in enumerate(task.parts):
        notes = Notes()
        try:
            for batch in read_batches(part, job.settings, notes):
                if not part.source.validation:
                    _add(pending, Census.of(batch.texts))
                yield {"part": at, "batch": vars(batch)}
        except Exception as error:
            failed[part.source.name] = job.policy.on_bad_file(part, job.settings, error)
        yield {"part": at, "lines": notes.lines, "repairs": notes.repairs}
    if failed:
        raise Faulty(failed)


def _replayed(file: Iterable[bytes], part: int, notes: Notes) -> Iterator[DocumentBatch]:
    for record in map(json.loads, file):
        if record["part"] != part:  # cleaning has failed on the part before
            continue
        if not (batch := record.get("batch")):
            notes.lines = record["lines"]
            notes.repairs += Counter(record["repairs"])
            return
        yield DocumentBatch(**batch | {"drops": [Drop(*drop) for drop in batch["drops"]]})


def _add(pending: list[Census], new: Census) -> None:
    pending.append(new)
    if len(pending) >= 4096 or sum(len(one.lines) for one in pending) > _PAIRS_AT_ONCE:
        pending[:] = [Census.merged(pending)]


def _census_of(job: Job, task: Task) -> str:
    return job.scratch(f"{task.number}.census")


def _extracts_of(job: Job, task: Task) -> str | None:
    costs = (formats.cost_of(part.source, job.settings) for part in task.parts)
    is_kept = job.settings.drop_repeated_lines and max(costs) > 1
    return job.scratch(f"{task.number}.extracts") if is_kept else None


@lru_cache(maxsize=1)
def _loaded(storage: Storage, name: str, checksum: str) -> Census:
    return census.read(storage, name)
