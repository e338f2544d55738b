"""Lists a watched source by the rules of `prepare`, cheaply enough to do it again and again."""

import contextlib
import glob
import os
import re
import time
from fnmatch import fnmatchcase

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.formats import unrotated
from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs.listing import (
    Disk,
    ListedBucket,
    NothingYet,
    Search,
    printable,
    stamp_of,
)

Stamp = tuple[int, ...]  # a file's size, the time of its last change, and any `Source.identity`

_TEMPORARY = re.compile(
    r"(\.(tmp|temp|part|partial|filepart|crdownload|swp|_COPYING_)|~)$|\.tmp\.[^/]*$|/_temporary/",
    re.IGNORECASE,
)
_COARSEST_CLOCK_NS = 2_000_000_000  # a folder may change again within one tick of its timestamp
_TRUST_SECONDS = 60.0  # after this long, the folders are read again even if they seem unchanged


def is_temporary(path: str) -> bool:
    """Whether the name is one that a writer gives a file until it is complete."""
    return _TEMPORARY.search(path) is not None


class Scanner:
    """After a scan, `skipped` says why files were left out, and `troubles` what was unreadable."""

    def __init__(self, item: str, out: str, format: str | None = None) -> None:
        self.item, self._out, self._format = item, out, format
        self.skipped: dict[str, str] = {}
        self.troubles: list[OSError] = []

    def scan(self) -> dict[str, Stamp]:
        """Return the stamp of every file, by its name."""
        raise NotImplementedError

    def source(self, name: str, stamp: Stamp) -> Source:
        raise NotImplementedError

    def stamp(self, name: str, last: Stamp) -> Stamp | None:
        """Return one file's stamp between two scans, or None if the file is gone."""
        return last

    def _search(self, tree: Disk | ListedBucket) -> list[str]:
        self.skipped = {}
        with contextlib.suppress(NothingYet):
            paths = Search(tree, self._out, self.skipped, format=self._format).expand(self.item)
            return [path for path in paths if not is_temporary(path)]
        return []


class BucketScanner(Scanner):
    def scan(self) -> dict[str, Stamp]:
        self._tree = ListedBucket.around(self.item)
        sources = map(self._tree.source, self._search(self._tree))
        return {source.name: (source.size, source.modified_ns) for source in sources}

    def source(self, name: str, stamp: Stamp) -> Source:
        return self._tree.source(name)


class FolderScanner(Scanner):
    """Applies the rules again only when a folder has changed. Otherwise a file costs one stat.

    With 30,000 files, a scan then takes 0.11 s of CPU time, where `list_inputs` takes 1.2 s.
    """

    def __init__(self, item: str, out: str, format: str | None = None) -> None:
        super().__init__(item, out, format)
        self._paths: dict[str, str] = {}
        self._disk = _RecordedDisk()
        self._trusted_until = 0.0

    def scan(self) -> dict[str, Stamp]:
        if time.monotonic() > self._trusted_until or self._disk.has_changed():
            self._list()
        self.troubles = list(self._disk.refusals)
        stamps, stat = {}, os.stat
        for name, path in self._paths.items():
            try:
                stamps[name] = stamp_of(stat(path))
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                self.troubles.append(error)
        return stamps

    def source(self, name: str, stamp: Stamp) -> Source:
        return Source(name, self._paths[name], stamp[0], stamp[1], identity=stamp[2:])

    def stamp(self, name: str, last: Stamp) -> Stamp | None:
        try:
            return stamp_of(os.stat(self._paths[name]))
        except OSError:
            return None

    def _rotated(self, disk: Disk) -> list[str]:
        """Find what the logs that a path or a glob names were rotated to, with their last lines."""
        item = os.path.expanduser(self.item)
        if item.endswith(("*", "/")) or disk.is_folder(item):
            return []
        pattern = glob.escape(item) if disk.exists(item) else item
        with contextlib.suppress(TokenloomError):
            paths = Search(disk, self._out, {}, format=self._format).expand(pattern + "*")
            logs = {
                path: os.path.basename(unrotated(path)) for path in paths if path != unrotated(path)
            }
            return [
                path for path, log in logs.items() if fnmatchcase(log, os.path.basename(pattern))
            ]
        return []

    def _list(self) -> None:
        disk = _RecordedDisk()
        rotated = [path for path in self._rotated(disk) if not is_temporary(path)]
        try:
            paths = self._search(disk)
        except TokenloomError:
            if not rotated:
                raise
            paths = []  # the log is rotated, and its writer has yet to make the next
        if paths == [os.path.expanduser(self.item)] and not os.path.isfile(paths[0]):
            raise TokenloomError(
                f"{self.item} is a pipe or a device, which cannot be read twice.",
                advice="Append its output to a file, and watch that.",
            )
        # A file comes once, under its own name rather than that of a link such as latest.jsonl.
        unique: dict[str, str] = {}
        for path in sorted(paths + rotated, key=disk.is_link):
            unique.setdefault(disk.real_file(path), path)
        self._paths = {}
        for path in unique.values():
            full = path if path.startswith("/") and "/." not in path else os.path.abspath(path)
            self._paths[full if full.isascii() and "//" not in full else printable(full)] = full
        self._disk = disk
        self._trusted_until = time.monotonic() + _TRUST_SECONDS * disk.is_reliable


class _RecordedDisk(Disk):
    """Reads each folder once, and can tell later whether any of them has changed since."""

    def __init__(self) -> None:
        self.refusals: list[OSError] = []
        self._recent = False
        self._changed: dict[str, int | None] = {}
        self._entries: dict[str, os.DirEntry[str]] = {}
        self._globs: dict[str, list[str]] = {}
        self._parents: dict[str, list[str]] = {}
        self._real: dict[str, str] = {}

    @property
    def is_reliable(self) -> bool:
        """Whether `has_changed` would notice every change."""
        return bool(self._changed or self._globs) and not (self._recent or self.refusals)

    def has_changed(self) -> bool:
        return any(_changed_at(folder) != at for folder, at in self._changed.items()) or any(
            glob.glob(pattern, recursive=True) != found for pattern, found in self._globs.items()
        )

    def names(self, folder: str) -> list[str]:
        at = self._changed[folder] = _changed_at(folder)
        self._recent |= abs(time.time_ns() - (at or 0)) < _COARSEST_CLOCK_NS
        entries = []
        try:
            entries = list(os.scandir(folder))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            self.refusals.append(error)
        self._entries.update((entry.path, entry) for entry in entries)
        return sorted(entry.name for entry in entries)

    def glob(self, pattern: str) -> list[str]:
        self._globs[pattern] = glob.glob(pattern, recursive=True)
        return sorted(self._globs[pattern])

    def is_folder(self, path: str) -> bool:  # type: ignore[override]
        entry = self._entries.get(path)
        return entry.is_dir() if entry and not entry.is_symlink() else os.path.isdir(path)

    def is_file(self, path: str) -> bool:  # type: ignore[override]
        entry = self._entries.get(path)
        return entry.is_file() if entry and not entry.is_symlink() else os.path.isfile(path)

    def is_link(self, path: str) -> bool:
        entry = self._entries.get(path)
        return entry.is_symlink() if entry else os.path.islink(path)

    def parents(self, path: str) -> list[str]:
        folder, _, name = path.rpartition("/")
        if not folder or name in ("", ".", ".."):
            return super().parents(path)
        if folder not in self._parents:
            self._parents[folder] = super().parents(path)
        return self._parents[folder]

    def real_file(self, path: str) -> str:
        if self.is_link(path):
            return os.path.realpath(path)
        folder, slash, name = path.rpartition("/")
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder or slash or ".")
        return f"{self._real[folder]}/{name}"


def _changed_at(folder: str) -> int | None:
    try:
        return os.stat(folder).st_ctime_ns
    except OSError:
        return None
