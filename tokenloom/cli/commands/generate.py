"""Continue a prompt with a model, or with --chat have it answer one."""

from argparse import Namespace

from tokenloom.cli import output
from tokenloom.cli.arguments import MODEL_HELP, Parser, settings_from
from tokenloom.trainer.settings import GenerateSettings


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s MODEL PROMPT [settings]"
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "prompt", metavar="PROMPT", help='how the text begins; "" leaves that to the model'
    )
    parser.add_settings(GenerateSettings)


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, GenerateSettings)

    from tokenloom.trainer.inference.generate import generate_text

    output.show(generate_text(arguments.model, arguments.prompt, settings))
