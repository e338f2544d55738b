"""What other tools put in a folder: data without a suffix, files about the data, and splits."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from tokenloom.pipeline.formats import compression, format_by_name, may_have_fields

# What an input is read for, which decides among a dataset's splits.
Purpose = Literal["training", "scoring", "excluding"]

_WIKIEXTRACTOR = re.compile(r"wiki_\d{2,}")
_SPARK = re.compile(r"part-(?:[mr]-)?\d{5,}")

# These are the words by which Hugging Face's `datasets` knows a split.
_SPLIT = re.compile(
    r"(?<![^-._ /\d*])(?:(?P<training>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?![^-._ /\d*])",
    re.IGNORECASE,
)
_SHARD = re.compile(r"\d{5}-of-\d{5}")
_NO_FURTHER_WORD = re.compile(r"[-_ \d]*(?:-of-\d+)?(?:\..*)?")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_BESIDE_DATASET_INFO = re.compile(r"state\.json|cache-\w+\.arrow")
_CARD = re.compile(
    rb"\W*---\r?\n(?:(?!---).*\n)*?(?:license|language|dataset_info|configs|pretty_name"
    rb"|\w+_categories|\w+_creators):"
)


class _Named(NamedTuple):
    """A split's word in a path, which is in the name of a file or folder within `folder`."""

    split: str
    folder: str
    prefix: str  # what stands before the word in that name
    is_shard: bool


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"


def is_data(name: str, is_beside: Callable[[str], bool]) -> bool:
    """Return whether a file with no format's suffix is the output of WikiExtractor or Spark."""
    stem, suffix = os.path.splitext(name)
    name = stem if suffix in compression.SUFFIXES else name
    return bool(
        _WIKIEXTRACTOR.fullmatch(name) or (_SPARK.fullmatch(name) and is_beside("_SUCCESS"))
    )


def left_out(
    paths: Sequence[str], base: str, pattern: str, purpose: Purpose, head: Callable[[str], bytes]
) -> dict[str, str]:
    """Give the reason for each path that is not the text which the user means.

    A folder or a glob gave the paths. They all begin with `base`, and `pattern` is the rest of the
    glob, which may ask for a split or for Markdown. `head` returns the first bytes of a file.
    """
    splits = _splits(paths, len(base))
    reasons: dict[str, str] = {}
    asked = {match.lastgroup for match in _SPLIT.finditer(pattern)}
    if purpose != "excluding" and not asked:
        found = {named.split for named in splits.values()}
        held_out = [split for split in ("validation", "test") if split in found]
        wanted = held_out[0] if held_out and purpose == "scoring" else "training"
        reasons = {
            p: f"a {named.split} split" for p, named in splits.items() if named.split != wanted
        }
    # The hub keeps splits beside the card, or in a folder such as data/.
    roots = {named.folder for named in splits.values()}
    roots |= {root[: root.rfind("/", 0, -1) + 1] for root in roots}
    # A card may quote examples, so --exclude reads it.
    skips_cards = purpose != "excluding" and not pattern.endswith(".md")
    known = set(paths)
    for path in paths:
        name = path.rpartition("/")[2]
        folder = path.removesuffix(name)
        if name in _DESCRIPTIONS or (
            _BESIDE_DATASET_INFO.fullmatch(name) and f"{folder}dataset_info.json" in known
        ):
            reasons[path] = "a dataset's bookkeeping"
        elif name == "README.md" and skips_cards and (folder in roots or _CARD.match(head(path))):
            reasons[path] = "a dataset's card"
    return reasons


def _splits(paths: Sequence[str], start: int) -> dict[str, _Named]:
    """Find the files that belong to a split, by what their paths say from `start` on.

    A word such as "test" is too common to go by. So it must stand beside a like name with "train",
    or be in the name of a numbered shard, or name a part of a saved `DatasetDict`.
    """
    words = {path: found for path in paths if (found := list(_words(path, start)))}
    trained = {n[1:3] for found in words.values() for n in found if n.split == "training"}
    saved = {p.removesuffix("dataset_dict.json") for p in paths if p.endswith("dataset_dict.json")}
    splits = {}
    for path, found in words.items():
        if sure := [n for n in found if n[1:3] in trained or n.is_shard or n.folder in saved]:
            splits[path] = next((n for n in sure if n.split != "training"), sure[0])
    return splits


def _words(path: str, start: int) -> Iterator[_Named]:
    for match in _SPLIT.finditer(path, start):
        folder, slash, prefix = path[: match.start()].rpartition("/")
        rest = path[match.end() :].partition("/")[0]
        # Prose has titles such as training-notes.md, which name no split.
        if _NO_FURTHER_WORD.fullmatch(rest) or (format_by_name(path) and may_have_fields(path)):
            yield _Named(match.lastgroup or "", folder + slash, prefix, bool(_SHARD.search(rest)))
