"""Train on new text, and promote the result if it is no worse on the old.

One cycle, fit for cron: the same command finishes one that was interrupted, and does nothing
without enough new text. It exits with 3 if the candidate is refused. OUT/current is the model.
"""

import os
import sys
from argparse import Namespace

from tokenloom.cli import output
from tokenloom.cli.arguments import Parser
from tokenloom.cli.commands.run import add_recipe

REFUSED_STATUS = 3


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RECIPE [--set KEY=VALUE]... [--schedule CRON]"
    add_recipe(parser)
    parser.add_argument(
        "--schedule",
        metavar="CRON",
        help='stay up, and run a cycle at these local times, as in "0 3 * * *"',
    )


def execute(arguments: Namespace) -> int:
    from tokenloom.recipe.load import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.set, needs_inputs=False)
    if arguments.schedule is not None:
        from tokenloom.retraining.cron import run_for_ever

        words = [*(f"--set={change}" for change in arguments.set), "--", arguments.recipe]
        # -P keeps the user's own files in this folder from hiding a module.
        command = [sys.executable, "-P", "-m", "tokenloom", "retrain", *words]
        run_for_ever(arguments.schedule, command, decided=(0, REFUSED_STATUS))

    from tokenloom.pipeline.dataset.commits import spelled
    from tokenloom.retraining.cycle import run_cycle
    from tokenloom.retraining.ledger import PROMOTED

    entry = run_cycle(recipe)
    if isinstance(entry, str):
        output.show(f"{entry} Nothing was trained.")
        return 0
    rows = {"commits": spelled(entry.commits)} | output.gate_rows(entry.figures)
    if entry.decision == PROMOTED:
        current = os.path.join(recipe.out, "current")
        output.show(output.table(f"Promoted model {entry.number} to {current}.", rows))
        output.show(output.next_generate(current, recipe.prepare.chat))
        return 0
    title = f"Refused the candidate of cycle {entry.number}: {'; '.join(entry.reasons)}."
    output.show(output.table(title, rows))
    output.show("These commits are held out of later cycles. If their text is good, release them.")
    output.show(output.next_command("models", recipe.out, "--release", str(entry.number)))
    return REFUSED_STATUS
