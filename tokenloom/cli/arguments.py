"""From declared settings to flags, and from typed flags back to settings."""

import argparse
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from tokenloom.base.errors import TokenloomError, listed, squashed
from tokenloom.base.options import Option, Settings, meant
from tokenloom.recipe.keys import KEYS

S = TypeVar("S", bound=Settings)
Flags = Callable[[], Mapping[str, list[str]]]

MODEL_HELP = "a run, an exported folder, or a hub name such as gpt2"
INPUT_HELP = (
    "a file, a folder, a glob, a gs://, s3://, hf:// or https:// URL, - for standard input, or a "
    "generator as FILE.py:NAME"
)
PREPARE_TITLES = {
    "document": "reading",
    "normalize": "cleaning",
    "tokenizer": "the dataset",
    "augment": "augmentation",
    "max_reject_fraction": "the job",
}
_FLAG = re.compile(r"--\S+|-[A-Za-z][\w-]*")
_METAVARS = {int: "N", float: "F", str: "NAME"}
_BEAM_FLAGS = ("--project", "--region", "--temp_location", "--job_name", "--dask_client_address")


class UsageError(TokenloomError):
    """The words of a command line do not fit the command."""


class Parser(argparse.ArgumentParser):
    """A command's parser. It takes no abbreviations, which a later flag could make ambiguous."""

    shows_defaults = True

    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    @property
    def flags(self) -> list[str]:
        return [flag for flag in self._option_string_actions if flag.startswith("--")]

    def add_settings(
        self,
        settings: type[Settings],
        without: Sequence[str] = (),
        **titles: str,
    ) -> None:
        """Add a flag for each setting. Values stay text here, and `Settings` converts them.

        Each of `titles` is a heading in the help, placed before the setting that it names.
        """
        group = self.add_argument_group("settings")
        for option in settings.options():
            if option.name in without:
                continue
            if option.name in titles:
                group = self.add_argument_group(titles[option.name])
            details: dict[str, Any] = {"action": "store_true"}
            if option.kind is not bool:
                action = "append" if option.repeatable else "store"
                details = {"action": action, "metavar": _metavar(option)}
            shown = option if self.shows_defaults else dataclasses.replace(option, default=None)
            text = _help(shown).replace("%", "%%")
            group.add_argument(option.flag, default=argparse.SUPPRESS, help=text, **details)

    def parse(self, words: Sequence[str], others: Flags = dict) -> argparse.Namespace:
        """Parse the words. `others` gives all commands' flags, to say where a stray one belongs."""
        if "--" in words and "--beam-options" in self.flags:
            end = words.index("--")
            words = [*words[:end], *(f"--beam-options={word}" for word in words[end + 1 :])]
        # Checked first, or a mistyped --out would be reported as a missing one.
        for word in words[: words.index("--") if "--" in words else None]:
            name = word.partition("=")[0]
            if _FLAG.fullmatch(name) and name not in self._option_string_actions:
                self._refuse(name, others())
        # Intermixed parsing lets inputs follow flags, but loses a "--" before Python 3.12.
        return self.parse_args(words) if "--" in words else self.parse_intermixed_args(words)

    def _refuse(self, word: str, others: Mapping[str, list[str]]) -> NoReturn:
        if squashed(word) in ("prompt", "input", "inputs", "data", "dataset", "recipe", "config"):
            cause = f"there is no option {word}. Give that without a flag:"
            raise UsageError(cause, advice=f"{self.format_usage()}See {self.prog} --help.")
        self.error(f"there is no option {word}.{self._hint(word, others)}")

    def _hint(self, word: str, others: Mapping[str, list[str]]) -> str:
        if word in _BEAM_FLAGS and "--beam-options" in self.flags:
            return " Beam's options go last, after a -- on its own."
        if squashed(word) in ("resume", "continue", "resumefromcheckpoint"):
            return " The same command again goes on where it stopped."
        flag, commands = meant(word, self.flags, others)
        if flag is None or not commands:
            return f" Did you mean {flag}?" if flag else ""
        if "--set" in self.flags:
            name = flag[2:].replace("-", "_")
            if keys := [f"--set {key}=..." for key in KEYS if key.rpartition(".")[2] == name]:
                return f" To override the recipe, write {listed(keys, 'or')}"
        return f" {flag} is an option of {listed(commands)}."

    def error(self, message: str) -> NoReturn:
        advice = f"See {self.prog} --help."
        if message.startswith("unrecognized arguments") and "--set" in self.flags:  # argparse's
            example = "To override a key, write --set KEY=VALUE, as in --set train.steps=500."
            advice = f"{example}\n{advice}"
        raise UsageError(message, advice=advice)


def settings_from(arguments: argparse.Namespace, settings: type[S]) -> S:
    given = vars(arguments)
    return settings(**{o.name: given[o.name] for o in settings.options() if o.name in given})


def _metavar(option: Option) -> str:
    return option.metavar or "|".join(option.choices) or _METAVARS[option.kind]


def _help(option: Option) -> str:
    text, notes = option.help, []
    if option.choices and option.metavar:
        what, bracket, default = text.partition(" (default")
        text = f"{what}: {listed(option.choices, 'or')}{bracket}{default}"
    if option.repeatable:
        notes.append("repeatable")
    if option.kind is not bool and option.default not in (None, ()):
        notes.append(f"default: {option.default}".removesuffix(".0"))
    return f"{text} ({'; '.join(notes)})" if notes else text
