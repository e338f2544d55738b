"""Messages from a broker or from POST requests, each committed exactly once.

They are written as they came to a raw batch in incoming/, and deleted there once committed.
delivered/ has hashes of the messages that were committed last, so that one which is delivered again
is left out.

A message is known by its id, its data and its time of publication together, since ids repeat in
another topic and in a restarted emulator.
"""

import contextlib
import json
import re
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_hexdigest

from tokenloom.base.errors import TokenloomError, check_format
from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import BATCH_BYTES, MALFORMED, DocumentBatch
from tokenloom.pipeline.dataset.index import Keys
from tokenloom.pipeline.dataset.schema import MESSAGES
from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.source import Notes, Part, Source
from tokenloom.pipeline.inputs.changes import Positions
from tokenloom.pipeline.inputs.listing import file_source
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.storage.base import WORK, Storage
from tokenloom.pipeline.streaming.flush import Flushed, flush
from tokenloom.pipeline.streaming.sources import offsets

FORMAT = 2  # of a raw batch, and of a file of ids; format 1 knows a message by its id alone
_INCOMING, _SUFFIX = "incoming", ".messages"
_SCHEMA = pa.schema(
    [("id", pa.string()), ("data", pa.large_binary()), ("published", pa.int64())],
    {"format": str(FORMAT)},
)

_DELIVERED = "delivered"
_IDS_FILE = re.compile(rf"{_DELIVERED}/(?P<commit>\d+)-(?P<batch>[0-9a-f]+)-(?P<kind>new|all)\.ids")
_MOST_FILES = 32
# These ids take 16 MB. A message comes again within minutes, or as soon as its reader is back.
REMEMBERED = 2_000_000
_LAST_BITS = (1 << 20) - 1


class Message(NamedTuple):
    """All three fields are the same whenever a message is delivered, and together they name it.

    An id alone does not: another topic has the same ids, and a broker may begin to count anew.
    """

    id: str
    data: bytes
    published: int = 0  # in milliseconds since 1970, or 0 if that is not known


def flush_batches(
    writer: Writer,
    sources: Sequence[Source],
    listed: Callable[[str], Source | None] | None = None,
    may_go_on: Callable[[Source], bool] = lambda source: False,
) -> Flushed:
    """Flush raw batches together with any files, and delete the batches once they are committed."""
    storage, scratch = writer.storage, set[str]()
    batches = sorted({s for s in sources if isinstance(s, RawBatch)}, key=lambda s: s.name)

    def undelivered(known: Positions) -> Iterator[Part]:
        """Write the messages that no commit has yet into scratch files, and yield their parts."""
        if not batches:
            return
        delivered = Delivered(storage, known, head.version + 1 if (head := writer.head) else 1)
        reached: dict[str, int] = {}
        for group in _regrouped(batches):
            old = delivered.among(group)
            if fresh := [message for message, seen in zip(group, old, strict=True) if not seen]:
                data = _encode(fresh)
                digest = xxh3_64_hexdigest(data)
                scratch.add(name := f"{WORK}/{digest}{_SUFFIX}")
                storage.write(name, data)
                delivered.add(digest, fresh)
                offsets.advance(reached, (message.id for message in fresh))
                yield Part(RawBatch(source_name(digest), storage.path(name), len(data), 0))
        yield from offsets.parts_of(reached)

    try:
        files = [source for source in sources if not isinstance(source, RawBatch)]
        flushed = flush(writer, files, listed, may_go_on, undelivered)
    finally:
        with contextlib.suppress(OSError, TokenloomError):
            storage.each(storage.delete, scratch)
    storage.each(storage.delete, [batch.name for batch in batches])
    return flushed


def _regrouped(batches: Sequence[Source]) -> Iterator[list[Message]]:
    """Yield the batches' messages, each once, in groups that make tasks of an even size."""
    group: list[Message] = []
    seen, size = set[int](), 0
    for batch in batches:
        try:
            messages = messages_of(batch)
        except FileNotFoundError:  # an earlier flush has committed it
            continue
        by_hash = dict(zip(map(hash, messages), messages, strict=True))
        group += [message for key, message in by_hash.items() if key not in seen]
        seen.update(by_hash)
        if (size := size + batch.size) > formats.PART_BYTES // 2:
            yield group
            group, size = [], 0
    yield group


@dataclass(frozen=True)
class RawBatch(Source):
    """A Parquet file of messages. In incoming/, its name is relative to the dataset."""

    is_file = False

    def batches(self, settings: ReadSettings, notes: Notes) -> Iterator[DocumentBatch]:
        """Read a JSON object as a record, and other messages as text unless fields were named."""
        fields, batch, size = Fields(settings), DocumentBatch(), 0
        needs_record = settings.text_field or not fields.plain
        for line, message in enumerate(messages_of(self), 1):
            texts, drops = len(batch.texts), len(batch.drops)
            try:
                text = message.data.decode("utf-8-sig")
            except UnicodeDecodeError:
                batch.drop(line, MALFORMED, "the message is not valid UTF-8")
            else:
                if (record := _record(text)) is not None:
                    fields.add(batch, record, line)
                elif needs_record and text.strip():
                    batch.drop(line, MALFORMED, "the message is not a JSON object")
                elif text.lstrip().startswith('{"'):
                    batch.drop(line, MALFORMED, "the message begins as JSON, but is not valid JSON")
                else:
                    batch.add(text, line)
            if len(batch.texts) > texts and not settings.id_field:
                batch.ids[-1] = message.id
            if len(batch.drops) > drops:  # rejects/ will hold the only copy
                content = message.data.decode(errors="backslashreplace")
                detail = f"{batch.drops[-1].detail}\nmessage {message.id}: {content}"
                batch.drops[-1] = batch.drops[-1]._replace(detail=detail)
            notes.lines = line
            if (size := size + len(message.data)) > BATCH_BYTES:
                yield batch
                batch, size = DocumentBatch(), 0
        yield batch

    @property
    def is_transient(self) -> bool:
        return True


def write_batch(storage: Storage, messages: Sequence[Message]) -> Source:
    """Write a raw batch that outlasts a power cut. The order of the messages does not matter."""
    data = _encode(messages)
    name = f"{_INCOMING}/{xxh3_128_hexdigest(data)}{_SUFFIX}"
    storage.create({name: data})
    return RawBatch(name, storage.path(name), len(data), 0)


def drop_from_batch(storage: Storage, name: str, numbers: Container[int]) -> None:
    """Take messages out of a waiting batch, by their places from 1. It keeps its name."""
    with contextlib.suppress(FileNotFoundError):  # it has just been committed
        held = messages_of(RawBatch(name, storage.path(name), storage.size(name), 0))
        storage.write(name, _encode([one for at, one in enumerate(held, 1) if at not in numbers]))


def waiting_batches(storage: Storage) -> list[Source]:
    names = [name for name in storage.names(_INCOMING) if name.endswith(_SUFFIX)]
    return [RawBatch(n, storage.path(n), size, 0) for n, size in storage.sizes(names).items()]


def _encode(messages: Sequence[Message]) -> bytes:
    unique = sorted(dict.fromkeys(messages))
    table = pa.table([list(map(itemgetter(at), unique)) for at in range(len(_SCHEMA))], _SCHEMA)
    sink = pa.BufferOutputStream()
    # It is not compressed, so that a batch's size says how much work it is.
    pq.write_table(
        table,
        sink,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return sink.getvalue().to_pybytes()


def messages_of(batch: Source) -> list[Message]:
    with batch.open(until=batch.size) as file:
        data = file.read()
    try:
        parquet = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        check_format(batch.path, int(parquet.schema_arrow.metadata[b"format"]), FORMAT)
        return list(map(Message, *parquet.read(use_threads=False).to_pydict().values()))
    except (pa.ArrowException, OSError) as error:
        raise TokenloomError(
            f"{batch.path} is damaged: {error}",
            advice="Move it away to go on without its messages.",
        ) from None


def _record(text: str) -> dict[str, object] | None:
    if not text.lstrip().startswith("{"):
        return None
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        try:
            return json.loads(text, strict=False)  # it allows NaN, lone surrogates and raw tabs
        except (ValueError, RecursionError):
            return None


def _keys_of(messages: Sequence[Message]) -> tuple[Keys, Keys, Keys]:
    """Hash each message three times: its id, that with its data, and those with its time."""
    ids = [xxh3_64_intdigest(message.id.encode()) for message in messages]
    contents = np.array(list(map(xxh3_64_intdigest, (m.data for m in messages), ids)), "<u8")
    times = np.array([message.published for message in messages], "<i8")
    return np.array(ids, "<u8"), contents, contents + times.view("<u8")


def source_name(batch: str) -> str:
    """Return what the commit log, the index and rejects call a batch of messages."""
    return MESSAGES + batch


class Delivered:
    """The hashes of the messages that were committed last, in files of ids.

    A file of ids is written before its commit, and counts only once the commit log names the batch
    that the file is named after. So the commit's one write adds both the ids and the documents.
    """

    def __init__(self, storage: Storage, known: Container[str], number: int) -> None:
        """Find the files that count, given the inputs that are `known` before commit `number`."""
        self._storage, self._number = storage, number
        self._names: list[str] = []
        self._merged = False
        stale: list[str] = []
        matches = filter(None, map(_IDS_FILE.fullmatch, storage.names(_DELIVERED)))
        for match in sorted(matches, key=lambda m: (int(m["commit"]), m["kind"] == "new")):
            if source_name(match["batch"]) not in known:
                if int(match["commit"]) != number:  # or else its commit may be under way
                    stale.append(match[0])
            elif match["kind"] == "all":
                stale, self._names = stale + self._names, [match[0]]
            else:
                self._names.append(match[0])
        storage.each(storage.delete, stale)

    def among(self, messages: Sequence[Message]) -> NDArray[np.bool_]:
        """Return, for each message, whether it has been committed."""
        by_id, by_content, whole = _keys_of(messages)
        times = np.array([message.published for message in messages], np.int64)
        # A raw batch of format 1 has no times, and its messages may come again with theirs.
        found = (times != 0) & np.isin(by_content, whole[times == 0])
        wanted, where = np.unique(np.concatenate([by_id, by_content, whole]), return_inverse=True)
        is_stored, ids_until = np.zeros(len(wanted), bool), 0
        # Looking up a hash's last bits first rules out nearly all, ten times as fast as a search.
        is_possible = np.zeros(_LAST_BITS + 1, bool)
        is_possible[wanted.view("<i8") & _LAST_BITS] = True
        for name in self._names if messages else ():
            old, until = _load(self._storage, name)
            old = old[is_possible[old.view("<i8") & _LAST_BITS]]
            places = np.minimum(np.searchsorted(wanted, old), len(wanted) - 1)
            is_stored[places[wanted[places] == old]] = True
            ids_until = max(ids_until, until)
        has_id, has_content, has_whole = is_stored[where].reshape(3, len(messages))
        return found | has_whole | has_content | (has_id & (times <= ids_until))

    def add(self, batch: str, messages: Sequence[Message]) -> None:
        """Write a batch's hashes. When there are many files, merge the earlier ones into one."""
        self._write(batch, "new", _keys_of(messages)[-1], 0)
        if len(self._names) >= _MOST_FILES and not self._merged:
            keys, untils = zip(*(_load(self._storage, name) for name in self._names), strict=True)
            self._write(batch, "all", np.concatenate(keys)[-REMEMBERED:], max(untils))
            self._merged = True

    def _write(self, batch: str, kind: str, keys: Keys, ids_until: int) -> None:
        data = np.concatenate([np.array([FORMAT, ids_until], "<u8"), keys], dtype="<u8").tobytes()
        self._storage.create({f"{_DELIVERED}/{self._number}-{batch}-{kind}.ids": data})


@lru_cache(maxsize=_MOST_FILES + 1)
def _load(storage: Storage, name: str) -> tuple[Keys, int]:
    """Return a file's hashes, and the time up to which a hash of an id alone counts.

    Only format 1 made such hashes. A message that was published after such a file was written
    cannot be in it, whatever its id.
    """
    data = storage.read(name)
    if len(data) < 16 or len(data) % 8:
        raise TokenloomError(
            f"{storage.path(name)} is damaged.",
            advice="Delete it; a message of that commit which is delivered again may then land "
            "twice.",
        )
    words = np.frombuffer(data, "<u8")
    check_format(storage.path(name), int(words[0]), FORMAT)
    if words[0] == 1:
        return words[1:], file_source(storage.path(name)).modified_ns // 1_000_000
    return words[2:], int(words[1])
