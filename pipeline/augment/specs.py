"""What an --augment value means: a built-in augmenter with its parameters, or the user's own."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.base.errors import TokenloomError, did_you_mean, listed
from tokenloom.base.options import keyword
from tokenloom.pipeline.augment.base import BuiltIn, TextAugmenter, places_of
from tokenloom.pipeline.augment.characters import (
    Accents,
    Case,
    Lookalike,
    Noise,
    Ocr,
    Punctuation,
    Typo,
)
from tokenloom.pipeline.augment.documents import Crop, ParagraphShuffle, SentenceShuffle
from tokenloom.pipeline.augment.rewrite import Rewrite
from tokenloom.pipeline.augment.sampling import Ngram
from tokenloom.pipeline.augment.substitute import Substitute
from tokenloom.pipeline.augment.tokens import Fim, Resegment
from tokenloom.pipeline.augment.words import Spacing, WordDelete, WordSwap
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.usercode.load import (
    NOT_THE_DOCUMENT,
    UserCode,
    blame,
    find_code,
    names_code,
)

# A new text augmenter is added here.
TEXT_AUGMENTERS: tuple[type[TextAugmenter], ...] = (
    Typo,
    Ocr,
    Case,
    Accents,
    Lookalike,
    Spacing,
    Punctuation,
    Noise,
    WordDelete,
    WordSwap,
    Substitute,
    SentenceShuffle,
    ParagraphShuffle,
    Crop,
)
_KINDS: list[type[BuiltIn]] = [*TEXT_AUGMENTERS, Ngram, Rewrite, Fim, Resegment]
BUILT_IN = {kind.name: kind for kind in _KINDS}


@dataclass(frozen=True)
class UserAugmenter:
    """A user's `f(text, rng)`, and the probability that a copy passes through it."""

    code: UserCode
    p: float = 1.0

    def apply(
        self,
        batch: DocumentBatch,
        rngs: Sequence[np.random.Generator],
        failures: dict[int, str] | None = None,
    ) -> list[str]:
        """With `failures`, a document on which the function raises is noted there, and is blank."""
        function, copies = self.code.load(), list[str]()
        orders = [] if failures is None else batch.column("order")
        for at, (text, rng) in enumerate(zip(batch.texts, rngs, strict=True)):
            try:
                copies.append(_checked(function(text, rng)))
            except (Exception, SystemExit) as error:
                if failures is None or isinstance(error, NOT_THE_DOCUMENT):
                    raise blame(self.code.name, f"on {places_of(batch)[at]}", error) from error
                cause = f"{self.code.name} raised {type(error).__name__}: {error}"
                failures.setdefault(orders[at], cause.encode(errors="backslashreplace").decode())
                copies.append("")
        return copies

    def __str__(self) -> str:
        return f"{self.code}:p={self.p}"


def _checked(text: Any) -> str:
    if not isinstance(text, str | None):
        raise TypeError(f"it returned a {type(text).__name__}, not a string or None")
    text = text or ""
    text.encode()  # This raises on a lone surrogate.
    return text


def parse(spec: Any) -> BuiltIn | UserAugmenter:
    """Parse NAME[:KEY=VALUE,...], FILE.py:NAME[:p=P], MODULE:NAME[:p=P] or a callable."""
    if not isinstance(spec, str):
        return UserAugmenter(find_code(spec))
    name, arguments = _parts(spec)
    kind = BUILT_IN.get(name, BuiltIn)
    values = _values(kind, arguments, spec)
    try:
        built = kind(**values, spell=keyword)  # type: ignore[arg-type]
    except TokenloomError as error:
        # A URL may be refused for holding a password.
        raise error.at(f"--augment {name if kind is Rewrite else spec}") from None
    return built if name in BUILT_IN else UserAugmenter(find_code(name), built.p)


def is_self_contained(description: str) -> bool:
    """Whether a step can be made again from what a manifest says of it: no file, URL or code."""
    return description.partition(":")[0] in BUILT_IN.keys() - {Substitute.name, Rewrite.name}


def check_spelling(spec: str) -> None:
    """Refuse an unknown name or key, without opening any file."""
    name, arguments = _parts(spec)
    _values(BUILT_IN.get(name, BuiltIn), arguments, spec)


def _parts(spec: str) -> tuple[str, str]:
    """Split a spec into the name of a built-in or of the user's function, and its arguments."""
    name, _, arguments = spec.partition(":")
    if name in BUILT_IN:
        return name, arguments
    if names_code(spec):
        return spec, ""
    reference, _, arguments = spec.rpartition(":")
    if names_code(reference):
        return reference, arguments
    hint = did_you_mean(re.split("[,= ]", name)[0], BUILT_IN)
    raise TokenloomError(
        f'there is no augmenter "{name}".{hint}',
        advice=f"Choose among {listed(BUILT_IN)}, as NAME or NAME:KEY=VALUE,..., or name your own "
        "as FILE.py:NAME.",
        option="augment",
    )


def _values(kind: type[BuiltIn], arguments: str, spec: str) -> dict[str, str]:
    keys, values = kind.names(), {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = map(str.strip, argument.partition("="))
        if not equals or key not in keys or key in values:
            hint = "" if key in keys else did_you_mean("p" if key[:4] == "prob" else key, keys)
            raise TokenloomError(
                f'cannot use "{argument}".{hint}',
                place=f"--augment {spec}",
                advice=f"It takes {listed(keys)}, each once, as KEY=VALUE with commas between.",
                option="augment",
            )
        values[key] = value
    return values
