"""A dataset's batches as NumPy arrays, for a loop in another framework. It needs no TensorFlow.

The batches are those of `reader.py`, which describes them.
"""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.dataset import SPLITS, BlockTable, Dataset
from tokenloom.pipeline.dataset.index import damage
from tokenloom.pipeline.dataset.tfrecord import DamagedRecord, Row, decode_row, split_records
from tokenloom.trainer.settings import whole_number

Batch = tuple[dict[str, NDArray[np.int32]], NDArray[np.int32], NDArray[np.float32]]

# Rows are shuffled within a window of blocks, which ends at either size.
_WINDOW_ROWS, _WINDOW_BYTES = 4096, 32 << 20


class _Span(NamedTuple):
    """The rows `start:stop` of a block."""

    block: int
    start: int
    stop: int


def read_batches(
    path: str | os.PathLike[str],
    *,
    batch_size: int = 8,
    split: str = "train",
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
) -> Iterator[Batch]:
    """One epoch of `load_dataset`'s batches as NumPy arrays, for PyTorch or JAX.

    It imports neither TensorFlow nor Beam. `seed` decides the order of the training split, so pass
    another for each epoch. Each of `world_size` processes passes the same seed and its own `rank`,
    from 0. They get equally many batches of `batch_size` rows, and together each row once. Rows of
    weight 0 fill the end, so a rank's last batch may have no other.

        for inputs, targets, weights in read_batches("dataset", batch_size=16, seed=epoch):
            ...
    """
    check_split(split)
    batch_size, seed = whole_number("batch_size", batch_size), whole_number("seed", seed, 0)
    rank, world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
    if rank >= world_size:
        raise TokenloomError(
            f"rank must be below world_size, which is {world_size}, and it is {rank}.",
            advice="Ranks count from 0, and world_size is the number of processes.",
            option="rank",
        )
    dataset = Dataset.open(path)
    dataset.check_sizes()
    blocks, shuffles = blocks_of(dataset, split), split == "train"
    total = int(blocks.rows.sum())
    order = np.arange(len(blocks))
    if shuffles:
        np.random.default_rng(seed).shuffle(order)
    spans = _spans(blocks, order, total * rank // world_size, total * (rank + 1) // world_size)
    rng = np.random.default_rng([seed, rank, world_size])

    def rows_of(window: list[_Span]) -> list[bytes]:
        rows = list(chain(*dataset.storage.each(lambda s: _read(dataset, blocks, s), window)))
        return [rows[at] for at in rng.permutation(len(rows))] if shuffles else rows

    records = chain.from_iterable(map(rows_of, _windows(blocks, spans)))
    rows = (decode_row(record, dataset.manifest.token_dtype) for record in records)
    return (
        batch_of(islice(rows, batch_size), batch_size, dataset.manifest.seq_len)
        for _ in range(0, total, batch_size * world_size)
    )


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise TokenloomError(
            f"split must be {listed(SPLITS, 'or')}, not {split!r}.", option="split"
        )


def blocks_of(dataset: Dataset, split: str) -> BlockTable:
    """Return the blocks of a split, and refuse one that has none."""
    blocks = dataset.blocks(split)
    if not blocks:
        name, share = ("validation", "larger") if split == "val" else ("training", "smaller")
        raise TokenloomError(
            f"{dataset.path} has no {name} split.",
            advice=f"Prepare it with a {share} --val-fraction.",
        )
    return blocks


def _spans(blocks: BlockTable, order: NDArray[np.int64], first: int, end: int) -> Iterator[_Span]:
    """Find the rows `first:end` of the blocks in this order, so that a rank reads only its own."""
    counts = blocks.rows[order].astype(np.int64)
    before = np.cumsum(counts) - counts
    starts, stops = (np.clip(row - before, 0, counts) for row in (first, end))
    for at in np.flatnonzero(starts < stops):
        yield _Span(int(order[at]), int(starts[at]), int(stops[at]))


def _windows(blocks: BlockTable, spans: Iterator[_Span]) -> Iterator[list[_Span]]:
    window, rows, size = [], 0, 0
    for span in spans:
        window.append(span)
        rows, size = rows + span.stop - span.start, size + int(blocks.sizes[span.block])
        if rows >= _WINDOW_ROWS or size >= _WINDOW_BYTES:
            yield window
            window, rows, size = [], 0, 0
    yield window


def _read(dataset: Dataset, blocks: BlockTable, span: _Span) -> list[bytes]:
    storage, block = dataset.storage, blocks[span.block]
    name = block.path.removeprefix(storage.path("").removesuffix("/") + "/")
    try:
        data = storage.read(name, range(block.offset, block.offset + block.size))
        rows = list(split_records(data))
    except FileNotFoundError:
        raise TokenloomError(
            f"{block.path} is gone.",
            advice="If the dataset has changed since this epoch began, call read_batches again.",
        ) from None
    except DamagedRecord:
        rows = []
    if len(rows) != block.rows:
        raise damage(storage, name, f"is damaged in the block at byte {block.offset:,}.")
    return rows[span.start : span.stop]


def batch_of(rows: Iterable[Row], size: int, seq_len: int) -> Batch:
    """Make a batch of some rows, and add rows of padding up to `size`."""
    targets, ids, positions, segments = (np.zeros((size, seq_len), np.int32) for _ in range(4))
    weights = np.zeros(targets.shape, np.float32)
    for at, row in enumerate(rows):
        lengths = np.array(row.segment_lengths)
        starts, used = np.cumsum(lengths) - lengths, sum(row.segment_lengths)
        targets[at], ids[at, 1:] = row.tokens, row.tokens[:-1]
        ids[at, starts] = row.segment_previous
        positions[at, :used] = np.arange(used) - np.repeat(starts, lengths)
        segments[at, :used] = np.repeat(np.arange(1, len(lengths) + 1), lengths)
        weights[at, :used] = 1 if row.weights is None else row.weights[:used]
    return {"input_ids": ids, "position_ids": positions, "segment_ids": segments}, targets, weights
