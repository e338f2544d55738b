"""From the lines on a PDF's pages to paragraphs, with or without the running heads."""

import re
from collections import Counter
from functools import partial
from itertools import chain, pairwise, takewhile

import regex

from tokenloom.pipeline.text.shingles import UNSPACED

Page = list[str]
Key = tuple[str, int | None]  # a line's text, and how far a number in it is from the page's

_FEWEST_PAGES = 3
_DEEPEST = 4  # lines of a header or a footer
_NUMBER = re.compile(r"(?<![\d.])\d{1,5}(?![\d.])")
_SENTENCE_END = re.compile(r"[.!?:;。！？：।؟{}][\"'”“’»«)]?$")
_ITEM = re.compile(r"[•◦▪–*#$-] |\d+[.)] ")
_UNSPACED = regex.compile(rf"[{''.join(UNSPACED.values())}，、]")


def without_running_heads(pages: list[Page]) -> list[Page]:
    """Remove the lines that stand at the top or bottom of several pages, and seldom elsewhere.

    They are equal but for a number that keeps step with the pages, or begin alike in capitals.
    """
    anywhere, at_edges, on_pages = (
        Counter(chain.from_iterable(pages)),
        Counter[str](),
        Counter[Key](),
    )
    for number, page in enumerate(pages):
        edge = [page[at] for at in {*chain(*_edges(page))}]
        at_edges.update(edge)
        on_pages.update({key for line in edge for key in _keys(line, number)})
    fewest = min(_FEWEST_PAGES, max(len(pages), 2))
    heads = {key for key, count in on_pages.items() if count >= fewest}
    offsets = {offset for _, offset in heads if offset is not None}

    def is_head(number: int, page: Page, at: int) -> bool:
        if heads.intersection(keys := _keys(line := page[at], number)):
            return line.isdecimal() or at_edges[line] >= 0.8 * anywhere[line]
        ends = {line.split()[0], line.split()[-1]} if at in (0, len(page) - 1) else set()
        return len(keys) > 1 and any(str(number + offset) in ends for offset in offsets)

    kept = []
    for number, page in enumerate(pages):
        gone = {
            at for edge in _edges(page) for at in takewhile(partial(is_head, number, page), edge)
        }
        kept.append([line for at, line in enumerate(page) if at not in gone])
    return kept if any(kept) else pages


def _keys(line: str, page: int) -> list[Key]:
    """Return the ways in which a line may recur on other pages."""
    if len(line) > 200 or not re.search(r"\w", line):
        return []
    words = line.split()
    start = " ".join(words[:3]) if len(words) > 4 and line.isupper() else line
    keys: list[Key] = [("i" if re.fullmatch("[ivxlc]+", line) else start, None)]
    for found in _NUMBER.finditer(line):
        keys.append((f"{line[: found.start()]}#{line[found.end() :]}", int(found[0]) - page))
    return keys


def _edges(page: Page) -> tuple[range, range]:
    """Return the places of the first and of the last lines, each from the edge inward."""
    count = min(max(len(page) // 4, 1), _DEEPEST, len(page))
    return range(count), range(len(page) - 1, len(page) - 1 - count, -1)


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
