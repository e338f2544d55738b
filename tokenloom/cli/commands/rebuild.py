"""Make a dataset again from its own documents, with other settings, and merge its small shards.

A setting that you leave out stays as it is. The inputs are not needed, and the split, the ids and
how far each input was read are kept. Stop a stream on the dataset first.
"""

import os
import time
from argparse import Namespace

from tokenloom.base.errors import did_you_mean
from tokenloom.base.options import flag
from tokenloom.base.progress import duration
from tokenloom.cli import output
from tokenloom.cli.arguments import PREPARE_TITLES, Parser, UsageError
from tokenloom.pipeline.settings import PrepareSettings

_FIXED = ("val", "val_fraction", "chat", "overwrite", "dry_run")


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s DATASET [settings] [--unset NAME]... [-- BEAM OPTIONS]"
    parser.add_argument("dataset", metavar="DATASET", help="a folder or gs:// URL")
    parser.add_argument(
        "--unset",
        action="append",
        default=[],
        metavar="NAME",
        help="give a setting its default again, as in --unset augment (repeatable)",
    )
    parser.shows_defaults = False  # they are the dataset's own
    parser.add_settings(PrepareSettings, without=_FIXED, **PREPARE_TITLES)


def execute(arguments: Namespace) -> None:
    began, path = time.monotonic(), arguments.dataset
    defaults = {o.name: o.default for o in PrepareSettings.options() if o.name not in _FIXED}
    changes = {name: value for name, value in vars(arguments).items() if name in defaults}
    for word in arguments.unset:
        if (name := word.lstrip("-").replace("-", "_")) not in defaults:
            raise UsageError(f"there is no setting {word} to unset.{did_you_mean(name, defaults)}")
        if changes.setdefault(name, defaults[name]) != defaults[name]:
            raise UsageError(f"{flag(name)} is both given and unset.")

    from tokenloom.pipeline.revise.rebuild import rebuild
    from tokenloom.retraining.ledger import Ledger

    # Retraining must still tell apart the commits that it has accepted, held and not yet tried.
    whole = path.rstrip("/") if "://" in path else os.path.abspath(path)
    dataset = rebuild(path, changes, Ledger(os.path.dirname(whole)).cuts)
    title = (
        f"Rebuilt {path} in {duration(time.monotonic() - began)}, as commit {dataset.version:,}."
    )
    output.show(output.table(title, output.dataset_rows(dataset.summary())))
    if changes.keys() & dataset.manifest.settings.keys():
        output.show("From now on, `prepare`, `stream` and a recipe need the new settings too.")
    if dataset.revisions[-1].tokenizer_before != dataset.manifest.tokenizer_sha256:
        output.show("The tokenizer has changed, so models of the old one cannot train on it.")
