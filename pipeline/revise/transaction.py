"""Making a revision: its lock, its one commit, and deleting what it supersedes.

Until the commit, a kill leaves the dataset as it was. After it, the next revision or the same
command finishes the deleting.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import Busy
from tokenloom.base.progress import warn
from tokenloom.pipeline.dataset import (
    Commit,
    Dataset,
    Manifest,
    census,
    commits,
    dedup_index,
    housekeeping,
    index,
    revisions,
    rewrites,
)
from tokenloom.pipeline.dataset.commits import Ranges
from tokenloom.pipeline.dataset.revisions import UNDER_WAY, Revision
from tokenloom.pipeline.dataset.schema import MANIFEST, NGRAM, TOKENIZER, commit_name, json_file
from tokenloom.pipeline.runners import outcome
from tokenloom.pipeline.storage import absolute_storage
from tokenloom.pipeline.storage.base import WORK, Storage

STAGING = f"{UNDER_WAY}/dataset"  # where `rebuild` makes its files
_REPORT = "report.html"  # it quotes documents


@contextlib.contextmanager
def revising(path: str) -> Iterator[Dataset]:
    """Keep other revisions out, and open the dataset. Jobs that add text may go on."""
    before = Dataset.open(path)  # this refuses what is no dataset, before anything is written
    storage = absolute_storage(path)
    # In a bucket, a revision whose deleting failed leaves no folder to tell of it.
    may_be_unfinished = storage.is_remote or storage.exists(UNDER_WAY)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(absolute_storage(storage.path(UNDER_WAY)).lock())
        except Busy as busy:
            raise Busy(
                f"another remove or rebuild is changing {path}.", advice=busy.advice
            ) from None
        try:
            _discard_staging(storage)
            yield Dataset.in_storage(storage)
        finally:
            _discard_staging(storage)
            after = Dataset.in_storage(storage)
            if after.revised_since(0 if may_be_unfinished else before.version):
                storage.delete(_REPORT)
            _finish(after)
            stack.close()
            if not storage.is_remote:
                housekeeping.delete_folder(storage, UNDER_WAY)


@dataclass
class Draft:
    """A revision whose files are being written."""

    dataset: Dataset
    commits: list[Commit] = field(default_factory=list)
    blocks: dict[str, index.ShardBlocks] = field(default_factory=dict)  # of the new shards
    merged: Ranges = field(default_factory=list)
    tainted: Ranges = field(default_factory=list)
    removed: str | None = None
    manifest: Manifest | None = None  # if it changes
    frozen: dict[str, str] = field(default_factory=dict)  # those that change
    census: bytes | None = None  # for a dataset that has none

    @property
    def number(self) -> int:
        return self.dataset.version + 1

    def write(self, folder: str, name: str, data: bytes | memoryview) -> str:
        """Write a file under a name that has the revision's number and the content's hash."""
        stem, suffix = os.path.splitext(name)
        name = f"{folder}/r{self.number}-{stem}-{xxh3_64_hexdigest(data)}{suffix}"
        self.dataset.storage.write(name, data)
        return name

    def commit(self) -> bool:
        """Returns False if another job has taken the number."""
        dataset, storage = self.dataset, self.dataset.storage
        manifest = self.manifest or dataset.manifest
        frozen = {name: dataset.frozen(name) for name in (TOKENIZER, NGRAM)} | self.frozen
        if not manifest.ngram_checksum:
            del frozen[NGRAM]
        revision = Revision(
            number=self.number,
            commits=[dataclasses.replace(one, inputs={}, blocks="") for one in self.commits],
            blocks=self.write("index", "blocks.parquet", self._block_index()),
            merged=self.merged,
            removed=self.removed,
            tainted=self.tainted,
            manifest=manifest,
            frozen=frozen,
            tokenizer_before=dataset.manifest.tokenizer_sha256,
        )
        none = self.write("index", "blocks.parquet", index.encode_blocks([]))
        data = revisions.encode(Commit.empty(self.number, none), revision)
        if manifest.settings.get("drop_repeated_lines"):
            had_one = dataset.manifest.settings.get("drop_repeated_lines")
            old = census.newest(storage, dataset.log) if had_one else None
            if lines := storage.read(old) if old else self.census:
                storage.write(census.name_of(self.number, xxh3_64_hexdigest(data)), lines)
        return storage.create({commit_name(self.number): data})

    def _block_index(self) -> memoryview:
        paths = {shard.path for commit in self.commits for shard in commit.shards}
        blocks = index.blocks_by_shard(self.dataset.log.records("block_index"), paths) | self.blocks
        return index.encode_blocks([blocks[path] for path in sorted(paths)])


def _discard_staging(storage: Storage) -> None:
    if storage.exists(STAGING):
        rewrites.copy(absolute_storage(storage.path(STAGING)), storage)  # they were paid for
        housekeeping.delete_folder(storage, STAGING)


def _finish(dataset: Dataset) -> None:
    """Delete all that the revisions have superseded, and bring derived files up to date."""
    storage = dataset.storage
    is_quiet = housekeeping.delete_unnamed(storage, is_reviser=True)
    if dataset.revisions:
        _follow_revisions(dataset)
    # A killed job's staged input has no commit's number, so only the lock tells that it is stale.
    names = storage.names(WORK)
    has_text = not all("/tokenizer-" in name for name in names)
    if storage.names(outcome.FOLDER):  # such a job holds no lock
        if has_text:
            warn(
                f"a job on a cluster is writing {storage.root}, or was killed. Its scratch files "
                f"are left alone. If it has ended, delete {WORK} and {outcome.FOLDER} there."
            )
    elif is_quiet and (has_text or not names):
        with contextlib.suppress(Busy), storage.lock():
            storage.clear_work()


def _follow_revisions(dataset: Dataset) -> None:
    storage = dataset.storage
    if dataset.frozen(NGRAM) != NGRAM or not dataset.manifest.ngram_checksum:
        storage.delete(NGRAM)
    if storage.exists(rewrites.FOLDER):
        files = [revision.removed for revision in dataset.revisions if revision.removed]
        hashes = (index.read(storage, name)["hash"].to_pylist() for name in files)
        rewrites.delete(storage, {one for some in hashes for one in some}.__contains__)
    # Readers of the log do not need these two, but --tokenizer DATASET and other programs do.
    storage.write(MANIFEST, json_file(dataset.manifest.to_json()))
    if (tokenizer := dataset.frozen(TOKENIZER)) != TOKENIZER:
        storage.write(TOKENIZER, storage.read(tokenizer))
    commits.update_snapshots(storage, dataset.stored, dataset.unsound)
    census.retire(storage, dataset.log)
    for kind in dedup_index.KINDS[dataset.manifest.settings["dedup"]]:
        dedup_index.merge(storage, dataset.log, kind)
