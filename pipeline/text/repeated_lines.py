"""Finding the lines that recur across documents, and telling which of those are boilerplate.

A census holds pairs of a line's hash and a document's hash, and for each line only the lowest few
documents. So two censuses merge into that of all their documents, in any order, and a document
that is seen again, or has exact copies, counts once.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, compress
from typing import Self

import numpy as np
import regex
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

MANY = 8  # a line recurs if it is in this many documents
_FEWEST = 3  # or if it is in nearly all, and those are at least this many
# A census forgets the rarest lines beyond these many, so that it takes 13 MB at most.
_MOST_PAIRS, _MOST_SINGLES = 1 << 20, 1 << 15
_EVERY_DOCUMENT = np.uint64(0)  # a line that all documents are taken to have

Keys = NDArray[np.uint64]


@dataclass(frozen=True)
class Census:
    """Which documents have each line. The pairs are sorted by line, and then by document."""

    lines: Keys
    documents: NDArray[np.uint32]

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        """Count every line, however rare. `merged` then bounds the result."""
        encoded = list(map(str.encode, texts))
        keys, counts = _line_keys(encoded)
        owners = np.fromiter(map(xxh3_64_intdigest, encoded), np.uint64).astype(np.uint32)
        lines = np.concatenate([keys, np.full(len(owners), _EVERY_DOCUMENT)])
        documents = np.concatenate([np.repeat(owners, counts), owners])
        return cls(lines[lines != _BLANK], documents[lines != _BLANK])

    @classmethod
    def merged(cls, censuses: Sequence["Census"]) -> Self:
        """Join censuses, the oldest first. Of lines that are equally rare, the newest stay."""
        lines = np.concatenate([np.empty(0, np.uint64), *(census.lines for census in censuses)])
        documents = np.concatenate([np.empty(0, np.uint32), *(c.documents for c in censuses)])
        # One sort by both is several times as quick as `lexsort`, so the lines are numbered first.
        distinct, numbers = np.unique(lines, return_inverse=True)
        ages = np.zeros(len(distinct), np.int64)
        ages[numbers] = np.arange(len(lines), 0, -1)
        pairs = np.sort(numbers.astype(np.uint64) << np.uint64(32) | documents)
        pairs = np.delete(pairs, np.flatnonzero(pairs[1:] == pairs[:-1]))
        numbers = (pairs >> np.uint64(32)).astype(np.int64)
        counts = np.bincount(numbers, minlength=len(distinct))
        is_low = np.arange(len(pairs)) - (np.cumsum(counts) - counts)[numbers] < MANY
        kept = is_low & _remembered(np.minimum(counts, MANY), ages, distinct)[numbers]
        return cls(distinct[numbers[kept]], pairs[kept].astype(np.uint32))

    @cached_property
    def _recurring(self) -> tuple[Keys, set[int]]:
        """Return the sorted lines that recur, and those of them that nearly all documents have."""
        sample = self.documents[self.lines == _EVERY_DOCUMENT]
        lines, counts = np.unique(self.lines[np.isin(self.documents, sample)], return_counts=True)
        everywhere = lines[counts >= max(len(sample) - 1, _FEWEST)]
        lines, counts = np.unique(self.lines, return_counts=True)
        return np.union1d(lines[counts >= MANY], everywhere), set(everywhere.tolist())

    def boilerplate(self, texts: Sequence[str]) -> list[list[int]]:
        """Return for each text the places of the lines to remove, counted from 0."""
        recurring, everywhere = self._recurring
        found: list[list[int]] = [[] for _ in texts]
        if not len(recurring):
            return found
        keys, counts = _line_keys(list(map(str.encode, texts)))
        hits = np.flatnonzero(recurring[np.searchsorted(recurring, keys) % len(recurring)] == keys)
        starts = np.cumsum(counts) - counts
        owners = np.searchsorted(starts, hits, "right") - 1
        for owner, place in zip(owners.tolist(), (hits - starts[owners]).tolist(), strict=True):
            found[owner].append(place)
        return [
            places and _removable(text.split("\n"), places, everywhere)
            for text, places in zip(texts, found, strict=True)
        ]


def boilerplate_of(texts: Sequence[str]) -> Counter[str]:
    """Return the lines that would be removed from these texts, each with its number of texts."""
    census, found = Census.merged([Census.of(texts)]), Counter[str]()
    for text, places in zip(texts, census.boilerplate(texts), strict=True):
        lines = text.split("\n") if places else []
        found.update(dict.fromkeys((lines[place].strip() for place in places), 1))
    return found


def without_lines(text: str, places: Sequence[int]) -> str:
    """Remove these lines, and the blank ones that this would leave doubled or at either end."""
    lines, removed, kept = text.split("\n"), set(places), list[str]()
    follows_removed = False
    for place, line in enumerate(lines):
        if place in removed:
            follows_removed = True
        elif line.strip() or not follows_removed or (kept and kept[-1].strip()):
            kept.append(line)
            follows_removed &= not line.strip()
    if follows_removed:
        return "\n".join(kept).rstrip() + "\n" * text.endswith("\n")
    return "\n".join(kept)


_BLANK = np.uint64(xxh3_64_intdigest(b""))


def _line_keys(texts: Sequence[bytes]) -> tuple[Keys, NDArray[np.int64]]:
    """Hash each line without the space around it, and count each text's lines."""
    split = [text.split(b"\n") for text in texts]
    keys = map(xxh3_64_intdigest, map(bytes.strip, chain.from_iterable(split)))
    return np.fromiter(keys, np.uint64), np.fromiter(map(len, split), np.int64)


def _remembered(
    counts: NDArray[np.int64], ages: NDArray[np.int64], lines: Keys
) -> NDArray[np.bool_]:
    """Choose the lines that fit into a census: the commonest first, and then the newest."""
    kept = np.zeros(len(counts), bool)
    singles, others = np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)
    if len(singles) > _MOST_SINGLES:
        singles = singles[np.argpartition(ages[singles], _MOST_SINGLES)[:_MOST_SINGLES]]
    others = others[np.lexsort((ages[others], -counts[others]))]
    kept[singles] = kept[others[np.cumsum(counts[others]) <= _MOST_PAIRS]] = True
    return kept | (lines == _EVERY_DOCUMENT)


# What a recurring line is. The first kind always stays, and the second goes wherever it stands. A
# word or two may be a menu's entry or a speaker's name, so their neighbours decide.
_CONTENT, _PHRASE, _WORDS, _SIGNS = range(4)

_CODE = re.compile(
    r"[;{}\[(,:：\\]$|^[)\]}]|\w\(|\w\[|\s[-+*/|:=!<>]?=\s|\w=\S*$"
    r"|^</?\w|^[@$%]|^#[\w!]"
    r"|^(?:import|from|use|using|package|require|include|return|raise|yield|def|class|end|fi|done"
    r"|esac|else|then|do|pass|break|continue|begin|assert|module|local|let|const|var|set|export"
    r"|sudo|pip|npm|git|cd|make|(?:el)?if|for|while)\b"
)
_LINK = re.compile(r"https?://\S+|\]\([^)]*\)")
_HEADING = re.compile(r"#{1,6} ")
_FENCE = re.compile(r"\s*(?:```|~~~)")
_LETTER = regex.compile(r"\p{L}")
_WIDE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")


@lru_cache(maxsize=1 << 16)
def _kind(line: str) -> int:
    words, start = line.split(), line.strip()[:1000]
    if _FENCE.match(start) or _HEADING.match(start):
        return _CONTENT
    is_sentence = len(words) > 8 and not start.endswith((";", "{"))
    if not is_sentence and _CODE.search(_LINK.sub("", start)):
        return _CONTENT
    if not _LETTER.search(start):
        return _SIGNS
    width = len(start) + 3 * len(_WIDE.findall(start))  # such a character is worth four letters
    if (len(words) <= 2 and width <= 24) or (len(words) <= 4 and start.isupper()):
        return _CONTENT if line.startswith(("\t", "    ")) else _WORDS
    return _CONTENT if line.startswith(("\t", "    ")) and len(words) <= 4 else _PHRASE


def _removable(lines: list[str], places: list[int], everywhere: set[int]) -> list[int]:
    """Choose among a document's recurring lines, in runs that only blank lines and rules part."""
    kinds = {place: kind for place in places if (kind := _kind(lines[place])) in (_PHRASE, _WORDS)}
    if not kinds:
        return []
    fences = list(compress(range(len(lines)), map(_FENCE.match, lines)))
    runs: list[list[int]] = []
    for place in kinds:
        if fences and sum(fence < place for fence in fences) % 2:
            continue
        if runs and not _has_text(lines, range(runs[-1][-1] + 1, place)):
            runs[-1].append(place)
        else:
            runs.append([place])
    times = Counter(lines[place].strip() for place in kinds)
    removed = []
    for run in runs:
        is_first = not _has_text(lines, range(run[0] - 1, -1, -1))
        is_last = not _has_text(lines, range(run[-1] + 1, len(lines)))
        last = lines[run[-1]].strip()
        is_everywhere = xxh3_64_intdigest(last.encode()) in everywhere
        if not is_last and len(last.split()) <= 4 and _is_speaker(last, times[last], is_everywhere):
            run.pop()
        is_edge = is_last or (is_first and (len(run) > 1 or is_everywhere))
        if is_edge or len(run) > 2 or any(kinds[place] == _PHRASE for place in run):
            removed += run
    return removed


def _has_text(lines: list[str], places: range) -> bool:
    return any(_LETTER.search(lines[place]) for place in places)


def _is_speaker(name: str, times: int, is_everywhere: bool) -> bool:
    """Judge a few words that text follows. A menu is at most above and below a page."""
    is_set_off = name.isupper() or (name.endswith(".") and name.istitle())
    is_name = is_set_off or len(name.split()) <= 2 or name.split()[-1].istitle()
    return (is_name and times > 2) or (is_set_off and not is_everywhere)
