"""`tokenloom remove`: taking documents and their copies out of a dataset for good.

It takes no lock that a stream needs. If another job commits first, the work so far is kept, and
only that commit is searched before the next try.

A stream's waiting messages are dropped before the commit, so that a flush which has read them loses
the race for its number, or is searched next. A text that only waits would then leave no trace after
a kill, so its hash gets a commit of its own first.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import orjson
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import Progress
from tokenloom.pipeline.dataset import Commit, Dataset, Shard, index, rewrites
from tokenloom.pipeline.dataset.commits import ranges, rows_of
from tokenloom.pipeline.dataset.contents import Contents, originals_of
from tokenloom.pipeline.dataset.revisions import REMOVED
from tokenloom.pipeline.dataset.schema import MESSAGES, NGRAM, ngram_file
from tokenloom.pipeline.revise.originals import texts_of
from tokenloom.pipeline.revise.resample import COPY, Resampler, ngram_sample
from tokenloom.pipeline.revise.selection import Chosen, Selection
from tokenloom.pipeline.revise.transaction import Draft, revising
from tokenloom.pipeline.streaming.sources import messages

_SHOWN = 5
_NAMES_SHOWN = 3
_CRAWL = re.compile(r"\.(warc|wet)\b", re.IGNORECASE)  # a page's id is its URL


@dataclass
class Found:
    """What a removal takes out."""

    documents: list[Chosen] = field(default_factory=list)
    waiting: list[Chosen] = field(default_factory=list)  # messages that are not committed yet
    rejects: int = 0  # that quote it
    examples: list[tuple[Chosen, str]] = field(default_factory=list)  # with their texts
    unmatched: Selection = field(default_factory=Selection)  # the selectors that chose no document
    # Some of the dataset's own, to show beside an --id or a --source that chose none.
    real_ids: list[str] = field(default_factory=list)
    real_sources: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.documents or self.waiting or self.rejects)

    @property
    def only_waiting(self) -> list[Chosen]:
        """The waiting messages whose text is in none of the documents."""
        stored = {one.hash for one in self.documents}
        return [one for one in self.waiting if one.hash not in stored]


class _Edited(NamedTuple):
    """A shard after the removal."""

    shard: Shard | None  # None if nothing is left
    blocks: index.ShardBlocks | None
    gone: list[tuple[str, int]]  # the source and line of each original
    lost_copies: int


def remove(
    path: str, selection: Selection, confirm: Callable[[Found], bool]
) -> tuple[Found, int | None]:
    """Return what was found, and the number of the commit that removed it, if one was made."""
    with revising(path) as dataset:
        selection.check(dataset)
        removal = _Removal(selection)
        found = removal.find(dataset)
        found.examples = removal.examples(dataset)
        found.unmatched = selection.unmatched([*found.documents, *found.waiting])
        if found.unmatched.ids:
            found.real_ids = _some(dataset, "id")
        if found.unmatched.sources:
            found.real_sources = _some(dataset, "source")
        is_by_id_alone = selection.ids and selection == Selection(selection.ids)
        if is_by_id_alone and not (found or found.real_ids or _may_have_ids(dataset)):
            raise TokenloomError(
                f"{path} was made without --id-field, so no document has an id, and nothing was "
                "removed.",
                advice="Select by file with --source, or by text with --matching.",
            )
        if not found or not confirm(found):
            return found, None
        has_barred = False  # once is enough, or a steady stream would hold the removal up for ever
        while True:
            found = removal.find(dataset := dataset.refreshed())
            draft = removal.draft(dataset, found)
            if not has_barred and (unstored := found.only_waiting):
                has_barred = Draft(dataset, removed=_write_hashes(draft, unstored)).commit()
                continue
            _drop_waiting(dataset, found.waiting)
            if draft.commit():
                return found, draft.number


class _Removal:
    """Remembers what it has found in each file and made of it, for the next try."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._chosen: dict[Shard, list[Chosen]] = {}
        self._scrubbed: dict[str, tuple[bytes, int]] = {}
        self._edited: dict[tuple[Shard, frozenset[bytes], bool], _Edited] = {}
        self._holding: dict[Shard, tuple[int, frozenset[bytes]]] = {}
        self._hashes: dict[bytes, Chosen] = {}
        self._resampler: tuple[Resampler, bytes] | None = None  # with its ngram.json

    def find(self, dataset: Dataset) -> Found:
        found, commits = Found(), list(dataset.commits)
        new = [(c.number, s) for c in commits for s in c.shards if s not in self._chosen]
        with Progress("Searching", len(new), "shards") as progress:
            for number, shard in new:
                self._chosen[shard] = self._selection.in_shard(dataset, number, shard)
                progress.advance()
        for shard in dataset.shards():
            found.documents += self._chosen[shard]
        self._hashes |= {one.hash: one for one in found.documents}
        for batch in messages.waiting_batches(dataset.storage):
            try:
                found.waiting += self._selection.in_batch(dataset, batch, self._hashes)
            except FileNotFoundError:  # the stream has just committed it
                continue
        self._hashes |= {one.hash: one for one in found.waiting}  # the next search finds repeats
        for commit in commits:
            for name in commit.rejects:
                if name not in self._scrubbed:
                    self._scrubbed[name] = self._scrub(dataset, commit.number, name)
                found.rejects += self._scrubbed[name][1]
        return found

    def examples(self, dataset: Dataset) -> list[tuple[Chosen, str]]:
        """Return the first documents that `find` has found, with their texts."""
        examples: list[tuple[Chosen, str]] = []
        for shard in dataset.shards():
            if chosen := self._chosen[shard][: _SHOWN - len(examples)]:
                examples += _with_texts(dataset, shard, chosen)
        return examples

    def _scrub(self, dataset: Dataset, number: int, name: str) -> tuple[bytes, int]:
        """Return a file of rejects without the details that quote the text, and their count."""
        if not dataset.storage.exists(name):  # training does without rejects/
            return b"", 0
        lines, count = dataset.storage.read(name).splitlines(keepends=True), 0
        for at, line in enumerate(lines):
            if b'"detail":' in line and self._selection.is_quoted_in(
                number, one := orjson.loads(line)
            ):
                del one["detail"]
                lines[at], count = orjson.dumps(one, option=orjson.OPT_APPEND_NEWLINE), count + 1
        return b"".join(lines) if count else b"", count

    def draft(self, dataset: Dataset, found: Found) -> Draft:
        draft, commits = Draft(dataset), list(dataset.commits)
        holding = {shard: self._held_by(dataset, shard) for shard in dataset.shards()}
        trained = {
            c.number for c in commits if any(s.split == "train" and holding[s] for s in c.shards)
        }
        if trained and dataset.manifest.ngram_checksum:
            self._learn_again(draft)
            trained = {commit.number for commit in commits}
        elif trained and all(
            len(holding[s]) >= _distinct(dataset, s) for s in dataset.shards("train")
        ):
            raise _nothing_left(dataset)
        merged = (span for revision in dataset.revisions for span in revision.merged)
        spans = [range(first, last) for first, last in merged if last in trained]
        draft.tainted = ranges(trained.union(*spans))
        with Progress("Removing", len(holding), "shards") as progress:
            for commit in commits:
                edits = {}
                for shard in commit.shards:
                    resamples = bool(self._resampler) and shard.split == "train"
                    if holding[shard] or resamples:
                        edits[shard] = self._edit(draft, shard, holding[shard], resamples)
                    progress.advance()
                if edits or any(self._scrubbed[name][1] for name in commit.rejects):
                    draft.commits.append(self._revised(draft, commit, edits))
        draft.removed = _write_hashes(draft, self._hashes.values())
        return draft

    def _held_by(self, dataset: Dataset, shard: Shard) -> frozenset[bytes]:
        """Return the removed hashes in a shard. With --dedup off, a text may also be elsewhere."""
        if self._holding.get(shard, [-1])[0] != len(self._hashes):
            held = {one.hash for one in self._chosen[shard]}
            if dataset.manifest.settings["dedup"] == "off":
                hashes = index.read(dataset.storage, shard.index)["hash"]
                held.update(hashes.filter(index.is_among(hashes, self._hashes)).to_pylist())
            self._holding[shard] = len(self._hashes), frozenset(held)
        return self._holding[shard][1]

    def _learn_again(self, draft: Draft) -> None:
        dataset = draft.dataset
        if self._resampler is None:  # a later try keeps the model, which has no selected text
            if not (sample := ngram_sample(dataset, self._hashes)):
                raise _nothing_left(dataset)
            self._resampler = Resampler(dataset, sample), ngram_file(sample)
        resampler, data = self._resampler
        draft.frozen[NGRAM] = draft.write("index", NGRAM, data)
        draft.manifest = replace(dataset.manifest, ngram_checksum=xxh3_128_hexdigest(data))
        if any(step.startswith("rewrite:") for step in resampler.lost):
            rewrites.delete(dataset.storage, lambda hash: True)  # they reword sampled text

    def _edit(
        self, draft: Draft, shard: Shard, hashes: frozenset[bytes], resamples: bool
    ) -> _Edited:
        if (key := (shard, hashes, resamples)) not in self._edited:
            dataset = draft.dataset
            before = Contents.read(dataset.storage, shard)
            unwanted = index.is_among(before.entries["hash"], hashes)
            after = before.without(unwanted, dataset.manifest)
            if resamples and self._resampler and after.examples:
                after = self._resampler[0](after)
            gone = originals_of(before.entries.filter(unwanted)).select(["source", "line"])
            stem = f"r{draft.number}-{len(self._edited):05}"
            new, blocks = None, None
            if after.examples:
                new, blocks = after.write(dataset.storage, shard.split, stem)
            lost = _copies(before.entries) - _copies(after.entries)
            self._edited[key] = _Edited(new, blocks, list(rows_of(gone)), lost)
        if blocks := self._edited[key].blocks:
            draft.blocks[blocks[0]] = blocks
        return self._edited[key]

    def _revised(self, draft: Draft, commit: Commit, edits: dict[Shard, _Edited]) -> Commit:
        rejects = [
            draft.write("rejects", "scrubbed.jsonl", data)
            if (data := self._scrubbed[name][0])
            else name
            for name in commit.rejects
        ]
        if gone := [place for edit in edits.values() for place in edit.gone]:
            lines = ({"source": source, "line": line, "reason": REMOVED} for source, line in gone)
            data = b"".join(orjson.dumps(one, option=orjson.OPT_APPEND_NEWLINE) for one in lines)
            rejects.append(draft.write("rejects", "removed.jsonl", data))
        trained = sum(len(edit.gone) for shard, edit in edits.items() if shard.split == "train")
        made = trained * draft.dataset.manifest.settings["copies"]
        shards = (edits[shard].shard if shard in edits else shard for shard in commit.shards)
        return replace(
            commit,
            shards=list(filter(None, shards)),
            rejects=rejects,
            documents_kept=commit.documents_kept - len(gone),
            dropped=dict(Counter(commit.dropped) + Counter({REMOVED: len(gone)})),
            copies=_recounted(commit.copies, made, sum(e.lost_copies for e in edits.values())),
        )


def _some(dataset: Dataset, column: str) -> list[str]:
    """Return a few of the documents' ids or sources."""
    values: dict[str, None] = {}
    for shard in dataset.shards():
        distinct = index.read(dataset.storage, shard.index)[column].drop_null().unique()
        values |= dict.fromkeys(distinct[:_NAMES_SHOWN].to_pylist())
        if len(values) >= _NAMES_SHOWN:
            break
    return sorted(values)[:_NAMES_SHOWN]


def _may_have_ids(dataset: Dataset) -> bool:
    """Whether anything that came can have had an id, though an earlier removal took it out."""
    return bool(
        dataset.manifest.settings.get("id_field")
        or any(name.startswith(MESSAGES) or _CRAWL.search(name) for name in dataset.positions)
        or list(messages.waiting_batches(dataset.storage))
    )


def _write_hashes(draft: Draft, chosen: Iterable[Chosen]) -> str:
    """Write the file of the hashes that stay out, and return its name."""
    by_hash = {one.hash: one for one in chosen}
    listed = [by_hash[hash][:3] for hash in sorted(by_hash)]
    table = pa.table([[row[at] for row in listed] for at in range(3)], index.HASHES)
    return draft.write("index", "removed.parquet", index.encode_sorted(table))


def _drop_waiting(dataset: Dataset, waiting: Sequence[Chosen]) -> None:
    for name in {one.source for one in waiting}:
        lines = {one.line for one in waiting if one.source == name}
        messages.drop_from_batch(dataset.storage, name, lines)


def _with_texts(
    dataset: Dataset, shard: Shard, chosen: Sequence[Chosen]
) -> list[tuple[Chosen, str]]:
    contents = Contents.read(dataset.storage, shard)
    entries = originals_of(contents.entries)
    entries = entries.filter(index.is_among(entries["hash"], [one.hash for one in chosen]))
    texts = (text for text, _ in texts_of(contents, entries, dataset.manifest, dataset.tokenizer))
    by_hash = dict(zip(entries["hash"].to_pylist(), texts, strict=True))
    return [(one, by_hash[one.hash]) for one in chosen]


def _distinct(dataset: Dataset, shard: Shard) -> int:
    return len(index.read(dataset.storage, shard.index)["hash"].unique())


def _copies(entries: pa.Table) -> int:
    """With fim, a copy has several entries."""
    copies = entries.filter(entries["variant"].to_numpy() > 0)
    return len(set(rows_of(copies.select(COPY))))


def _recounted(counts: dict[str, int], made: int, kept: int) -> dict[str, int]:
    """Take `made` copies off the counts, `kept` of which had been kept.

    Which of the others were unchanged and which discarded is not on record.
    """
    left = Counter(counts)
    unchanged = max(min(made - kept, left["unchanged"]), 0)
    left.subtract({"kept": kept, "unchanged": unchanged, "discarded": made - kept - unchanged})
    return dict(+left)


def _nothing_left(dataset: Dataset) -> TokenloomError:
    return TokenloomError(
        f"that is all the training text of {dataset.path}, so nothing was removed.",
        advice="Delete the folder instead.",
    )
