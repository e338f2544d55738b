"""From the lines on a PDF's pages to paragraphs, with or without the running heads."""

import re
from collections import Counter
from itertools import chain, pairwise

import regex

from tokenloom.pipeline.text.shingles import UNSPACED

Page = list[str]

_FEWEST_PAGES = 3
# A page's number stands at either end of a running head, as in "12" or "Page 3 of 10".
_PAGE_NUMBER = re.compile(r"^\W*\d+\b|\b\d+(?:\W{1,3}(?:\w{1,4} )?\d+)?\W*$|^[ivxlc]+$")
_SENTENCE_END = re.compile(r"[.!?:;。！？：।؟{}][\"'”“’»«)]?$")
_ITEM = re.compile(r"[•◦▪–*#$-] |\d+[.)] ")
_UNSPACED = regex.compile(rf"[{''.join(UNSPACED.values())}，、]")


def without_running_heads(pages: list[Page]) -> list[Page]:
    """Remove the lines that stand at the top or bottom of several pages, and seldom elsewhere."""
    keys = [[_PAGE_NUMBER.sub("#", line[:200]) for line in page] for page in pages]
    anywhere = Counter(chain.from_iterable(keys))
    at_edges = Counter(page[at] for page in keys for at in _edges(page))
    on_pages = Counter(key for page in keys for key in {page[at] for at in _edges(page)})
    fewest = min(_FEWEST_PAGES, max(len(pages), 2))
    heads = {
        key
        for key, count in at_edges.items()
        if on_pages[key] >= fewest and count >= 0.8 * anywhere[key] and re.search(r"[\w#]", key)
    }
    heads |= {"#"} if on_pages["#"] >= fewest else set()  # tables have bare numbers too
    kept = [
        [line for at, line in enumerate(page) if key[at] not in heads or at not in _edges(page)]
        for page, key in zip(pages, keys, strict=True)
    ]
    return kept if any(kept) else pages


def _edges(page: Page) -> set[int]:
    """Return the places of the first and last line, and on a full page those next to them too."""
    count = 2 if len(page) > 8 else min(len(page), 1)
    return {*range(count), *range(len(page) - count, len(page))}


def paragraphs(pages: list[Page]) -> str:
    """Join each line that fills its column, and ends no sentence, with the next one."""
    lines = list(chain.from_iterable(pages))
    if not lines:
        return ""
    full = 0.75 * sorted(map(len, lines))[len(lines) * 4 // 5]
    pieces = [lines[0]]
    for line, following in pairwise(lines):
        is_unspaced = bool(_UNSPACED.match(line[-1]))
        is_full = len(line) >= max(full, 12 if is_unspaced else 30)
        if _SENTENCE_END.search(line[-2:]):
            gap = "\n" if is_full or line[-1] in ":;{}" else "\n\n"
        elif is_full and not _ITEM.match(following):
            gap = "" if is_unspaced or (line[-1] == "-" and line[-2] != " ") else " "
        else:
            gap = "\n"
        pieces += [gap, following]
    return "".join(pieces)
