"""Write a run's model as a folder for Hugging Face transformers, or as a file for llama.cpp."""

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
    from tokenloom.trainer.runs.export import export, is_gguf
    from tokenloom.trainer.runs.locate import locate

    run, out = arguments.run, arguments.out
    export(run, out)
    if not is_gguf(out):
        output.show(f"Exported {run} to {out}, in Hugging Face's format.")
        tokenizer = locate(run).tokenizer
        output.show(output.next_generate(out, bool(tokenizer and tokenizer.chat)))
    else:
        output.show(output.exported_gguf(run, out))
