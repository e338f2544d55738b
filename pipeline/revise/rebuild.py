"""`tokenloom rebuild`: making a dataset again from its own documents, with other settings.

The usual graph writes a new dataset in a folder apart, a commit for each group of old commits. One
revision then puts those commits' files in the groups' places.
"""

import dataclasses
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.options import flag
from tokenloom.pipeline import runners
from tokenloom.pipeline.augment.specs import is_self_contained
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.dataset import Commit, Dataset, Manifest, Shard, census, index, rewrites
from tokenloom.pipeline.dataset.commits import History, rows_of
from tokenloom.pipeline.dataset.contents import Contents, originals_of
from tokenloom.pipeline.dataset.schema import MANIFEST, NGRAM, TOKENIZER, commit_name
from tokenloom.pipeline.formats.source import Notes, Part, Source
from tokenloom.pipeline.graph import run_until
from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job, Policy
from tokenloom.pipeline.prepare import Writer, check, open_writer
from tokenloom.pipeline.revise.originals import texts_of
from tokenloom.pipeline.revise.transaction import STAGING, Draft, revising
from tokenloom.pipeline.settings import (
    AUTO,
    CleanSettings,
    PrepareSettings,
    ReadSettings,
    with_format,
)
from tokenloom.pipeline.storage import absolute_storage
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.repeated_lines import Census
from tokenloom.pipeline.text.tokenizer import Tokenizer

_LEARNED_FROM = 64_000_000  # bytes of text, from which a tokenizer and `ngram` draw their samples
_PACKING_REPAIRS = ("cut_conversations", "cut_within_turns")


@dataclass(frozen=True, kw_only=True)
class StoredShard(Source):
    """The originals in a shard, with the sources, lines and ids that they came with."""

    is_file = False

    storage: Storage
    shard: Shard
    manifest: Manifest = dataclasses.field(compare=False)
    tokenizer: str  # the name of its file

    def batches(self, settings: ReadSettings, notes: Notes) -> Iterator[DocumentBatch]:
        contents = Contents.read(self.storage, self.shard)
        entries = originals_of(contents.entries)
        by_source = defaultdict[str, DocumentBatch](DocumentBatch)
        tokenizer = _tokenizer(self.storage, self.tokenizer, self.manifest.tokenizer_sha256)
        texts = texts_of(contents, entries, self.manifest, tokenizer)
        places = rows_of(entries.select(["source", "line", "id"]))
        for (text, is_exact), (source, line, id) in zip(texts, places, strict=True):
            if not is_exact:
                raise TokenloomError(
                    "the stored tokens do not give back this document's text, so nothing was "
                    "rebuilt.",
                    place=f"{source}, line {line}",
                    advice="The tokenizer or its template loses case, accents or spaces. Prepare "
                    "the inputs again instead.",
                )
            by_source[source].add(text, line, id)
        return (replace(batch, origin=source) for source, batch in by_source.items())


@lru_cache(maxsize=1)
def _tokenizer(storage: Storage, name: str, sha256: str) -> Tokenizer:
    return Tokenizer(storage.read(name), storage.path(name))


def rebuild(
    path: str, changes: Mapping[str, Any], cuts: Callable[[], Collection[int]] = set
) -> Dataset:
    """Apply the changes to the settings. No commit is merged with the next if it is in `cuts`."""
    with revising(path) as dataset, dataset.storage.lock():
        dataset, storage = dataset.refreshed(), dataset.storage
        settings, recorded = _settings(dataset, changes)
        check([], staging := storage.path(STAGING), settings)
        # This refuses a dataset that a Dataflow job is writing.
        runners.rejoin(storage, replace(settings, runner="local", beam_options=()), set())
        bounds = sorted({0, dataset.version, *(cut for cut in cuts() if cut < dataset.version)})
        groups = [dataset.only([[before + 1, last]]) for before, last in pairwise(bounds)]
        rewrites.copy(storage, absolute_storage(staging))
        learner = Writer(absolute_storage(staging), settings, _freeze, _Learning())
        learner.add(partial(_sample_of, dataset))
        draft = Draft(dataset)
        with runners.LocalRunner() as local:
            run = runners.run if settings.is_remote else local
            with open_writer(staging, settings, run, _Increments()) as writer:
                numbers = [writer.add(partial(_parts_of, group)) for group in groups]
        new = Dataset.open(staging)
        if not new.shards("train"):
            raise TokenloomError("these settings leave no training text, so nothing was rebuilt.")
        for group, number in zip(groups, numbers, strict=True):
            made = new.only([[number, number]] if number else [])
            draft.commits.append(_adopted(draft, group.commits, made))
            draft.merged += [span for span in group.ranges if span[0] < span[1]]
        _adopt_frozen(draft, new, recorded)
        if storage.exists(rewrites.FOLDER):
            gone = _hashes(dataset) - _hashes(new)  # `remove` could not find their answers later
            for place in storage, new.storage:
                rewrites.delete(place, gone.__contains__)
        if not draft.commit():
            raise TokenloomError(
                f"another job has added to {path} meanwhile, so nothing was rebuilt.",
                advice="Run this again when it has ended.",
            )
    return Dataset.open(path)


class _Learning(Policy):
    def on_no_documents(self, reasons: str, examples: str) -> None:
        raise TokenloomError(f"these settings leave no text ({reasons}), so nothing was rebuilt.")


class _Increments(Policy):
    is_increment = True


def _settings(
    dataset: Dataset, changes: Mapping[str, Any]
) -> tuple[PrepareSettings, dict[str, Any]]:
    """Return the settings to run with, and the stored ones to record in place of some of those.

    Cleaning that stays as it is has been done, and the split is given with each document.
    """
    stored, changes = with_format(dataset.manifest.settings), dict(changes)
    if changes.get("tokenizer") == stored["tokenizer"] and stored["tokenizer"].startswith("train:"):
        del changes["tokenizer"]
    lacking = [step for step in stored["augment"] if not is_self_contained(step)]
    if lacking and "augment" not in changes:
        names = listed(step.partition(":p=")[0] for step in lacking)
        raise TokenloomError(
            f"{dataset.path} does not store all that it takes to run {names}.",
            advice="Name every augmenter again with --augment, or use --unset augment.",
            option="augment",
        )
    done = [name for name in CleanSettings.names() if name not in ReadSettings.names()]
    kept = [*done, "tokenizer", "val", "val_fraction", "format"]
    values: dict[str, Any] = {name: value for name, value in stored.items() if name not in kept}
    if "augment" in changes and not (changes["augment"] and stored["copies"]):
        del values["copies"]
    values |= {"tokenizer": dataset.tokenizer, "val_fraction": 0} | changes
    recorded = {name: stored[name] for name in kept if name in stored and name not in changes}
    if "format" in changes:
        recorded["format"] = changes["format"] or AUTO
    return PrepareSettings(**values, spell=flag), recorded


def _parts_of(dataset: Dataset, known: object) -> list[Part]:
    return [_part(dataset, shard) for split in ("val", "train") for shard in dataset.shards(split)]


def _sample_of(dataset: Dataset, known: object) -> list[Part]:
    """Take training shards in the order of their checksums, which is a fair draw."""
    parts, room = [], _LEARNED_FROM * (1 + dataset.manifest.settings["copies"])
    for shard in sorted(dataset.shards("train"), key=lambda shard: shard.checksum):
        if room > 0:
            parts.append(_part(dataset, shard))
            room -= shard.text_bytes
    return parts


def _part(dataset: Dataset, shard: Shard) -> Part:
    source = StoredShard(
        shard.path,
        "",
        shard.text_bytes,
        0,
        validation=shard.split == "val",
        digest=shard.checksum,
        storage=dataset.storage,
        shard=shard,
        manifest=dataset.manifest,
        tokenizer=dataset.frozen(TOKENIZER),
    )
    return Part(source)


def _freeze(job: Job, tasks: list[Task]) -> None:
    """Run a first job only as far as it learns, and commit what it has learned, with no text."""
    tally, *_ = run_until("Plan", job, tasks)
    [(manifest, scratch)] = tally.frozen
    job.storage.write(blocks := "index/1-blocks-0000000000000000.parquet", index.encode_blocks([]))
    entry = orjson.dumps(Commit.empty(1, blocks))
    files = {name: job.storage.read(source) for name, source in scratch.items()}
    job.storage.create({MANIFEST: orjson.dumps(manifest.to_json()), **files, commit_name(1): entry})
    if job.settings.drop_repeated_lines:
        census.write(job.storage, census.name_of(1, xxh3_64_hexdigest(entry)), Census.merged([]))


def _adopted(draft: Draft, old: History, made: Dataset) -> Commit:
    """Copy the files of a new commit, if there is one, and count it in with those it replaces."""
    new = made.commits[0] if made.commits else Commit.empty(0, "")

    def copied(name: str) -> str:
        folder, file = os.path.split(name)
        made_name = f"{folder}/r{draft.number}-{file}"
        draft.dataset.storage.write(made_name, made.storage.read(name))
        return made_name

    blocks = index.blocks_by_shard(
        made.commits.records("block_index"), {s.path for s in new.shards}
    )
    shards = []
    for shard in new.shards:
        shards.append(moved := replace(shard, path=copied(shard.path), index=copied(shard.index)))
        draft.blocks[moved.path] = moved.path, blocks[shard.path][1]
    repairs = {k: v for k, v in old.total("repairs").items() if k not in _PACKING_REPAIRS}
    return replace(
        new,
        number=int(old.numbers[-1]),
        shards=shards,
        rejects=[*old.entries("rejects").to_pylist(), *map(copied, new.rejects)],
        documents_read=int(old.table["documents_read"].to_numpy().sum()),
        dropped=dict(Counter(old.total("dropped")) + Counter(new.dropped)),
        repairs=dict(Counter(repairs) + Counter(new.repairs)),
        bands=[replace(run, path=copied(run.path)) for run in new.bands],
    )


def _adopt_frozen(draft: Draft, new: Dataset, recorded: dict[str, Any]) -> None:
    old, manifest = draft.dataset.manifest, new.manifest
    settings = manifest.settings | recorded
    draft.manifest = replace(manifest, settings=settings, val_threshold=old.val_threshold)
    if manifest.tokenizer_sha256 != old.tokenizer_sha256:
        draft.frozen[TOKENIZER] = draft.write("index", TOKENIZER, new.storage.read(TOKENIZER))
    if manifest.ngram_checksum:
        draft.frozen[NGRAM] = draft.write("index", NGRAM, new.storage.read(NGRAM))
    if names := census.listed(new.storage):
        draft.census = new.storage.read(names[-1])


def _hashes(dataset: Dataset) -> set[bytes]:
    tables = (index.read(dataset.storage, shard.index) for shard in dataset.shards())
    return {hash for table in tables for hash in table["hash"].to_pylist()}
