"""Packing tokenized documents into rows of a fixed length."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenloom.pipeline.text.chat import Encoded

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Packed:
    """Rows, and where each document went.

    A document is cut into pieces no longer than a row, and a piece in its row is called a segment.
    Row r holds the segments `row_starts[r]:row_starts[r + 1]`. Document d consists of the pieces
    `document_starts[d]:document_starts[d + 1]`.
    """

    tokens: NDArray[np.integer]  # [rows, row_length], padded with end-of-text
    row_starts: Integers
    segment_lengths: Integers
    segment_previous: Integers  # the token before each segment in its document, or the first token
    document_starts: Integers
    piece_rows: Integers
    piece_segments: Integers  # counted within the row
    weights: NDArray[np.uint8] | None = None  # like `tokens`; for conversations, 1 marks a reply


def pack(lengths: Integers, row_length: int) -> Integers:
    """Give each piece a row, by best-fit decreasing: longest first, into the fullest row with room.

    Leaves about 0.02% padding on web-like text, and cuts no piece.
    """
    row_count = int(np.count_nonzero(lengths == row_length))  # a full piece needs no search
    placed = list(range(row_count))
    rooms: list[int] = []  # the distinct amounts of room in open rows, ascending
    rows_with: dict[int, list[int]] = {}
    distinct, counts = np.unique(lengths[lengths != row_length], return_counts=True)
    for length, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            at = bisect_left(rooms, length)
            if at == len(rooms):
                row, room = row_count, row_length
                row_count += 1
            else:
                room = rooms[at]
                row = rows_with[room].pop()
                if not rows_with[room]:
                    del rooms[at], rows_with[room]
            # The row stays the best fit for pieces of this length until it is too full for one.
            taken = min(left, room // length)
            placed += [row] * taken
            left, room = left - taken, room - taken * length
            if room in rows_with:
                rows_with[room].append(row)
            elif room:
                rows_with[room] = [row]
                insort(rooms, room)
    rows = np.empty(len(lengths), np.int64)
    rows[np.argsort(-lengths, kind="stable")] = placed
    return rows


def pack_documents(
    documents: Sequence[NDArray[np.integer]],
    row_length: int,
    end_of_text_id: int,
    *,
    first_id: int | None = None,
    variants: NDArray[np.integer] | None = None,
    rng: np.random.Generator | None = None,
    dtype: DTypeLike = np.int32,
) -> Packed:
    """Close each of one or more documents with end-of-text, cut the long ones, and pack them.

    Documents of different `variants` never share a row: a copy is about as long as its original,
    and would often land beside it. `rng` shuffles the rows. A document follows `first_id`, or else
    end-of-text.
    """
    sizes = np.fromiter(map(len, documents), np.int64, len(documents)) + 1
    # Join the documents into one stream, in which each has an end-of-text on both sides.
    parts = [np.array([end_of_text_id], documents[0].dtype)] * (2 * len(documents) + 1)
    parts[1::2] = documents
    stream = np.concatenate(parts, dtype=dtype, casting="unsafe")
    del parts

    piece_counts = -(-sizes // row_length)
    owners = np.repeat(np.arange(len(documents)), piece_counts)
    skipped = (np.arange(len(owners)) - _starts(piece_counts)[owners]) * row_length
    lengths = np.minimum(sizes[owners] - skipped, row_length)
    sources = 1 + _starts(sizes)[owners] + skipped
    pieces = _Pieces(owners, sources, lengths)
    return _packed(stream, pieces, row_length, end_of_text_id, variants, rng, first_id)


def pack_conversations(
    conversations: Sequence[Encoded],
    row_length: int,
    end_of_text_id: int,
    *,
    variants: NDArray[np.integer] | None = None,
    rng: np.random.Generator | None = None,
    dtype: DTypeLike = np.int32,
) -> Packed:
    """Pack conversations as `pack_documents` does, but add no token, and cut them between turns.

    The first token of each is only an input, so it is stored as `segment_previous`.
    """
    stream = np.concatenate([one.ids for one in conversations], dtype=dtype, casting="unsafe")
    cut = [_piece_lengths(one, row_length) for one in conversations]
    owners = np.repeat(np.arange(len(cut)), list(map(len, cut)))
    lengths = np.concatenate(cut, dtype=np.int64)
    pieces = _Pieces(owners, _starts(lengths)[:-1] + owners + 1, lengths)
    is_reply = np.concatenate([one.is_reply for one in conversations], dtype=np.uint8)
    return _packed(stream, pieces, row_length, end_of_text_id, variants, rng, weights=is_reply)


def exchange_lengths(conversation: Encoded) -> list[int]:
    """Count the targets of each question with its reply. The question's first token is an input."""
    bounds = dict.fromkeys([0, *conversation.exchanges, len(conversation.ids) - 1])
    return [stop - start for start, stop in pairwise(bounds)]


def _piece_lengths(conversation: Encoded, row_length: int) -> list[int]:
    """Fill each piece with whole exchanges, and cut within one only if it is longer than a row."""
    lengths, start = list[int](), 1
    for length in exchange_lengths(conversation):
        if lengths and lengths[-1] + length <= row_length:
            lengths[-1] += length
        else:
            rows, rest = divmod(length, row_length)
            cut = [row_length] * rows + [rest] * bool(rest)
            # A short reply to a long question is kept whole, with as much as fits before it.
            is_short = 2 * conversation.is_reply[start : start + length].sum() < length
            lengths += cut[::-1] if is_short else cut
        start += length
    return lengths


class _Pieces(NamedTuple):
    """Stretches of a stream of tokens, in its order."""

    owners: Integers  # the document of each
    sources: Integers  # where each starts
    lengths: Integers


def _packed(
    stream: NDArray[np.integer],
    pieces: _Pieces,
    row_length: int,
    end_of_text_id: int,
    variants: NDArray[np.integer] | None,
    rng: np.random.Generator | None,
    first_id: int | None = None,
    weights: NDArray[np.uint8] | None = None,
) -> Packed:
    owners, sources, lengths = pieces
    rows, row_count = np.empty_like(lengths), 0
    groups = np.zeros_like(owners) if variants is None else variants[owners]
    for group in np.unique(groups):
        members = groups == group
        rows[members] = row_count + pack(lengths[members], row_length)
        row_count = int(rows[members].max()) + 1
    if rng is not None:
        rows = rng.permutation(row_count)[rows]

    order = np.argsort(rows, kind="stable")
    row_starts = _starts(np.bincount(rows))
    before = _starts(lengths[order])
    targets = rows[order] * row_length + before[:-1] - before[row_starts[rows[order]]]
    moves = targets.tolist(), sources[order].tolist(), lengths[order].tolist()

    def in_rows(values: NDArray[Any], padding: int) -> NDArray[Any]:
        placed = np.full(row_count * row_length, padding, values.dtype)
        into, out_of = placed.data, values.data  # memoryviews copy short slices faster than arrays
        for target, source, length in zip(*moves, strict=True):
            into[target : target + length] = out_of[source : source + length]
        return placed.reshape(row_count, row_length)

    document_starts = _starts(np.bincount(owners))
    previous = stream[sources - 1].astype(np.int64)
    if first_id is not None:
        previous[document_starts[:-1]] = first_id
    piece_segments = np.empty_like(rows)
    piece_segments[order] = np.arange(len(rows)) - row_starts[rows[order]]
    return Packed(
        tokens=in_rows(stream, end_of_text_id),
        row_starts=row_starts,
        segment_lengths=lengths[order],
        segment_previous=previous[order],
        document_starts=document_starts,
        piece_rows=rows,
        piece_segments=piece_segments,
        weights=None if weights is None else in_rows(weights, 0),
    )


def _starts(counts: Integers) -> Integers:
    """Return where each of some consecutive stretches starts, and then where the last ends."""
    return np.concatenate([[0], np.cumsum(counts)])
