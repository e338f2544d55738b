"""Score a model on text, or on a dataset's validation split.

Every token of every document, and its closing end-of-text, is scored once. With --chat, only the
replies are, each with the token that ends its turn.
"""

import dataclasses
import json
from argparse import Namespace

from tokenloom.cli import output
from tokenloom.cli.arguments import MODEL_HELP, Parser, settings_from
from tokenloom.pipeline.settings import ReadSettings


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL INPUT...|DATASET [--json] [settings]"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="text, as `prepare` takes it, or one dataset"
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print loss, perplexity, bits_per_byte and tokens as JSON",
    )
    parser.add_settings(ReadSettings, without=["id_field"], document="reading")


def execute(arguments: Namespace) -> None:
    model, inputs = arguments.model, arguments.inputs
    settings = settings_from(arguments, ReadSettings)

    from tokenloom.evaluation.score import described, score_inputs

    score = score_inputs(model, inputs, settings)
    if arguments.json:
        print(json.dumps(dataclasses.asdict(score)))
    else:
        output.show(output.scored(score, model, described(inputs)))
        output.show(output.next_generate(model, settings.chat))
