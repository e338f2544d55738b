"""What a sample of documents shows: languages, repeated lines, markup and the tokenizer's fit."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tokenloom.pipeline import extraction
from tokenloom.pipeline.dataset import SPLITS, Dataset
from tokenloom.pipeline.text.repeated_lines import boilerplate_of
from tokenloom.report.sample import Document, typical

_MOST_LINES = 10
_SPELLED_CHARACTERS = 300
_TAG = re.compile(r"</?[A-Za-z][\w:-]{0,30}(?:\s[^<>]{0,500})?/?>")
_MARKUP_FROM = 0.15  # of a document's characters; a manual that quotes a few tags has less


class Line(NamedTuple):
    text: str
    documents: int  # of the sample
    is_boilerplate: bool  # whether --drop-repeated-lines would remove it


@dataclass(frozen=True)
class RepeatedLines:
    commonest: list[Line]
    boilerplate: int  # how many distinct lines --drop-repeated-lines would remove
    share_of_documents: float  # that have one of those
    share_of_text: float

    @classmethod
    def of(cls, documents: Sequence[Document]) -> Self:
        boilerplate = boilerplate_of([document.text for document in documents])
        counts, touched, removed = Counter[str](), 0, 0
        for document in documents:
            lines = list(filter(None, map(str.strip, document.text.split("\n"))))
            counts.update(dict.fromkeys(lines, 1))
            amount = sum(len(line) + 1 for line in lines if line in boilerplate)
            touched, removed = touched + bool(amount), removed + amount
        lines_shown = [Line(*item, True) for item in boilerplate.most_common(_MOST_LINES)]
        for line, count in counts.most_common(2 * _MOST_LINES):
            if count > 1 and line not in boilerplate and len(lines_shown) < _MOST_LINES:
                lines_shown.append(Line(line, count, False))
        lines_shown.sort(key=lambda line: -line.documents)
        characters = sum(len(document.text) + 1 for document in documents)
        return cls(lines_shown, len(boilerplate), touched / len(documents), removed / characters)


@dataclass(frozen=True)
class Fit:
    """How well the tokenizer suits the original documents."""

    bytes_per_token: float
    is_exact: bool
    whole: int  # sampled documents that were decoded to their end
    altered: int  # those among them that decode to other text
    spelled: list[str]  # the tokens of a short passage

    @classmethod
    def of(cls, dataset: Dataset, documents: Sequence[Document]) -> Self:
        is_exact = not dataset.commits.total("copies").get("kept") and not dataset.is_chat
        if is_exact:
            totals = list(map(dataset.totals, SPLITS))
            amount = sum(total["text_bytes"] for total in totals)
            tokens = sum(total["tokens"] - total["documents"] for total in totals)
        else:
            amount = sum(
                len(d.text.encode()) if d.is_cut or dataset.is_chat else d.size for d in documents
            )
            tokens = sum(document.tokens for document in documents)
        whole = [document for document in documents if not document.is_cut]
        # A document's middle is more like the rest of the text than its title is.
        text = typical(documents, 1)[0].text
        start = text.rfind("\n", 0, max(len(text) - _SPELLED_CHARACTERS, 0) // 2) + 1
        ids = dataset.tokenizer.encode(text[start : start + _SPELLED_CHARACTERS])
        spelled = dataset.tokenizer.spell(np.array(ids, np.uint32))
        altered = sum(document.is_altered for document in whole)
        return cls(amount / max(tokens, 1), is_exact, len(whole), altered, spelled)


def languages_of(documents: Sequence[Document]) -> dict[str, float] | None:
    """Return each language's share of the text, largest first, or None without the extra.

    The language "" is code, and text that is too short to tell.
    """
    if not extraction.is_installed():
        return None
    from tokenloom.pipeline.text.language import bytes_by_language

    amounts = defaultdict[str, float](float)
    for document in documents:
        found = +bytes_by_language(document.text)
        for language, amount in found.items():
            amounts[language] += document.mass * amount / found.total()
    total = sum(amounts.values())
    return {name: amounts[name] / total for name in sorted(amounts, key=lambda n: -amounts[n])}


def is_markup(text: str) -> bool:
    return "</" in text and sum(map(len, _TAG.findall(text))) >= _MARKUP_FROM * len(text)
