"""From what the user named to a list of files."""

import dataclasses
import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenloom.errors import TokenloomError, did_you_mean, listed
from tokenloom.pipeline.dataset.lease import NAME as LEASE
from tokenloom.pipeline.dataset.storage import WORK, scheme
from tokenloom.pipeline.fingerprints import fingerprint, name_of
from tokenloom.pipeline.formats import SUFFIXES, format_by_name
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.objects.files import stat
from tokenloom.pipeline.trees import Disk, Listed, Tree, before_wildcard
from tokenloom.pipeline.usercode import find_code, names_code

# Names that together tell a folder which tokenloom wrote.
_OUTPUTS = {
    (".tokenloom-retrain",): "retraining",
    ("current.json", "retrain"): "retraining",
    ("run.json", "checkpoints"): "run",
    ("run.json", "metrics.jsonl"): "run",  # a bucket has no empty folder
    ("run.json", LEASE): "run",
    ("config.json", "model.safetensors"): "model",
}


class NothingYet(TokenloomError):
    """A folder, prefix or glob has no file to read. To one who watches it, that is no mistake."""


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
        if not isinstance(item, str) or _is_code(item):
            source = dataclasses.replace(_generator_source(item), validation=validation)
            if any(known.source.name == source.name for known in listing.generators):
                source = dataclasses.replace(
                    source, name=f"{source.name}#{len(listing.generators)}"
                )
            listing.generators.append(Generator(source, item))
            continue
        found = Listing()
        tree = Listed.around(item) if scheme(item) else Disk()
        paths = list(Search(tree, out, found.skipped).expand(item))
        if not paths:
            skipped = f"\nSkipped {found.describe_skipped()}." if found.skipped else ""
            raise NothingYet(
                f"{item} holds no file to read. Those end in {listed(SUFFIXES, 'or')}, and may be "
                f"compressed; a glob such as '*.py' names others.{skipped}"
            )
        listing.skipped |= found.skipped
        for path in paths:
            if (real := tree.real(path)) not in seen:
                seen.add(real)
                listing.files.append(tree.source(path, validation))
    for source in listing.files:  # skipped in its folder, but named as well
        listing.skipped.pop(source.name, None)
    return listing


def file_source(path: str) -> Source:
    """One file or object, as it is now. Raises FileNotFoundError."""
    return (Listed({path: stat(path)}) if scheme(path) else Disk()).source(path)


def _is_code(item: str) -> bool:
    return names_code(item) and not scheme(item) and not os.path.exists(item)


def _generator_source(item: Any) -> Source:
    if isinstance(item, str):
        code = find_code(item)
        return Source(f"{code.place}:{item.rpartition(':')[2]}", "", 0, 0, digest=code.digest)
    if not callable(item) and not isinstance(item, Iterator):
        raise TokenloomError(
            f"a {type(item).__name__} is not an input. Pass paths or a generator function."
        )
    return Source(name_of(item), "", 0, 0, digest=fingerprint(item))


class Search:
    """The rules for which files an input means. They are the same on a disk and in a bucket."""

    def __init__(self, tree: Tree, out: str, skipped: dict[str, str]) -> None:
        self._tree, self._skipped = tree, skipped
        self._out = out.rstrip("/") if scheme(out) or not out else os.path.realpath(out)

    def expand(self, item: str) -> Iterator[str]:
        tree, path = self._tree, os.path.expanduser(item)
        if tree.is_folder(folder := path.rstrip("/") if scheme(path) else path):
            if kind := self._kind_of_output(folder):
                raise TokenloomError(f"{item} is the folder of a {kind}, so it cannot be an input.")
            yield from self._walk(folder, set())
        elif tree.exists(path):
            yield path
        elif glob.has_magic(path):
            yield from self._matched(item, path)
        elif scheme(path):
            raise NothingYet(f"{item} does not exist: there is no such object, and none below it.")
        else:
            folder, name = os.path.split(path)
            beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
            raise TokenloomError(f"{item} does not exist.{did_you_mean(name, beside)}")

    def _matched(self, item: str, pattern: str) -> Iterator[str]:
        """`*` and `**` pick files as a folder does; `*.py` and `part-*` mean those files."""
        tree, base = self._tree, os.path.dirname(before_wildcard(pattern)) or "."
        if not (matches := tree.glob(pattern)):
            if scheme(base) or tree.is_folder(base):
                raise NothingYet(f"{item} matches no file.")
            raise TokenloomError(f"{item} matches no file: there is no folder {base}.")
        means_all = not os.path.basename(pattern).strip("*.")
        # What lies above the folder that the user named does not matter, as for the folder itself.
        outputs: dict[str, str | None] = dict.fromkeys(tree.parents(base))
        for match in matches:
            for folder in tree.parents(match):
                if folder not in outputs:
                    outputs[folder] = self._kind_of_output(folder)
                if kind := outputs[folder]:
                    self._skip(folder, f"a {kind}")
                    break
            else:
                if tree.is_file(match) and not means_all:
                    yield match
                else:
                    yield from self._entry(match.rstrip("/") or match, set())

    def _walk(self, folder: str, above: set[str]) -> Iterator[str]:
        if (real := self._tree.real(folder)) not in above:  # a link may lead back up
            for name in self._tree.names(folder):
                yield from self._entry(self._tree.join(folder, name), above | {real})

    def _entry(self, path: str, above: set[str]) -> Iterator[str]:
        tree, name = self._tree, os.path.basename(path)
        if name.startswith((".", "~$")) or name == "__MACOSX":
            self._skip(path, "hidden")
        elif tree.is_folder(path):
            if kind := self._kind_of_output(path):
                self._skip(path, f"a {kind}")
                return
            yield from self._walk(path, above)
            if scheme(path) and tree.is_file(path):  # in a bucket, one name can be both
                yield from self._file(path)
        elif not tree.is_file(path):
            self._skip(path, "not a file" if tree.exists(path) else "a broken link")
        else:
            yield from self._file(path)

    def _file(self, path: str) -> Iterator[str]:
        if format_by_name(path) is None:
            self._skip(path, "unknown format")
        else:
            yield path

    def _skip(self, path: str, reason: str) -> None:
        self._skipped[self._tree.printable(path)] = reason

    def _kind_of_output(self, folder: str) -> str | None:
        def has(name: str) -> bool:
            return self._tree.exists(self._tree.join(folder, name))

        if self._tree.is_dataset(folder) or has(WORK) or self._tree.real(folder) == self._out:
            return "dataset"
        return next((kind for names, kind in _OUTPUTS.items() if all(map(has, names))), None)
