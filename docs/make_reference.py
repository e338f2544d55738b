"""Write reference.md from the commands' parsers, the recipe's keys and the public docstrings."""

import argparse
import inspect
import re
import textwrap
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

import tokenloom
import tokenloom.beam
from tokenloom.base.errors import listed
from tokenloom.base.options import Settings
from tokenloom.cli.commands import COMMANDS, parser_for
from tokenloom.pipeline.settings import CleanSettings, PrepareSettings, ReadSettings
from tokenloom.recipe.keys import OWN_KEYS, SECTIONS
from tokenloom.trainer.settings import GenerateSettings, TrainSettings

PAGE = Path(__file__).with_name("reference.md")

_INTRODUCTION = """\
# Reference

<!-- Written by `make reference` from the declared settings. Edit those, not this page. -->

A setting has one name in three places: the flag `--seq-len`, the [recipe](#recipes) key `seq_len`
and the [Python](#python) keyword `seq_len`. Results go to stdout; progress, warnings and errors go
to stderr. Put `--` before an argument that begins with a dash.

Ctrl-C damages nothing, and the same command goes on from what was saved. Training first finishes
its step and saves, and `stream` its flush; a second Ctrl-C does not wait for that.

| exit status | meaning |
|---|---|
| 0 | done, or nothing to do |
| 1 | refused or failed; the message names the cause |
| 2 | an unknown command or flag, or a missing argument |
| 3 | `retrain` refused its candidate |
| 4 | another job is writing the same output |
| 130, 143 | ended by Ctrl-C or SIGTERM; `stream`, which has no other end, gives 0 |
| 141 | stdout was closed, as by `head` |
"""

# Each group's title, its settings, and the command whose help for them is printed. A setting that
# a class inherits is listed in the first group that has it.
_GROUPS: list[tuple[str, type[Settings], str]] = [
    ("Reading", ReadSettings, "prepare"),
    ("Cleaning", CleanSettings, "prepare"),
    ("Preparing", PrepareSettings, "prepare"),
    ("Training", TrainSettings, "train"),
    ("Generating", GenerateSettings, "generate"),
]

_RECIPES = """\
## Recipes

A recipe is a YAML file for `tokenloom run` and `tokenloom retrain`, which check all of its keys
before any work. The sections {sections} take the settings of those
commands, with underscores. A repeatable setting takes a list or a single value.
[examples/quickstart.yaml](../examples/quickstart.yaml) is a short recipe.

Paths are relative to the recipe. `--set train.steps=500` overrides any key; a list is written
`--set 'prepare.inputs=[a.txt, b.txt]'`, and `null` unsets a key.

| other key | meaning |
|---|---|
"""

_PYTHON = """\
## Python

This section is the whole public API, and later releases keep it working. Each name is imported from
`tokenloom`. Nothing else is promised: no submodule but `tokenloom.beam`, no other attribute, and no
wording of a message. Results are frozen, and may gain fields. The models are also Keras models,
whose `compile`, `fit`, `evaluate` and `predict` are in the [guide](guide.md#compile-and-fit).
`help(tokenloom.NAME)` adds an example to most of the functions.
"""


def reference() -> str:
    return "\n".join([_INTRODUCTION, _commands(), *_options(), _recipes(), _python()])


def _commands() -> str:
    rows = "".join(
        _row(
            parser.format_usage().removeprefix("usage: tokenloom ").strip(),
            (parser.description or "").strip().partition("\n")[0],
        )
        for parser in map(parser_for, COMMANDS)
    )
    return (
        "## Commands\n\n`--help` after a command says more about it and its arguments.\n\n"
        f"| tokenloom | what it does |\n|---|---|\n{rows}"
    )


def _options() -> list[str]:
    """A table for each group of settings, and one of all other options. No row comes twice."""
    unlisted = {name: _arguments(name) for name in COMMANDS}
    parts = []
    for title, settings, owner in _GROUPS:
        names = {option.name for option in settings.options()}
        group = {name: row for name, row in unlisted[owner].items() if name in names}
        takers: dict[tuple[str, ...], list[str]] = {}  # by the flags that they lack
        for command, arguments in unlisted.items():
            # `rebuild` has the same help without the default.
            same = [n for n in group if n in arguments and group[n][1].startswith(arguments[n][1])]
            if len(same) > len(group) / 2:
                lacks = tuple(group[n][0].split()[0] for n in group if n not in arguments)
                takers.setdefault(lacks, []).append(command)
                for name in same:
                    del arguments[name]
        sentences = [f"These are options of {_quoted(takers.pop(()))}."]
        sentences += [
            f"All but {_quoted(lacks)} are also options of {_quoted(commands)}."
            for lacks, commands in takers.items()
        ]
        text = textwrap.fill(" ".join(sentences), 100, break_on_hyphens=False)
        rows = "".join(_row(*row) for row in group.values())
        parts.append(f"### {title}\n\n{text}\n\n| option | meaning |\n|---|---|\n{rows}")

    others: dict[tuple[str, str], list[str]] = {}
    for command, arguments in unlisted.items():
        for row in arguments.values():
            others.setdefault(row, []).append(command)
    rows = "".join(f"| {', '.join(commands)} {_row(*row)}" for row, commands in others.items())
    return [*parts, f"### Other options\n\n| of | option | meaning |\n|---|---|---|\n{rows}"]


def _arguments(command: str) -> dict[str, tuple[str, str]]:
    """The spelling and the help of each option, by its name."""
    return {
        action.dest: (_spelling(action), (action.help or "").replace("%%", "%"))
        for action in parser_for(command)._actions
        if action.option_strings and action.dest != "help"
    }


def _quoted(names: Iterable[str]) -> str:
    return listed(f"`{name}`" for name in names)


def _spelling(action: argparse.Action) -> str:
    return " ".join([*action.option_strings, *([str(action.metavar)] if action.metavar else [])])


def _recipes() -> str:
    rows = "".join(_row(key, option.help) for key, option in OWN_KEYS.items())
    rows += "".join(
        _row(
            f"retrain.{o.name}", o.help + f" (default: {o.default})" * (o.default not in (None, ()))
        )
        for o in SECTIONS["retrain"].options()
    )
    return _RECIPES.format(sections=_quoted(name for name in SECTIONS if name != "retrain")) + rows


def _python() -> str:
    from tokenloom.api import PrepareResult
    from tokenloom.pipeline.text.tokenizer import TokenizerView
    from tokenloom.trainer.train import TrainResult

    results = {"prepare": PrepareResult, "train": TrainResult}
    parts = [_PYTHON]
    of_gpt2 = members_of(tokenloom.GPT2)
    for name in sorted(tokenloom.__all__, key=lambda name: name[0].isupper()):
        public = getattr(tokenloom, name)
        call = name if public is tokenloom.TokenloomError else _call(name, public)
        parts.append(f"### `{call}`\n\n{_described(public)}\n")
        if name in results:
            parts.append(_members(results[name], "its result has"))
        elif public is tokenloom.GPT2Classifier:
            shared = [n for n, text in members_of(public).items() if of_gpt2.get(n) == text]
            parts.append(_members(public, f"beside `GPT2`'s {_quoted(shared)}, it has", shared))
        elif call != name and inspect.isclass(public):
            table = _members(public, "it has")
            parts += [table] * (table not in parts)  # Llama's docstring points to GPT2's
    for name in tokenloom.beam.__all__:
        public = getattr(tokenloom.beam, name)
        call = _call(f"tokenloom.beam.{name}", public.__init__)
        parts.append(f"### `{call}`\n\n{_described(public)}\n")
    parts += [
        f"### A tokenizer\n\n{_described(TokenizerView)}\n",
        _members(TokenizerView, "it has"),
    ]
    return "\n".join(parts)


def _described(public: Any) -> str:
    """The docstring without its example, and with its summary joined to the next paragraph."""
    paragraphs = (inspect.getdoc(public) or "").split("\n\n")
    summary, *rest = (one for one in paragraphs if not one.startswith(" "))
    if rest and not rest[0].startswith("-"):
        summary = textwrap.fill(f"{summary} {rest.pop(0)}", 100, break_on_hyphens=False)
    return "\n\n".join([summary, *rest])


def members_of(kind: type) -> dict[str, str]:
    """The meaning of each public name that tokenloom's own classes give this one.

    An attribute is declared in its class, with a comment. Keras's own names are left to Keras.
    """
    own = [base for base in kind.__mro__ if base.__module__.split(".")[0] == "tokenloom"]
    foreign = {name for base in kind.__mro__ if base not in own for name in vars(base)}
    found: dict[str, str] = {}
    for base in reversed(own):
        found |= dict(re.findall(r"(?m)^    (\w+): .*  # (.*)$", inspect.getsource(base)))
        for name in (*inspect.get_annotations(base), *vars(base)):
            if name not in found and name not in foreign and not name.startswith("_"):
                meaning = inspect.getdoc(getattr(kind, name))
                assert meaning, f"{kind.__name__}.{name} is public, and has no docstring"
                found[name] = " ".join(meaning.split())
    return {name: meaning for name, meaning in found.items() if not name.startswith("_")}


def _members(kind: type, heading: str, without: Container[str] = ()) -> str:
    rows = [
        _row(_call(name, member) if callable(member := getattr(kind, name, None)) else name, text)
        for name, text in members_of(kind).items()
        if name not in without
    ]
    return f"| {heading} | meaning |\n|---|---|\n" + "".join(rows)


def _call(name: str, function: Callable[..., Any]) -> str:
    bare = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(bare)}"


def _row(name: str, meaning: str) -> str:
    meaning = re.sub(r"(?<![\w`-])--[a-z][a-z-]*", r"`\g<0>`", meaning)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in (f"`{name}`", meaning)) + " |\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
