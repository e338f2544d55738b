"""What a reader is given: a source, a part of it, and notes to fill in."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO, ClassVar

from xxhash import xxh3_64_intdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.storage.base import scheme
from tokenloom.pipeline.storage.bucket import ObjectInfo
from tokenloom.pipeline.storage.objects import open_object

_LFS_POINTER = re.compile(
    rb"version https://git-lfs\S+\s+(?:ext-.*\n)*oid sha256:\w+\s+size \d+\s*"
)


class Damaged(TokenloomError):
    """A file's bytes are not those that its format calls for."""


class CutShort(Damaged):
    """A file ends too early or is damaged, possibly because its writer has not finished."""


@dataclass(frozen=True)
class Source:
    """A file, as it was when it was listed. What is appended later is left for the next job."""

    # A subclass that no format reads, such as a batch of messages, sets this and has `batches`.
    is_file: ClassVar[bool] = True

    name: str  # as messages, the index and rejects show it
    path: str  # a local path or a URL
    size: int
    modified_ns: int
    validation: bool = False
    digest: str | None = None  # of a generator's code; a file is hashed while it is read
    fault: str | None = None  # why `stream` gave up on it: it is then one reject, and is not read
    stored: ObjectInfo | None = None  # which version of an object was listed
    identity: tuple[int, ...] = ()  # a local file's inode and ctime, which no copy of it keeps
    is_ours: bool = False  # we wrote it as JSON Lines, so --format and --encoding do not apply

    @property
    def stamp_ns(self) -> int:
        """The time that a dataset stores, to tell later without reading that the file is the same.

        `cp -p`, tar and rsync can give another file the same time. So, as for an object, the digits
        below a millisecond are a hash of what tells the two apart.
        """
        if not self.identity:
            return self.modified_ns
        fine = xxh3_64_intdigest(repr((self.modified_ns, *self.identity)).encode())
        return self.modified_ns // 1_000_000 * 1_000_000 + fine % 1_000_000

    def open(self, until: int = 0) -> BinaryIO:
        """Open the file. An object that differs from its listed version raises `SourceChanged`.

        A caller that will read straight on as far as `until` says so, to cause fewer requests.
        """
        if scheme(self.path):
            return open_object(self.path, self.stored, until)
        return open(self.path, "rb")

    def refuse_pointer(self, head: bytes) -> None:
        """Refuse the stub that a clone has in place of a large file, given the first bytes."""
        if _LFS_POINTER.fullmatch(head):
            raise Damaged(
                f"{self.name} is a Git LFS pointer, not the data.",
                advice="Install Git LFS, and run `git lfs pull` in its repository.",
            )

    def batches(self, settings: ReadSettings, notes: "Notes") -> Iterator[DocumentBatch]:
        """Yield the documents of a source that is not a file. By default it has none."""
        return iter(())

    @property
    def is_transient(self) -> bool:
        """Whether it is deleted once committed, so that a reject has to quote its text."""
        return False

    @property
    def is_generator(self) -> bool:
        return self.digest is not None


@dataclass(frozen=True)
class Part:
    """The records of a source that begin in `start:stop`, counted in bytes or in row groups."""

    source: Source
    start: int = 0
    stop: int | None = None  # None means the end of the source
    lines_before: int = 0  # how many lines earlier commits have read


@dataclass
class Notes:
    """What a reader learns about its part besides the documents."""

    lines: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    # The rest is for `init`.
    running_heads: int = 0
    refusal: TokenloomError | None = None  # for the text's field, in a workbook or an archive
    members: int = 0  # of an archive, that were read
    unknown_members: Counter[str] = field(default_factory=Counter)  # by suffix

    def absorb(self, member: "Notes") -> None:
        """Take over what was learned about an archive's member. Its lines are its own."""
        self.repairs += member.repairs
        self.running_heads += member.running_heads
        self.members += member.members
        self.unknown_members += member.unknown_members
        self.refusal = self.refusal or member.refusal
