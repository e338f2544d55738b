"""Reading a recipe: a YAML file with `out` and a section of settings per command.

Values are taken as they are spelled, and converted by the setting that they are for. So a column
named `no` or `2024` stays text, and `3e-4` is a number, whatever YAML would make of them.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import yaml

from tokenloom.base.errors import TokenloomError, did_you_mean
from tokenloom.base.options import Settings, Spelling
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.recipe.keys import (
    FORMAT,
    KEYS,
    RECIPE_SUFFIXES,
    SECTIONS,
    RetrainSettings,
    suggestion,
)
from tokenloom.recipe.paths import anchored
from tokenloom.trainer.settings import GenerateSettings, TrainSettings

_HOW_TO_BEGIN = "To write a recipe for your text, run tokenloom init INPUT."
_NULL = "tag:yaml.org,2002:null"
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# YAML may stumble some lines after one of these, and they are hard to see.
_HIDDEN_CAUSES = {
    r"\t": "has a tab. Use spaces, not tabs",
    r"\xa0": "has a no-break space (U+00A0). Type a plain space there",
    r"^```": "is a Markdown fence. Delete it",
}

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Recipe:
    out: str
    inputs: list[str]
    prepare: PrepareSettings
    train: TrainSettings
    retrain: RetrainSettings
    generate: GenerateSettings
    prompts: list[str]
    gguf: str | None
    # By dotted key, as they were spelled, but with absolute paths.
    values: dict[str, Any] = field(compare=False)

    @property
    def dataset(self) -> str:
        return self.retrain.dataset or os.path.join(self.out, "dataset")


class _Given(NamedTuple):
    value: Any
    place: str  # for messages: a file and line, or the --set that gave the value


def load_recipe(
    path: str | os.PathLike[str], overrides: Sequence[str] = (), needs_inputs: bool = True
) -> Recipe:
    """Read and check a whole recipe. Each override is KEY=VALUE, as in train.steps=500."""
    path = os.fspath(path)
    folder = Path(path).parent.resolve()
    given = {
        key: _given(key, node, place, folder, in_file=True)
        for key, node, place in _leaves(_parse(_read(path), path), path)
    }
    given |= dict(map(_override, overrides))
    values = {key: one.value for key, one in given.items()}
    for key, example in (("out", "out: my-model"), ("prepare.inputs", "inputs: [notes.txt]")):
        if not values.get(key) and (needs_inputs or key == "out"):
            raise TokenloomError(
                f"{path} does not give {key}.", advice=f'Add a line such as "{example}".'
            )
    if values.get("prepare.augment"):
        _check_augmenters(given["prepare.augment"])
    elif "prepare.copies" in given:  # it is checked and unused, so one change turns augmenting off
        _settings(PrepareSettings, "prepare", given | {"prepare.augment": _Given("typo", "")}, path)
        del given["prepare.copies"]
    if "prepare.chat" in given and "generate.suffix" not in given:
        given.setdefault("generate.chat", given["prepare.chat"])
    return Recipe(
        out=_out(given["out"]),
        inputs=values.get("prepare.inputs", []),
        prepare=_settings(PrepareSettings, "prepare", given, path),
        train=_settings(TrainSettings, "train", given, path),
        retrain=_settings(RetrainSettings, "retrain", given, path),
        generate=_settings(GenerateSettings, "generate", given, path),
        prompts=values.get("generate.prompts", [""]),
        gguf=_gguf(given["gguf"]) if values.get("gguf") else None,
        values=values,
    )


def _read(path: str) -> str:
    try:
        data = Path(path).read_bytes()
        return data.decode(json.detect_encoding(data))  # YAML allows the same encodings as JSON
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TokenloomError(
            "this is not UTF-8.", place=f"{path}, line {line}", advice="Save it as UTF-8."
        ) from None
    except IsADirectoryError:
        problem = "is a folder, and a recipe is a YAML file."
    except FileNotFoundError:
        beside = (str(file) for file in Path(path).parent.glob("*.y*ml"))
        problem = f"does not exist.{did_you_mean(path, beside)}"
    raise TokenloomError(f"{path} {problem}", advice=_HOW_TO_BEGIN)


def _parse(text: str, path: str) -> yaml.MappingNode:
    """Return YAML's nodes, which know their lines and keep each value as it is spelled."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise TokenloomError(
            f"YAML does not allow the character U+{error.character:04X}.",
            place=f"{path}, line {line}",
            advice="Save the file as plain UTF-8 text.",
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except RecursionError:
        raise TokenloomError(f"{path} is nested too deeply to be a recipe.") from None
    if not isinstance(root, yaml.MappingNode):
        raise TokenloomError(
            f"{path} is not a recipe, which is YAML with the keys out, prepare and train.",
            advice=_HOW_TO_BEGIN,
        )
    for key, value in root.value:  # before any other key, which a later format may have added
        if key.value == "format":
            _check_format(value.value, _place(path, key))
    return root


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: str) -> TokenloomError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = f"{error.context}: " if error.context else ""
    if error.context_mark and error.context_mark.line + 1 != line:
        context = f"{error.context} from line {error.context_mark.line + 1}: "
    hints = [
        f"Line {number} {hint}."
        for number, content in enumerate(text.splitlines()[:line], 1)
        for pattern, hint in _HIDDEN_CAUSES.items()
        if re.search(pattern, content.partition("#")[0])
    ][-1:]
    if not path.lower().endswith(RECIPE_SUFFIXES):
        hints.append(_HOW_TO_BEGIN)
    return TokenloomError(
        f"this is not valid YAML ({context}{error.problem}).",
        place=f"{path}, line {line}",
        advice="\n".join(hints),
    )


def _check_format(value: object, place: str) -> None:
    if value != str(FORMAT):
        raise TokenloomError(
            f"this tokenloom reads recipes of format {FORMAT} only. "
            "For a later format, upgrade tokenloom.",
            place=place,
        )


def _place(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"


def _leaves(
    mapping: yaml.MappingNode, path: str, prefix: str = ""
) -> Iterator[tuple[str, yaml.Node, str]]:
    """Yield each dotted key with its value and its place."""
    lines: dict[str, int] = {}
    for name, node in mapping.value:
        place = _place(path, name)
        if not isinstance(name, yaml.ScalarNode):
            raise TokenloomError("a key must be a plain word.", place=place)
        key = prefix + name.value
        if key in lines:
            raise TokenloomError(f"{key} was given already, on line {lines[key]}.", place=place)
        lines[key] = name.start_mark.line + 1
        if not prefix and key in KEYS and "." in key:
            section, setting = key.split(".")
            raise TokenloomError(f'indent {setting} under "{section}:".', place=place)
        if key not in SECTIONS:
            yield key, node, place
        elif isinstance(node, yaml.MappingNode):
            yield from _leaves(node, path, f"{key}.")
        elif node.tag != _NULL:
            cause = f'{key} is a section: indent "key: value" lines under it.'
            raise TokenloomError(cause, place=place)


def _override(assignment: str) -> tuple[str, _Given]:
    key, equals, text = assignment.partition("=")
    place = f"--set {assignment[:200]}" + "…" * (len(assignment) > 200)
    if not equals or key in SECTIONS:
        raise TokenloomError("write KEY=VALUE, as in --set train.steps=500.", place=place)
    if key == "format":
        _check_format(text, place)
    node: yaml.Node = yaml.ScalarNode(_NULL if text in ("", "null") else "", text)
    if text.startswith("[") and key in KEYS and KEYS[key].repeatable:
        try:
            node = yaml.compose(text, yaml.SafeLoader) or node
        except (yaml.YAMLError, RecursionError):
            raise TokenloomError("write a list as [first, second].", place=place) from None
    return key, _given(key, node, place, Path.cwd(), in_file=False)


def _given(key: str, node: yaml.Node, place: str, folder: Path, in_file: bool) -> _Given:
    """Take a key's value from its node, with any path in it made absolute from `folder`."""
    if key not in KEYS:
        raise TokenloomError(f'there is no key "{key}".{suggestion(key, in_file)}', place=place)
    option = KEYS[key]

    def scalar(item: yaml.Node) -> Any:
        if not isinstance(item, yaml.ScalarNode):
            expected = "a value or a list of values" if option.repeatable else "a single value"
            raise TokenloomError(
                f"{key} must be {expected}.",
                place=place,
                advice='Put quotes around text that holds ": ", or that begins with "{" or "[".',
            )
        if option.kind is bool:
            return _BOOLEANS.get(item.value.lower(), item.value)
        return anchored(key, item.value, folder) if option.path and item.value else item.value

    if node.tag == _NULL:
        if not (option.optional or option.repeatable):
            raise TokenloomError(f"{key} has no value.", place=place)
        return _Given([] if option.repeatable else None, place)
    if not option.repeatable:
        return _Given(scalar(node), place)
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if any(item.tag == _NULL for item in items):
        raise TokenloomError(f"the list {key} has an item with no value.", place=place)
    return _Given([scalar(item) for item in items], place)


def _out(given: _Given, key: str = "out", kind: str = "folder") -> str:
    """Return a URL as it is, and a path as briefly as it can be named from here."""
    if "://" not in given.value:
        folder = Path(os.path.normpath(given.value))
        return str(folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder)
    if not (url := given.value.rstrip("/")).startswith("gs://"):
        raise TokenloomError(f"{key} must be a local {kind} or a gs:// URL.", place=given.place)
    return url


def _gguf(given: _Given) -> str:
    if not given.value.lower().endswith(".gguf"):
        raise TokenloomError("gguf must be a file whose name ends in .gguf.", place=given.place)
    return _out(given, "gguf", "file")


def _check_augmenters(given: _Given) -> None:
    """Refuse a mistyped augmenter while its line in the recipe is still known."""
    from tokenloom.pipeline.augment.specs import check_spelling

    for spec in given.value:
        try:
            check_spelling(spec)
        except TokenloomError as error:
            if re.match(r"\w+=", spec):
                cause = f"YAML cuts an augmenter at the comma before {spec}. Put it in quotes."
                raise TokenloomError(cause, place=given.place) from None
            place = f"{given.place}: {spec}" if error.place else given.place
            raise TokenloomError(error.cause, place=place, advice=error.advice) from None


def _settings(kind: type[S], section: str, given: dict[str, _Given], path: str) -> S:
    key = Spelling(f"{section}.")
    own = {name: given[key(name)] for name in kind.names() if key(name) in given}
    try:
        return kind(**{name: one.value for name, one in own.items()}, spell=key)
    except TokenloomError as error:
        raise error.at(own[error.option].place if error.option in own else path) from None
