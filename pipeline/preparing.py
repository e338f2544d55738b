"""`tokenloom prepare`: decide whether to start, resume, add, refuse or do nothing.

All of that is decided before Beam is imported.
"""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xxhash import xxh3_64_hexdigest

from tokenloom.errors import TokenloomError
from tokenloom.pipeline import changes, generators, runners
from tokenloom.pipeline.dataset import Commit, Dataset, housekeeping
from tokenloom.pipeline.dataset.schema import Position
from tokenloom.pipeline.dataset.storage import WORK, Storage, absolute_storage
from tokenloom.pipeline.formats.source import Part
from tokenloom.pipeline.inputs import Listing, list_inputs
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.writer import NO_MISTAKE, Writer
from tokenloom.progress import say


@dataclass(frozen=True)
class Prepared:
    path: str
    dataset: Dataset
    commit: Commit | None  # None if nothing was new
    seconds: float


def prepare(inputs: Sequence[Any], out: str, settings: PrepareSettings) -> Prepared:
    began = time.monotonic()
    runners.check([*inputs, *settings.val], out, settings)
    listing = list_inputs(inputs, settings.val, out)
    if listing.skipped:
        say(f"Skipped {listing.describe_skipped(100)}.")
    storage = absolute_storage(out)
    is_new = not storage.is_remote and not os.path.exists(out)
    with storage.lock():
        housekeeping.claim(storage)
        sources = [*listing.files, *(generator.source for generator in listing.generators)]
        rejoined, settings = runners.rejoin(storage, settings, {s.name for s in sources})
        try:
            unread = partial(_unread, listing, storage, settings)
            writer = Writer(storage, settings)
            if rejoined:  # whoever sent that job did not wait for it
                writer.tidy(rejoined)
            number = writer.add(unread) or rejoined
        except TokenloomError as error:
            # A job on a cluster may outlive this process, and needs its files.
            if not settings.is_remote and not isinstance(error, NO_MISTAKE):
                with contextlib.suppress(TokenloomError, OSError):
                    housekeeping.sweep(storage)
                    if is_new:
                        os.rmdir(out)
            raise
        housekeeping.sweep(storage)
        dataset = Dataset.open(out)
    commit = dataset.commits[number - 1] if number else None
    return Prepared(out, dataset, commit, time.monotonic() - began)


def _unread(
    listing: Listing, storage: Storage, settings: PrepareSettings, known: Mapping[str, Position]
) -> list[Part]:
    parts = changes.unread_files(listing.files, known, settings)
    for generator in changes.unread_generators(listing, known, storage.root):
        name = xxh3_64_hexdigest(repr(generator.source).encode())
        parts.append(Part(generators.stage(generator, storage.path(f"{WORK}/{name}.jsonl"))))
    return sorted(parts, key=lambda part: not part.source.validation)
