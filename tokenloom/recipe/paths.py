"""A recipe's paths are relative to the recipe."""

import glob
import os
import re
from pathlib import Path
from typing import Any

from tokenloom.pipeline.storage.base import scheme
from tokenloom.pipeline.usercode.load import names_code
from tokenloom.recipe.keys import KEYS


def anchored(key: str, value: str, folder: Path) -> str:
    """Make any path in a key's value absolute, so that it means the same from every folder."""

    def anchor(path: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(path))

    if key == "prepare.augment" and value.startswith("rewrite:"):
        return re.sub(r"([:,]\s*prompt\s*=\s*)([^,]+)", lambda m: m[1] + anchor(m[2]), value)
    if "://" in value or value == "-":  # not `scheme`: an augmenter has its URL in the middle
        return value
    if key == "prepare.augment":
        value = re.sub(r"(?<=[:,]table=)[^,]+", lambda match: anchor(match[0]), value)
        file, found, rest = value.partition(".py:")
        return anchor(f"{file}.py") + f":{rest}" if found else value
    if key in ("prepare.tokenizer", "train.init"):  # a name, unless it can only be a path
        is_path = value.startswith((".", "~")) or value.endswith(".json")
        return (
            anchor(value)
            if is_path or (value != "bytes" and os.path.exists(anchor(value)))
            else value
        )
    if key in ("out", "retrain.dataset") or os.path.exists(anchor(value)):
        return anchor(value)
    if names_code(value) and ".py:" not in value:  # MODULE:NAME
        return value
    if glob.escape(value) != value:
        folder = Path(glob.escape(str(folder)))  # only the user's own part is a pattern
    return anchor(value)


def in_recipe(item: str, folder: Path) -> str:
    """Spell an input of the command line for a recipe in `folder`. This undoes `anchored`."""
    path = os.path.expanduser(item)
    exists = os.path.exists(path)
    if scheme(item) or (names_code(item) and ".py:" not in item and not exists):
        return item
    if os.path.isabs(path) and not Path(path).is_relative_to(folder):
        return item
    is_pattern = glob.has_magic(path) and not exists
    escape = glob.escape if is_pattern else str
    if ".." in Path(path).parts and not is_pattern:  # "link/.." is above the link's target
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    relative = os.path.relpath(os.path.join(escape(os.getcwd()), path), escape(str(folder)))
    return f"./{relative}" if relative.startswith("~") else relative


def relative(key: str, value: Any, folder: Path) -> Any:
    """Spell a key's anchored value for a recipe in `folder`, without that folder where it can."""
    if isinstance(value, list):
        return [relative(key, item, folder) for item in value]
    if not KEYS[key].path:
        return value
    if value == str(folder):
        return "."
    for prefix in (glob.escape(f"{folder}/"), f"{folder}/"):
        # A bare name could be taken for one on the hub, or for a module.
        for shorter in (value.replace(prefix, ""), value.replace(prefix, "./")):
            if anchored(key, shorter, folder) == value and shorter != value:
                return shorter
    return value
