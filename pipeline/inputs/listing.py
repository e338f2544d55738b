"""Finding the files that the user's inputs name, by the same rules on a disk and in a bucket.

A bucket is listed once, with fsspec's `find`, and the rules run on that listing. fsspec's `glob`
cannot stand in for them: its wildcards match hidden names, and it refuses a pattern like `a**`.
"""

import dataclasses
import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple, Self

from tokenloom.base.errors import TokenloomError, did_you_mean, listed
from tokenloom.base.progress import warn
from tokenloom.pipeline import extraction
from tokenloom.pipeline.dataset import is_dataset
from tokenloom.pipeline.dataset.schema import MANIFEST
from tokenloom.pipeline.formats import SUFFIXES, chosen_format, format_by_name, reads_documents
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs import feeds, layouts
from tokenloom.pipeline.inputs.feeds import Feed
from tokenloom.pipeline.inputs.layouts import Purpose
from tokenloom.pipeline.settings import BASIC
from tokenloom.pipeline.storage.base import WORK, SourceChanged, scheme
from tokenloom.pipeline.storage.bucket import ObjectInfo
from tokenloom.pipeline.storage.lease import LEASE_FILE
from tokenloom.pipeline.storage.objects import locate, stat
from tokenloom.pipeline.usercode.fingerprint import fingerprint, name_of
from tokenloom.pipeline.usercode.load import find_code, names_code

# A folder that holds all the names of one key was written by tokenloom, and is not an input.
_OUTPUTS = {
    (".tokenloom-retrain",): "retraining",
    ("current.json", "retrain"): "retraining",
    ("run.json", "checkpoints"): "run",
    ("run.json", "metrics.jsonl"): "run",  # a bucket has no empty folder
    ("run.json", LEASE_FILE): "run",
    ("config.json", "model.safetensors"): "model",
}
_HEAD_BYTES = 4096
_NAMED_OF_A_KIND = 5
# Why a file is skipped although it may hold text.
UNREAD = ("unknown format", "needs the extra documents", "not read with --format basic")
_UNKNOWN, _NEEDS_EXTRA, _NOT_BASIC = UNREAD


class NothingYet(TokenloomError):
    """A folder, prefix or glob has no file to read. A stream waits for one instead of failing."""


class Generator(NamedTuple):
    """An input that is the user's code, which yields documents."""

    source: Source
    reference: Any  # FILE.py:NAME, a function or an iterator


@dataclass
class Listing:
    """What a job's inputs name."""

    files: list[Source] = field(default_factory=list)
    generators: list[Generator] = field(default_factory=list)
    feeds: list[Feed] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)  # the reason for each path

    def describe_skipped(self, shown: int = 10) -> str:
        """List what was skipped, naming each reason and the common folder once.

        Many unread files of one suffix, as a site has, are one entry.
        """
        kinds = {path: (os.path.splitext(path)[1], why) for path, why in self.skipped.items()}
        folder = _common_folder(list(kinds)) if len(kinds) > 1 else ""
        counts, names = Counter(kinds.values()), dict[tuple[str, str], int]()
        for path, (suffix, why) in kinds.items():
            count = counts[suffix, why] if suffix and why in UNREAD else 1
            is_group = count > _NAMED_OF_A_KIND
            short = path.removeprefix(f"{folder}/") if folder else path
            names[f"{count:,} {suffix} files" if is_group else short, why] = (
                count if is_group else 1
            )
        by_reason: dict[str, list[str]] = {}
        for name, why in list(names)[:shown]:
            by_reason.setdefault(why, []).append(name)
        parts = [f"{listed(some)} ({why})" for why, some in by_reason.items()]
        if more := sum(list(names.values())[shown:]):
            parts.append(f"{more:,} more")
        return "; ".join(parts) + f", all in {folder}" * bool(folder)


def _common_folder(paths: Sequence[str]) -> str:
    """`os.path.commonpath` would take a slash out of a URL."""
    columns = zip(*(path.split("/")[:-1] for path in paths), strict=False)
    folder = "/".join(same[0] for same in takewhile(lambda names: len(set(names)) == 1, columns))
    return "" if folder.endswith(":/") else folder  # two buckets share only their scheme


def list_inputs(
    inputs: Sequence[Any],
    val: Sequence[Any] = (),
    out: str = "",
    purpose: Purpose = "training",
    format: str | None = None,
) -> Listing:
    """List each file and generator that the inputs name, once, and leave out the folder `out`.

    Validation inputs come first, so that they win over their duplicates. `format` is --format.
    """
    if not inputs:
        raise TokenloomError(
            "there is no input.", advice="Name a file, a folder, a glob or FILE.py:NAME."
        )
    listing, seen = Listing(), set[str]()
    for validation, item in [*((True, item) for item in val), *((False, item) for item in inputs)]:
        item = os.fspath(item) if isinstance(item, os.PathLike) else item
        if feeds.is_feed(item):
            feed = feeds.feed_of(item, validation)
            if same := sum(known.name.partition("#")[0] == feed.name for known in listing.feeds):
                feed = feed._replace(name=f"{feed.name}#{same}")
            listing.feeds.append(feed)
            continue
        if not isinstance(item, str) or _is_code(item):
            source = dataclasses.replace(_generator_source(item), validation=validation)
            if any(known.source.name == source.name for known in listing.generators):
                source = dataclasses.replace(
                    source, name=f"{source.name}#{len(listing.generators)}"
                )
            listing.generators.append(Generator(source, item))
            continue
        found = Listing()
        tree = ListedBucket.around(item) if scheme(item) else Disk()
        search = Search(tree, out, found.skipped, "scoring" if validation else purpose, format)
        paths = list(search.expand(item))
        warn_of_documents(paths, found.skipped, format)
        if not paths:
            raise NothingYet(
                f"{item} holds no file to read. Those end in {listed(suffixes(format), 'or')}, and "
                "may be compressed; a glob such as '*.py' names others.",
                advice=f"Skipped {found.describe_skipped()}." if found.skipped else "",
            )
        listing.skipped |= found.skipped
        for path in paths:
            if (real := tree.real(path)) not in seen:
                seen.add(real)
                listing.files.append(tree.source(path, validation))
    for source in listing.files:  # a file may be skipped in its folder, but named as well
        listing.skipped.pop(source.name, None)
    return listing


def suffixes(format: str | None) -> list[str]:
    """Return the suffixes by which a folder's files are picked."""
    return [suffix for suffix in SUFFIXES if _is_picked(f"a{suffix}", format)]


def _is_picked(path: str, format: str | None) -> bool:
    return bool(format_by_name(path) and chosen_format(path, format))


def warn_of_documents(read: Iterable[str], skipped: Iterable[str], format: str | None) -> None:
    """Warn of documents that are read as plain text, or are skipped for want of the extra."""
    if reads_documents(format):
        return
    paths = read if format == BASIC else [*read, *skipped]
    if passed := [
        path for path in paths if format_by_name(path) and not chosen_format(path, format)
    ]:
        more = f" and {len(passed) - 1:,} more" * (len(passed) > 1)
        way = (
            "This dataset has the format basic."
            if format == BASIC
            else f"Run {extraction.INSTALL}."
        )
        warn(
            f"the text of {passed[0]}{more} is not extracted: in a folder such a file is skipped, "
            f"and otherwise it is read as it is. {way} What was read so stays until --overwrite."
        )


def file_source(path: str) -> Source:
    """Describe one file or object as it is now, or raise FileNotFoundError."""
    return (ListedBucket({path: stat(path)}) if scheme(path) else Disk()).source(path)


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Return a local file's size, its time and its `Source.identity`."""
    return status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def _is_code(item: str) -> bool:
    return names_code(item) and not scheme(item) and not os.path.exists(item)


def _generator_source(item: Any) -> Source:
    if isinstance(item, str):
        code = find_code(item)
        return Source(f"{code.place}:{item.rpartition(':')[2]}", "", 0, 0, digest=code.digest)
    if not callable(item) and not isinstance(item, Iterator):
        raise TokenloomError(
            f"a {type(item).__name__} is not an input.",
            advice="Pass paths or a generator function.",
        )
    return Source(name_of(item), "", 0, 0, digest=fingerprint(item))


def printable(path: str) -> str:
    """Return a full path that is valid UTF-8, whatever bytes the file's name has."""
    return os.fsencode(os.path.abspath(path)).decode(errors="backslashreplace")


def _before_wildcard(pattern: str) -> str:
    return re.split(r"[*?[]", pattern, maxsplit=1)[0]


class Disk:
    """Answers the questions that a `Search` asks about paths, from the local file system."""

    exists = staticmethod(os.path.exists)
    is_file = staticmethod(os.path.isfile)
    is_folder = staticmethod(os.path.isdir)
    is_dataset = staticmethod(is_dataset)
    join = staticmethod(os.path.join)
    printable = staticmethod(printable)

    def real(self, path: str) -> str:
        return os.path.realpath(path)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder))

    def parents(self, path: str) -> list[str]:
        return list(map(str, Path(path).absolute().parents))

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.glob(pattern, recursive=True))

    def source(self, path: str, validation: bool = False) -> Source:
        status = os.stat(path)
        if not S_ISREG(status.st_mode):
            raise TokenloomError(
                f"{path} is a pipe or a device, which cannot be read twice.",
                advice="Pipe it into the input -, or save it to a file first.",
            )
        path = os.path.abspath(path)
        size, modified, *identity = stamp_of(status)
        return Source(printable(path), path, size, modified, validation, identity=tuple(identity))


class ListedBucket:
    """Answers the same questions about URLs, from one listing of a bucket.

    A folder is whatever stands before a slash in a URL, and its name does not end in one.
    """

    def __init__(self, objects: Mapping[str, ObjectInfo]) -> None:
        self._folders: dict[str, set[str]] = {}
        for url in objects:
            folder, _, name = url.rpartition("/")
            while not folder.endswith(":/") and name not in self._folders.setdefault(folder, set()):
                self._folders[folder].add(name)
                folder, _, name = folder.rpartition("/")
        # Consoles and Hadoop mark a folder with an empty object.
        self._files = {
            url: info
            for url, info in objects.items()
            if info.size or not (url.endswith("/") or url in self._folders)
        }

    @classmethod
    def around(cls, url: str) -> Self:
        """List every object that a URL can mean, whether it names an object, a folder or a glob."""
        bucket, key = locate(url)
        root = url.removesuffix(key).rstrip("/")

        def one() -> dict[str, ObjectInfo]:
            info = bucket.stat(key) if key and not key.endswith("/") else None
            return {key: info} if info else {}

        def below() -> dict[str, ObjectInfo]:
            return bucket.find(key.rstrip("/") + "/" * bool(key))

        if glob.has_magic(key):
            found = bucket.find(_before_wildcard(key))
        else:  # Trying the likelier first also lets an object be read without the right to list.
            found = (one() or below()) if format_by_name(key) else (below() or one())
        return cls({f"{root}/{name}": info for name, info in found.items()})

    def exists(self, path: str) -> bool:
        return path in self._files or path in self._folders

    def is_file(self, path: str) -> bool:
        return path in self._files

    def is_folder(self, path: str) -> bool:
        return path in self._folders

    def is_dataset(self, folder: str) -> bool:
        return self.is_file(f"{folder}/{MANIFEST}") and self.is_folder(f"{folder}/commits")

    def join(self, folder: str, name: str) -> str:
        return f"{folder}/{name}"

    def real(self, path: str) -> str:
        return path

    def printable(self, path: str) -> str:
        return path

    def names(self, folder: str) -> list[str]:
        return sorted(n for n in self._folders.get(folder, ()) if self.exists(f"{folder}/{n}"))

    def parents(self, path: str) -> list[str]:
        parts = path.split("/")
        return ["/".join(parts[:count]) for count in range(len(parts) - 1, 2, -1)]

    def glob(self, pattern: str) -> list[str]:
        """Match as on a disk: `*` stays within a name, `**` spans folders, and both skip .name."""
        base = _before_wildcard(pattern).rpartition("/")[0]
        return sorted(set(self._matches(base, pattern[len(base) + 1 :].split("/"))))

    def source(self, path: str, validation: bool = False) -> Source:
        info = self._files[path]
        return Source(path, path, info.size, info.modified_ns, validation, stored=info)

    def _matches(self, path: str, parts: list[str]) -> Iterator[str]:
        if not parts or parts == [""]:
            if self.is_folder(path) or (not parts and self.is_file(path)):
                yield path
            return
        part, *rest = parts
        if part == "**":
            yield from self._matches(path, rest)
        for name in self.names(path):
            if fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")):
                yield from self._matches(f"{path}/{name}", parts if part == "**" else rest)


class Search:
    """The rules for which files an input means. What they leave out is noted in `skipped`."""

    def __init__(
        self,
        tree: Disk | ListedBucket,
        out: str,
        skipped: dict[str, str],
        purpose: Purpose = "training",
        format: str | None = None,
    ) -> None:
        self._tree, self._skipped, self._purpose, self._format = tree, skipped, purpose, format
        self._out = out.rstrip("/") if scheme(out) or not out else os.path.realpath(out)

    def expand(self, item: str) -> Iterator[str]:
        """Yield the files that a path, a folder or a glob means."""
        tree, path = self._tree, os.path.expanduser(item)
        if tree.is_folder(folder := path.rstrip("/") if scheme(path) else path):
            if kind := self._kind_of_output(folder):
                raise TokenloomError(f"{item} is the folder of a {kind}, so it cannot be an input.")
            yield from self._meant(list(self._walk(folder, set())), folder, "")
        elif tree.exists(path):
            yield path
        elif glob.has_magic(path):
            base = _before_wildcard(path).rpartition("/")[0]
            yield from self._meant(list(self._matched(item, path)), base, path[len(base) :])
        elif scheme(path):
            raise NothingYet(f"{item} does not exist: there is no such object, and none below it.")
        else:
            folder, name = os.path.split(path)
            beside = os.listdir(folder or ".") if os.path.isdir(folder or ".") else []
            raise TokenloomError(f"{item} does not exist.{did_you_mean(name, beside)}")

    def _meant(self, paths: list[str], base: str, pattern: str) -> list[str]:
        """Leave out what describes a dataset, and those of its splits that were not asked for."""
        reasons = layouts.left_out(paths, base, pattern, self._purpose, self._head)
        # This order names the splits before the bookkeeping, of which there is much.
        for path, reason in sorted(reasons.items(), key=lambda item: item[1], reverse=True):
            self._skip(path, reason)
        return [path for path in paths if path not in reasons]

    def _head(self, path: str) -> bytes:
        try:
            with self._tree.source(path).open() as file:
                return file.read(_HEAD_BYTES)
        except (OSError, SourceChanged):  # reading it as an input will say what is wrong
            return b""

    def _matched(self, item: str, pattern: str) -> Iterator[str]:
        """Expand a glob. `*` and `**` pick files as a folder does, but `*.py` means all matches."""
        tree, base = self._tree, os.path.dirname(_before_wildcard(pattern)) or "."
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
        if layouts.is_hidden(name):
            self._skip(path, "hidden")
        elif name == "_temporary":
            self._skip(path, "Spark's unfinished work")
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
        def is_beside(other: str) -> bool:
            return self._tree.exists(path.removesuffix(name) + other)

        name = os.path.basename(path)
        if _is_picked(path, self._format) or layouts.is_data(name, is_beside):
            yield path
        elif format_by_name(path):
            self._skip(path, _NOT_BASIC if self._format == BASIC else _NEEDS_EXTRA)
        else:
            self._skip(path, _UNKNOWN)

    def _skip(self, path: str, reason: str) -> None:
        self._skipped[self._tree.printable(path)] = reason

    def _kind_of_output(self, folder: str) -> str | None:
        """Return what tokenloom wrote in a folder, such as "dataset", or None if nothing."""

        def has(name: str) -> bool:
            return self._tree.exists(self._tree.join(folder, name))

        if scheme(folder) == "hf":  # tokenloom writes nothing there
            return None
        if self._tree.is_dataset(folder) or has(WORK) or self._tree.real(folder) == self._out:
            return "dataset"
        return next((kind for names, kind in _OUTPUTS.items() if all(map(has, names))), None)
