"""From a recipe's bytes to YAML nodes, which know their lines."""

import re

import yaml

from tokenloom.errors import TokenloomError
from tokenloom.mistyped import RECIPE_SUFFIXES
from tokenloom.recipe.keys import FORMAT

HOW_TO_BEGIN = "To write a recipe for your text, run tokenloom init INPUT."
_PASTED = {
    r"\t": "has a tab. Use spaces, not tabs",
    r"\xa0": "has a no-break space (U+00A0). Type a plain space there",
    r"^```": "is a Markdown fence. Delete it",
}


def parse(data: bytes, path: str) -> yaml.MappingNode:
    boms = {
        b"\xff\xfe\0\0": "utf-32",
        b"\0\0\xfe\xff": "utf-32",
        b"\xff\xfe": "utf-16",
        b"\xfe\xff": "utf-16",
    }
    encoding = next((name for bom, name in boms.items() if data.startswith(bom)), "utf-8-sig")
    try:
        text = data.decode(encoding)
        root = yaml.compose(text, yaml.SafeLoader)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TokenloomError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise TokenloomError(
            f"{path}, line {line}: YAML does not allow the character U+{error.character:04X}. "
            "Save the file as plain UTF-8 text."
        ) from None
    except yaml.MarkedYAMLError as error:
        advice = "" if path.lower().endswith(RECIPE_SUFFIXES) else f"\n{HOW_TO_BEGIN}"
        raise TokenloomError(_syntax_error(error, text, path) + advice) from None
    except RecursionError:
        raise TokenloomError(f"{path} is nested too deeply to be a recipe.") from None
    if not isinstance(root, yaml.MappingNode):
        raise TokenloomError(
            f"{path} is not a recipe, which is YAML with the keys out, prepare and train.\n"
            + HOW_TO_BEGIN
        )
    for key, value in root.value:  # before any other key, which a later format may have added
        if key.value == "format":
            check_format(value.value, place_of(path, key))
    return root


def check_format(value: object, place: str) -> None:
    if value != str(FORMAT):
        raise TokenloomError(
            f"{place}: this tokenloom reads recipes of format {FORMAT} only. "
            "For a later format, upgrade tokenloom."
        )


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: str) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = f"{error.context}: " if error.context else ""
    if error.context_mark and error.context_mark.line + 1 != line:
        context = f"{error.context} from line {error.context_mark.line + 1}: "
    message = f"{path}, line {line}: this is not valid YAML ({context}{error.problem})."
    # YAML may stumble some lines after the cause, and these causes are hard to see.
    for number, content in reversed(list(enumerate(text.splitlines()[:line], 1))):
        for pattern, advice in _PASTED.items():
            if re.search(pattern, content.partition("#")[0]):
                return f"{message}\nLine {number} {advice}."
    return message


def place_of(path: str, node: yaml.Node) -> str:
    return f"{path}, line {node.start_mark.line + 1}"
