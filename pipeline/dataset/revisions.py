"""Revisions: the commits of `remove` and `rebuild`, which give earlier commits other files.

The stored log never changes. A reader applies its revisions, and then sees each commit under its
own number with what it holds today. So ranges of commits, as retraining keeps them, go on meaning
the same documents.

A revision is a commit of format 2. It adds no text, and its field `revision` holds:

- `commits`, `blocks`: records that take the place of those with their numbers, but for `inputs`,
  and the index of their blocks
- `merged`: ranges of commits whose last now holds the text of all
- `removed`, `tainted`: the file of the hashes that stay out, and the commits whose training text
  held or quoted them
- `manifest`, `frozen`: the manifest from here on, and the files that stand for `tokenizer.json` and
  `ngram.json`
- `tokenizer_before`: the hash of the tokenizer until here

A revision's files have names that begin with `r`. After the commit, the files that it supersedes
are deleted, and `manifest.json` and `tokenizer.json` are brought up to date for other programs.
While a revision is being made, the folder `.tokenloom-revising` exists.
"""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.commits import (
    SCHEMA,
    History,
    Ranges,
    load_log,
    parse_json,
    table_of,
)
from tokenloom.pipeline.dataset.schema import (
    REVISION_FORMAT,
    Commit,
    Manifest,
    commit_name,
    json_file,
)
from tokenloom.pipeline.storage.base import Storage

# While this folder exists, a revision is being made or was killed. It is that job's lock.
UNDER_WAY = ".tokenloom-revising"
REMOVED = "removed"  # the reason of a drop
FILE = re.compile(r"\w+/r\d+-[\w.-]+")  # the name of any file that a revision writes


@dataclass(frozen=True)
class Revision:
    """What a commit of format 2 has under "revision"."""

    number: int
    commits: list[Commit]  # each takes the place of the one of its number, but for `inputs`
    blocks: str  # the index of the blocks of all their shards
    merged: Ranges  # of each, the last commit now holds the text of all
    removed: str | None  # the file of the hashes that stay out; None for a rebuild
    tainted: Ranges  # the commits whose training text held or quoted what was removed
    manifest: Manifest  # from here on
    frozen: dict[str, str]  # where tokenizer.json and ngram.json are from here on
    tokenizer_before: str  # its SHA-256

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"manifest": self.manifest.to_json()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        commits = list(map(Commit.from_json, fields["commits"]))
        for commit in commits:
            commit.check()
        parsed: dict[str, Any] = {
            "commits": commits,
            "manifest": Manifest.from_json(fields["manifest"]),
        }
        revision = cls(**fields | parsed)
        spans = [*revision.merged, *([commit.number] * 2 for commit in commits)]
        if not all(0 < first <= last < revision.number for first, last in spans):
            raise ValueError("it revises a commit that does not precede it")
        return revision

    def __str__(self) -> str:
        return f"commit {self.number} {'removed text from' if self.removed else 'rebuilt'} it"


class Loaded(NamedTuple):
    stored: History  # the commits as they were written
    revisions: list[Revision]
    log: History  # the commits as they read after the revisions
    unsound: list[str]  # the snapshots that could not be used


def load(storage: Storage, version: int | None = None) -> Loaded:
    """Load the log up to commit `version`, by default the newest, and apply its revisions."""
    stored, unsound = load_log(storage, version)
    revisions = read(storage, stored)
    return Loaded(stored, revisions, applied(storage, stored, revisions), unsound)


def read(storage: Storage, stored: History) -> list[Revision]:
    """Read the revisions among some stored commits."""

    def one(number: int) -> Revision:
        name = commit_name(number)
        return parse_json(
            storage, name, storage.read(name), lambda fields: Revision.from_json(fields["revision"])
        )

    is_revision = stored.table["format"].to_numpy() == REVISION_FORMAT
    return storage.each(one, stored.numbers[is_revision].tolist())


def applied(storage: Storage, log: History, revisions: Sequence[Revision]) -> History:
    """Return a whole log as it reads after these revisions.

    From the first commit that one revises, all before it get its digest. What was derived from
    them is named by a digest, and so counts no longer.
    """
    if not revisions:
        return log
    records: dict[int, Commit] = {}
    is_emptied, digests = np.zeros(len(log), bool), log.table["digest"].to_numpy().copy()
    for revision in revisions:
        for first, last in revision.merged:
            is_emptied[first - 1 : last - 1] = True
        for commit in revision.commits:
            records[commit.number] = replace(commit, blocks=revision.blocks)
            is_emptied[commit.number - 1] = False
        touched = [*(span[0] for span in revision.merged), *(c.number for c in revision.commits)]
        first = min(touched, default=revision.number)
        digests[first - 1 : revision.number] = digests[revision.number - 1]
    current = [record for number, record in records.items() if not is_emptied[number - 1]]
    places = np.where(is_emptied, len(log), np.arange(len(log)))
    places[[record.number - 1 for record in current]] = len(log) + 1 + np.arange(len(current))
    table = pa.concat_tables([log.table, _table(storage, [Commit.empty(0, ""), *current])])
    own = {name: log.table[name] for name in ("number", "blocks", "inputs", "format")}
    columns = dict(zip(SCHEMA.names, table.take(places).columns, strict=True))
    return History(pa.table(columns | own | {"digest": digests}, SCHEMA))


def _table(storage: Storage, records: list[Commit]) -> pa.Table:
    """Give each record the blocks of its own shards."""
    files = sorted({record.blocks for record in records} - {""})
    tables = storage.each(lambda name: index.read_whole(storage, name), files)
    blocks: dict[tuple[str, str], pa.Array] = {}
    for file, table in zip(files, tables, strict=True):
        names, whole = table["shard"].to_numpy(), table.to_struct_array().combine_chunks()
        starts = np.flatnonzero(np.append(True, names[1:] != names[:-1]))[: len(names)].tolist()
        for start, stop in zip(starts, [*starts[1:], len(names)], strict=False):
            blocks[file, names[start]] = whole[start:stop]
    rows, none = [], pa.array([], pa.struct(index.BLOCKS))
    for record in records:
        own = [blocks.get((record.blocks, shard.path), none) for shard in record.shards]
        for shard, found in zip(record.shards, own, strict=True):
            if np.asarray(found.field("rows")).sum() != shard.rows:
                raise index.damage(storage, record.blocks, f"lacks the rows of {shard.path}.")
        rows.append(asdict(record) | {"block_index": pa.concat_arrays([none, *own])})
    return table_of(rows)


def files_of(revisions: Sequence[Revision]) -> set[str]:
    """Return the files that revisions need, besides those of the commits that they give."""
    own = {name for revision in revisions for name in (revision.blocks, revision.removed) if name}
    return own | {name for revision in revisions[-1:] for name in revision.frozen.values()}


def encode(entry: Commit, revision: Revision) -> bytes:
    fields = asdict(entry) | {"format": REVISION_FORMAT, "revision": revision.to_json()}
    return json_file(fields)
