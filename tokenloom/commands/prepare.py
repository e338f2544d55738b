"""Turn text into a dataset of packed token rows.

The same command again resumes what was interrupted, adds what is new, and otherwise does nothing.
"""

from argparse import Namespace

from tokenloom.commands import summaries
from tokenloom.commands.arguments import Parser, settings_from
from tokenloom.pipeline.settings import PrepareSettings


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT... --out DATASET [settings]"
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a file, a folder, a glob, or a Python generator as FILE.py:NAME",
    )
    parser.add_argument("--out", required=True, metavar="DATASET", help="the folder to write")
    parser.add_settings(PrepareSettings)


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, PrepareSettings)

    from tokenloom.pipeline.preparing import prepare

    result = prepare(arguments.inputs, arguments.out, settings)
    print(summaries.prepared(result))
    run = summaries.beside(arguments.out, "run")
    print(summaries.next_command("train", arguments.out, "--out", run))
