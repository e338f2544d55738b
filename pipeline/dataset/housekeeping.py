"""Deleting from a dataset's folder. Only names that a job gives to its files are touched.

`prepare` deletes the files that no commit names. It spares those of a job that is making the next
commit, even where the lock does not reach that job, so a killed job's files stay until the next
commit is made. Only `--overwrite` needs to be the one writer.
"""

import contextlib
import os
import re
import shutil
import time

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import census, dedup_index, revisions
from tokenloom.pipeline.dataset.commits import SNAPSHOTS, list_snapshots
from tokenloom.pipeline.dataset.schema import MANIFEST, NGRAM, SPLITS, TOKENIZER, commit_name
from tokenloom.pipeline.storage.base import WORK, Storage

_FOLDERS = (*SPLITS, "index", "rejects")
# In both of these, the first group is the number of the commit that the job means to make.
_WRITTEN = re.compile(r"\w+/(\d+)-(\w+-)?[0-9a-f]{16}\.(tfrecord|parquet|jsonl)")
_SCRATCH = re.compile(rf"{re.escape(WORK)}/(\d+)-[0-9a-f]{{16}}-.+")
_FIRST_COMMIT_SECONDS = 2.0  # ample for the two small writes that follow a manifest's
_COMMIT = re.compile(r"commits/(\d+)\.json")


def claim(storage: Storage) -> None:
    """Refuse a folder in which someone else's file has one of the dataset's names."""

    def holds(name: str, mark: bytes) -> bool:
        return storage.exists(name) and mark in storage.read(name)

    if holds(MANIFEST, b'"tokenizer_sha256"') or holds(commit_name(1), b'"documents_read"'):
        return
    for name in (MANIFEST, TOKENIZER, NGRAM, *filter(_COMMIT.fullmatch, storage.names("commits"))):
        if storage.exists(name):
            raise TokenloomError(
                f"{storage.path(name)} is not part of a dataset, and would be overwritten.",
                advice="Choose an empty or new folder for --out.",
                option="out",
            )


def has_commits(storage: Storage) -> bool:
    """Return whether there is any commit. Unlike `is_dataset`, this needs no manifest."""
    return storage.exists(commit_name(1)) or bool(commit_numbers(storage))


def retire_commits(storage: Storage, spare: str = "") -> None:
    """Delete the log, newest commit first, so that a kill leaves a whole earlier version.

    `spare` is the census of the commit that is to replace it.
    """
    derived = [
        *(snapshot.name for snapshot in list_snapshots(storage)),
        *dedup_index.listed(storage),
    ]
    storage.each(storage.delete, derived)
    for number in sorted(commit_numbers(storage), reverse=True):
        storage.delete(commit_name(number))
    _delete_frozen(storage)
    delete_folder(storage, revisions.UNDER_WAY)
    storage.each(storage.delete, [name for name in census.listed(storage) if name != spare])


def retire_manifest(storage: Storage) -> None:
    """Delete a manifest that a killed job left without a commit, if no commit follows it soon."""
    if storage.exists(MANIFEST):
        time.sleep(_FIRST_COMMIT_SECONDS)
        if not has_commits(storage):
            _delete_frozen(storage)


def _delete_frozen(storage: Storage) -> None:
    for name in (TOKENIZER, NGRAM, MANIFEST):  # the last marks the folder as ours
        storage.delete(name)


def clear_scratch(storage: Storage, prefix: str = "", version: int = 0) -> None:
    """Delete one job's scratch files, and those of any job whose commit's number is taken."""
    matches = filter(None, map(_SCRATCH.fullmatch, storage.names(WORK)))
    names = [m[0] for m in matches if int(m[1]) <= version or (prefix and m[0].startswith(prefix))]
    storage.each(storage.delete, names)


def sweep(storage: Storage) -> None:
    """Delete what jobs wrote and no commit names. If a job has been here, this lists everything.

    A lock does not reach every writer, so a job is taken to be alive for as long as it has
    scratch files and its commit's number is the next. Its files stay.
    """
    if not storage.names(WORK):  # every job leaves something there
        storage.clear_work()
        return
    if not delete_unnamed(storage):
        return
    for folder in (*_FOLDERS, SNAPSHOTS, dedup_index.FOLDER, census.FOLDER):
        with contextlib.suppress(OSError):  # it is not empty
            os.rmdir(storage.path(folder))
    storage.clear_work()


def delete_unnamed(storage: Storage, is_reviser: bool = False) -> bool:
    """Delete the files that count no longer or never did. Returns whether no job is alive."""
    # The order of these reads matters. A job that has a file in the first listing has either
    # scratch files or its folder in the next two, or its commit in the log.
    names = [name for folder in _FOLDERS for name in storage.names(folder)]
    scratch = list(filter(None, map(_SCRATCH.fullmatch, storage.names(WORK))))
    is_revising = not is_reviser and storage.exists(revisions.UNDER_WAY)
    _, revised, log, _ = revisions.load(storage, max(commit_numbers(storage), default=0))
    alive = {int(match[1]) for match in scratch} & {len(log) + 1}
    named = log.files() | revisions.files_of(revised)
    # If a commit names a file that is not there, the name may be damaged and the file among these.
    if all(map(storage.exists, named.difference(names))):
        unnamed = set(names) - named
        written = filter(None, map(_WRITTEN.fullmatch, unnamed))
        storage.each(storage.delete, [match[0] for match in written if int(match[1]) not in alive])
        if not is_revising:
            storage.each(storage.delete, list(filter(revisions.FILE.fullmatch, unnamed)))
    storage.each(storage.delete, [match[0] for match in scratch if int(match[1]) not in alive])
    return not alive and not is_revising


def delete_folder(storage: Storage, folder: str) -> None:
    if not storage.is_remote:
        return shutil.rmtree(storage.path(folder), ignore_errors=True)
    for name in storage.names(folder):
        delete_folder(storage, name) if storage.names(name) else storage.delete(name)


def commit_numbers(storage: Storage) -> list[int]:
    """List the numbers of the commits that are stored, in no particular order."""
    return [int(match[1]) for match in map(_COMMIT.fullmatch, storage.names("commits")) if match]
