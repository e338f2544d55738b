"""Finding what `remove` is asked for: among the documents, the waiting messages and the rejects."""

import json
import os
import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import translate
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.cleaning.masking import as_cleaned
from tokenloom.pipeline.dataset import Dataset, Shard, index
from tokenloom.pipeline.dataset.commits import rows_of
from tokenloom.pipeline.dataset.contents import Contents, originals_of
from tokenloom.pipeline.formats.source import Notes, Source
from tokenloom.pipeline.revise.originals import texts_of
from tokenloom.pipeline.storage.base import scheme

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')  # of JSON


class Chosen(NamedTuple):
    hash: bytes
    source: str
    line: int
    id: str | None


@dataclass(frozen=True)
class Selection:
    """A document is selected if any of these fits it."""

    ids: tuple[str, ...] = ()  # globs
    sources: tuple[str, ...] = ()  # globs
    commits: tuple[int, ...] = ()
    patterns: tuple[str, ...] = ()

    def check(self, dataset: Dataset) -> None:
        for pattern in self.patterns:
            try:
                if re.compile(pattern).search(""):
                    raise re.error("it matches every text")
            except (re.error, OverflowError, RecursionError) as error:
                raise TokenloomError(
                    f"--matching {pattern!r} cannot be used: {error}.", option="matching"
                ) from None
        merged = [span for revision in dataset.revisions for span in revision.merged]
        for number in self.commits:
            if not 1 <= number <= dataset.version:
                raise TokenloomError(
                    f"{dataset.path} has no commit {number}: its newest is {dataset.version}."
                )
            for first, last in merged:
                if first <= number < last and last not in self.commits:
                    raise TokenloomError(
                        f"a rebuild has merged commits {first}-{last}, and all their text now "
                        f"counts as commit {last}'s.",
                        advice="Select by --source or --id instead.",
                    )

    @cached_property
    def _id(self) -> re.Pattern[str]:
        return _any_of(
            [translate(glob) for glob in self.ids] + [f"{re.escape(i)}\\Z" for i in self.ids]
        )

    @cached_property
    def _source(self) -> re.Pattern[str]:
        """A source is stored by its full path, and is also known by its end or by its folder."""
        globs = [glob.rstrip("/") for glob in self.sources]
        globs += [os.path.abspath(glob) for glob in globs if not scheme(glob)]
        globs += [glob.replace("[", "[[]") for glob in globs]  # as it is written
        shapes = ("{}", "{}/*", "*/{}", "*/{}/*")
        return _any_of([translate(shape.format(glob)) for glob in globs for shape in shapes])

    @cached_property
    def _texts(self) -> list[re.Pattern[str]]:
        return list(map(re.compile, self.patterns))

    @cached_property
    def _found_patterns(self) -> set[str]:
        """The patterns that some text has had so far."""
        return set()

    def _is_in(self, text: str) -> bool:
        found = [pattern.pattern for pattern in self._texts if pattern.search(text)]
        self._found_patterns.update(found)
        return bool(found)

    def _has(self, source: str, id: str | None, text: str) -> bool:
        return bool(
            self._is_in(text)
            or self._source.match(source)
            or (id is not None and self._id.match(id))
        )

    def unmatched(self, chosen: Sequence[Chosen]) -> "Selection":
        """After a search that gave `chosen`, return the globs and patterns that chose none."""
        ids = {one.id for one in chosen if one.id is not None}
        sources = {one.source for one in chosen}
        return Selection(
            ids=tuple(
                glob
                for glob in self.ids
                if glob not in ids and not any(map(Selection(ids=(glob,))._id.match, ids))
            ),
            sources=tuple(
                glob
                for glob in self.sources
                if not any(map(Selection(sources=(glob,))._source.match, sources))
            ),
            patterns=tuple(one for one in self.patterns if one not in self._found_patterns),
        )

    def in_shard(self, dataset: Dataset, number: int, shard: Shard) -> list[Chosen]:
        """Choose among the originals in a shard of commit `number`."""
        entries = originals_of(index.read(dataset.storage, shard.index))
        chosen = np.full(len(entries), number in self.commits)
        for name, pattern, is_asked in (
            ("id", self._id, self.ids),
            ("source", self._source, self.sources),
        ):
            if is_asked:
                values = entries[name].to_pylist()
                fitting = set(filter(pattern.match, set(values) - {None}))
                chosen |= np.fromiter(map(fitting.__contains__, values), bool, len(values))
        if self.patterns:
            contents = Contents.read(dataset.storage, shard)
            texts = texts_of(contents, entries, dataset.manifest, dataset.tokenizer)
            chosen |= [self._is_in(text) for text, _ in texts]
        return list(map(Chosen._make, rows_of(entries.filter(chosen).select(Chosen._fields))))

    def in_batch(
        self, dataset: Dataset, batch: Source, hashes: Container[bytes]
    ) -> Iterator[Chosen]:
        """Choose among a stream's waiting messages, and those that repeat one of these hashes."""
        stored = dataset.manifest.settings
        for documents in batch.batches(dataset.manifest.read_settings(), Notes()):
            for text, line, id in zip(documents.texts, documents.lines, documents.ids, strict=True):
                cleaned = as_cleaned(text, stored)
                hash = xxh3_128_digest(cleaned.encode(errors="replace"))
                if hash in hashes or any(self._has("", id, one) for one in {text, cleaned}):
                    yield Chosen(hash, batch.name, line, id)
            for line, _, detail in documents.drops:
                if self.is_quoted_in(0, {"source": "", "detail": detail}):
                    yield Chosen(xxh3_128_digest(detail.encode()), batch.name, line, None)

    def is_quoted_in(self, number: int, reject: dict[str, Any]) -> bool:
        """Whether a reject of commit `number` may quote what is selected, as of a bad message."""
        if not (detail := reject.get("detail")) or reject.get("reason") == "filtered":
            return False  # the detail of that is the filter's name
        # Where an id stands in a message that cannot be parsed is unknown, so any word may be it.
        message = detail.partition("\n")[2]
        heads = list(re.finditer(r"(?m)^message (.*?): ", message))  # an error may have more lines
        words = [*(head[1] for head in heads), *re.findall(r'[^\s",:{}]+', message)]
        strings = list(map(_unescaped, re.findall(r'"((?:[^"\\]|\\.)*)"?', message)))
        words += [*re.findall(r'"([^"]*)"', message), *strings]
        texts = detail, _unescaped(detail), *(message[head.end() :] for head in heads[:1]), *strings
        return (
            number in self.commits
            or any(map(self._id.match, words))
            or any(self._has(reject["source"], None, text) for text in texts)
        )


def _unescaped(text: str) -> str:
    return _ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), text)


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")
