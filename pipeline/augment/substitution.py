"""Words and phrases replaced from the user's own table."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar

import numpy as np
import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.errors import TokenloomError
from tokenloom.options import option
from tokenloom.pipeline.augment.edits import Edit, Editor, choose
from tokenloom.pipeline.augment.graphemes import cuts
from tokenloom.pipeline.augment.table_file import read_table
from tokenloom.pipeline.augment.word_spans import word_spans


@dataclass(frozen=True)
class Substitute(Editor):
    """Replaces a word or phrase by one of its alternatives, capitalised as it was."""

    name: ClassVar[str] = "substitute"
    rate: float = option(0.2, "share of the words found in the table", minimum=0, maximum=1)
    table: str | None = option(
        None, "TSV, CSV or JSON: a word, then its alternatives", metavar="PATH", path=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.table:
            raise TokenloomError("substitute needs a table, as in substitute:table=synonyms.tsv.")
        # Kept beside the settings, so that it travels to workers that cannot see the file.
        self._phrases: _Phrases
        object.__setattr__(self, "_phrases", _Phrases(read_table(self.table)))

    def result_values(self) -> dict[str, Any]:
        """The table may move, or be saved another way, but not change."""
        table = f"{os.path.basename(self.table or '')}@{self._phrases.digest}"
        return super().result_values() | {"table": table}

    def edits(self, text: str, rng: np.random.Generator) -> Iterator[Edit]:
        phrases, between = self._phrases, cuts(text)
        starts, ends = word_spans(text, shortest=True)
        chosen, draws = choose(len(starts), self.rate, rng)
        places = starts[chosen].tolist()
        lengths = list(map(phrases.lengths.get, _lowered(text, places, ends[chosen].tolist())))
        for start, longest_first, draw in compress(
            zip(places, lengths, draws, strict=True), lengths
        ):
            for length in longest_first or ():
                old, end = text[start : start + length], start + length
                choices = phrases.alternatives.get(old.lower())
                if choices and end <= len(text) and between[end]:
                    last_word = starts.searchsorted(end) - 1
                    if ends[last_word] <= end:
                        yield start, end, _cased(choices[draw % len(choices)], old, phrases)
                        break


class _Phrases:
    """A table, indexed by the first word of each entry."""

    def __init__(self, table: dict[str, list[str]]) -> None:
        self.digest = xxh3_64_hexdigest(orjson.dumps(table, option=orjson.OPT_SORT_KEYS))
        self.alternatives: dict[str, list[str]] = {}
        self.capitalised: set[str] = set()  # entries such as "NYC", whose capitals are their own
        spellings = []
        for phrase in sorted(table):
            forms = {phrase, phrase.replace("'", "’"), phrase.replace("’", "'")}
            for form in forms | {unicodedata.normalize("NFD", form) for form in forms}:
                known = self.alternatives.get(form.lower(), [])
                self.alternatives[form.lower()] = list(dict.fromkeys(known + table[phrase]))
                spellings.append(form)
                if form.isupper():
                    self.capitalised.add(form)
        text = "\n".join(spellings)
        starts, ends = word_spans(text, shortest=True)
        offsets = np.cumsum([0, *(len(form) + 1 for form in spellings[:-1])])
        firsts = starts.searchsorted(offsets).clip(max=len(starts) - 1)
        words = _lowered(text, starts[firsts].tolist(), ends[firsts].tolist())
        lengths = defaultdict(set)
        for word, form in zip(words, spellings, strict=True):
            lengths[word].add(len(form))
        self.lengths = {word: sorted(found, reverse=True) for word, found in lengths.items()}


def _lowered(text: str, starts: list[int], ends: list[int]) -> Iterator[str]:
    return map(str.lower, map(text.__getitem__, map(slice, starts, ends)))


def _cased(new: str, old: str, phrases: _Phrases) -> str:
    if old in phrases.capitalised:
        return new
    if old.isupper() and len(old) > 1:
        return new.upper()
    return new[0].title() + new[1:] if old[0].isupper() else new
