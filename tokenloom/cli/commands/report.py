"""Write an HTML page about a run or a dataset.

A run's page has its curves and samples, and where its data went. The run may still be training. A
dataset's page says what is wrong with the text, and shows its sizes, its languages and examples of
what was kept and dropped. A run's page links to one for each of its datasets, written beside it.
No page needs a network.
"""

from argparse import Namespace

from tokenloom.cli import output
from tokenloom.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN|DATASET [--out FILE]"
    parser.add_argument(
        "folder",
        metavar="RUN|DATASET",
        help="a folder or gs:// URL that `train` or `prepare` wrote",
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="the page to write (default: report.html in that folder; for a URL, ./report.html)",
    )


def execute(arguments: Namespace) -> None:
    from tokenloom.report.report import write_report

    output.show(f"Wrote the report to {write_report(arguments.folder, arguments.out)}")
