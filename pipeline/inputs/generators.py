"""Running a user's generator once, into a JSON Lines file that workers can read."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.listing import Generator, file_source
from tokenloom.pipeline.inputs.tables import json_line
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.usercode.load import blame, blamed, find_code


def stage(generator: Generator, path: str, limit: int | None = None) -> Source:
    """Write item N as line N of `path`, which may be a gs:// URL, and return that as a source.

    A file that an interrupted job finished is used again.
    """
    folder, name = os.path.split(path)
    if not (storage := open_storage(folder)).exists(name):
        storage.write_pieces(name, islice(json_lines(generator), limit))
    source = generator.source
    kept = {"name": source.name, "validation": source.validation, "digest": source.digest}
    return dataclasses.replace(file_source(path), is_ours=True, **kept)  # type: ignore[arg-type]


def json_lines(generator: Generator) -> Iterator[bytes]:
    """Run the generator, and yield each of its items as a line of JSON."""
    name, items = generator.source.name, generator.reference
    if isinstance(items, str):
        items = find_code(items).resolve()
    if callable(items):
        with blamed(name, "to start"):
            items = items()
    is_table = hasattr(type(items), "columns")  # a DataFrame would yield its columns' names
    if is_table or not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping):
        raise TokenloomError(
            f"{name} gave a {type(items).__name__}.",
            advice="It must yield documents, as strings or dicts.",
        )
    number = 0
    try:
        for item in items:
            yield json_line(item)
            number += 1
    except (Exception, SystemExit) as error:
        raise blame(name, f"at document {number + 1:,}", error) from error
