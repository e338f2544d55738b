"""Everything that a stage needs to know about the job. It is sent to every worker."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import orjson

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.augment import Augmentation
from tokenloom.pipeline.augment.sampling import Ngram
from tokenloom.pipeline.cleaning import Cleaning
from tokenloom.pipeline.dataset import Manifest, dedup_index
from tokenloom.pipeline.dataset.schema import NGRAM
from tokenloom.pipeline.dataset.verify import verified_ngram_texts
from tokenloom.pipeline.formats.source import Part
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage.base import WORK, Storage
from tokenloom.pipeline.text.tokenizer import Tokenizer

_loaded: dict[str, Tokenizer] = {}  # the last one used, by its file's name, which holds its digest
_taught: dict[object, Any] = {}  # likewise `ngram`, by its texts' checksum and its parameters


class Fault(NamedTuple):
    """Why a file could not be read. The policy that reads past the file chooses the kind."""

    kind: str
    cause: str


class Faulty(TokenloomError):
    """The job read past files that failed, and committed nothing. Try it again without them."""

    def __init__(self, faults: Mapping[str, Fault]) -> None:
        super().__init__("; ".join(fault.cause for fault in faults.values()))
        self.faults = dict(faults)  # by the file's name


class WorkerDied(TokenloomError):
    """The job failed through no mistake of the user's, so its finished work is worth keeping."""


class Policy:
    """What a job does about a bad file or too little text, and what it warns of.

    This is the policy of `prepare`: somebody is watching, so the job stops at a fault, and makes
    do with the text that it has. A stream overrides it.
    """

    # Whether to go on when too many records are malformed, or a user's function raises on one.
    tolerates_bad_records = False
    # Whether the job is one of many small ones. Its documents then say little about the whole
    # corpus, and a warning that is no news would be repeated at every commit.
    is_increment = False

    def on_bad_file(self, part: Part, settings: PrepareSettings, error: Exception) -> Fault:
        """Raise to end the job, or return a fault to read the other files and end in `Faulty`."""
        raise error

    def is_transient(self, source: str) -> bool:
        """Whether a source is deleted once committed, so that a reject has to quote its text."""
        return False

    def on_no_documents(self, reasons: str, examples: str) -> None:
        """Called before a first commit is refused because every record was dropped."""

    def require_text(self, job: "Job", training_bytes: Callable[[int], int]) -> None:
        """Raise if there is too little text for a first commit.

        `training_bytes(enough)` measures the distinct training text, and stops at `enough`.
        """

    def require_vocabulary(self, settings: PrepareSettings, learned: int, text_bytes: int) -> None:
        """Raise if a vocabulary of `learned` entries is too small to freeze."""


@dataclass(frozen=True)
class Job:
    """The making of one commit."""

    id: str  # a hash of all that decides the result, so a repeated job finds its finished work
    storage: Storage
    settings: PrepareSettings
    recorded: dict[str, object]  # the settings as the manifest has them
    policy: Policy
    cleaning: Cleaning
    augmentation: Augmentation
    tokenizer: str | None  # the name of its file, or None if the job is to learn one
    number: int  # of the commit to make
    manifest: Manifest | None  # None before the first commit
    census: str | None = None  # the file with the lines of earlier commits, if those are counted
    ngram: str = NGRAM  # the file that `ngram` learns from, after the first commit
    removed: tuple[str, ...] = ()  # the files of the hashes that stay out
    borrows_tokenizer: bool = False  # whether --tokenizer names another dataset

    def scratch(self, name: str) -> str:
        """Return the name of a file that only this job uses, and that its commit makes stale."""
        return f"{WORK}/{self.number}-{self.id}-{name}"

    def share_runs(self, files: dict[dedup_index.Kind, list[dedup_index.RunFile]]) -> None:
        """List the dedup index's files in a scratch file, since the job itself must stay small."""
        plain = {kind: list(map(tuple, found)) for kind, found in files.items()}
        self.storage.write(self.scratch("runs.json"), orjson.dumps(plain))

    def shared_runs(self, kind: dedup_index.Kind) -> list[dedup_index.RunFile]:
        """Return the dedup index's files, which say what earlier commits hold."""
        if self.manifest is None:
            return []
        listed = orjson.loads(self.storage.read(self.scratch("runs.json")))
        return [dedup_index.RunFile(*file) for file in listed[kind]]


def share_tokenizer(storage: Storage, tokenizer: Tokenizer) -> str:
    """Write the tokenizer, which is too large to send with a job, and return the file's name."""
    name = f"{WORK}/tokenizer-{tokenizer.sha256}.json"
    storage.write(name, tokenizer.json)
    _loaded.clear()
    _loaded[name] = tokenizer
    return name


def shared_tokenizer(storage: Storage, name: str) -> Tokenizer:
    """Load a tokenizer that `share_tokenizer` wrote, once per process."""
    if (tokenizer := _loaded.get(name)) is None:
        _loaded.clear()
        tokenizer = _loaded[name] = Tokenizer(storage.read(name), storage.path(name))
    return tokenizer


def shared_augmentation(job: Job, name: str, checksum: str | None) -> Augmentation:
    """Return the job's augmentation, which keeps what `rewrite` is answered beside the dataset.

    `ngram` is taught from the file `name`, once per process.
    """
    augmentation = replace(job.augmentation, storage=job.storage)
    if checksum is None:
        return augmentation
    # Only `ngram` is reused. Another step may differ in what no description has, such as a URL.
    steps = augmentation.text_steps
    at = next(at for at, step in enumerate(steps) if isinstance(step, Ngram))
    if (sampler := _taught.get(key := (checksum, steps[at]))) is None:
        _taught.clear()
        texts = verified_ngram_texts(job.storage, name, checksum)
        sampler = _taught[key] = augmentation.taught(texts).text_steps[at]
    return replace(augmentation, text_steps=(*steps[:at], sampler, *steps[at + 1 :]))
