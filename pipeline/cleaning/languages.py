"""`--language`: keep the wanted languages, by paragraph where a document mixes several."""

from collections.abc import Sequence

from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.formats.source import Notes
from tokenloom.pipeline.text.language import MARGIN, guess, paragraphs


def keep_languages(batch: DocumentBatch, wanted: Sequence[str], notes: Notes) -> None:
    """Remove the paragraphs in other languages, and drop the documents that have nothing else."""
    details = [""] * len(batch.texts)
    for at, text in enumerate(batch.texts):
        kept, others, any_wanted = [], [], False
        for start, end, words in paragraphs(text):
            found = guess(words)
            if found and found.margin_over(wanted) > MARGIN:
                others.append(found.language)
            else:
                kept.append(text[start:end])
                any_wanted |= found is not None
        if others and any_wanted:
            batch.texts[at] = "".join(kept)
            notes.repairs["other_language_paragraphs"] += len(others)
        elif others:
            details[at] = others[0]
    batch.drop_where(details, "other_language")
