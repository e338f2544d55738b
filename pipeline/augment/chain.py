"""From --augment to copies: each passes through every augmenter, in order."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tokenloom.errors import TokenloomError, did_you_mean
from tokenloom.pipeline.augment.keyboard import Typo
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.tokenizer import Ids, Tokenizer
from tokenloom.pipeline.usercode import UserCode, blame, find_code, names_code
from tokenloom.progress import warn

Augmenter = Callable[[str, np.random.Generator], str | None]


@dataclass
class Copies:
    owners: list[int] = field(default_factory=list)  # each one's original, by its place
    variants: list[int] = field(default_factory=list)
    ids: list[Ids] = field(default_factory=list)
    text_bytes: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # kept, and dropped by reason


@dataclass(frozen=True)
class Augmentation:
    steps: tuple[Typo | UserCode, ...]
    copies: int
    seed: int

    @classmethod
    def from_settings(cls, settings: PrepareSettings) -> Self:
        return cls(tuple(map(_step, settings.augment)), settings.copies or 0, settings.seed)

    @property
    def descriptions(self) -> tuple[str, ...]:
        """What the manifest records. It changes with anything that changes the copies."""
        return tuple(map(str, self.steps))

    def copies_of(
        self, documents: pa.Table, texts: Sequence[bytes], ids: Sequence[Ids], tokenizer: Tokenizer
    ) -> Copies:
        """`texts` and `ids` are those of `documents`, which has `hash`, `source` and `line`."""
        functions = [step.load() if isinstance(step, UserCode) else step for step in self.steps]
        result, made = Copies(), []
        for owner, hash in enumerate(documents["hash"].to_pylist()):
            original = texts[owner].decode()
            for variant in range(1, self.copies + 1):
                rng = np.random.default_rng([self.seed, int.from_bytes(hash), variant])
                text: str | None = original
                for step, function in zip(self.steps, functions, strict=True):
                    try:
                        text = _checked(function(text, rng)) if text else None
                    except (Exception, SystemExit) as error:
                        place = f"{documents['source'][owner]}, line {documents['line'][owner]}"
                        raise blame(step.name, f"on {place}", error) from error
                if not text or text == original:
                    result.counts["unchanged" if text else "discarded"] += 1
                    continue
                result.owners.append(owner)
                result.variants.append(variant)
                made.append(text.encode())
        result.ids, result.text_bytes = tokenizer.encode_batch(made), list(map(len, made))
        result.counts["kept"] = len(made)
        return result

    def judge(self, counts: Counter[str]) -> None:
        if counts["unchanged"] * 2 > counts.total():
            warn(
                f"{counts['unchanged']:,} of {counts.total():,} copies equalled their original and "
                "were dropped. Raise the rate, or choose an augmenter that suits the text."
            )


def _checked(text: Any) -> str | None:
    if not isinstance(text, str | None):
        raise TypeError(f"it returned a {type(text).__name__}, not a string or None")
    if text:
        text.encode()  # refuses a lone surrogate
    return text


def _step(spec: Any) -> Typo | UserCode:
    if not isinstance(spec, str) or names_code(spec):
        return find_code(spec)
    name, _, arguments = spec.partition(":")
    if name != Typo.name:
        raise TokenloomError(f'there is no augmenter "{name}".{did_you_mean(name, [Typo.name])}')
    return Typo.from_mapping(dict(a.partition("=")[::2] for a in arguments.split(",") if a))
