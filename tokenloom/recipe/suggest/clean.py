"""Choosing the cleaners that a sample calls for, and noticing a folder that goes mostly unread."""

import dataclasses
import mimetypes
import os
import random
from collections import Counter
from itertools import accumulate, takewhile

from tokenloom.base.errors import listed
from tokenloom.base.progress import escaped
from tokenloom.pipeline import extraction
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.cleaning.languages import keep_languages
from tokenloom.pipeline.formats import HTML, format_by_name
from tokenloom.pipeline.formats.source import Notes
from tokenloom.pipeline.inputs.listing import UNREAD, Listing
from tokenloom.pipeline.text.language import bytes_by_language
from tokenloom.pipeline.text.repeated_lines import Census, boilerplate_of, without_lines
from tokenloom.recipe.suggest.sample import Sample
from tokenloom.recipe.write import Choice

# Repeated lines are dropped if one is in this share of the documents, or all are this of the text.
_OF_DOCUMENTS, _OF_TEXT = 0.2, 0.05
_RUNNING_HEADS = 3
# A language is kept if it has this share of the text, and another has at least that.
_MAIN_LANGUAGE, _OTHER_LANGUAGES = 0.6, 0.03
_TWINS = (("hr", "bs"), ("id", "ms"))  # the detector takes these for one another
_JUDGED_CHARACTERS = 1_500_000
_PAGE_PARTS = ("image/", "font/", "text/css", "text/javascript", "application/javascript")


def choose_cleaners(sample: Sample) -> tuple[list[Choice], Sample, list[str]]:
    """Return the cleaners to turn on, the sample as they leave it, and remarks for the user."""
    if sample.is_chat:  # an instruction may recur on purpose, and a translation mixes languages
        return [], sample, []
    choices, remarks, texts = [], [], sample.texts
    if reason := _why_drop_lines(sample):
        choices.append(Choice("drop_repeated_lines", True, reason))
        places = Census.merged([Census.of(texts)]).boilerplate(texts)
        texts = list(filter(str.strip, map(without_lines, texts, places))) or texts
    judged = _some_of(texts)
    kept_share = 1.0
    if len(shares := _languages(judged)) > 1:
        mix = listed(f"{share:.0%} {code}" for code, share in shares.items())
        if (main := next(iter(shares))) and shares[main] >= _MAIN_LANGUAGE:
            choices.append(Choice("language", main, f"the text is {mix}"))
            batch = DocumentBatch(list(judged), {"line": [1] * len(judged)})
            keep_languages(batch, [main], Notes())
            kept_share = _size(batch.texts) / _size(judged)
        else:
            remarks.append(f"The text is {mix}. To keep one language, set prepare.language.")
    amount = round(sample.text_bytes * kept_share * _size(texts) / _size(sample.texts))
    cleaned = batch.texts if kept_share < 1 else texts
    is_whole = sample.is_whole and (kept_share == 1 or len(judged) == len(texts))
    changes = {"texts": cleaned, "text_bytes": amount, "is_whole": is_whole}
    return choices, dataclasses.replace(sample, **changes), remarks  # type: ignore[arg-type]


def _why_drop_lines(sample: Sample) -> str:
    found, documents = boilerplate_of(sample.texts), len(sample.texts)
    share = sum(len(line.encode()) * count for line, count in found.items()) / _size(sample.texts)
    for line, count in found.most_common(1):
        if count >= _OF_DOCUMENTS * documents or share >= _OF_TEXT:
            quoted = escaped(line if len(line) <= 40 else f"{line[:39]}…")
            return f'{count:,} of {documents:,} documents have the line "{quoted}"'
    if sample.notes.running_heads >= _RUNNING_HEADS:
        return f"the PDFs have {sample.notes.running_heads:,} running heads and page numbers"
    return ""


def _some_of(texts: list[str]) -> list[str]:
    """Draw as many texts as take a second or two to judge."""
    if sum(map(len, texts)) <= _JUDGED_CHARACTERS:
        return texts
    drawn = [
        text[: _JUDGED_CHARACTERS // 20] for text in random.Random(0).sample(texts, len(texts))
    ]
    sizes = takewhile(lambda size: size <= _JUDGED_CHARACTERS, accumulate(map(len, drawn)))
    return drawn[: len(list(sizes))]


def _languages(texts: list[str]) -> dict[str, float]:
    """Return the share of each language that has more than a trace, the largest first."""
    sizes = Counter[str]()
    for text in texts if extraction.is_installed() else ():
        sizes.update(bytes_by_language(text))
    del sizes[""]
    for twins in _TWINS:
        rarer, commoner = sorted(twins, key=sizes.__getitem__)
        sizes[commoner] += sizes.pop(rarer, 0)
    sizes = +sizes
    total = sizes.total()
    return {code: n / total for code, n in sizes.most_common() if n >= _OTHER_LANGUAGES * total}


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def unread_warning(listing: Listing, notes: Notes) -> str:
    """Word a warning if most files are skipped, in folders and in the sampled archives.

    Pictures and styles do not count where they may belong to pages.
    """
    unread = (path for path, reason in listing.skipped.items() if reason in UNREAD)
    suffixes = Counter(os.path.splitext(path)[1].lower() for path in unread) + notes.unknown_members
    if notes.members or any(format_by_name(source.path) is HTML for source in listing.files):
        for suffix in list(suffixes):
            if (mimetypes.guess_type(f"a{suffix}")[0] or "").startswith(_PAGE_PARTS):
                del suffixes[suffix]
    total = suffixes.total() + len(listing.files) + notes.members
    if 2 * suffixes.total() <= total:
        return ""
    kinds = listed(
        f"{count:,} {suffix or 'without a suffix'}" for suffix, count in suffixes.most_common(4)
    )
    return (
        f"most of the input would go unread: {suffixes.total():,} of {total:,} files ({kinds}). "
        "If they are text, name them with a glob such as '**/*.SUFFIX'; if not, convert them."
    )
