"""`--language`: keep the wanted languages, by paragraph where a document mixes several."""

from collections import Counter
from collections.abc import Sequence

from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.formats.source import Notes
from tokenloom.pipeline.text.language import Guess, guess, paragraphs


def keep_languages(batch: DocumentBatch, wanted: Sequence[str], notes: Notes) -> None:
    """Remove the paragraphs in other languages, and drop the documents that have nothing else."""
    details = []
    for at, text in enumerate(batch.texts):
        spans, other = _foreign(text, frozenset(wanted))
        details.append(other)
        if spans and not other:
            batch.texts[at] = _without(text, spans)
            notes.repairs["other_language_paragraphs"] += len(spans)
    batch.drop_where(details, "other_language")


def _foreign(text: str, wanted: frozenset[str]) -> tuple[list[tuple[int, int]], str]:
    """Return the spans of the foreign paragraphs, and their language if the text is to go whole."""
    spans, doubtful, doubtful_size = list[tuple[int, int]](), list[str](), 0
    own, others = Counter[Guess](), Counter[str]()
    for start, end, words, found in paragraphs(text):
        if found and found.language in wanted:
            own[found] += end - start
        elif found and found.clear and wanted.isdisjoint(found.candidates):
            others[found.language] += end - start
            spans.append((start, end))
        elif words:
            doubtful.append(words)
            doubtful_size += end - start
    # The lines of a poem or a dialogue show their language only together. The stray words of a
    # source file would show one too, so they can condemn a text only if they are most of it.
    if (spans or 2 * doubtful_size > len(text)) and (found := guess(" ".join(doubtful))):
        if not wanted.isdisjoint(found.candidates):
            own[found] += doubtful_size
        elif found.clear:
            others[found.language] += doubtful_size
    if not others:
        return [], ""
    [(other, _)] = others.most_common(1)
    # A long Danish text has a few paragraphs that pass for Norwegian, and must not live on as them.
    distinct = any(other not in found.candidates for found in own)
    return spans, "" if distinct or 4 * own.total() >= others.total() else other


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    """Cut out paragraphs. Of the line breaks on either side of a cut, the longer run stays."""
    pieces, done, gap = list[str](), 0, ""
    for start, end in [*spans, (len(text), len(text))]:
        kept, cut = text[done:start], text[start:end]
        if body := kept.rstrip():
            pieces += [gap if pieces else "", body]
            gap = kept[len(body) :]
        gap = max(gap, cut[len(cut.rstrip()) :], key=lambda breaks: breaks.count("\n"))
        done = end
    return "".join(pieces) + text[len(text.rstrip()) :]
