"""What is wrong with a dataset, in plain words, and the option that mends it.

A run's report shows these too, so they quote none of the user's text.

These are the findings, and their thresholds:

- Markup: 5% of the text is in documents of which 15% or more is tags.
- Unread input: 1% of the records, or 5% of the files.
- Lost characters: 5% of the documents have U+FFFD.
- Recurring lines: `--drop-repeated-lines` would change 5% of the documents.
- Mixed languages: 5% of the text is not in the main language.
- Harsh cleaning: one step dropped half of the documents.
- A tokenizer that fits badly, other than `bytes` or `train:N`: it gives under 2.5 bytes per token,
  or a document decodes to other text.
- Little validation text: under two documents or 2 kB, unless `--val-fraction` is 0.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom.base.errors import listed
from tokenloom.base.progress import counted, size
from tokenloom.pipeline import extraction
from tokenloom.pipeline.formats import HTML, format_by_name
from tokenloom.pipeline.stages.tokenizer_check import POOR_BYTES_PER_TOKEN, suits_any_text
from tokenloom.report.content import is_markup
from tokenloom.report.drops import BAD_FILES, BAD_RECORDS
from tokenloom.report.survey import Survey

_NOTABLE = 0.05  # a share of the text, the documents or the files
_NOTABLE_RECORDS = 0.01  # `prepare` itself stops at 5%
_MOSTLY_DROPPED = 0.5
_LEAST_VALIDATION_BYTES = 2000  # `prepare` warns at the same value

_FOR_BAD_INPUT = {
    "scanned": "Put the scans through OCR first.",
    "encrypted": "Save the encrypted files without their passwords.",
    "malformed": "If the text lies in another field, name it with `--text-field`.",
}
_DROPPED_BY = {
    "too_short": "--min-chars",
    "too_long": "--max-chars",
    "repetitive": "--max-repetition",
    "filtered": "--filter",
    "excluded": "--exclude",
    "near_duplicate": "--dedup near",
    "other_language": "--language",
    "boilerplate": "--drop-repeated-lines",
}


class Finding(NamedTuple):
    title: str
    evidence: str
    remedy: str  # what stands between backticks is shown as code


def findings_of(survey: Survey) -> list[Finding]:
    checks = _markup, _unread, _garbled, _lines, _languages, _dropped, _tokenizer, _validation
    return [finding for check in checks for finding in check(survey)]


def _markup(survey: Survey) -> Iterator[Finding]:
    marked = [document for document in survey.sample if is_markup(document.text)]
    if (share := survey.share_of(marked)) < _NOTABLE:
        return
    formats = Counter(format_by_name(document.source) for document in marked)
    commonest = formats.most_common(1)[0][0]
    if commonest is HTML:
        remedy = "`--format auto` keeps only the main text of a page."
    elif commonest and commonest.has_fields:
        remedy = "Choose a field without markup with `--text-field`, or drop these with `--filter`."
    else:
        remedy = "If the files are web pages, `--format html` keeps only their main text."
    if "--format" in remedy and not extraction.is_installed():
        remedy += f" It needs `{extraction.INSTALL}`."
    evidence = f"{share:.0%} of the text is in documents full of HTML or XML tags."
    yield Finding("The text is markup.", evidence, remedy)


def _unread(survey: Survey) -> Iterator[Finding]:
    dropped, read = survey.summary["dropped"], survey.summary["documents_read"]
    files, records = (sum(dropped.get(r, 0) for r in kind) for kind in (BAD_FILES, BAD_RECORDS))
    # One table of a million records must not hide that most other files gave nothing.
    many_files = survey.sizes.is_exact and files >= _NOTABLE * (files + len(survey.sizes.sources))
    if many_files or files + records >= _NOTABLE_RECORDS * read:
        reasons = [reason for reason in (*BAD_FILES, *BAD_RECORDS) if reason in dropped]
        counts = listed(f"{dropped[r]:,} as {r.replace('_', ' ')}" for r in reasons)
        remedies = [_FOR_BAD_INPUT[reason] for reason in reasons if reason in _FOR_BAD_INPUT]
        yield Finding(
            "Some of the input could not be read.",
            f"Of {read:,} files and records, `prepare` dropped {counts}.",
            " ".join(["The dataset's folder `rejects` names each.", *remedies]),
        )


def _garbled(survey: Survey) -> Iterator[Finding]:
    garbled = [d for d in survey.sample if "\ufffd" in d.text and not d.is_altered]
    if (share := len(garbled) / len(survey.sample)) >= _NOTABLE:
        yield Finding(
            "Characters are lost.",
            f"{share:.0%} of the documents have \ufffd in place of a character.",
            "If the files themselves look right, name their encoding with `--encoding`.",
        )


def _lines(survey: Survey) -> Iterator[Finding]:
    lines = survey.lines
    # In conversations, the template's own lines recur.
    is_settled = survey.settings.get("drop_repeated_lines") or survey.settings.get("chat")
    if lines.share_of_documents >= _NOTABLE and not is_settled:
        yield Finding(
            "Lines recur.",
            f"{lines.share_of_documents:.0%} of the documents have lines that many others have "
            f"too, such as banners or navigation. These are {lines.share_of_text:.1%} of the text.",
            "`--drop-repeated-lines` removes them.",
        )


def _languages(survey: Survey) -> Iterator[Finding]:
    told = [(code, share) for code, share in (survey.languages or {}).items() if code]
    if sum(share for _, share in told[1:]) >= _NOTABLE and not survey.settings.get("language"):
        shares = listed(f"{share:.0%} `{code}`" for code, share in told[:4] if share >= 0.005)
        yield Finding(
            "Languages are mixed.",
            f"The text is {shares}.",
            f"`--language {told[0][0]}` keeps only the first.",
        )


def _dropped(survey: Survey) -> Iterator[Finding]:
    for reason, option in _DROPPED_BY.items():
        share = survey.summary["dropped"].get(reason, 0) / survey.summary["documents_read"]
        if share >= _MOSTLY_DROPPED:
            yield Finding(
                "Cleaning dropped most documents.",
                f"{share:.0%} were dropped as {reason.replace('_', ' ')}.",
                f"If you want those, loosen `{option}` or leave it out.",
            )


def _tokenizer(survey: Survey) -> Iterator[Finding]:
    if suits_any_text(survey.settings["tokenizer"]):
        return
    fit = survey.fit
    if fit.bytes_per_token < POOR_BYTES_PER_TOKEN:
        yield Finding(
            "The tokenizer fits badly.",
            f"It gives {fit.bytes_per_token:.1f} bytes per token, where 4 is usual.",
            "Unless you fine-tune its model, learn one with `--tokenizer train:16384`.",
        )
    if fit.altered:
        yield Finding(
            "The tokenizer changes the text.",
            f"{fit.altered:,} of {fit.whole:,} documents decode differently, and a model would "
            "learn that form.",
            "`--tokenizer train:16384` keeps every byte.",
        )


def _validation(survey: Survey) -> Iterator[Finding]:
    count, amount = (survey.summary["splits"]["val"][key] for key in ("documents", "text_bytes"))
    is_declined = survey.settings["val_fraction"] == 0 and not count
    if (count < 2 or amount < _LEAST_VALIDATION_BYTES) and not is_declined:
        held_out = f"{counted(count, 'document')} of {size(amount)}"
        yield Finding(
            f"There is {'little' if count else 'no'} validation text.",
            f"A score on {held_out} may favour a checkpoint by chance."
            if count
            else "Nothing will show when a model starts to learn its text by heart.",
            "Raise `--val-fraction`, or cut text files into more documents with "
            "`--document paragraph`.",
        )
