"""From what the user named to a list of files."""

import dataclasses
import glob
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.errors import TokenloomError, did_you_mean, listed
from tokenloom.pipeline.dataset import is_dataset
from tokenloom.pipeline.dataset.storage import WORK
from tokenloom.pipeline.formats import SUFFIXES, format_by_name
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.usercode import find_code, fingerprint, name_of, names_code

# Pairs of names that tell a folder which tokenloom wrote.
_OUTPUTS = {("run.json", "checkpoints"): "run", ("config.json", "model.safetensors"): "model"}


class Generator(NamedTuple):
    source: Source
    reference: Any  # FILE.py:NAME, a function or an iterator


@dataclass
class Listing:
    files: list[Source] = field(default_factory=list)
    generators: list[Generator] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # path to reason

    def describe_skipped(self, shown: int = 10) -> str:
        names = [f"{path} ({reason})" for path, reason in list(self.skipped.items())[:shown]]
        more = len(self.skipped) - shown
        return listed(names + [f"{more:,} more"] * (more > 0))


def list_inputs(inputs: Sequence[Any], val: Sequence[Any] = (), out: str = "") -> Listing:
    """Validation inputs come first, so that they win over their duplicates. No file comes twice."""
    if not inputs:
        raise TokenloomError("there is no input. Name a file, a folder, a glob or FILE.py:NAME.")
    listing, seen = Listing(), set[str]()
    for validation, item in [*((True, item) for item in val), *((False, item) for item in inputs)]:
        item = os.fspath(item) if isinstance(item, os.PathLike) else item
        if not isinstance(item, str) or (names_code(item) and not os.path.exists(item)):
            source = dataclasses.replace(_generator_source(item), validation=validation)
            if any(known.source.name == source.name for known in listing.generators):
                source = dataclasses.replace(
                    source, name=f"{source.name}#{len(listing.generators)}"
                )
            listing.generators.append(Generator(source, item))
            continue
        found = Listing()
        paths = list(_expand(item, os.path.realpath(out) if out else "", found.skipped))
        if not paths:
            skipped = f"\nSkipped {found.describe_skipped()}." if found.skipped else ""
            raise TokenloomError(
                f"{item} holds no file to read. Those end in {listed(SUFFIXES, 'or')}, and may be "
                f"compressed; a glob such as '*.py' names others.{skipped}"
            )
        listing.skipped |= found.skipped
        for path in paths:
            if (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                listing.files.append(_file_source(path, validation))
    for source in listing.files:  # skipped in its folder, but named as well
        listing.skipped.pop(source.name, None)
    return listing


def printable(path: str) -> str:
    """A full path that is valid UTF-8, whatever bytes the file's name has."""
    return os.fsencode(os.path.abspath(path)).decode(errors="backslashreplace")


def _generator_source(item: Any) -> Source:
    if isinstance(item, str):
        code = find_code(item)
        return Source(f"{code.place}:{item.rpartition(':')[2]}", "", 0, 0, digest=code.digest)
    if not callable(item) and not isinstance(item, Iterator):
        raise TokenloomError(
            f"a {type(item).__name__} is not an input. Pass paths or a generator function."
        )
    return Source(name_of(item), "", 0, 0, digest=fingerprint(item))


def _file_source(path: str, validation: bool) -> Source:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise TokenloomError(
            f"{path} is a pipe or a device, which cannot be read twice. Save it to a file first."
        )
    path = os.path.abspath(path)
    return Source(printable(path), path, status.st_size, status.st_mtime_ns, validation)


def _expand(item: str, out: str, skipped: dict[str, str]) -> Iterator[str]:
    path = os.path.expanduser(item)
    if os.path.isdir(path):
        if kind := _kind_of_output(path, out):
            raise TokenloomError(f"{item} is the folder of a {kind}, so it cannot be an input.")
        yield from _walk(path, out, skipped, set())
    elif os.path.exists(path):
        yield path
    elif "://" in path:
        raise TokenloomError(f"{item} is a URL, and inputs must be local. Download it first.")
    elif not glob.has_magic(path):
        folder, name = os.path.split(path)
        beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
        raise TokenloomError(f"{item} does not exist.{did_you_mean(name, beside)}")
    elif matches := sorted(glob.glob(path, recursive=True)):
        yield from _matched(path, matches, out, skipped)
    else:
        raise TokenloomError(f"{item} matches no file.")


def _matched(pattern: str, matches: list[str], out: str, skipped: dict[str, str]) -> Iterator[str]:
    """`*` and `**` pick files as a folder does; `*.py` and `part-*` mean those files."""
    means_all = not os.path.basename(pattern).strip("*.")
    base = Path(*takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts)).absolute()
    # What lies above the folder that the user named does not matter, as for the folder itself.
    outputs: dict[Path, str | None] = dict.fromkeys(base.parents)
    for match in matches:
        for folder in Path(match).absolute().parents:
            if folder not in outputs:
                outputs[folder] = _kind_of_output(str(folder), out)
            if kind := outputs[folder]:
                skipped[printable(str(folder))] = f"a {kind}"
                break
        else:
            if os.path.isfile(match) and not means_all:
                yield match
            else:
                yield from _entry(match, out, skipped, set())


def _walk(folder: str, out: str, skipped: dict[str, str], above: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) not in above:  # a link may lead back up
        for name in sorted(os.listdir(folder)):
            yield from _entry(os.path.join(folder, name), out, skipped, above | {real})


def _entry(path: str, out: str, skipped: dict[str, str], above: set[str]) -> Iterator[str]:
    name = os.path.basename(path)
    if name.startswith((".", "~$")) or name == "__MACOSX":
        skipped[printable(path)] = "hidden"
    elif os.path.isdir(path):
        if kind := _kind_of_output(path, out):
            skipped[printable(path)] = f"a {kind}"
        else:
            yield from _walk(path, out, skipped, above)
    elif not os.path.isfile(path):
        skipped[printable(path)] = "not a file" if os.path.exists(path) else "a broken link"
    elif format_by_name(path) is None:
        skipped[printable(path)] = "unknown format"
    else:
        yield path


def _kind_of_output(folder: str, out: str) -> str | None:
    def has(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name))

    if is_dataset(folder) or has(WORK) or os.path.realpath(folder) == out:
        return "dataset"
    return next((kind for names, kind in _OUTPUTS.items() if all(map(has, names))), None)
