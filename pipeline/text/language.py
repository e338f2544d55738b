"""Which language a text is in, paragraph by paragraph. The detector is py3langid.

The detector names a language for anything, so it is shown only the words of prose, and its answer
is read as a set of languages that are not ruled out. Thresholds are differences of log-likelihood
over the root of the length in bytes, so that one number serves short and long paragraphs.
benchmarks/language_quality.py measures what they cost.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.text.code import CODE_LINE, PROMPT, is_code, unfenced

UNDECIDED = ""

_MARGIN = 3.0  # A language that trails the best by more than this is ruled out.
_LEAD = 6.0  # How far the best must lead the field. Names and commands fit many languages alike.
_FIELD = 10  # The rank that stands for the field. It lies beyond a family of close neighbours.
_SHORT = 40  # Fewer bytes of words than this are not judged.
_SAMPLE, _GLIMPSE = 400, 90  # A long text is judged by this many characters, from three places.
_WRAP = 120  # No hard-wrapped line is longer.

_NO_LANGUAGE = "zxx"  # The detector's label for numbers and markup.
# The detector often takes standard Chinese or Arabic for one of these varieties.
_VARIETIES = {"wuu": "zh", "yue": "zh", "ary": "ar", "arz": "ar"}
# These win a near tie, since far more is written in them than in their neighbours.
_WIDESPREAD, _TIE = {"de", "en", "es", "fr", "hi", "it", "pt", "ru"}, 1.0
_ALIASES = {"nb": "no", "iw": "he", "in": "id", "fil": "tl", "cmn": "zh"}
# What people type for the commonest languages: names, three-letter codes and countries.
_MEANT = {
    "ar": "arabic ara",
    "cs": "czech ces cze cz",
    "da": "danish dansk dan dk",
    "de": "german deutsch deu ger",
    "el": "greek ell gre gr",
    "en": "english eng us gb",
    "es": "spanish español spa",
    "fr": "french français fra fre",
    "hi": "hindi hin",
    "it": "italian italiano ita",
    "ja": "japanese jpn jp",
    "ko": "korean kor kr",
    "nl": "dutch nederlands nld dut",
    "no": "norwegian norsk nor nob",
    "pl": "polish polski pol",
    "pt": "portuguese português por",
    "ru": "russian rus",
    "sv": "swedish svenska swe",
    "uk": "ukrainian ukr ua",
    "zh": "chinese mandarin zho chi cn",
}

# A block and a line each take the blank lines that follow them.
_BLOCK = re.compile(r"(?ms)^[^\S\n]*+\S.*?(?:\n\s*\n|\Z)")
_LINE = re.compile(r"(?m)^[^\S\n]*+\S.*(?:\s*\n)?")
# Thai and Lao have no full stop, so any of their letters may end a sentence.
_SENTENCE_END = re.compile(r"[.!?:…。！？：؟۔।॥։።။។\u0e01-\u0eff][\"'”“’»«)」』]*$")
_STOP = re.compile(r"[.!?][\"')]*+\s")
_TECHNICAL = re.compile(r"[\d_/=$|<>{}\[\]\t]|\w  |\w\(")
# Inline code, options, numbers, URLs, paths and identifiers. Only ASCII is taken, since a script
# without spaces would lose its sentence along with the path in it.
_NOT_A_WORD = re.compile(
    r"(?a)`[^`]*+`|(?<![!-~])"
    r"(?:[-*|.]{2}|-[A-Za-z]|[!-~]*?(?:[0-9#$%&+/<=>@\\^{|}~]|\w[_.:(\[]\w))[!-~]*+"
)


class Guess(NamedTuple):
    language: str
    candidates: frozenset[str]  # The languages that are not ruled out.
    clear: bool  # Whether the text is surely in one of them.


class Paragraph(NamedTuple):
    start: int
    end: int  # After the blank lines that follow it.
    words: str  # A sample of its prose. It is empty for code.
    guess: Guess | None


def checked_codes(codes: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct codes as the detector knows them, sorted. A region is ignored."""
    return tuple(sorted(set(map(_checked, codes))))


def _checked(code: str) -> str:
    known = set(_detector().labels) - {_NO_LANGUAGE}
    typed = code.strip().lower()
    tag = re.fullmatch(r"([a-z]{2,3})(?:[-_][a-z0-9]{2,8})*(?:\.utf-?8)?", typed)
    if tag and (language := _ALIASES.get(tag[1], tag[1])) in known:
        return language
    meant = {name: language for language, names in _MEANT.items() for name in names.split()}
    parts = [meant.get(part, part) for part in re.findall(r"[^,;+/\s]+", typed)]
    if parts and known.issuperset(parts):
        advice = f"Use {' '.join(f'--language {part}' for part in parts)}."
    else:
        advice = f"Give --language once for each of these to keep: {' '.join(sorted(known))}."
    raise TokenloomError(
        f'"{code}" is not a known language code.', advice=advice, option="language"
    )


def bytes_by_language(text: str) -> Counter[str]:
    """Count the UTF-8 bytes of a text by language. Code and very short text are UNDECIDED.

    A paragraph that could be in several languages counts for the one that the text has most of.
    """
    sizes, doubtful, doubtful_size = Counter[Guess](), list[str](), 0
    for start, end, words, found in paragraphs(text):
        if found and found.clear:
            sizes[found] += size_of(text[start:end])
        elif words:
            doubtful.append(words)
            doubtful_size += size_of(text[start:end])
    # A poem or a dialogue shows its language only as a whole.
    total = size_of(text)
    if 2 * doubtful_size > total and (found := guess(" ".join(doubtful))) and found.clear:
        sizes[found] += doubtful_size
    votes, counted = Counter[str](), Counter({UNDECIDED: total - sizes.total()})
    for found, size in sizes.items():
        votes[found.language] += size
    for found, size in sizes.items():
        counted[max(sorted(found.candidates), key=votes.__getitem__)] += size
    return +counted


def size_of(text: str) -> int:
    return len(text.encode(errors="surrogatepass"))


def guess(words: str) -> Guess | None:
    """Give None for words that are too few, or that fit too many languages."""
    words = _sample(words)
    if (size := size_of(words)) < _SHORT:
        return None
    ranking, scale = _detector().rank(words), math.sqrt(size)
    language, best = ranking[0]
    lead = (best - ranking[_FIELD][1]) / scale
    close = dict(takewhile(lambda entry: best - entry[1] <= _MARGIN * scale, ranking))
    if lead <= _MARGIN or _NO_LANGUAGE in close:
        return None
    tied = (name for name in close if name in _WIDESPREAD and best - close[name] < _TIE * scale)
    language = next(tied, language)
    candidates = frozenset([*close, *(_VARIETIES.get(name, name) for name in close)])
    return Guess(_VARIETIES.get(language, language), candidates, lead >= _LEAD)


def paragraphs(text: str) -> Iterator[Paragraph]:
    """Yield the paragraphs that lie outside fences, in order."""
    last = None
    for start, end in unfenced(text):
        for block in _BLOCK.finditer(text, start, end):
            at = block.start()
            for lines in _split(_LINE.findall(block[0]), spaced=len(block[0]) < len(text)):
                words, size = _words(lines), sum(map(len, lines))
                found = _guess_after(last, words) if words and not _may_be_output(lines) else None
                yield Paragraph(at, at + size, words, found)
                at, last = at + size, found or last


def _guess_after(last: Guess | None, words: str) -> Guess | None:
    """A glimpse is enough to confirm that a text goes on in the same language, and saves time."""
    settled = last and last.clear and len(last.candidates) == 1
    if settled and len(words) > 1.5 * _GLIMPSE and guess(_sample(words, _GLIMPSE)) == last:
        return last
    return guess(words)


def _split(lines: list[str], spaced: bool) -> Iterator[list[str]]:
    """Group a block's lines into paragraphs. In a `spaced` text, blank lines end paragraphs."""
    bare = [line.strip() for line in lines]
    wrapped = spaced and max(map(len, bare)) <= _WRAP
    if wrapped and any(len(line) >= 30 and not _ends_sentence(line) for line in bare[:-1]):
        yield lines
        return
    first = 0
    for at, (line, following) in enumerate(pairwise(bare), 1):
        if spaced and PROMPT.match(bare[first]) and len(following) <= _WRAP:
            continue  # A command's output goes on until a blank line.
        if _breaks(line, following):
            yield lines[first:at]
            first = at
    yield lines[first:]


def _breaks(line: str, following: str) -> bool:
    if max(len(line), len(following)) > _WRAP or _ends_sentence(line):
        return True
    if is_code(line):
        return _ends_sentence(following) and not is_code(following)
    heading = 2 * len(line) < len(following)
    other_script = (size_of(line) > 1.5 * len(line)) != (size_of(following) > 1.5 * len(following))
    return heading or other_script or is_code(following)


def _ends_sentence(line: str) -> bool:
    return bool(_SENTENCE_END.search(line[-4:]))


def _indented(lines: list[str]) -> bool:
    return all(line.startswith(("    ", "\t")) for line in lines)


def _words(lines: list[str]) -> str:
    """Return a sample of a paragraph's words, or "" if it is code."""
    bare = [line.strip() for line in lines]
    whole = " ".join(bare)
    finished = _ends_sentence(whole)
    if any(map(PROMPT.match, bare)) or (_indented(lines) and whole[0].islower() and not finished):
        return ""
    code = sum(len(line) for line in bare if CODE_LINE.match(line))
    if code and (2 * code > len(whole) or not finished):
        return ""
    sample = " ".join(_sample(whole).split())
    words = " ".join(_NOT_A_WORD.sub("", sample).split())
    return words if finished or 2 * size_of(words) > size_of(sample) else ""


def _may_be_output(lines: list[str]) -> bool:
    """Whether these words may be a program's: they are indented, or technical and no sentence."""
    if _indented(lines):
        return True
    text = "".join(lines).strip()
    if not text.isascii() or _ends_sentence(text) or _STOP.search(text):
        return False
    return bool(_TECHNICAL.search(text))


def _sample(text: str, length: int = _SAMPLE) -> str:
    if len(text) <= length + 2:
        return text
    third, middle = length // 3, (len(text) - length // 3) // 2
    return f"{text[:third]} {text[middle : middle + third]} {text[-third:]}"


@cache
def _detector() -> Any:
    """Load the model, which takes 0.8 s and 100 MB. Nobody else can narrow this copy's labels."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)
