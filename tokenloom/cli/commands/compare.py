"""Put models or runs side by side, on the same text.

It prints their scores and the settings in which they differ, and writes one HTML page that also
overlays their curves. RUN is a run's newest checkpoint, and RUN/best its best.
"""

import json
from argparse import Namespace
from pathlib import Path

from tokenloom.base.progress import say
from tokenloom.cli import output
from tokenloom.cli.arguments import MODEL_HELP, Parser, settings_from
from tokenloom.pipeline.settings import ReadSettings

_PAGE = "compare.html"


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL... [--text INPUT] [--json] [--out FILE] [settings]"
    parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--text",
        action="append",
        default=[],
        metavar="INPUT",
        help="text or one dataset, as `eval` takes them (repeatable; default: the first run's "
        "validation split)",
    )
    parser.add_argument("--json", action="store_true", help="print the scores and settings as JSON")
    parser.add_argument(
        "--out", default=_PAGE, metavar="FILE", help=f"the page to write (default: {_PAGE})"
    )
    parser.add_settings(ReadSettings, without=["id_field"], document="reading")


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, ReadSettings)

    from tokenloom.evaluation.compare import compare
    from tokenloom.report.page import check_page_path

    check_page_path(arguments.out, _PAGE)
    comparison = compare(arguments.models, arguments.text, settings)
    comparison.write(Path(arguments.out))
    if arguments.json:
        print(json.dumps(comparison.to_json()))
        say(f"Wrote the page to {arguments.out}")
        return
    rows = {"": [entrant.name for entrant in comparison.entrants]}
    rows |= comparison.score_table | comparison.difference_table
    output.show(output.columns(f"Scored on {comparison.text}.", list(rows.items())))
    output.show(f"Wrote the page to {arguments.out}")
