"""Refusing settings that are not a dataset's own, and saying how to go on as before."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.options import Spelling, differences, flag
from tokenloom.pipeline.augment.specs import is_self_contained
from tokenloom.pipeline.settings import AUTO, TRAINED, PrepareSettings

_KEY = Spelling("prepare.")
_DESCRIBED = ("val", "filter", "exclude")  # a manifest has their names or digests, and no paths


@dataclass(frozen=True)
class Mismatch:
    """How the wanted settings differ from those that the dataset at `path` has stored."""

    path: str
    stored: Mapping[str, Any]
    wanted: Mapping[str, Any]
    has_new_tokenizer: bool  # under the stored name
    is_only_copy: bool  # of some text, or it may be, as with a stream

    def __bool__(self) -> bool:
        return self.has_new_tokenizer or bool(differences(self.stored, self.wanted))

    def error(self, in_recipe: bool = False, has_overwrite: bool = True) -> "OtherSettings":
        spell = _KEY if in_recipe else flag
        changed = differences(self.stored, self.wanted, spell)
        if self.has_new_tokenizer:
            name = f"{spell('tokenizer')} {self.stored['tokenizer']}"
            changed.insert(0, f"the content of {name} has changed")
        afresh = f"name another {'out' if in_recipe else '--out'}"
        if has_overwrite and not self.is_only_copy:
            afresh += ", or discard this dataset with --overwrite"
        error = OtherSettings(
            f"{self.path} was made with other settings: {'; '.join(changed)}.",
            advice=f"To go on as before, {self._as_before(in_recipe)}.\n"
            f"To change the dataset, use tokenloom rebuild. To start afresh, {afresh}.",
        )
        error.mismatch = self
        return error

    def _as_before(self, in_recipe: bool) -> str:
        spell = _KEY if in_recipe else flag
        defaults = PrepareSettings().result_values() | {"format": AUTO}
        defaults["copies"] = int(bool(self.stored["augment"]))
        given, left_out, restored = [], [], []
        for name, now in self.wanted.items():
            value = self.stored.get(name, defaults[name])
            if value == now and not (name == "tokenizer" and self.has_new_tokenizer):
                continue
            if name == "tokenizer":
                given.append(_written(name, self._tokenizer, in_recipe))
            elif value == defaults[name]:
                if name != "copies" or now != int(bool(self.wanted["augment"])):
                    left_out.append(spell(name))
            elif name in _DESCRIBED or (
                name == "augment" and not all(map(is_self_contained, value))
            ):
                restored.append(spell(name))
            else:
                given.append(_written(name, value, in_recipe))
        steps = []
        if given:
            steps.append(f"set {listed(given)}" if in_recipe else f"use {' '.join(given)}")
        if left_out:
            steps.append(f"leave out {listed(left_out)}")
        if restored:
            steps.append(f"give {listed(restored)} as it was then, with the same files and code")
        return ", and ".join(steps)

    @property
    def _tokenizer(self) -> str:
        """A file's folder is not stored, but the dataset has a copy of the file."""
        name: str = self.stored["tokenizer"]
        is_name = name in ("bytes", "gpt2") or name.startswith(TRAINED) or "/" in name
        return name if is_name and not self.has_new_tokenizer else self.path


class OtherSettings(TokenloomError):
    """It speaks of flags. A command that reads a recipe words its `mismatch` anew."""

    mismatch: Mismatch


def _written(name: str, value: Any, in_recipe: bool) -> str:
    if in_recipe:
        return f"{_KEY(name)}: {json.dumps(value, ensure_ascii=False)}"
    if value is True:
        return flag(name)
    items = value if isinstance(value, list) else [value]
    return " ".join(f"{flag(name)} {shlex.quote(str(item))}" for item in items)
