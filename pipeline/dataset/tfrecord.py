"""Rows as TFRecords of `tf.train.Example`, written and read without TensorFlow.

An Example is a protocol buffer of nested, length-prefixed fields. Writing those few bytes directly
is several times as fast as building messages, and their order is fixed.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c
from numpy.typing import NDArray

from tokenloom.pipeline.dataset.packing import Integers, Packed

BLOCK_ROWS = 128

_BYTES_LIST, _INT64_LIST = 1, 3  # field numbers in tf.train.Feature


class Row(NamedTuple):
    """One row of a shard. The fields mean what they do in `Packed`."""

    tokens: NDArray[np.integer]
    segment_lengths: list[int]
    segment_previous: list[int]
    weights: NDArray[np.uint8] | None = None


class DamagedRecord(Exception):
    """A shard's bytes are not whole records. The message is to follow the name of the file."""


def examples_of(packed: Packed) -> list[bytes]:
    """Serialise each row."""
    tokens = packed.tokens.astype(packed.tokens.dtype.newbyteorder("<"), copy=False)
    data, width = tokens.reshape(-1).view(np.uint8).data, tokens[0].nbytes
    return list(
        map(
            _example,
            (data[at : at + width] for at in range(0, len(data), width)),
            _packed_varints(packed.segment_lengths, packed.row_starts),
            _packed_varints(packed.segment_previous, packed.row_starts),
            repeat(None) if packed.weights is None else packed.weights,
        )
    )


def encode_row(row: Row) -> bytes:
    """Serialise a row that `decode_row` gave."""
    lists = (b"".join(map(_varint, one)) for one in (row.segment_lengths, row.segment_previous))
    return _example(row.tokens.tobytes(), next(lists), next(lists), row.weights)


def _example(
    tokens: bytes | memoryview, lengths: bytes, previous: bytes, weights: NDArray[np.uint8] | None
) -> bytes:
    last = b""
    if weights is not None:
        last = _feature_prefix(b"weights", _BYTES_LIST, len(weights)) + weights.tobytes()
    first, second, third = _frame(len(tokens), len(lengths), len(previous), len(last))
    return b"".join((first, tokens, second, lengths, third, previous, last))


def encode_shard(examples: list[bytes]) -> tuple[bytes, list[tuple[int, int, int]]]:
    """Return a shard's bytes, and the offset, size and row count of each of its blocks."""
    pieces: list[bytes] = []
    for example in examples:
        pieces += _header(len(example)), example, _checksum(example)
    blocks, offset = [], 0
    for start in range(0, len(pieces), 3 * BLOCK_ROWS):
        block = pieces[start : start + 3 * BLOCK_ROWS]
        size = sum(map(len, block))
        blocks.append((offset, size, len(block) // 3))
        offset += size
    return b"".join(pieces), blocks


def split_records(shard: bytes) -> Iterator[bytes]:
    """Yield each serialised Example, after checking its checksums."""
    at = 0
    while at < len(shard):
        header = shard[at : at + 12]
        length = int.from_bytes(header[:8], "little")
        end = at + 12 + length
        if len(header) == 12 and header != _header(length):
            raise DamagedRecord(f"is damaged: the record at byte {at:,} has a bad header")
        if end + 4 > len(shard):
            raise DamagedRecord(f"is cut short in the record at byte {at:,}")
        example = shard[at + 12 : end]
        if _checksum(example) != shard[end : end + 4]:
            raise DamagedRecord(f"is damaged: the record at byte {at:,} fails its checksum")
        yield example
        at = end + 4


def decode_row(example: bytes, token_dtype: str) -> Row:
    """Return the row in an Example that `examples_of` wrote."""
    (features,) = _fields(example)
    values = {}
    for entry in _fields(features):
        name, feature = _fields(entry)
        (value_list,) = _fields(feature)
        (values[name],) = _fields(value_list)
    return Row(
        np.frombuffer(values[b"tokens"], np.dtype(token_dtype).newbyteorder("<")),
        list(_varints(values[b"segment_lengths"])),
        list(_varints(values[b"segment_previous"])),
        np.frombuffer(values[b"weights"], np.uint8) if b"weights" in values else None,
    )


def _packed_varints(numbers: Integers, row_starts: Integers) -> list[bytes]:
    """Encode each row's numbers as a string of varints. The numbers must fit 32 bits."""
    shifted = numbers[:, None] >> np.arange(0, 42, 7)
    continues = shifted[:, 1:] > 0
    used = np.column_stack([np.ones(len(numbers), bool), continues[:, :-1]])
    data = (shifted[:, :-1] & 127 | continues * 128).astype(np.uint8)[used].tobytes()
    cuts = np.append(0, np.cumsum(used.sum(axis=1)))[row_starts]
    return [data[start:stop] for start, stop in pairwise(cuts.tolist())]


@lru_cache(maxsize=4096)
def _frame(tokens: int, lengths: int, previous: int, last: int) -> tuple[bytes, ...]:
    """Return what precedes each of three payloads of these sizes.

    `last` is the size of the whole feature that may follow them.
    """
    first = _feature_prefix(b"tokens", _BYTES_LIST, tokens)
    second = _feature_prefix(b"segment_lengths", _INT64_LIST, lengths)
    third = _feature_prefix(b"segment_previous", _INT64_LIST, previous)
    size = len(first + second + third) + tokens + lengths + previous + last
    return _field(1, size) + first, second, third


@lru_cache(maxsize=4096)
def _feature_prefix(name: bytes, kind: int, size: int) -> bytes:
    """Return the bytes of a map entry that precede its payload. They are built inside out."""
    prefix = b""
    for number in (1, kind, 2):  # the list's values, the feature's list, the entry's value
        prefix = _field(number, len(prefix) + size) + prefix
    prefix = _field(1, len(name)) + name + prefix
    return _field(1, len(prefix) + size) + prefix


def _field(number: int, size: int) -> bytes:
    return _varint(number << 3 | 2) + _varint(size)


@lru_cache(maxsize=1 << 16)
def _varint(number: int) -> bytes:
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _varint(number >> 7)


@lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    encoded = struct.pack("<Q", length)
    return encoded + _checksum(encoded)


def _checksum(data: bytes) -> bytes:
    """Return the masked CRC32C that the TFRecord format uses."""
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _fields(message: bytes) -> Iterator[bytes]:
    """Yield the payloads of a message in which every field is length-prefixed."""
    at = 0
    while at < len(message):
        size = next(_varints(message[at + 1 : at + 11]))
        at += 1 + len(_varint(size))
        yield message[at : at + size]
        at += size


def _varints(data: bytes) -> Iterator[int]:
    number = shift = 0
    for byte in data:
        number |= (byte & 127) << shift
        shift += 7
        if byte < 128:
            yield number
            number = shift = 0
