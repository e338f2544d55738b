"""Adding commits to a dataset: one for `prepare`, and one after another for `stream`.

Whether to start, resume, add, refuse or do nothing is all decided here, before Beam is imported.
"""

import contextlib
import copy
import dataclasses
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import Busy, TokenloomError
from tokenloom.base.progress import say, warn
from tokenloom.pipeline import runners
from tokenloom.pipeline.augment import Augmentation
from tokenloom.pipeline.cleaning import Cleaning
from tokenloom.pipeline.dataset import (
    Commit,
    Dataset,
    census,
    commits,
    dedup_index,
    housekeeping,
    is_dataset,
)
from tokenloom.pipeline.dataset.schema import (
    MANIFEST,
    MESSAGES,
    NGRAM,
    TOKENIZER,
    Position,
    commit_name,
)
from tokenloom.pipeline.formats import reads_documents
from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.source import Part
from tokenloom.pipeline.inputs import changes, feeds, generators
from tokenloom.pipeline.inputs.listing import Listing, list_inputs
from tokenloom.pipeline.inputs.tasks import Task, make_tasks
from tokenloom.pipeline.job import Job, Policy, WorkerDied, share_tokenizer
from tokenloom.pipeline.mismatch import Mismatch
from tokenloom.pipeline.settings import AUTO, BASIC, PrepareSettings, with_format
from tokenloom.pipeline.stages.commit import Conflict
from tokenloom.pipeline.storage import absolute_storage
from tokenloom.pipeline.storage.base import WORK, Storage, StoreError, scheme
from tokenloom.pipeline.text.pretrained import load_tokenizer
from tokenloom.pipeline.text.tokenizer import Tokenizer
from tokenloom.pipeline.usercode.fingerprint import name_of

S = TypeVar("S", bound=PrepareSettings)

# Given how far each input has been read, it picks the parts to read next.
Unread = Callable[[Mapping[str, Position]], Sequence[Part]]

# After a mistake the next job will differ, so its scratch files are deleted. After one of these
# errors the same job will come again, and reuses them.
_NO_MISTAKE = (WorkerDied, StoreError, Busy)


@dataclass(frozen=True)
class Prepared:
    path: str
    dataset: Dataset
    commit: Commit | None  # None if nothing was new
    seconds: float


def prepare(inputs: Sequence[Any], out: str, settings: PrepareSettings) -> Prepared:
    """Commit what is new in the inputs to the dataset at `out`."""
    began = time.monotonic()
    check([*inputs, *settings.val], out, settings)
    settings = as_dataset_reads(out, settings)
    listing = list_inputs(inputs, settings.val, out, format=settings.format)
    if listing.skipped:
        say(f"Skipped {listing.describe_skipped(100)}.")
    sources = [*listing.files, *(generator.source for generator in listing.generators)]
    names = {source.name for source in sources} | {feed.name for feed in listing.feeds}
    with open_writer(out, settings, inputs=names) as writer:
        try:
            if head := writer.head:  # its inputs count as read, which is true only if it is whole
                head.check_quickly()
            if listing.feeds:
                writer.check()  # before a long download, or taking all of standard input
                listing.files += [feeds.stage(f, writer.storage.path(WORK)) for f in listing.feeds]
            number = writer.add(partial(unread_parts, listing, writer.storage, settings))
        except TokenloomError as error:
            if is_mistake(error, settings):
                with contextlib.suppress(TokenloomError, OSError):
                    housekeeping.sweep(writer.storage)
            raise
        housekeeping.sweep(writer.storage)
        dataset = Dataset.open(out)
    number = number or writer.rejoined
    commit = dataset.commits[number - 1] if number else None
    return Prepared(out, dataset, commit, time.monotonic() - began)


def check(inputs: Sequence[Any], out: str, settings: PrepareSettings) -> None:
    """Refuse a command that cannot succeed, before anything is listed or written."""
    if scheme(out) not in (None, "gs"):
        raise TokenloomError(f"--out must be a local folder or a gs:// URL, not {out}.")
    if os.path.exists(out) and not os.path.isdir(out):
        raise TokenloomError(f"{out} is a file, and --out must be a folder.")
    Fields(settings)  # this refuses a faulty --template
    runners.check(inputs, out, settings)


def as_dataset_reads(out: str, settings: S) -> S:
    """Unless --format is given, go on without documents in a dataset that was begun without."""
    if settings.format is None and not settings.overwrite:
        with contextlib.suppress(
            FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError
        ):
            stored = orjson.loads(absolute_storage(out).read(MANIFEST))["settings"]
            if with_format(stored)["format"] == BASIC:
                return dataclasses.replace(settings, format=BASIC)
    return settings


def unread_parts(
    listing: Listing, storage: Storage, settings: PrepareSettings, known: Mapping[str, Position]
) -> list[Part]:
    parts = changes.unread_files(listing.files, known, settings)
    for generator in changes.unread_generators(listing, known, storage.root):
        name = xxh3_64_hexdigest(repr(generator.source).encode())
        parts.append(Part(generators.stage(generator, storage.path(f"{WORK}/{name}.jsonl"))))
    return sorted(parts, key=lambda part: not part.source.validation)


def is_mistake(error: Exception, settings: PrepareSettings) -> bool:
    """Whether the job's files can go. On a cluster, the job may still be running and need them."""
    return not isinstance(error, (OSError, *_NO_MISTAKE)) and not settings.is_remote


@contextlib.contextmanager
def open_writer(
    out: str,
    settings: PrepareSettings,
    run: runners.Runner = runners.run,
    policy: Policy | None = None,
    inputs: Set[str] = frozenset(),
) -> Iterator["Writer"]:
    """Lock the dataset, and wait for any job that an earlier command left running on a cluster.

    `inputs` has the names of this command's inputs. A new folder that stays empty is removed again.
    """
    storage = absolute_storage(out)
    is_new = not storage.is_remote and not os.path.exists(out)
    with storage.lock():
        try:
            housekeeping.claim(storage)
            rejoined, settings = runners.rejoin(storage, settings, inputs)
            writer = Writer(storage, settings, run, policy)
            if rejoined:  # the command that sent that job did not live to tidy up after it
                writer.rejoined = rejoined
                writer.tidy(rejoined)
            yield writer
        finally:
            if is_new:
                with contextlib.suppress(OSError):
                    os.rmdir(out)


class Writer:
    """Adds commits to one dataset. Where several could write, get it from `open_writer`.

    It keeps the log, the tokenizer and the user's code in memory, so that a commit costs the same
    however many came before it.
    """

    def __init__(
        self,
        storage: Storage,
        settings: PrepareSettings,
        run: runners.Runner = runners.run,
        policy: Policy | None = None,
    ) -> None:
        self.storage, self.settings = storage, settings
        self.rejoined: int | None = None  # the commit of a job that an earlier command had sent
        self._run, self._policy = run, policy or Policy()
        self._overwrite = settings.overwrite  # it holds until this writer's first commit
        self._head: Dataset | None = None
        self._template: Job | None = None  # what all of its jobs have in common
        self._tokenizer: Tokenizer | None = None  # the one that the settings name
        self._shared: tuple[str, str] | None = None  # a tokenizer's digest, and its scratch file
        self._mended: set[str] = set()  # damaged snapshots that it has written again

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_head": None}

    @property
    def head(self) -> Dataset | None:
        """The dataset's newest version, or None before the first commit. It costs one request."""
        if self._head is not None:
            self._head = self._head.refreshed()
        elif not self._overwrite and housekeeping.has_commits(self.storage):
            if not self.storage.exists(MANIFEST):
                raise TokenloomError(
                    f"{self.storage.path(MANIFEST)} is missing.",
                    advice="Restore it from a copy. Without it, the dataset cannot be read.",
                )
            self._head = Dataset.in_storage(self.storage)
        return self._head

    def check(self) -> None:
        """Load the tokenizer and the user's code, and refuse settings that do not fit the dataset.

        A pickled copy then needs none of the user's files.
        """
        self._checked_template(self.head)

    @property
    def template(self) -> Job:
        """What all of its jobs have in common, after `check`."""
        assert self._template is not None
        return self._template

    def for_workers(self) -> "Writer":
        """Return a checked copy for a parcel, without the user's objects that its settings had."""
        self.check()
        other = copy.copy(self)
        other.settings = self.template.settings
        return other

    @contextlib.contextmanager
    def running_on(self, run: runners.Runner) -> Iterator[None]:
        """Give jobs to another runner for a while."""
        usual, self._run = self._run, run
        try:
            yield
        finally:
            self._run = usual

    def add(self, unread: Unread) -> int | None:
        """Commit the parts that `unread` picks, and return the number, or None if it picks none.

        If another writer commits first, `unread` is asked again.
        """
        while True:
            if self._head is not None and self._head.was_replaced():
                self._head = None
            head = self.head
            template = self._checked_template(head)
            parts = unread(head.positions if head else {})
            if not parts:
                return None
            tasks = make_tasks(parts, self.settings)
            job = self._new_job(template, head, tasks)
            if self._try_to_commit(job, tasks):
                self._overwrite = False
                self.tidy(job.number)
                return job.number
            if (head := self.head) and head.revised_since(job.number - 1):
                housekeeping.delete_unnamed(self.storage)  # its files may hold what was removed

    def _checked_template(self, head: Dataset | None) -> Job:
        exclusion = self._template and self._template.cleaning.exclusion
        if self._template is None or (exclusion and not self.storage.exists(exclusion.file)):
            self._template, self._tokenizer = _job_template(
                self.storage, self.settings, self._policy, head
            )
        if head is not None:
            _refuse_changes(
                head, self._template.recorded, self._tokenizer, self._policy.is_increment
            )
        return self._template

    def _new_job(self, template: Job, head: Dataset | None, tasks: list[Task]) -> Job:
        storage, tokenizer = self.storage, head.tokenizer if head else self._tokenizer
        if head is None and not housekeeping.has_commits(storage):
            housekeeping.retire_manifest(storage)
        before = head and head.log.digest(head.version)
        identity = (template.recorded, tokenizer and tokenizer.sha256, before, tasks)
        job = dataclasses.replace(
            template,
            id=xxh3_64_hexdigest(repr(identity).encode()),
            settings=dataclasses.replace(template.settings, overwrite=self._overwrite),
            number=head.version + 1 if head else 1,
            manifest=head.manifest if head else None,
            census=census.newest(storage, head.log)
            if head and self.settings.drop_repeated_lines
            else None,
            ngram=head.frozen(NGRAM) if head else NGRAM,
            removed=tuple(r.removed for r in head.revisions if r.removed) if head else (),
        )
        # This is written first and always, since `sweep` knows of a job by its scratch files.
        kinds = dedup_index.KINDS[self.settings.dedup]
        job.share_runs(
            {kind: dedup_index.files(storage, head.log, kind) for kind in kinds} if head else {}
        )
        return dataclasses.replace(job, tokenizer=self._share(tokenizer) if tokenizer else None)

    def _share(self, tokenizer: Tokenizer) -> str:
        shared = self._shared
        if shared is None or shared[0] != tokenizer.sha256 or not self.storage.exists(shared[1]):
            shared = self._shared = tokenizer.sha256, share_tokenizer(self.storage, tokenizer)
        return shared[1]

    def _try_to_commit(self, job: Job, tasks: list[Task]) -> bool:
        """Run the job, and return False if another writer took its commit's number."""
        try:
            self._run(job, tasks)
        except Conflict:
            return False
        except (TokenloomError, OSError) as error:
            # The winner of a race deletes the scratch files that the loser is using.
            may_race = not self._overwrite and not isinstance(error, Busy | StoreError)
            if may_race and self.storage.exists(commit_name(job.number)):
                return False
            if is_mistake(error, self.settings):
                with contextlib.suppress(TokenloomError, OSError):
                    housekeeping.clear_scratch(self.storage, job.scratch(""))
            raise
        return True

    def tidy(self, number: int) -> None:
        """Clear scratch files and compact the log and the dedup index, after commit `number`.

        The commit stands whatever fails here, and the next one does what is left undone.
        """
        try:
            if (head := self.head) is None or head.version < number:
                return
            housekeeping.clear_scratch(self.storage, version=number)
            commits.update_snapshots(self.storage, head.stored, set(head.unsound) - self._mended)
            self._mended.update(head.unsound)
            if self.settings.drop_repeated_lines:
                census.retire(self.storage, head.log)
            for kind in dedup_index.KINDS[head.manifest.settings["dedup"]]:
                dedup_index.merge(self.storage, head.log, kind)
        except (TokenloomError, OSError) as error:
            warn(f"commit {number} is made, but tidying up after it failed: {error}")


def _job_template(
    storage: Storage, settings: PrepareSettings, policy: Policy, head: Dataset | None
) -> tuple[Job, Tokenizer | None]:
    """Load what the settings name. Return a job without an id, and the tokenizer, if named."""
    augmentation = Augmentation.from_specs(settings.augment, settings.copies or 0, settings.seed)
    if settings.chat:
        augmentation.check_for_chat()
    cleaning = Cleaning.from_settings(settings, storage)
    tokenizer = None
    if not settings.vocabulary_to_learn:
        tokenizer = _named_tokenizer(settings, augmentation, head)
    # The job's settings hold no object of the user's, and no folders, so that a project can move.
    named = settings.tokenizer if isinstance(settings.tokenizer, str) else "object"
    plain = dataclasses.replace(
        settings,
        tokenizer=os.path.basename(os.path.abspath(named)) if os.path.exists(named) else named,
        val=tuple(_short_name(item) for item in settings.val),
        filter=tuple(map(str, cleaning.filters)),
        exclude=(str(cleaning.exclusion),) if cleaning.exclusion else (),
        augment=augmentation.descriptions,
        language=cleaning.languages,
        # Every worker must read as this process has listed, whatever is installed there.
        format=settings.format or (AUTO if reads_documents(None) else BASIC),
    )
    job = Job(
        id="",
        storage=storage,
        settings=plain,
        recorded=plain.result_values() | {"format": settings.format or AUTO},
        policy=policy,
        cleaning=cleaning,
        augmentation=augmentation,
        tokenizer=None,
        number=1,
        manifest=None,
        borrows_tokenizer=tokenizer is not None and is_dataset(named.removesuffix(f"/{TOKENIZER}")),
    )
    return job, tokenizer


def _named_tokenizer(
    settings: PrepareSettings, augmentation: Augmentation, head: Dataset | None
) -> Tokenizer:
    """Load --tokenizer. A dataset that stored less of it, as earlier releases did, goes on so."""
    own = load_tokenizer(settings.tokenizer)
    tokenizer = augmentation.fitted(own.with_chat_template() if settings.chat else own)
    if head and head.revisions and head.tokenizer.fim_ids:  # a rebuild without fim keeps them
        tokenizer = tokenizer.with_fim_tokens()
    if head and tokenizer.sha256 != head.manifest.tokenizer_sha256 and not settings.chat:
        tokenizer = augmentation.fitted(own.bare())
        if tokenizer.sha256 != head.manifest.tokenizer_sha256:
            with contextlib.suppress(TokenloomError):
                return augmentation.fitted(load_tokenizer(settings.tokenizer, own_end=False).bare())
    return tokenizer


def _refuse_changes(
    head: Dataset, recorded: dict[str, Any], tokenizer: Tokenizer | None, is_stream: bool
) -> None:
    stored, wanted = with_format(head.manifest.settings), dict(recorded)
    if tokenizer is not None and tokenizer.sha256 == head.manifest.tokenizer_sha256:
        del wanted["tokenizer"]  # it is the same one, by whatever name
    is_new = tokenizer is not None and wanted.get("tokenizer") == stored["tokenizer"]
    if mismatch := Mismatch(head.path, stored, wanted, is_new, is_stream):
        if any(name.startswith(MESSAGES) for name in head.positions):
            mismatch = dataclasses.replace(mismatch, is_only_copy=True)
        raise mismatch.error()


def _short_name(item: Any) -> str:
    if feeds.is_feed(item):
        item = feeds.feed_of(item, validation=True).name
    return os.path.basename(os.path.abspath(item)) if isinstance(item, str) else name_of(item)
