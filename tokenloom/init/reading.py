"""The read settings that the user left open: which column is the text, and what a document is."""

import dataclasses
import shlex
from statistics import fmean

from tokenloom.errors import TokenloomError, listed
from tokenloom.init.sample import Sample, Sampler, head_of
from tokenloom.pipeline.formats.fields import NoSuchField
from tokenloom.pipeline.settings import ReadSettings

_FEW_DOCUMENTS = 10
_MOST_FIELDS = 40


def settle(sampler: Sampler, given: ReadSettings) -> tuple[ReadSettings, Sample, dict[str, str]]:
    """The settings, the sample that they give, and the reason for each that was chosen here."""
    settings, reasons = given, {}
    try:
        sample = sampler.take(settings)
    except NoSuchField as refusal:
        if given.text_field or given.template or "--id-field" in str(refusal).splitlines()[-1]:
            raise
        settings = dataclasses.replace(given, text_field=_text_field(sampler, given, refusal))
        reasons["text_field"] = 'no field is named "text", and this one holds the most prose'
        try:
            sample = sampler.take(settings)
        except NoSuchField as second:
            raise TokenloomError(
                f"{str(refusal).splitlines()[0]}\n{str(second).splitlines()[0]}\n"
                "One recipe reads one field from all files, so give it the same name in each."
            ) from None
    if given.document == "auto" and sample.is_whole and len(sample.texts) < _FEW_DOCUMENTS:
        for document in ("paragraph", "line"):
            finer = dataclasses.replace(settings, document=document)
            if len((other := sampler.take(finer)).texts) >= _FEW_DOCUMENTS:
                reasons["document"] = "whole files would be too few to hold some out for validation"
                return finer, other, reasons
    return settings, sample, reasons


def _text_field(sampler: Sampler, given: ReadSettings, refusal: NoSuchField) -> str:
    """The one field whose prose is several times as long as any other's."""
    source = next(s for s in sampler.sources if str(refusal).startswith(f"{s.name} has no "))
    lengths = {}
    for name in refusal.names[:_MOST_FIELDS]:
        try:
            texts = head_of(source, dataclasses.replace(given, text_field=name), 0).texts
        except TokenloomError:
            continue
        if texts and fmean(map(_is_prose, texts)) >= 0.5:
            lengths[name] = sum(map(len, texts))
    rivals = [name for name, length in lengths.items() if length * 3 > max(lengths.values())]
    if not rivals:
        raise refusal
    if len(rivals) > 1:
        template = shlex.quote("\\n".join(f"{{{name}}}" for name in rivals))
        raise TokenloomError(
            f'{source.name} has no field "text", and has prose in {listed(rivals)}.\n'
            f"Choose one with --text-field, or join them with --template {template}."
        )
    return rivals[0]


def _is_prose(text: str) -> bool:
    """Not a number, a date, an id or a URL. Some scripts have no spaces."""
    start = text.strip()[:200]
    return (" " in start or not start.isascii()) and sum(map(str.isalpha, start)) * 3 > len(start)
