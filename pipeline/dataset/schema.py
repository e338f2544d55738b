"""The records that manifest.json and the commits hold.

These files have no checksum, so their fields are compared with one another as they are read.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Self

import orjson

from tokenloom.pipeline.settings import PrepareSettings, ReadSettings, with_format
from tokenloom.pipeline.text.tokenizer import Tokenizer

FORMAT = 1  # of a commit that adds text
REVISION_FORMAT = 2  # of a commit that revises earlier ones
MANIFEST_FORMAT = 3  # the newest; see `manifest_format`
SPLITS = ("train", "val")
MESSAGES = "messages:"  # this begins the name of an input that is a batch of messages
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
NGRAM = "ngram.json"  # the texts that the augmenter `ngram` learns from

_KEY = re.compile("[0-9a-f]{16}")


def commit_name(number: int) -> str:
    return f"commits/{number}.json"


def json_file(record: object) -> bytes:
    """Spell a manifest or a commit as it is stored."""
    return orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def ngram_file(sample: list[bytes]) -> bytes:
    texts = [text.decode(errors="ignore") for text in sample]  # one may have been cut
    return orjson.dumps({"format": 1, "texts": texts})


def manifest_format(tokenizer: Tokenizer, ngram_checksum: str | None) -> int:
    """Return the oldest format that can describe a dataset, so that older releases may read it."""
    if tokenizer.chat or tokenizer.first_id != tokenizer.end_of_text_id:
        return 3
    return 2 if ngram_checksum else 1


@dataclass(frozen=True)
class Manifest:
    """The settings and the tokenizer of a dataset, which only a revision changes."""

    settings: dict[str, Any]
    seq_len: int
    token_dtype: str  # "uint16" or "uint32"
    vocab_size: int
    end_of_text_id: int
    tokenizer_sha256: str
    # A document is for validation if its content hash sorts below these 16 hexadecimal digits.
    val_threshold: str
    format: int = 1
    ngram_checksum: str | None = None  # XXH3-128 of ngram.json
    first_id: int | None = None  # the token before each document, if that is not end-of-text

    @property
    def is_chat(self) -> bool:
        return bool(self.settings.get("chat"))

    def read_settings(self) -> ReadSettings:
        """Return the settings with which the dataset's inputs were read."""
        stored = with_format(self.settings)
        return ReadSettings(**{n: stored[n] for n in ReadSettings.names() if n in stored})

    def to_json(self) -> dict[str, Any]:
        """Leave out what format 1 lacks, unless the dataset needs it."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Raises ValueError or TypeError if the fields cannot be what was written."""
        manifest = cls(**fields)
        PrepareSettings.check_stored(manifest.settings)
        if manifest.settings.get("seq_len", manifest.seq_len) != manifest.seq_len:
            raise ValueError("it gives two values for seq_len")
        if manifest.token_dtype not in ("uint16", "uint32"):
            raise ValueError(f"there is no token_dtype {manifest.token_dtype!r}")
        if manifest.format < 3 and (manifest.format == 1) != (manifest.ngram_checksum is None):
            raise ValueError("format 1 has no ngram_checksum, and format 2 always has one")
        if manifest.format < 3 and (manifest.is_chat or manifest.first_id is not None):
            raise ValueError("only format 3 has conversations or a first_id")
        _check_keys(manifest.val_threshold)
        return manifest


@dataclass(frozen=True)
class Shard:
    """One TFRecord file of rows."""

    path: str  # relative to the dataset
    index: str  # the index of its documents
    split: str
    rows: int
    tokens: int  # without padding
    documents: int  # originals and augmented copies
    text_bytes: int  # UTF-8 bytes of those documents
    size: int  # of the file
    checksum: str  # XXH3-128 of the file
    # The first 16 hexadecimal digits of its documents' lowest and highest content hash.
    lowest_hash: str = "0" * 16
    highest_hash: str = "f" * 16


@dataclass(frozen=True)
class BandRun:
    """A sorted file of MinHash band keys, and its first and last key in hexadecimal."""

    path: str
    lowest_key: str
    highest_key: str


@dataclass(frozen=True)
class Position:
    """How far an input has been read, and how to tell whether it has changed since."""

    size: int
    lines: int
    modified_ns: int
    digest: str


@dataclass(frozen=True)
class Commit:
    """What one job added to a dataset."""

    number: int
    shards: list[Shard]
    blocks: str  # the index of those shards' blocks
    rejects: list[str]
    inputs: dict[str, Position]
    documents_read: int
    documents_kept: int
    dropped: dict[str, int]  # by reason; read = kept + dropped
    repairs: dict[str, int]  # changes made to the text, by kind
    copies: dict[str, int]  # augmented copies: kept, and dropped by reason
    bands: list[BandRun] = field(default_factory=list)  # with --dedup near
    format: int = FORMAT

    @classmethod
    def empty(cls, number: int, blocks: str) -> Self:
        return cls(number, [], blocks, [], {}, 0, 0, {}, {}, {})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        shards = [Shard(**shard) for shard in fields["shards"]]
        pairs = dict(fields["inputs"]).items()  # Arrow gives a map as a list
        inputs = {name: Position(**position) for name, position in pairs}
        bands = [BandRun(**run) for run in fields["bands"]]
        counts = {name: dict(fields[name]) for name in ("dropped", "repairs", "copies")}
        return cls(**{**fields, **counts, "shards": shards, "inputs": inputs, "bands": bands})

    def check(self) -> None:
        """Raise ValueError if the fields contradict one another."""
        if self.documents_read != self.documents_kept + sum(self.dropped.values()):
            raise ValueError("the documents kept and dropped do not add up to those read")
        for shard in self.shards:
            if shard.split not in SPLITS or not shard.path.startswith(f"{shard.split}/"):
                raise ValueError(f"{shard.path} is not in the split {shard.split!r}")
            _check_keys(shard.lowest_hash, shard.highest_hash)
        for run in self.bands:
            _check_keys(run.lowest_key, run.highest_key)


def _check_keys(*keys: str) -> None:
    for key in keys:
        if not _KEY.fullmatch(key):
            raise ValueError(f"{key!r} is not 16 hexadecimal digits")
