"""One module per command.

Each has `add_arguments(parser)` and `execute(arguments)`, and its docstring is its help. All are
imported for `--help`, so each imports what does its work only when it is executed.
"""

import re

from tokenloom.base.errors import listed
from tokenloom.base.options import meant
from tokenloom.cli.arguments import Parser, UsageError
from tokenloom.cli.commands import (
    compare,
    eval,
    export,
    generate,
    init,
    inspect,
    models,
    prepare,
    preview,
    rebuild,
    remove,
    report,
    retrain,
    run,
    stream,
    train,
    tune,
)
from tokenloom.recipe.keys import RECIPE_SUFFIXES

COMMANDS = {
    "init": init,
    "run": run,
    "tune": tune,
    "prepare": prepare,
    "stream": stream,
    "preview": preview,
    "inspect": inspect,
    "remove": remove,
    "rebuild": rebuild,
    "train": train,
    "report": report,
    "eval": eval,
    "compare": compare,
    "generate": generate,
    "export": export,
    "retrain": retrain,
    "models": models,
}
_RESUMING = ("run", "tune", "prepare", "stream", "train", "retrain")
_AFRESH = re.compile(r"^--overwrite$|train\.overwrite=(?!false)", re.IGNORECASE)
_ALSO_CALLED = {
    "delete": "remove",
    "evaluate": "eval",
    "finetune": "train",
    "sample": "generate",
    "tokenize": "prepare",
}


def dispatch(words: list[str]) -> int | None:
    match words:
        case [] | ["-h" | "--help", *_] | ["help"]:
            print(_overview())
        case ["--version", *_]:
            from importlib.metadata import version

            print(f"tokenloom {version('tokenloom')}")
        case ["help", name, *_]:
            dispatch([name, "--help"])
        case [name, *rest] if name in COMMANDS:
            return COMMANDS[name].execute(parser_for(name).parse(rest, _flags))
        case [name, *_]:
            likeliest = (
                _ALSO_CALLED.get(name) or meant(name, [*COMMANDS, "--help", "--version"], {})[0]
            )
            if name.lower().endswith(RECIPE_SUFFIXES):
                likeliest = f"tokenloom run {name}"
            hint = f" Did you mean {likeliest}?" if likeliest else ""
            raise UsageError(
                f'there is no command "{name}".{hint}',
                advice=f"The commands are {listed(COMMANDS)}.",
            )
    return None


def interrupted(words: list[str]) -> str:
    """Return what to tell the user after Ctrl-C has ended this command line."""
    if not words or words[0] not in _RESUMING:
        return "Interrupted."
    afresh = [word for word in words if _AFRESH.search(word)]
    # `prepare` replaces nothing until it is done, and `retrain` never overwrites.
    if afresh and words[0] not in ("prepare", "retrain"):
        return f"Interrupted. To keep what is saved, run it again without {afresh[0]}."
    return "Interrupted. The same command goes on from what was saved."


def parser_for(name: str) -> Parser:
    parser = Parser(f"tokenloom {name}", COMMANDS[name].__doc__ or "")
    COMMANDS[name].add_arguments(parser)
    return parser


def _flags() -> dict[str, list[str]]:
    return {name: parser_for(name).flags for name in COMMANDS}


def _overview() -> str:
    lines = {name: (c.__doc__ or "").partition("\n")[0] for name, c in COMMANDS.items()}
    commands = "\n".join(f"  {name:<10}{summary}" for name, summary in lines.items())
    return (
        "usage: tokenloom COMMAND ...\n\n"
        "From raw text to a GPT-2 that writes. To begin:\n\n"
        "  tokenloom init YOUR_TEXT\n  tokenloom run recipe.yaml\n\n"
        f"commands:\n{commands}\n\n"
        "tokenloom COMMAND --help lists a command's options; tokenloom --version, the release."
    )
