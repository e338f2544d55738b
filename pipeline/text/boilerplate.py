"""Telling which of a document's recurring lines are boilerplate.

Code, speakers' names, labels and short answers recur too. What gives boilerplate away is its place:
it frames a document. Between a document's own lines, only a long line or one that nearly every
document has is taken for it.

Space around a line is ignored. A recurring line is removed:

- never, if it is code, a comment, a heading, a table's row or `Label: text`, or has no letter;
- anywhere, if it has six words or 40 characters;
- if it is shorter, at a document's start or end, and further in if nearly all documents have it;
- if it is a word or two, at a document's start or end, beside another such line or if nearly all
  documents have it.

A speaker's name stays, and so does a short reply after it. In source code only lines of prose above
or below the code go.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from itertools import takewhile

import regex

from tokenloom.pipeline.text.code import is_code, unfenced

Kind = Enum("Kind", "CONTENT NAME PHRASE SENTENCE")  # the last three by their length

_CODE_SHARE, _CODE_LINES = 0.25, 200  # A document is code if that share of its first lines is.
# A document is a version of others if it would lose this many characters of sentences, and
# several times what it would keep. Dedup is for those.
_VERSION_CHARACTERS, _VERSION_RATIO = 300, 4

_STRUCTURE = re.compile(
    r"[)\]|*@$<=]|\w+: |[A-Z]{3,}(?: [A-Z]+)* (?![A-Z])\S+(?: \S+){0,3}$"
    r"|(?:import|use|using|package|require|include|return|def|class|end|done|else|then|do|case"
    r"|pass|break|begin|module|let|const|var|set|export|(?:el)?if|for|while)\b(?:$|(?: \S+){1,5}$)"
)
_MENU = re.compile(r"(?:[*<]+ )?\[.*\]\(|<< |\* \w+$")
_LINK = re.compile(r"https?://\S+")
_LETTER = regex.compile(r"\p{L}")
_WIDE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]")
_SPOKEN = re.compile(r"[.!?…。！？؟)]$")


def removable(text: str, places: list[int], is_everywhere: Callable[[str], bool]) -> list[int]:
    """Choose among the places of a document's recurring lines."""
    lines = text.split("\n")
    kinds = {at: kind for at in places if (kind := _kind(lines[at])) is not Kind.CONTENT}
    if not kinds:
        return []
    kinds = {at: kinds[at] for at in _outside_fences(text) if at in kinds}
    if is_source := _is_source(lines):
        kinds = {at: kind for at, kind in kinds.items() if not re.match(r"\s|[a-z]", lines[at])}

    passed = set(kinds if is_source else places)

    def edge(order: range) -> list[int]:
        run = takewhile(lambda at: at in passed or _is_rule(lines[at]), order)
        return [at for at in run if at in kinds]

    head, tail = edge(range(len(lines))), edge(range(len(lines) - 1, -1, -1))[::-1]
    framing = {*head, *tail}
    inner = [at for at in kinds if at not in framing]
    names = {lines[at].strip() for at in inner if _is_name(lines[at])}
    for run in (head, tail):  # a menu has each entry once
        times = Counter(lines[at].strip() for at in run if _is_name(lines[at]))
        names.update(name for name, count in times.items() if count > 1)
    removed = set[int]()
    for run, is_head in ((head, head != tail), (tail, False)):
        going = _without_speeches(run, lines, names, is_head)
        is_sure = any(kinds[at] is not Kind.NAME or is_everywhere(lines[at]) for at in going)
        removed.update(going if is_sure or (len(going) > 1 and not is_source) else ())
    for at in () if is_source else inner:
        is_usual = kinds[at] is Kind.PHRASE and is_everywhere(lines[at]) and not _is_name(lines[at])
        if kinds[at] is Kind.SENTENCE or (is_usual and not _SPOKEN.search(lines[at])):
            removed.add(at)
    lost = sum(len(lines[at]) for at in removed if kinds[at] is Kind.SENTENCE)
    left = len(text) - sum(len(lines[at]) + 1 for at in removed)
    return [] if lost > max(_VERSION_CHARACTERS, _VERSION_RATIO * left) else sorted(removed)


def _without_speeches(
    run: list[int], lines: list[str], names: set[str], is_head: bool
) -> list[int]:
    """Spare each speaker in a run at a document's edge, with what they say.

    `names` are the short recurring lines further in, of which a dialogue has some. A menu's entry
    differs from a speaker's name in that another entry stands beside it.
    """
    texts = [lines[at].strip() for at in run]
    is_entry = [_is_name(text) and not (names and _SPOKEN.search(text)) for text in texts]
    going, is_spoken = [], False
    for n, text in enumerate(texts):
        is_last = n == len(run) - 1
        in_menu = any(is_entry[max(n - 1, 0) : n] + is_entry[n + 1 : n + 2])
        is_set_off = text.isupper() or text.endswith((":", "：", "."))
        opens_speech = is_head if is_last else bool(_SPOKEN.search(texts[n + 1]))
        is_speaker = text in names or (
            opens_speech and ((names and not in_menu) or (is_set_off and is_last))
        )
        if _is_name(text) and is_speaker:
            is_spoken = True
        elif not (is_spoken and _SPOKEN.search(text) and _kind(text) is not Kind.SENTENCE):
            going.append(run[n])
            is_spoken = False
    return going


@lru_cache(maxsize=1 << 16)
def _kind(line: str) -> Kind:
    start = _LINK.sub("link", line.strip()[:1000])
    words = len(start.split())
    if not _LETTER.search(start) or (line.startswith(("\t", "    ")) and words <= 4):
        return Kind.CONTENT
    if not _MENU.match(start) and (is_code(start) or (words <= 8 and _STRUCTURE.match(start))):
        return Kind.CONTENT
    width = len(start) + 3 * len(_WIDE.findall(start))  # such a character is worth four letters
    if (words <= 2 and width <= 24) or (words <= 4 and (start.isupper() or start[-1] in ":：")):
        return Kind.NAME
    return Kind.SENTENCE if words >= 6 or width >= 40 else Kind.PHRASE


def _is_name(line: str) -> bool:
    """Three words may be one too, as in "Duke of Venice"."""
    words = line.split()
    is_title = len(words) == 3 and words[-1].istitle() and words[1].islower()
    return _kind(line) is Kind.NAME or is_title


def _is_rule(line: str) -> bool:
    """Return whether a frame may go on past this line, which is blank, a rule or a title."""
    return line.startswith("# ") or not (
        _LETTER.search(line) or line.strip().endswith(("{", "}", ";"))
    )


def _is_source(lines: list[str]) -> bool:
    """Markdown's headings, lists and tables say nothing either way."""
    first = [
        bare for line in lines[:_CODE_LINES] if (bare := line.strip()) and bare[0] not in "#*|"
    ]
    code = sum(bool(is_code(line[:200]) or _STRUCTURE.match(line[:200])) for line in first)
    return code > max(_CODE_SHARE * len(first), 2)


def _outside_fences(text: str) -> Iterator[int]:
    """Yield the places of the lines that are in no fence, long string or comment."""
    line = done = 0
    for start, end in unfenced(text):
        first = line + text.count("\n", done, start)
        line, done = first + text.count("\n", start, end), end
        yield from range(first, line + (end == len(text) and start < end))
