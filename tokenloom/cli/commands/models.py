"""List what `retrain` has decided, roll back to an earlier model, or release held text.

It also shows where each commit's text came from, and which models have learned removed text.
"""

import dataclasses
import json
import os
import shlex
from argparse import Namespace
from typing import TYPE_CHECKING

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.progress import say, warn
from tokenloom.cli import output
from tokenloom.cli.arguments import Parser

if TYPE_CHECKING:
    from tokenloom.retraining.ledger import LedgerEntry
    from tokenloom.retraining.registry import ModelRegistry

_SHOWN = 5  # commits of a decision, and sources of a commit; --json has all


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RECIPE|OUT [--json] [--rollback [N] | --release [N] | --forget]"
    parser.add_argument("place", metavar="RECIPE|OUT", help="a recipe, or its `out`")
    parser.add_argument("--json", action="store_true", help="print the state and ledger as JSON")
    one = parser.add_mutually_exclusive_group()
    for flag, text in {
        "--rollback": "make model N current (default: the one that the current came from), and "
        "hold the text that it has not learned",
        "--release": "let the next cycle try the text that entry N held (default: all held text)",
    }.items():
        one.add_argument(flag, nargs="?", type=int, default=False, metavar="N", help=text)
    one.add_argument(
        "--forget",
        action="store_true",
        help="have retraining go on from the last model that has learned no removed text and has "
        "the dataset's tokenizer, or else from the start",
    )


def execute(arguments: Namespace) -> None:
    from tokenloom.pipeline.dataset import Dataset, is_dataset
    from tokenloom.pipeline.storage.base import scheme
    from tokenloom.recipe.load import load_recipe
    from tokenloom.retraining import lineage
    from tokenloom.retraining.registry import ModelRegistry

    out = arguments.place
    if not scheme(out) and not os.path.exists(out):
        raise TokenloomError(f"{out} does not exist.", advice="Name a recipe, or its `out`.")
    path = os.path.join(out, "dataset")
    if os.path.isfile(out):
        recipe = load_recipe(out, needs_inputs=False)
        out, path = recipe.out, recipe.dataset
    registry = ModelRegistry(out)
    if not registry.ledger.length:
        raise TokenloomError(
            f"{out} has no history: `tokenloom retrain` has decided nothing there."
        )
    if arguments.rollback is not False:
        registry.roll_back(arguments.rollback)
    if arguments.release is not False:
        registry.release(arguments.release)
    dataset = Dataset.open(path) if is_dataset(path) else None
    if arguments.forget:
        if dataset is None:
            raise TokenloomError(f"{path} is no dataset.", advice="Name the recipe instead.")
        if not registry.forget(dataset):
            say("The current model has learned no removed text, so nothing was changed.")
    entries = registry.ledger.entries()
    learned = lineage.removals_learned(entries, dataset) if dataset else {}
    sources = lineage.sources_of(dataset) if dataset else {}
    current = registry.ledger.state.current
    if arguments.rollback is not False and learned.get(current or 0):
        forget = shlex.join(["tokenloom", "models", arguments.place, "--forget"])
        warn(f"model {current} has learned text that was removed. To drop it: {forget}")
    if arguments.json:
        ledger = list(map(dataclasses.asdict, entries))
        more = {"learned_removed": {n: by for n, by in learned.items() if by}, "sources": sources}
        print(json.dumps({**ledger[-1]["state"], "ledger": ledger, **more}, indent=2))
        return
    _describe(registry, entries, learned, sources)
    if learned.get(current or 0):
        output.show(output.next_command("models", arguments.place, "--forget"))
    elif dataset is None:
        say(f"{path} is no dataset, so removals are not shown. Name the recipe to see them.")


def _describe(
    registry: "ModelRegistry",
    entries: list["LedgerEntry"],
    learned: dict[int, list[int]],
    sources: dict[int, list[str]],
) -> None:
    from tokenloom.pipeline.dataset.commits import spelled
    from tokenloom.retraining.ledger import FORGOT, PROMOTED, REFUSED, ROLLED_BACK, numbers

    for entry in entries:
        notes = [f"commits {spelled(entry.commits)}"]
        notes += [f"{name} {value}" for name, value in output.gate_rows(entry.figures).items()]
        if entry.decision == PROMOTED and not registry.has(entry.number):
            notes.append("no longer kept")
        if entry.decision == ROLLED_BACK:
            notes = [
                f"to model {entry.state.current}",
                *[f"holding {notes[0]}"] * bool(entry.commits),
            ]
        if entry.decision == FORGOT:
            back = f"to model {entry.state.current}" if entry.state.current else "to the start"
            notes = [back, *[f"releasing {notes[0]}"] * bool(entry.commits)]
        output.show(f"{entry.number:>4}  {entry.time}  {entry.decision:<11}  {'; '.join(notes)}")
        for reason in entry.reasons:
            output.show(f"      because {reason}")
        if entry.decision in (PROMOTED, REFUSED):
            for number in sorted(numbers(entry.commits) & sources.keys())[:_SHOWN]:
                output.show(f"      commit {number} came from {_some(sources[number])}")
        if removals := learned.get(entry.number):
            by = f"commit{'s' * (len(removals) > 1)} {listed(map(str, removals))}"
            output.show(f"      has learned text that {by} removed")
    state = entries[-1].state
    rows = {
        "current": f"model {state.current}, {registry.path(state.current)}"
        if state.current
        else "none",
        "accepted commits": spelled(state.accepted),
        "held commits": spelled(state.held),
    }
    output.show(output.table("Now:", rows))


def _some(names: list[str]) -> str:
    return listed([*names[:_SHOWN], *[f"{len(names) - _SHOWN:,} more"] * (len(names) > _SHOWN)])
