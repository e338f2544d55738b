"""Take documents out of a dataset for good, with their copies.

It shows what it would remove, and asks. A document goes if any option selects it, and the same text
is not taken in again. A stream on the dataset may go on meanwhile.
"""

import shlex
import sys
from argparse import Namespace
from collections import Counter
from typing import TYPE_CHECKING

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.progress import counted, escaped, warn
from tokenloom.cli import output
from tokenloom.cli.arguments import Parser, UsageError

if TYPE_CHECKING:
    from tokenloom.pipeline.revise.remove import Found

_SELECTORS = {
    "--id": ("GLOB", str, "documents with this id, as --id-field gave it"),
    "--source": ("GLOB", str, "documents from this file or folder"),
    "--commit": ("N", int, "the documents of this commit"),
    "--matching": ("REGEX", str, "documents in whose text Python's re finds this"),
}
_SOURCES_SHOWN, _CHARACTERS_SHOWN = 5, 100


def add_arguments(parser: Parser) -> None:
    choice = " | ".join(f"{flag} {value}" for flag, (value, *_) in _SELECTORS.items())
    parser.usage = f"%(prog)s DATASET ({choice})... [--yes]"
    parser.add_argument("dataset", metavar="DATASET", help="a folder or gs:// URL")
    for flag, (value, kind, text) in _SELECTORS.items():
        details = {"action": "append", "default": [], "help": f"{text} (repeatable)"}
        parser.add_argument(flag, metavar=value, type=kind, **details)  # type: ignore[arg-type]
    parser.add_argument("--yes", action="store_true", help="do not ask")


def execute(arguments: Namespace) -> int:
    given = [tuple(getattr(arguments, flag[2:])) for flag in _SELECTORS]
    if not any(given):
        raise UsageError("say what to remove, with --id, --source, --commit or --matching.")
    if "" in (*arguments.id, *(glob.strip("/") for glob in arguments.source)):
        raise UsageError("an empty --id or --source selects nothing.")

    from tokenloom.pipeline.revise.remove import remove
    from tokenloom.pipeline.revise.selection import Selection

    def confirm(found: "Found") -> bool:
        _describe(arguments.dataset, found)
        for sentence in _unmatched(found):
            warn(sentence)
        return bool(arguments.yes) or _agrees()

    found, number = remove(arguments.dataset, Selection(*given), confirm)
    if number is None:
        if found:
            output.show("Nothing was removed.")
            return 1
        output.show(f"Nothing in {arguments.dataset} matches, so nothing was removed.")
        for sentence in _unmatched(found):
            output.show(f"  {sentence}")
        return 0  # so that a removal can be repeated
    output.show(f"Removed {_amounts(found)} from {arguments.dataset}, in commit {number:,}.")
    output.show(
        "A model that has learned this text still knows it. `tokenloom models` shows which."
    )
    return 0


def _agrees() -> bool:
    try:
        return input("Remove them for good? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print(file=sys.stdout)
        raise TokenloomError(
            "nobody answered, so nothing was removed.", advice="Add --yes."
        ) from None


def _unmatched(found: "Found") -> list[str]:
    """Name the selectors that chose no document, beside some values that would."""
    ids, sources = listed(found.real_ids), listed(found.real_sources)
    of_ids = f" Ids look like {ids}." if found.real_ids else " No stored document has an id."
    sentences = []
    for flag, values, hint in (
        ("--id", found.unmatched.ids, of_ids),
        ("--source", found.unmatched.sources, f" Sources look like {sources}."),
        ("--matching", found.unmatched.patterns, ""),
    ):
        if values:
            shown = list(map(shlex.quote, values[:_SOURCES_SHOWN]))
            shown += [f"{len(values) - len(shown):,} more"] * (len(values) > len(shown))
            sentences.append(escaped(f"{flag} {listed(shown, 'or')} selects no document.{hint}"))
    return sentences


def _amounts(found: "Found") -> str:
    amounts = [counted(len(found.documents), "document")]
    amounts += [counted(len(found.waiting), "waiting message")] * bool(found.waiting)
    amounts += [f"the text of {counted(found.rejects, 'reject')}"] * bool(found.rejects)
    return ", ".join(amounts)


def _describe(path: str, found: "Found") -> None:
    output.show(f"Selected in {path}: {_amounts(found)}.")
    sources = Counter(one.source for one in found.documents)
    for source, count in sources.most_common(_SOURCES_SHOWN):
        output.show(f"  {count:,} from {escaped(source)}")
    if len(sources) > _SOURCES_SHOWN:
        output.show(f"  and more from {len(sources) - _SOURCES_SHOWN:,} other sources")
    for one, text in found.examples:
        name = f"{one.source}, line {one.line}" if one.id is None else f"id {one.id}"
        start = " ".join(text[: 2 * _CHARACTERS_SHOWN].split())[:_CHARACTERS_SHOWN]
        output.show(f"  {escaped(name)}: {escaped(start)}")
