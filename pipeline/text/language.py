"""Which language a text is in, paragraph by paragraph. The detector is py3langid.

The detector names a language for anything, so it is shown only the words of prose, and its answer
counts only where it is clear. Scores are log-likelihoods over the root of the length in bytes,
which lets one threshold serve short and long paragraphs.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from tokenloom.base.errors import TokenloomError

UNDECIDED = ""
MARGIN = 4.0  # How far a language must trail the best guess to be ruled out.
_LEAD = 6.0  # How far the best guess must lead the field. Names and commands fit many languages.
_FIELD = 10  # The rank that stands for the field: it lies beyond any family of close neighbours.
_SHORT = 40  # Bytes of words.
_WINDOWS, _WINDOW = 4, 120  # A long paragraph is judged by this many stretches of characters.
_WRAP = 120  # No hard-wrapped line is longer.
_NO_LANGUAGE = "zxx"  # The detector's label for numbers and markup.
_ALIASES = {"nb": "no", "nob": "no", "iw": "he", "in": "id", "fil": "tl", "cmn": "zh"}

_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_FENCE = re.compile(r"(?m)^[ \t]*(`{3,}(?=[^`\n]*$)|~~~(?!~)|\"\"\"|'''|/\*|<!--)")
_CLOSERS = {"/*": "*/", "<!--": "-->"}
_CODE_LINE = re.compile(r"\s*(?:[#$%;{}]|//|>>>)")
_SENTENCE_END = re.compile(r"[.!?…。！？؟۔।॥։።][\"'”“’»«)」』]*$")
_NOT_A_WORD = re.compile(
    r"`[^`]*`|(?<![!-~])(?:--?[A-Za-z]|[!-~]*?(?:[0-9#$%&+/<=>@\\^_{|}~]|[A-Za-z][.:(\[][A-Za-z]))[!-~]*"
)


class Paragraph(NamedTuple):
    start: int
    end: int  # After its last line break.
    words: str  # A sample of its prose, which is empty for code.


class Guess(NamedTuple):
    language: str
    scores: dict[str, float]
    scale: float

    def margin_over(self, languages: Iterable[str]) -> float:
        best = max((self.scores[language] for language in languages), default=-math.inf)
        return (self.scores[self.language] - best) / self.scale


def checked_codes(codes: Sequence[str]) -> tuple[str, ...]:
    known = set(_detector().labels) - {_NO_LANGUAGE}
    checked = set()
    for code in codes:
        base = re.split("[-_]", code.strip().lower())[0]
        if (base := _ALIASES.get(base, base)) not in known:
            raise TokenloomError(
                f'"{code}" is not a language code. The codes are {", ".join(sorted(known))}.',
                option="language",
            )
        checked.add(base)
    return tuple(sorted(checked))


def bytes_by_language(text: str) -> Counter[str]:
    sizes = Counter[str]()
    for start, end, words in paragraphs(text):
        found = guess(words)
        size = len(text[start:end].encode(errors="replace"))
        sizes[found.language if found else UNDECIDED] += size
    return sizes


def guess(words: str) -> Guess | None:
    size = len(words.encode(errors="replace"))
    if size < _SHORT:
        return None
    ranking, scale = _detector().rank(words), math.sqrt(size)
    language, best = ranking[0]
    if language == _NO_LANGUAGE or best - ranking[_FIELD][1] < _LEAD * scale:
        return None
    return Guess(language, dict(ranking), scale)


def paragraphs(text: str) -> Iterator[Paragraph]:
    start, prose, fenced = 0, list[str](), False
    for line in _LINE.finditer(text):
        body = line[0].strip()
        fenced ^= body.startswith("```")
        if not fenced and not _CODE_LINE.match(body):
            prose.append(body)
        if (
            not body
            or len(body) > _WRAP
            or _SENTENCE_END.search(body[-8:])
            or line.end() == len(text)
        ):
            yield Paragraph(start, line.end(), _NOT_A_WORD.sub("", " ".join(prose)[:500]))
            start, prose = line.end(), []


@cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
