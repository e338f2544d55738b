"""Write a run's model as a folder for Hugging Face transformers, or as a file for llama.cpp."""

import shlex
from argparse import Namespace

from tokenloom.cli import output
from tokenloom.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s RUN --out PATH"
    parser.add_argument("run", metavar="RUN", help="a folder or gs:// URL that `train` wrote")
    parser.add_argument(
        "--out",
        required=True,
        metavar="PATH",
        help="the folder to write, or NAME.gguf for llama.cpp; either may be a gs:// URL",
    )


def execute(arguments: Namespace) -> None:
    from tokenloom.pipeline.storage.base import scheme
    from tokenloom.trainer.runs.export import export, is_gguf

    run, out = arguments.run, arguments.out
    export(run, out)
    if not is_gguf(out):
        output.show(f"Exported {run} to {out}, in Hugging Face's format.")
        output.show(output.next_command("generate", out, "The"))
    elif scheme(out):
        output.show(f"Exported {run} to {out}, for llama.cpp. Download it to serve it.")
    else:
        output.show(f"Exported {run} to {out}, for llama.cpp.")
        output.show(f"Next: {shlex.join(['llama-server', '--model', out])}")
