"""`tokenloom prepare`: decide whether to start, resume, add, refuse or do nothing.

All of that is decided before Beam is imported.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xxhash import xxh3_64_hexdigest

from tokenloom.errors import TokenloomError
from tokenloom.options import differences
from tokenloom.pipeline import changes, generators
from tokenloom.pipeline.augment import Augmentation
from tokenloom.pipeline.cleaning import Cleaning
from tokenloom.pipeline.dataset import Commit, Dataset, housekeeping
from tokenloom.pipeline.dataset.schema import MANIFEST
from tokenloom.pipeline.dataset.storage import WORK, Storage
from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.source import Part
from tokenloom.pipeline.inputs import Listing, list_inputs
from tokenloom.pipeline.job import Job, share_tokenizer
from tokenloom.pipeline.reading import make_tasks
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.stages.commit import Conflict
from tokenloom.pipeline.tokenizer import Tokenizer
from tokenloom.pipeline.usercode import name_of
from tokenloom.pipeline.workers import WorkerDied, Workers
from tokenloom.progress import say


@dataclass(frozen=True)
class PrepareResult:
    path: str
    dataset: Dataset
    commit: Commit | None  # None if nothing was new
    seconds: float


def prepare(inputs: Sequence[Any], out: str, settings: PrepareSettings) -> PrepareResult:
    began = time.monotonic()
    if "://" in out:
        raise TokenloomError(f"--out must be a local folder, not {out}.")
    if os.path.exists(out) and not os.path.isdir(out):
        raise TokenloomError(f"{out} is a file, and --out must be a folder.")
    Fields(settings)  # refuses a faulty --template
    listing = list_inputs(inputs, settings.val, out)
    if listing.skipped:
        say(f"Skipped {listing.describe_skipped(100)}.")
    storage, is_new = Storage(os.path.abspath(out)), not os.path.exists(out)
    with storage.lock():
        housekeeping.claim(storage)
        try:
            number = _commit_what_is_new(listing, storage, settings)
        except TokenloomError as error:
            # After a mistake the next job will differ. After a crash it will reuse the work.
            if not isinstance(error, WorkerDied):
                with contextlib.suppress(TokenloomError, OSError):
                    housekeeping.sweep(storage)
                    if is_new:
                        os.rmdir(out)
            raise
        housekeeping.sweep(storage)
        dataset = Dataset.open(out)
    commit = dataset.commits[number - 1] if number else None
    return PrepareResult(out, dataset, commit, time.monotonic() - began)


def _commit_what_is_new(
    listing: Listing, storage: Storage, settings: PrepareSettings
) -> int | None:
    if not housekeeping.has_commits(storage):
        housekeeping.retire_commits(storage)  # a killed job may have left a manifest
    while True:
        keep = housekeeping.has_commits(storage) and not settings.overwrite
        if keep and not storage.exists(MANIFEST):
            raise TokenloomError(
                f"{storage.path(MANIFEST)} is missing. Restore it, or use --overwrite."
            )
        head = Dataset.open(storage.root) if keep else None
        job, tokenizer = _describe(storage, settings, head)
        parts = _unread(listing, job, head)
        if not parts:
            return None
        tasks = make_tasks(parts, settings)
        job = dataclasses.replace(
            job,
            id=xxh3_64_hexdigest(repr((job.id, tasks)).encode()),
            tokenizer=share_tokenizer(storage, tokenizer) if tokenizer else None,
        )
        with contextlib.suppress(Conflict), Workers(job, tasks):
            from tokenloom.pipeline.graph import run_locally

            run_locally(job, tasks)
            return job.number


def _describe(
    storage: Storage, settings: PrepareSettings, head: Dataset | None
) -> tuple[Job, Tokenizer | None]:
    """The job, but for its inputs. Refuses one that does not fit the dataset."""
    augmentation = Augmentation.from_specs(settings.augment, settings.copies or 0, settings.seed)
    cleaning = Cleaning.from_settings(settings, storage)
    tokenizer = None if settings.vocabulary_to_learn else Tokenizer.load(settings.tokenizer)
    tokenizer = augmentation.fitted(tokenizer) if tokenizer else None
    # Names without folders, so that a project can move, and no object of the user's.
    named = settings.tokenizer if isinstance(settings.tokenizer, str) else "object"
    plain = dataclasses.replace(
        settings,
        tokenizer=os.path.basename(os.path.abspath(named)) if os.path.exists(named) else named,
        val=tuple(_short_name(item) for item in settings.val),
        filter=tuple(map(str, cleaning.filters)),
        exclude=(str(cleaning.exclusion),) if cleaning.exclusion else (),
        augment=augmentation.descriptions,
    )
    recorded = plain.result_values()
    if head is not None:
        _refuse_changes(head, recorded, tokenizer)
        tokenizer = head.tokenizer
    identity = (recorded, tokenizer and tokenizer.sha256, head and head.commits[-1])
    job = Job(
        id=xxh3_64_hexdigest(repr(identity).encode()),
        storage=storage,
        settings=plain,
        recorded=recorded,
        cleaning=cleaning,
        augmentation=augmentation,
        tokenizer=None,
        number=head.version + 1 if head else 1,
        manifest=head.manifest if head else None,
        shards=head.shards() if head else [],
        bands=[run for commit in head.commits for run in commit.bands] if head else [],
    )
    return job, tokenizer


def _refuse_changes(head: Dataset, recorded: dict[str, Any], tokenizer: Tokenizer | None) -> None:
    stored, wanted = head.manifest.settings, dict(recorded)
    changed = []
    if tokenizer is not None and tokenizer.sha256 == head.manifest.tokenizer_sha256:
        del wanted["tokenizer"]  # the same one, by whatever name
    elif tokenizer is not None and wanted["tokenizer"] == stored["tokenizer"]:
        changed.append(f"the content of --tokenizer {stored['tokenizer']} has changed")
    if changed := changed + differences(stored, wanted):
        raise TokenloomError(
            f"{head.path} was made with other settings: {'; '.join(changed)}.\n"
            "Use --overwrite to start afresh, or another --out."
        )


def _unread(listing: Listing, job: Job, head: Dataset | None) -> list[Part]:
    known = {name: at for c in (head.commits if head else ()) for name, at in c.inputs.items()}
    parts = changes.unread_files(listing.files, known, job.settings)
    for generator in changes.unread_generators(listing, known, job.storage.root):
        name = xxh3_64_hexdigest(repr(generator.source).encode())
        parts.append(Part(generators.stage(generator, job.storage.path(f"{WORK}/{name}.jsonl"))))
    return sorted(parts, key=lambda part: not part.source.validation)


def _short_name(item: Any) -> str:
    return os.path.basename(os.path.abspath(item)) if isinstance(item, str) else name_of(item)
