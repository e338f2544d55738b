"""Show what --augment does to the first few documents. Nothing is written.

Documents are cleaned as in `prepare`, and each copy is the first that it makes of that text with
the same options and seed. Only `ngram` writes other text, since here it learns from the start of
the input. With --chat it shows the user's turns. `rewrite` sends the documents that are shown,
though `prepare` may hold one of them out for validation.
"""

import os
import sys
import tempfile
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.options import option
from tokenloom.base.progress import escaped, say
from tokenloom.cli.arguments import INPUT_HELP, Parser, settings_from
from tokenloom.pipeline.settings import TRAINED, CleanSettings, PrepareSettings

if TYPE_CHECKING:
    from tokenloom.pipeline.augment import Augmentation
    from tokenloom.pipeline.text.tokenizer import Tokenizer

_SPARE_ITEMS = 100  # more are taken from a generator, since some may be blank or dropped
_SURVEYED = 200  # documents, among which --drop-repeated-lines looks for repeats here
_SHORT_ITEM = 100  # characters; this turns the text that `ngram` wants into a count of items


@dataclass(frozen=True)
class PreviewSettings(CleanSettings):
    augment: tuple[str, ...] = option(
        (), "an augmenter such as typo:rate=0.05, or yours as FILE.py:NAME", metavar="SPEC"
    )
    count: int = option(3, "documents to show", minimum=1)
    seed: int = option(0, "decides the changes", minimum=0, below=2**63)
    tokenizer: str = option("gpt2", "as for prepare; only fim and resegment need it")
    seq_len: int = option(1024, "as for prepare; only fim needs it", minimum=2, maximum=1 << 20)


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s INPUT... --augment SPEC [settings]"
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help=INPUT_HELP)
    parser.add_settings(
        PreviewSettings,
        without=["id_field"],
        document="reading",
        normalize="cleaning",
        augment="augmentation",
    )


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, PreviewSettings)
    if not settings.augment:
        raise TokenloomError(
            "there is nothing to preview.",
            advice="Add an augmenter: --augment typo.",
            option="augment",
        )

    from tokenloom.pipeline.augment import Augmentation
    from tokenloom.pipeline.augment.sampling import SAMPLE_BYTES
    from tokenloom.pipeline.storage import open_storage
    from tokenloom.pipeline.text.pretrained import load_tokenizer

    augmentation, tokenizer = Augmentation.from_specs(settings.augment, 1, settings.seed), None
    if settings.chat:
        augmentation.check_for_chat()
    if augmentation.token_steps:
        if learned := settings.tokenizer.startswith(TRAINED):
            if any(step.name == "resegment" for step in augmentation.token_steps):
                raise TokenloomError(
                    f"preview does not learn {settings.tokenizer}, which resegment needs.",
                    advice="Name a prepared dataset's folder as --tokenizer, or gpt2.",
                    option="tokenizer",
                )
            say(f"preview does not learn {settings.tokenizer}, so these tokens are bytes.")
        tokenizer = load_tokenizer("bytes" if learned else settings.tokenizer)
    kept = _first_kept(arguments.inputs, settings, SAMPLE_BYTES if augmentation.samples else 0)
    first = kept[: settings.count]
    if not first:
        raise TokenloomError(
            "the input has no document to show.", advice="Name one that holds text, or clean less."
        )
    augmentation = augmentation.taught(dict.fromkeys(text for text, _ in _texts(kept, settings)))
    shown = _texts(first, settings)
    with tempfile.TemporaryDirectory() as folder:
        if augmentation.rewrites:
            say("rewrite sends what is shown here. preview holds no document out for validation.")
            # This asks for all at once, and keeps the answers for the copies that follow.
            augmentation = replace(augmentation, storage=open_storage(folder))
            augmentation.first_copies([text for text, _ in shown])
        _show(shown, augmentation, tokenizer, settings.seq_len)


def _texts(documents: list[tuple[str, str, int]], settings: CleanSettings) -> list[tuple[str, str]]:
    """Return each text that the augmenters get, with its place."""
    from tokenloom.pipeline.text.chat import USER, turns_of

    if not settings.chat:
        return [(text, f"{source}, line {line}") for text, source, line in documents]
    return [
        (turn.content, f"{source}, line {line}, turn {number}")
        for text, source, line in documents
        for number, turn in enumerate(turns_of(text), 1)
        if turn.role == USER and turn.content.strip()
    ]


def _show(
    texts: list[tuple[str, str]],
    augmentation: "Augmentation",
    tokenizer: "Tokenizer | None",
    seq_len: int,
) -> None:
    from tokenloom.cli.diff import marked, shortened

    colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for text, place in texts:
        copy = augmentation.copy_of(text, 1, place)
        before = escaped(shortened(text))
        after = "(discarded)" if copy is None else "(unchanged)"
        if copy is not None and copy != text:
            before, after = marked(text, copy, colour)
        print(f"{escaped(place)}\n  before  {before}")
        if augmentation.text_steps:
            print(f"  after   {after}")
        if tokenizer is not None and copy is not None:
            tokens = augmentation.show_tokens(text, 1, tokenizer, seq_len)
            print(f"  tokens  {escaped(shortened(tokens))}")
        print()


def _first_kept(
    inputs: list[str], settings: PreviewSettings, least_characters: int
) -> list[tuple[str, str, int]]:
    from tokenloom.pipeline.batch import DocumentBatch
    from tokenloom.pipeline.cleaning import Cleaning
    from tokenloom.pipeline.formats.source import Notes, Part, Source
    from tokenloom.pipeline.inputs.tasks import documents
    from tokenloom.pipeline.storage import open_storage
    from tokenloom.pipeline.text.repeated_lines import Census

    shared = PrepareSettings(**{name: getattr(settings, name) for name in CleanSettings.names()})
    kept, characters, dropped = [], 0, Counter[str]()
    most_items = settings.count + _SPARE_ITEMS + least_characters // _SHORT_ITEM
    with tempfile.TemporaryDirectory() as folder:
        cleaning = Cleaning.from_settings(shared, open_storage(folder))
        found, census = documents(inputs, shared, most_items), None
        if shared.drop_repeated_lines:
            first = list(islice(found, _SURVEYED))
            found, census = chain(first, found), Census.merged([Census.of(d.text for d in first)])
        for text, source, line in found:
            (batch := DocumentBatch()).add(text, line)
            cleaning.apply(
                shared, batch, Part(Source(source, source, 0, 0)), Notes(), census=census
            )
            kept += [(cleaned, source, line) for cleaned in batch.texts]
            dropped.update(drop.reason.replace("_", " ") for drop in batch.drops)
            characters += sum(map(len, batch.texts))
            if len(kept) >= settings.count and characters >= least_characters:
                break
    if dropped:
        say(f"Cleaning dropped {listed(f'{n:,} as {why}' for why, n in dropped.items())}.")
    return kept
