"""All that deletes from a dataset's folder. It touches only names that a job gives its files."""

import contextlib
import os
import re

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.dataset.log import Dataset
from tokenloom.pipeline.dataset.schema import MANIFEST, SPLITS, TOKENIZER, commit_name
from tokenloom.pipeline.dataset.storage import Storage

_FOLDERS = (*SPLITS, "index", "rejects")
_WRITTEN = re.compile(r"\w+/\d+-(\w+-)?[0-9a-f]{16}\.(tfrecord|parquet|jsonl)")
_COMMIT = re.compile(r"commits/(\d+)\.json")


def claim(storage: Storage) -> None:
    """Refuse a folder in which someone else's file has one of the dataset's names."""

    def holds(name: str, mark: bytes) -> bool:
        return storage.exists(name) and mark in storage.read(name)

    if holds(MANIFEST, b'"tokenizer_sha256"') or holds(commit_name(1), b'"documents_read"'):
        return
    for name in (MANIFEST, TOKENIZER, *filter(_COMMIT.fullmatch, storage.names("commits"))):
        if storage.exists(name):
            raise TokenloomError(
                f"{storage.path(name)} is not part of a dataset, and would be overwritten.\n"
                "Choose an empty or new folder for --out."
            )


def has_commits(storage: Storage) -> bool:
    """Unlike `is_dataset`, true of a damaged one too."""
    return bool(_commit_numbers(storage))


def retire_commits(storage: Storage) -> None:
    """Newest first, so that whatever a kill leaves is an earlier version, whole."""
    for number in sorted(_commit_numbers(storage), reverse=True):
        storage.delete(commit_name(number))
    storage.delete(TOKENIZER)
    storage.delete(MANIFEST)  # last, as it marks the folder as ours


def sweep(storage: Storage) -> None:
    """Delete what jobs wrote and no commit names. The caller holds the lock."""
    commits = Dataset.open(storage.root).commits if has_commits(storage) else []
    committed = {name for commit in commits for name in commit.files}
    for folder in _FOLDERS:
        names = storage.names(folder)
        for name in names:
            if _WRITTEN.fullmatch(name) and name not in committed:
                storage.delete(name)
        if names:
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(storage.path(folder))
    storage.clear_work()


def _commit_numbers(storage: Storage) -> list[int]:
    return [int(match[1]) for match in map(_COMMIT.fullmatch, storage.names("commits")) if match]
