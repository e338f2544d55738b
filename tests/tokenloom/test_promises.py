"""No public name is removed or renamed, and no default that decides a result changes.

promises.txt has a line for each promise. A new name passes; add its lines with

    .venv/bin/python tests/tokenloom/test_promises.py

That drops no line. A line of a published release is never deleted.
"""

import contextlib
import dataclasses
import http.client
import inspect
import re
import runpy
from pathlib import Path

import keras

import tokenloom
import tokenloom.beam
from tokenloom.api import PrepareResult
from tokenloom.cli.commands import COMMANDS, parser_for
from tokenloom.pipeline.augment.specs import BUILT_IN
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.streaming.monitor import Monitor, Status
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.text.tokenizer import TokenizerView
from tokenloom.recipe.keys import KEYS, SECTIONS
from tokenloom.trainer.settings import PRESETS, GenerateSettings, TrainSettings
from tokenloom.trainer.train import TrainResult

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
    for name in tokenloom.beam.__all__:
        yield f"beam.{name}"
        yield from arguments(f"beam.{name}", getattr(tokenloom.beam, name).__init__)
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


def augmenters():
    for name, kind in BUILT_IN.items():
        yield name
        for option in kind.options():
            yield f"{name}:{option.name}"
            yield from (f"{name}:{option.name}={choice}" for choice in option.choices)


def routes():
    """Of `stream --port`, as a server answers them."""
    with Monitor("127.0.0.1", 0, Status(trouble="")) as monitor, monitor.start():

        def get(route):
            with contextlib.closing(http.client.HTTPConnection(*monitor.server_address)) as client:
                client.request("GET", route)
                response = client.getresponse()
                return response.status, response.read().decode()

        for route in "/healthz", "/metrics":
            yield f"{route} gives {get(route)[0]}"
        for name, kind in re.findall(r"# TYPE (tokenloom_\w+) (\w+)", get("/metrics")[1]):
            yield f"/metrics has the {kind} {name}"
        monitor.status.trouble = "stuck"
        yield f"/healthz gives {get('/healthz')[0]} in trouble"


def defaults():
    kinds = {**SECTIONS, "stream": StreamSettings, "generate": GenerateSettings}
    kinds |= {f"augmenter {name}": kind for name, kind in BUILT_IN.items()}
    for name, kind in kinds.items():
        yield from (f"{name} {o.name}={o.default!r}" for o in kind.options() if o.affects_result)
    yield from (f"preset {name}={tuple(shape)}" for name, shape in PRESETS.items())


PARTS = python, commands, recipe, augmenters, routes, defaults


def surface():
    return {f"{part.__name__} {line}" for part in PARTS for line in part()}


def test_every_promise_is_kept():
    promised = set(PROMISES.read_text().splitlines())
    assert {line.split()[0] for line in promised} == {part.__name__ for part in PARTS}
    now = surface()
    assert [line for line in sorted(promised - now) if not asks_for_less(line, now)] == []


def asks_for_less(line, now):
    """A promise of what is required also holds once some of those arguments are optional.

    It holds too once an argument takes more kinds of value, as RUN|DATASET does for RUN.
    """
    if not (match := re.fullmatch(r"(.* requires )\((.*)\)", line)):
        return False
    today = [other[len(match[1]) + 1 : -1] for other in now if other.startswith(match[1])]
    promised = {"", *match[2].split(", ")}
    return any(all(promised & set(n.split("|")) for n in names.split(", ")) for names in today)


def test_the_datasets_take_their_options_by_keyword_only():
    """So that their order is never promised."""
    counts = {tokenloom.load_dataset: 1, tokenloom.read_batches: 1, tokenloom.text_dataset: 2}
    for function, count in counts.items():
        kinds = [p.kind for p in inspect.signature(function).parameters.values()]
        assert set(kinds[count:]) == {inspect.Parameter.KEYWORD_ONLY}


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
