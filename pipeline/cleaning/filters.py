"""Filters, which decide a batch at a time which documents to drop: ours, and the user's."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import MALFORMED, DocumentBatch
from tokenloom.pipeline.formats.source import Part
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.text.shingles import mixed, runs_of
from tokenloom.pipeline.usercode.load import NOT_THE_DOCUMENT, UserCode, blame

# A filter flags each document that is to be dropped, with True or with a detail for rejects/.
# It may also record what it found out in one of the batch's columns.
Filter = Callable[[DocumentBatch], Sequence[bool | str]]

_REPEATED_WORDS = 5
_STUTTER = re.compile(r"(\S\S?)\1{9,}+")


def built_in_filters(settings: PrepareSettings) -> dict[str, Filter]:
    """Return the filters that are turned on, in order, by the reason that their drops are given."""
    filters: dict[str, Filter] = {}
    if shortest := settings.min_chars:
        filters["too_short"] = lambda batch: [len(text) < shortest for text in batch.texts]
    if longest := settings.max_chars:
        filters["too_long"] = lambda batch: [len(text) > longest for text in batch.texts]
    if (most := settings.max_repetition) is not None:
        filters["repetitive"] = lambda batch: (repetition_of(batch.texts) > most).tolist()
    return filters


def repetition_of(texts: Sequence[str]) -> NDArray[np.float64]:
    """Measure how much of each text is repetition, as the larger of two shares.

    One is the share of its runs of 5 words that occurred earlier in it. The other is the share of
    its characters that lie where one or two characters come ten times in a row.
    """
    hashes, owners = runs_of(texts, _REPEATED_WORDS)
    _, firsts = np.unique(hashes ^ mixed(owners.astype(np.uint64)), return_index=True)
    runs = np.bincount(owners, minlength=len(texts))
    repeated = runs - np.bincount(owners[firsts], minlength=len(texts))
    stutter = [1 - len(_STUTTER.sub("", text)) / len(text) for text in texts]
    return np.maximum(repeated / np.maximum(runs, 1), stutter)


def apply_user_filter(
    code: UserCode, settings: PrepareSettings, batch: DocumentBatch, part: Part, tolerant: bool
) -> None:
    """Drop the documents for which the user's `f(text)` is false.

    If `tolerant`, a document on which it raises is rejected, and the job goes on.
    """
    keeps, unwanted, failures = code.load(), list[str](), list[str]()
    for text, line, id in zip(batch.texts, batch.lines, batch.ids, strict=True):
        try:
            unwanted.append("" if keeps(text) else code.name)
            failures.append("")
        except (Exception, SystemExit) as error:
            if not tolerant:
                line += formats.lines_before(part, settings)
                name = batch.source_name(part.source.name)
                raise blame(code.name, f"on {name}, line {line}", error) from error
            if isinstance(error, NOT_THE_DOCUMENT):
                raise blame(code.name, f"on {part.source.name}", error) from error
            cause = f"{code.name} raised {type(error).__name__}: {error}"
            # A message is deleted once it is read, so rejects/ will hold its only copy.
            quote = f"\nmessage {id}: {text}"  # `remove --id` looks for this
            failures.append(cause + quote * part.source.is_transient)
    batch.drop_where(failures, MALFORMED)
    batch.drop_where(unwanted, "filtered")
