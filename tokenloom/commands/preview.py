"""Show what --augment does to the first few documents. Nothing is written.

Each copy is the first that `prepare` makes of that text with the same options and seed.
"""

import os
import sys
from argparse import Namespace
from dataclasses import dataclass
from itertools import islice

from tokenloom.commands.arguments import Parser, settings_from
from tokenloom.errors import TokenloomError
from tokenloom.options import option
from tokenloom.pipeline.settings import TRAINED, ReadSettings
from tokenloom.progress import say


@dataclass(frozen=True)
class PreviewSettings(ReadSettings):
    augment: tuple[str, ...] = option(
        (), "NAME[:KEY=VALUE,...] or FILE.py:NAME, as for prepare", metavar="SPEC"
    )
    count: int = option(3, "documents to show", minimum=1)
    seed: int = option(0, "as for prepare", minimum=0, below=2**63)
    tokenizer: str = option("gpt2", "as for prepare; only fim and resegment need it")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT... --augment SPEC [settings]"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="as for prepare")
    parser.add_settings(PreviewSettings)


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, PreviewSettings)
    if not settings.augment:
        raise TokenloomError("there is nothing to preview. Add an augmenter: --augment typo.")

    from tokenloom.diff import escaped, marked, shortened
    from tokenloom.pipeline.augment import Augmentation
    from tokenloom.pipeline.reading import documents
    from tokenloom.pipeline.tokenizer import Tokenizer

    augmentation, tokenizer = Augmentation.from_specs(settings.augment, 1, settings.seed), None
    if augmentation.token_steps:
        if learned := settings.tokenizer.startswith(TRAINED):
            if any(step.name == "resegment" for step in augmentation.token_steps):
                raise TokenloomError(
                    f"preview does not learn {settings.tokenizer}, which resegment needs.\n"
                    "Name a prepared dataset's folder as --tokenizer, or gpt2."
                )
            say(f"preview does not learn {settings.tokenizer}, so these tokens are bytes.")
        tokenizer = Tokenizer.load("bytes" if learned else settings.tokenizer)
    # A few spare items, since a generator may yield blanks.
    found = documents(arguments.inputs, settings, generator_items=settings.count + 10)
    first = list(islice(found, settings.count))
    if not first:
        raise TokenloomError("the input has no document to show. Name one that holds text.")
    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for text, source, line in first:
        place = f"{source}, line {line}"
        copy = augmentation.copy_of(text, 1, place)
        before = escaped(shortened(text))
        after = "(discarded)" if copy is None else "(unchanged)"
        if copy is not None and copy != text:
            before, after = marked(text, copy, colour)
        print(f"{escaped(place)}\n  before  {before}")
        if augmentation.text_steps:
            print(f"  after   {after}")
        if tokenizer is not None and copy is not None:
            print(f"  tokens  {escaped(shortened(augmentation.show_tokens(text, 1, tokenizer)))}")
        print()
