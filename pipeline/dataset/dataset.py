"""A dataset as a reader sees it: a manifest, a log of commits, and the shards that they name."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, starmap
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import census, dedup_index, index, revisions
from tokenloom.pipeline.dataset.commits import (
    History,
    digest_of_commit,
    missing_commit,
    parse_json,
    ranges,
    read_commits,
    rows_of,
    values_of,
)
from tokenloom.pipeline.dataset.contents import Contents
from tokenloom.pipeline.dataset.revisions import Revision
from tokenloom.pipeline.dataset.schema import (
    MANIFEST,
    MANIFEST_FORMAT,
    NGRAM,
    SPLITS,
    TOKENIZER,
    Manifest,
    Position,
    Shard,
    commit_name,
)
from tokenloom.pipeline.dataset.tfrecord import decode_row
from tokenloom.pipeline.dataset.verify import (
    verified_examples,
    verified_log,
    verified_ngram_texts,
    verify_files,
    verify_present,
    verify_sizes,
)
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import Storage, scheme
from tokenloom.pipeline.text.tokenizer import Tokenizer


class RowBlock(NamedTuple):
    """Consecutive rows of a shard, at which a reader can start."""

    path: str  # the shard's full path
    offset: int
    size: int  # in bytes
    rows: int


@dataclass(frozen=True, eq=False)
class BlockTable:
    """The blocks of a split. They are held as columns, since a terabyte has three million."""

    paths: list[str]
    shards: NDArray[np.integer]  # indices into `paths`
    offsets: NDArray[np.integer]
    sizes: NDArray[np.integer]
    rows: NDArray[np.integer]

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, at: int) -> RowBlock:
        numbers = (int(column[at]) for column in (self.offsets, self.sizes, self.rows))
        return RowBlock(self.paths[self.shards[at]], *numbers)


def is_dataset(path: str | os.PathLike[str]) -> bool:
    """Return whether a folder holds a manifest and at least one commit."""
    if scheme(os.fspath(path)) not in (None, "gs"):
        return False
    storage = open_storage(os.fspath(path))
    return storage.exists(MANIFEST) and (
        storage.exists(commit_name(1)) or bool(storage.names("commits"))
    )


@dataclass(frozen=True)
class Dataset:
    """One version of a dataset. Later commits do not change what it shows."""

    storage: Storage
    manifest: Manifest
    commits: History  # the commits in view, which `only` can narrow
    log: History  # all commits up to the version that was opened
    stored: History  # the same, as they were before any revision
    revisions: Sequence[Revision] = ()
    unsound: Sequence[str] = ()  # the snapshots that could not be used

    @classmethod
    def open(cls, path: str | os.PathLike[str], version: int | None = None) -> Self:
        """Open the dataset as of commit `version`, by default the newest."""
        storage = open_storage(os.fspath(path))
        if os.path.isfile(path):
            raise TokenloomError(
                f"{storage.root} is a file, and a dataset is a folder.",
                advice=f"Make one with: tokenloom prepare {storage.root} --out DATASET",
            )
        if not is_dataset(path):
            cause = "is not a finished dataset" if storage.exists("") else "does not exist"
            advice = f"Make it with: tokenloom prepare INPUT --out {storage.root}"
            if is_dataset(inner := storage.path("dataset")):  # it is a recipe's `out`
                cause, advice = "is not a dataset", f"Did you mean {inner}?"
            raise TokenloomError(f"{storage.root} {cause}.", advice=advice)
        data = storage.read(MANIFEST)
        manifest = parse_json(storage, MANIFEST, data, Manifest.from_json, MANIFEST_FORMAT)
        stored, revised, log, unsound = revisions.load(storage, version)
        if version is None and not stored:
            raise missing_commit(storage, 1)
        manifest = revised[-1].manifest if revised else manifest
        return cls(storage, manifest, log, log, stored, revised, unsound)

    @classmethod
    def in_storage(cls, storage: Storage, version: int | None = None) -> Self:
        """Open the dataset and keep this very storage, which may hold a bucket's lease."""
        return replace(cls.open(storage.root, version), storage=storage)

    @property
    def path(self) -> str:
        return self.storage.root

    @property
    def is_chat(self) -> bool:
        """Whether it holds conversations, of which only the replies count in the loss."""
        return self.manifest.is_chat

    def bytes_per_target(self, split: str) -> float:
        """Return how many bytes of text a token that counts in the loss stands for."""
        if not self.is_chat:
            totals = self.totals(split)
            return float(totals["text_bytes"] / totals["tokens"])

        def of_shard(shard: Shard) -> list[int]:
            entries = index.read(self.storage, shard.index)
            return [entries[field.name].to_numpy().sum() for field in index.REPLIES]

        tokens, text_bytes = np.sum(self.storage.each(of_shard, self.shards(split)), axis=0)
        return float(text_bytes / tokens)

    @property
    def version(self) -> int:
        return int(self.commits.numbers[-1]) if self.commits else 0

    @property
    def ranges(self) -> list[list[int]]:
        """The numbers of the commits in view, as inclusive [first, last] ranges."""
        return ranges(self.commits.numbers)

    def only(self, spans: Sequence[Sequence[int]]) -> Self:
        """Return a view of the commits whose numbers lie in the inclusive [first, last] spans."""
        numbers, kept = self.commits.numbers, np.zeros(len(self.commits), bool)
        for first, last in spans:
            kept[np.searchsorted(numbers, first) : np.searchsorted(numbers, last, "right")] = True
        parts = starmap(self.commits.between, ranges(numbers[kept]))
        return self._with(History.joined(parts), self.log, self.stored)

    def refreshed(self, version: int | None = None) -> Self:
        """Return the whole dataset as of a later commit, by default the newest.

        Only the new commits are read. If there is none, that takes one request.
        """
        log, stored, whole = self.log, self.stored, self.commits is self.log
        if version is not None and version < len(log):
            log = log.between(1, version)
            return self._with(log, log, stored.between(1, version))
        new = read_commits(self.storage, len(log) + 1, version)
        if not new:
            return self if whole else self._with(log, log, stored)
        if self.was_replaced() or revisions.read(self.storage, new):
            return self.in_storage(self.storage, version)
        log = History.joined([log, new])
        later = self._with(log, log, History.joined([stored, new]) if self.revisions else log)
        if whole and "positions" in vars(self):  # this spares a pass over the whole log
            vars(later)["positions"] = {**self.positions, **new.positions()}
        return later

    def was_replaced(self) -> bool:
        """Return whether the folder no longer holds this log, as after --overwrite."""
        last = len(self.log)
        return not last or digest_of_commit(self.storage, last) != self.stored.digest(last)

    def _with(self, commits: History, log: History, stored: History) -> Self:
        """Return another view, which keeps the tokenizer if that is loaded already."""
        other = replace(self, commits=commits, log=log, stored=stored)
        if "tokenizer" in vars(self):
            vars(other)["tokenizer"] = self.tokenizer
        return other

    @cached_property
    def positions(self) -> Mapping[str, Position]:
        """How far each input has been read."""
        return self.commits.positions()

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tokenizer and the rows in view. Runs and ledgers store it."""
        parts = [self.manifest.tokenizer_sha256, *values_of(self._shards["checksum"])]
        return xxh3_128_hexdigest(" ".join(parts).encode())

    def revised_since(self, version: int) -> list[Revision]:
        return [revision for revision in self.revisions if revision.number > version]

    def fingerprint_at(self, version: int) -> str:
        """Return the `fingerprint` that the whole dataset had when this commit was its newest."""
        if not (later := self.revised_since(version)):
            return self.only([[1, version]]).fingerprint
        earlier = self.revisions[: -len(later)]
        log = revisions.applied(self.storage, self.stored.between(1, version), earlier)
        manifest = replace(self.manifest, tokenizer_sha256=later[0].tokenizer_before)
        return replace(self, manifest=manifest, commits=log).fingerprint

    def frozen(self, name: str) -> str:
        """Return where tokenizer.json or ngram.json is, since a revision may have another."""
        return self.revisions[-1].frozen.get(name, name) if self.revisions else name

    @cached_property
    def tokenizer(self) -> Tokenizer:
        path = self.storage.path(file := self.frozen(TOKENIZER))
        if not self.storage.exists(file):
            raise TokenloomError(f"{path} is missing.")
        tokenizer = Tokenizer(self.storage.read(file), path)
        if tokenizer.sha256 != self.manifest.tokenizer_sha256:
            raise TokenloomError(f"{path} is not the tokenizer that this dataset was made with.")
        for name in ("vocab_size", "end_of_text_id", "first_id"):
            if getattr(self.manifest, name) not in (None, getattr(tokenizer, name)):
                cause = f"is damaged: its {name} is not that of {TOKENIZER}."
                raise index.damage(self.storage, MANIFEST, cause)
        return tokenizer

    @cached_property
    def _shards(self) -> pa.Table:
        return self.commits.records("shards")

    def _in_split(self, split: str | None) -> list[bool]:
        """Tell for each shard whether it belongs to a split. None stands for every split."""
        return [split in (None, name) for name in values_of(self._shards["split"])]

    def shards(self, split: str | None = None) -> list[Shard]:
        return list(starmap(Shard, compress(rows_of(self._shards), self._in_split(split))))

    def blocks(self, split: str) -> BlockTable:
        """Return every block of a split, in the order of `shards`."""
        from pyarrow.compute import index_in  # slow to import, and only the trainer needs it

        root = self.storage.path("").removesuffix("/")
        names = list(compress(values_of(self._shards["path"]), self._in_split(split)))
        table = self.commits.records("block_index")
        shards = index_in(table["shard"], pa.array(names, pa.string()))
        table = table.set_column(0, "shard", shards).drop_null()
        columns = (column.to_numpy() for column in table.columns)
        return BlockTable([f"{root}/{name}" for name in names], *columns)

    def row_kinds(self) -> NDArray[np.int8]:
        """Return 0, 1 or 2 for each training row: it holds originals, edited or sampled copies.

        The rows are in the order of `blocks`. This reads the index of every training shard.
        """

        def of_shard(shard: Shard) -> NDArray[np.int8]:
            entries = index.read(self.storage, shard.index)
            kinds = (entries["variant"].to_numpy() > 0).astype(np.int8)
            if index.SAMPLED in entries.column_names:
                kinds += entries[index.SAMPLED].to_numpy()
            places, rows = entries["rows"].combine_chunks(), np.zeros(shard.rows, np.int8)
            rows[places.flatten().to_numpy()] = np.repeat(kinds, np.diff(places.offsets))
            return rows

        shards = self.storage.each(of_shard, self.shards("train"))
        return np.concatenate([np.empty(0, np.int8), *shards])

    def documents(self, split: str | None = None) -> Iterator[dict[str, Any]]:
        """Decode every document from the shards, with its source, line, id, variant and split.

        A conversation's text is what the chat template made of it.
        """
        self.check_sizes()
        for shard in self.shards(split):
            contents = Contents.read(self.storage, shard)
            entries = contents.entries.select(["source", "line", "id", "variant"]).to_pylist()
            for entry, ids in zip(
                entries, contents.ids(self.manifest, contents.entries), strict=True
            ):
                yield {"text": self.tokenizer.decode(ids), **entry, "split": shard.split}

    @cached_property
    def first_question(self) -> list[int]:
        """The ids that lead up to a reply, from a held-out conversation if there is one."""
        shard = (self.shards("val") or self.shards())[0]
        rows = (
            decode_row(e, self.manifest.token_dtype) for e in verified_examples(self.storage, shard)
        )
        for row in rows:
            assert row.weights is not None
            if length := int(row.weights[: row.segment_lengths[0]].argmax()):
                return [row.segment_previous[0], *row.tokens[:length].tolist()]
        return [self.tokenizer.first_id]

    def check_sizes(self) -> None:
        """Refuse a missing or shortened shard, without reading any."""
        verify_sizes(self.storage, dict(rows_of(self._shards.select(["path", "size"]))))

    def check_quickly(self) -> None:
        """Do as much of `check_sizes` as takes little time however many shards there are."""
        verify_present(self.storage, self._shards.select(["path", "size"]))

    def verify(self) -> None:
        """Read everything, and raise an error that names the first damaged file."""
        log = verified_log(self.storage, len(self.log))
        log = revisions.applied(self.storage, log, self.revisions)
        for revision in self.revisions:
            if revision.removed:
                index.read(self.storage, revision.removed)
        self.check_sizes()
        _ = self.tokenizer  # it is checked against the manifest as it loads
        if checksum := self.manifest.ngram_checksum:
            verified_ngram_texts(self.storage, self.frozen(NGRAM), checksum)
        verify_files(self.storage, self.manifest, self.commits)
        dedup_index.verify(self.storage, log)
        for name in census.listed(self.storage):
            census.read(self.storage, name)

    def summary(self) -> dict[str, Any]:
        """Return what `inspect --json` prints."""
        table = self.commits.table
        return {
            "format": self.manifest.format,
            "commits": self.version,
            "seq_len": self.manifest.seq_len,
            "vocab_size": self.manifest.vocab_size,
            **{f: int(table[f].to_numpy().sum()) for f in ("documents_read", "documents_kept")},
            **{field: self.commits.total(field) for field in ("dropped", "repairs", "copies")},
            "splits": {split: self.totals(split) for split in SPLITS},
            "settings": self.manifest.settings,
        }

    def totals(self, split: str) -> dict[str, Any]:
        """Count a split's shards, rows, tokens, documents and bytes of text, and its rows' fill."""
        wanted = np.array(self._in_split(split), bool)
        fields = ("rows", "tokens", "documents", "text_bytes")
        totals = {field: int(self._shards[field].to_numpy()[wanted].sum()) for field in fields}
        fill = totals["tokens"] / max(totals["rows"] * self.manifest.seq_len, 1)
        return {"shards": int(wanted.sum()), **totals, "fill": fill}
