"""Train a GPT-2 or a Llama on a dataset, from scratch or from existing weights.

The same command again resumes an interrupted run, and a larger --steps extends a finished one.
"""

from argparse import Namespace

from tokenloom.base.options import flag
from tokenloom.cli import output
from tokenloom.cli.arguments import Parser, settings_from
from tokenloom.trainer.settings import TrainSettings


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s DATASET[:WEIGHT]... --out RUN [settings]"
    parser.add_argument(
        "data",
        nargs="+",
        metavar="DATASET[:WEIGHT]",
        help="what `prepare` wrote; several give rows in the ratio of their weights, "
        "each 1 by default",
    )
    parser.add_argument(
        "--out",
        required=True,
        metavar="RUN",
        help="a folder or gs:// URL for checkpoints and metrics",
    )
    parser.add_settings(
        TrainSettings,
        model="the model",
        dropout="learning",
        precision="devices",
        log_every="logs, checkpoints and evaluation",
        follow="the run",
    )


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, TrainSettings)

    from tokenloom.pipeline.dataset import Dataset
    from tokenloom.trainer.data.mixture import split_weight
    from tokenloom.trainer.train import train

    result = train(arguments.data, arguments.out, settings)
    output.show(output.trained(result, settings.steps, flag))
    chat = any(Dataset.open(split_weight(item)[0]).is_chat for item in arguments.data)
    output.show(output.next_generate(arguments.out, chat))
