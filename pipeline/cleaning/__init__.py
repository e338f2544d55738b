"""What is done to documents between reading and dedup. Every step is opt-in and counted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Self

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import extraction
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.cleaning.exclusion import Exclusion
from tokenloom.pipeline.cleaning.filters import apply_user_filter, built_in_filters
from tokenloom.pipeline.cleaning.languages import keep_languages
from tokenloom.pipeline.cleaning.masking import MASKS
from tokenloom.pipeline.formats.source import Notes, Part
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.chat import SYSTEM, Turn, prose_of, text_of, turns_of
from tokenloom.pipeline.text.language import checked_codes
from tokenloom.pipeline.text.normalization import normalize
from tokenloom.pipeline.text.repeated_lines import Census, without_lines
from tokenloom.pipeline.usercode.load import UserCode, find_code


@dataclass(frozen=True)
class Cleaning:
    """The parts of cleaning that are found or built once, and then sent to every worker."""

    filters: tuple[UserCode, ...]
    exclusion: Exclusion | None
    languages: tuple[str, ...] = ()  # as the detector spells them

    @classmethod
    def from_settings(cls, settings: PrepareSettings, storage: Storage) -> Self:
        exclusion = Exclusion.build(settings, storage) if settings.exclude else None
        return cls(tuple(map(find_code, settings.filter)), exclusion, _languages(settings))

    def apply(
        self,
        settings: PrepareSettings,
        batch: DocumentBatch,
        part: Part,
        notes: Notes,
        tolerant: bool = False,
        census: Census | None = None,
    ) -> None:
        """Clean a batch of this part in place, and count its repairs in `notes`.

        If `tolerant`, a document on which a user's filter raises is rejected, and the job goes on.
        `census` says which lines recur, for --drop-repeated-lines.
        """
        if self.exclusion and not part.source.validation:
            batch.drop_where(self.exclusion.overlaps(batch.texts), "excluded")
        if census:
            (_drop_from_turns if settings.chat else _drop_repeated_lines)(batch, census, notes)
        judging = _as_prose if settings.chat else nullcontext
        if self.languages:
            with judging(batch):  # a conversation goes whole or stays whole, so it has no repairs
                keep_languages(batch, self.languages, Notes() if settings.chat else notes)
        if form := settings.normalize:
            notes.repairs["normalized"] += _rewrite(batch, partial(normalize, form))
        for kind, mask in MASKS.items():
            if kind in settings.mask:
                notes.repairs[f"masked_{kind}"] += _rewrite(batch, mask)
        with judging(batch):
            for reason, unwanted in built_in_filters(settings).items():
                batch.drop_where(unwanted(batch), reason)
            for code in self.filters:
                apply_user_filter(code, settings, batch, part, tolerant)


@contextmanager
def _as_prose(batch: DocumentBatch) -> Iterator[None]:
    """Show conversations as what was said. Drops last, and changes to the text do not."""
    batch.columns["conversation"], batch.texts = batch.texts, list(map(prose_of, batch.texts))
    yield
    batch.texts = batch.columns.pop("conversation")


def _languages(settings: PrepareSettings) -> tuple[str, ...]:
    if settings.language and not extraction.is_installed():
        raise TokenloomError(f"--language needs: {extraction.INSTALL}", option="language")
    return checked_codes(settings.language) if settings.language else ()


def _drop_repeated_lines(batch: DocumentBatch, census: Census, notes: Notes) -> None:
    for at, places in enumerate(census.boilerplate(batch.texts)):
        if places:
            batch.texts[at] = without_lines(batch.texts[at], places)
            notes.repairs["repeated_lines"] += len(places)
    if any(blank := [not text or text.isspace() for text in batch.texts]):
        batch.drop_where(blank, "boilerplate")


def _drop_from_turns(batch: DocumentBatch, census: Census, notes: Notes) -> None:
    """The system's turn is meant to recur, and a turn that would be left empty stays as it is."""
    conversations = list(map(turns_of, batch.texts))
    found = iter(census.boilerplate([turn.content for turns in conversations for turn in turns]))
    for at, turns in enumerate(conversations):
        for number, (role, content) in enumerate(turns):
            places = next(found)
            if places and role != SYSTEM and (rest := without_lines(content, places)).strip():
                turns[number] = Turn(role, rest)
                notes.repairs["repeated_lines"] += len(places)
        batch.texts[at] = text_of(turns)


def _rewrite(batch: DocumentBatch, change: Callable[[str], str]) -> int:
    """Apply `change` to every text, and return the number of texts that it changed."""
    before, batch.texts = batch.texts, list(map(change, batch.texts))
    return sum(map(str.__ne__, before, batch.texts))
