"""What is new in the inputs since the last commit, by the digests that earlier commits stored.

Rotation may leave a log's lines in two files for a while: in the log and its copy until the log is
truncated, or in that copy and its archive. They are then read from the original alone.

A local file is not opened while its size, time, inode and ctime are what they were. So another file
of the same size and time is noticed. After a `chmod` or a `touch`, a file is hashed on each run
until `prepare` next commits; on a mount whose inode numbers change, it is hashed after every mount.

If a log's writer does not append, the truncated log begins with zero bytes, which are skipped.
"""

import glob
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, starmap

from xxhash import xxh3_64_hexdigest, xxh3_128

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline import formats
from tokenloom.pipeline.dataset.schema import Position
from tokenloom.pipeline.formats import compression
from tokenloom.pipeline.formats.source import Part, Source
from tokenloom.pipeline.inputs.digests import (
    FIRST_LINE_BYTES,
    Displaced,
    Pinned,
    begins_with,
    content_of,
    digest_of,
    first_line_key,
    start_of,
)
from tokenloom.pipeline.inputs.listing import Generator, Listing, file_source
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage.base import SourceChanged

Positions = Mapping[str, Position]

_MOST_TRIED = 8  # earlier files with the same first line, such as a table's header


def unread_files(
    files: Sequence[Source], known: Positions, settings: PrepareSettings
) -> list[Part]:
    """Return new and changed files whole, and the new lines of files that have only grown."""
    by_name = {source.name: source for source in files}
    changes = Changes(known, by_name, by_name.get, settings)
    parts = list(filter(None, map(changes.unread, files)))
    return parts and [*parts, *chain.from_iterable(map(changes.displaced, parts)), *changes.touched]


class Changes:
    """Compares the `files` of one commit with the positions that earlier commits stored.

    A file is known by its name, or by its content once the earlier name no longer holds that.
    `listed` finds any file of the input by its name. Without it, no file counts as renamed.
    """

    def __init__(
        self,
        known: Positions,
        files: Mapping[str, Source],
        listed: Callable[[str], Source | None] | None,
        settings: PrepareSettings,
    ) -> None:
        self._known, self._files, self._listed, self._settings = known, files, listed, settings
        self._replaced: set[str] = set()
        self._vacated_by_key: dict[str, list[tuple[str, Position]]] = {}
        self._rotated_by_folder: dict[str, dict[str, list[str]]] = {}
        self.touched: list[Part] = []  # new stamps of unchanged files, to spare hashing them again

    def unread(self, source: Source) -> Part | None:
        """Return the part of the file that no commit has read, if there is one."""
        own = self._known.get(source.name)
        if own and is_untouched(source, own):
            return None
        if own and own.size and _holds(source, own):
            if source.identity and source.size == own.size:
                self.touched.append(_stored(source.name, replace(own, modified_ns=source.stamp_ns)))
                return None
            if not _originals(source):
                return self._after(source, own)
        elif own and own.size:
            self._replaced.add(source.name)
            own = None
        elif own and not source.size:
            return None
        if self._is_read_from_original(source):
            return None
        # Under a rotated name, the log before this one may have been the start of this one.
        if earlier := [at for at in (own, self._renamed(source)) if at and at.size]:
            return self._after(source, max(earlier, key=lambda at: at.size))
        if lines := self._lines_before_compression(source):
            return Part(source, lines_before=lines)
        if source.name in self._replaced and not isinstance(source, Pinned):
            self._warn_of_repeats(source)  # but not in a stream, where logs are rotated
        elif self._may_have_been_read_as_its_log(source):
            warn(
                f"skipped {source.name}: its lines may have been read before the log was rotated, "
                "and --dedup off would add them again. To have it read, touch it."
            )
            return None
        return Part(source)

    def _may_have_been_read_as_its_log(self, source: Source) -> bool:
        """Release 0.1.0's `prepare` skipped rotations, and kept no record of a replaced log."""
        if (
            self._settings.dedup != "off"
            or isinstance(source, Pinned)
            or source.name in self._known
        ):
            return False
        log = self._known.get(formats.unrotated(source.name))
        return log is not None and source.size > 0 and source.modified_ns < log.modified_ns

    def displaced(self, part: Part) -> list[Part]:
        """Return parts that save the positions of content which may turn up under another name.

        Those are the position which this part's commit overwrites, and that of each copy of the log
        whose end the part passes. A digest of the longer log could not recognise such a copy.
        """
        source, own = part.source, self._known.get(part.source.name)
        saved = [own] if own and source.name in self._replaced else []
        start = own.size if own and not saved else 0
        for path in self._rotated(source):
            with suppress(OSError, TokenloomError):
                copy = file_source(path)
                if start <= copy.size < source.size and (same := _copied(copy, source.path)):
                    saved.append(Position(*same, copy.modified_ns, content_of(copy)))
        named = {f"{source.name}@{xxh3_64_hexdigest(at.digest.encode())}": at for at in saved}
        return list(starmap(_stored, named.items()))

    def _rotated(self, log: Source) -> list[str]:
        """List a log's uncompressed rotations anew, since one may be younger than the listing."""
        if not log.identity:
            return []
        folder = os.path.dirname(log.path)
        if folder not in self._rotated_by_folder:
            found = self._rotated_by_folder[folder] = {}
            for path in sorted(glob.glob(os.path.join(glob.escape(folder), "*[0-9]"))):
                found.setdefault(formats.unrotated(path), []).append(path)
        return self._rotated_by_folder[folder].get(log.path, [])

    def _is_read_from_original(self, source: Source) -> bool:
        """Return whether this is a copy of a log, or of its start, that is read in its place."""
        for name in _originals(source):
            original = self._files.get(name) or (self._listed(name) if self._listed else None)
            if not original or original.validation != source.validation:
                continue
            if same := _copied(source, original.path):
                left = None if name in self._files else self.unread(original)
                if same[0] > (left.start if left else original.size) and isinstance(source, Pinned):
                    raise SourceChanged(f"{source.name} is a copy of {name}, which is read first.")
                return True
        return False

    def _after(self, source: Source, position: Position) -> Part | None:
        """Return what follows `position`, in a file that begins with all that was read then."""
        if source.size <= position.size:
            return None
        if not position.lines:  # it was rejected whole
            return Part(source)
        with source.open() as file:
            file.seek(position.size - 1)
            seam = file.read(3)
        line_end = next((end for end in (b"\n", b"\r\n") if seam[1:].startswith(end)), b"")
        at_line_end = seam[:1] == b"\n" or bool(line_end)
        if at_line_end and formats.can_continue(source, self._settings):
            start = position.size + (0 if seam[:1] == b"\n" else len(line_end))
            return Part(source, start, lines_before=position.lines) if start < source.size else None
        if formats.grows_by_line(source, self._settings):
            # If the file grew in the middle of a line, that line is read again in full.
            is_plain = compression.compression_of(source) is None and b"\0" not in seam
            lines = position.lines - (is_plain and not at_line_end and seam[:1] != b"\r")
            return Part(source, lines_before=lines)
        self._warn_of_repeats(source)
        return Part(source)

    def _renamed(self, source: Source) -> Position | None:
        """Return the position that this file had under an earlier name."""
        if not source.size or not (self._any_vacated or _originals(source)):
            return None
        if source.stored:  # objects are not rotated, and their checksums spare a download
            same = self._by_checksum.get((source.size, source.stored.checksum), [])
            return next((at for name, at in same if self._has_left(name, at)), None)
        alike = self._alike(source, start_of(source))
        sizes = source.size, _length(source)
        tried = [(name, at) for name, at in alike if at.size in sizes]
        tried += [(name, at) for name, at in alike if at.size < sizes[1]][-_MOST_TRIED:]
        digest = digest_of(source) if len(tried) > 2 * _MOST_TRIED else None
        for name, position in sorted(tried, key=lambda named: -named[1].size):
            if digest and position.size == source.size:  # many of one size: hash the file once
                found = position.digest.startswith(digest)
            else:
                found = _holds(source, position)
            if found and (name in _originals(source) or self._has_left(name, position)):
                return position
        return None

    def _lines_before_compression(self, source: Source) -> int:
        """Return how many lines of this archive were read before it was compressed."""
        is_compressed = source.path.lower().endswith(compression.SUFFIXES)
        if not is_compressed or source.stored or not (self._any_vacated or _originals(source)):
            return 0
        blocks = compression.read_blocks(source)
        block, digest, hashed, lines = next(blocks, b""), xxh3_128(), 0, 0
        alike = self._alike(source, block[:FIRST_LINE_BYTES])
        for name, position in sorted(alike, key=lambda named: named[1].size):
            while block and (count := min(position.size - hashed, len(block))):
                digest.update(block[:count])
                block, hashed = block[count:] or next(blocks, b""), hashed + count
            if not position.digest.startswith(digest.hexdigest()):
                continue
            if name in _originals(source) or self._has_left(name, position):
                if not block:  # it has gained nothing. A file that is one document counts no lines
                    return max(position.lines, 1)
                lines = position.lines
        return lines if lines and formats.grows_by_line(source, self._settings) else 0

    def _alike(self, source: Source, start: bytes) -> list[tuple[str, Position]]:
        """Return the positions that a file with this start may go on from, the likeliest last."""
        key, log = first_line_key(start), formats.unrotated(source.name)
        alike = dict(self._vacated(key))
        for name in _originals(source):  # the listing may not show yet that it was truncated
            if (position := self._known.get(name)) and position.digest.endswith(key):
                alike[name] = position
        return sorted(alike.items(), key=lambda named: named[0].startswith(log))

    def _vacated(self, key: str) -> list[tuple[str, Position]]:
        """Return positions with this first line whose file is gone or changed, oldest first."""
        if key not in self._vacated_by_key:
            alike = [(name, self._known[name]) for name in self._names_by_key.get(key, ())]
            vacated = [named for named in alike if self._is_vacated(*named)]
            self._vacated_by_key[key] = sorted(vacated, key=lambda named: named[1].modified_ns)
        return self._vacated_by_key[key]

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        """Keep this cheap: every flush of a stream builds it for all files ever read."""
        names = defaultdict(list)
        for name, position in self._known.items():
            names[position.digest.partition(" ")[2]].append(name)
        return names

    @cached_property
    def _any_vacated(self) -> bool:
        return any(starmap(self._is_vacated, self._known.items()))

    def _is_vacated(self, name: str, position: Position) -> bool:
        if self._listed is None or not position.size:
            return False
        now = self._listed(name)
        return not (now and is_untouched(now, position))

    @cached_property
    def _by_checksum(self) -> dict[tuple[int, str], list[tuple[str, Position]]]:
        found: dict[tuple[int, str], list[tuple[str, Position]]] = {}
        for name, position in chain.from_iterable(map(self._vacated, self._names_by_key)):
            checksum = position.digest.partition(" ")[0].rpartition(",")[2]
            found.setdefault((position.size, checksum), []).append((name, position))
        return found

    def _has_left(self, name: str, position: Position) -> bool:
        """Return whether the content at `position` is no longer to be found under `name`."""
        now = self._listed(name) if self._listed else None
        try:
            return now is None or not _holds(now, position)
        except FileNotFoundError:
            return True

    def _warn_of_repeats(self, source: Source) -> None:
        if self._settings.dedup == "off":
            warn(
                f"{source.name} has changed and is read again in full. With --dedup off, the "
                "documents that it already had are added a second time."
            )


def unread_generators(listing: Listing, known: Positions, out: str) -> list[Generator]:
    """Return the generators that have not run yet.

    A generator runs once per dataset. It is known by its code and name, and not by its folder.
    """
    read: dict[str, set[str]] = {}
    for name, position in known.items():
        if position.size == position.modified_ns == 0:  # not a file
            read.setdefault(name.rpartition("/")[2], set()).add(position.digest)
    unread = []
    for generator in listing.generators:
        name = generator.source.name
        digests = {known[name].digest} if name in known else read.get(name.rpartition("/")[2])
        if digests is None:
            unread.append(generator)
        elif generator.source.digest not in digests:
            raise TokenloomError(
                f"the code of {generator.source.name} has changed since {out} was made from it.",
                advice="Undo that change to go on. Or use --overwrite to start afresh, or another "
                "--out.",
                option="overwrite",
            )
    return unread


def is_untouched(source: Source, position: Position) -> bool:
    """Return whether a file needs no reading. Release 0.1.0 stored its plain time."""
    is_as_long = source.size == position.size
    return is_as_long and position.modified_ns in (source.stamp_ns, source.modified_ns)


def _stored(name: str, position: Position) -> Part:
    """Return a part that has no documents, and that stores this position."""
    source = Displaced(name, "", position.size, position.modified_ns, content=position.digest)
    return Part(source, position.size, lines_before=position.lines)


def _originals(source: Source) -> list[str]:
    """Return the names of the files that a rotated log may have been made from."""
    if source.stored or (log := formats.unrotated(source.name)) == source.name:
        return []
    stem, suffix = os.path.splitext(source.name)
    return [stem, log] if suffix in compression.SUFFIXES else [log]


def _copied(copy: Source, path: str) -> tuple[int, int] | None:
    """Return the size and the lines of a copy, if it has a line and `path` begins with it all."""
    size = newlines = 0
    with suppress(FileNotFoundError), open(path, "rb") as original:
        for block in compression.read_blocks(copy):
            if original.read(len(block)) != block:
                return None
            size, newlines = size + len(block), newlines + block.count(b"\n")
        if newlines:
            return size, newlines + (not block.endswith(b"\n"))
    return None


def _holds(source: Source, position: Position) -> bool:
    """Return whether the file begins with all that was read at `position`."""
    digest = position.digest.partition(" ")[0]
    return _length(source) >= position.size and begins_with(source, position.size, [digest])


def _length(source: Source) -> int:
    """Return a file's whole size. One that was pinned halfway through its copying has grown."""
    return os.path.getsize(source.path) if isinstance(source, Pinned) else source.size
