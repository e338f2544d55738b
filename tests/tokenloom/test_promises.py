"""No public name is removed or renamed. Adding one passes.

promises.txt has a line for each promise. After adding a public name, add its lines with

    .venv/bin/python tests/tokenloom/test_promises.py

That drops no line. A line of a published release is never deleted.
"""

import dataclasses
import inspect
import runpy
from pathlib import Path

import keras

import tokenloom
from tokenloom.api import PrepareResult
from tokenloom.commands import COMMANDS, parser_for
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.recipe import KEYS
from tokenloom.trainer.generate_settings import GenerateSettings
from tokenloom.trainer.settings import TrainSettings
from tokenloom.trainer.tokenizer_view import TokenizerView
from tokenloom.trainer.training import TrainResult

PROMISES = Path(__file__).with_name("promises.txt")
members_of = runpy.run_path(str(Path(__file__).parents[2] / "docs/make_reference.py"))["members_of"]

RETURNED = {"prepare()": PrepareResult, "train()": TrainResult, "GPT2.tokenizer": TokenizerView}
KEYWORDS = {"prepare": PrepareSettings, "train": TrainSettings, "GPT2.generate": GenerateSettings}


def arguments(name, function):
    """A new optional argument adds lines. A new required one, or a new order, loses some."""
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    named = [p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name} requires ({', '.join(p.name for p in named if p.default is p.empty)})"
    for place, p in enumerate(named):
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{name} argument {place} is {p.name}"
        if p.default is not p.empty:
            yield f"{name} takes {p.name}={p.default!r}"


def members(name, kind):
    for member in members_of(kind):
        yield f"{name}.{member}"
        if callable(value := getattr(kind, member, None)):
            yield from arguments(f"{name}.{member}", value)


def python():
    for name in tokenloom.__all__:
        yield name
        if (public := getattr(tokenloom, name)) is not tokenloom.TokenloomError:
            yield from arguments(name, public)
            yield from members(name, public) if inspect.isclass(public) else ()
    for name, kind in RETURNED.items():
        yield from members(name, kind)
    for name, settings in KEYWORDS.items():
        yield from (f"{name} takes {option.name}" for option in settings.options())


def commands():
    for name in COMMANDS:
        actions = [action for action in parser_for(name)._actions if action.dest != "help"]
        needed = [
            a.option_strings[0] if a.option_strings else a.metavar for a in actions if a.required
        ]
        yield f"{name} requires ({', '.join(needed)})"
        for action in actions:
            for flag in action.option_strings:
                yield f"{name} {flag}" + ("" if action.nargs == 0 else " VALUE")


def recipe():
    for key, option in KEYS.items():
        yield key
        yield from (f"{key}: {choice}" for choice in option.choices)


def surface():
    return {f"{part.__name__} {line}" for part in (python, commands, recipe) for line in part()}


def test_every_promise_is_kept():
    promised = set(PROMISES.read_text().splitlines())
    assert {line.split()[0] for line in promised} == {"python", "commands", "recipe"}
    assert sorted(promised - surface()) == []


def test_no_object_has_a_public_name_that_the_reference_lacks():
    config = tokenloom.GPT2Config(257, 8, 8, 1, 1)
    plain = keras.Model()
    plain.compile()
    for model in tokenloom.GPT2(config), tokenloom.GPT2Classifier(config, 2):
        model.tokenizer = "bytes"
        model.compile()
        for value, inherited in (model, dir(plain)), (model.config, ()), (model.tokenizer, ()):
            public = {name for name in dir(value) if not name.startswith("_")}
            assert public - set(inherited) == set(members_of(type(value)))
    for result in PrepareResult, TrainResult:
        assert list(members_of(result)) == [field.name for field in dataclasses.fields(result)]


if __name__ == "__main__":
    kept = PROMISES.read_text().splitlines() if PROMISES.exists() else []
    PROMISES.write_text("".join(f"{line}\n" for line in sorted({*kept, *surface()})))
