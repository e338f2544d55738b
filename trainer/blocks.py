"""Serialised rows out of shards, a block at a time, with no Python op."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.dataset import Block, Dataset
from tokenloom.progress import say

_PARALLEL_READS = 8


class Blocks:
    """A table of blocks, as tensors, so that an input pipeline can choose among them."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        paths, offsets, sizes, rows = zip(*blocks, strict=True)
        shards = {path: number for number, path in enumerate(dict.fromkeys(paths))}
        self.count = len(blocks)
        self.total_rows: int = sum(rows)
        self.rows = tf.constant(np.array(rows, np.int64))
        self._paths = tf.constant(list(shards))
        places = [[shards[path] for path in paths], offsets, sizes, rows]
        self._places = tf.constant(np.array(places, np.int64).T)

    def read(self, numbers: tf.Tensor) -> tf.data.Dataset:
        """The rows of these blocks, one by one and in order, read in parallel."""
        places = tf.data.Dataset.from_tensor_slices(tf.gather(self._places, numbers))
        return places.interleave(
            self._read_block, _PARALLEL_READS, num_parallel_calls=_PARALLEL_READS
        ).unbatch()

    def read_at_once(self, numbers: tf.Tensor) -> tf.data.Dataset:
        """The same rows as a single vector."""
        return self.read(numbers).batch(tf.reduce_sum(tf.gather(self.rows, numbers)))

    def _read_block(self, place: tf.Tensor) -> tf.data.Dataset:
        shard, offset, size, rows = tf.unstack(place)
        path = self._paths[shard]
        # Only the raw op can start at an offset. Its default buffer on gs:// is hundreds of MB.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path, compression_type="", buffer_size=size, byte_offsets=offset
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))

        # A shard cut between records reads short without an error. An empty record marks the
        # file's end, so that there is a batch to check even when nothing is left of the block.
        def checked(batch: tf.Tensor) -> tf.Tensor:
            whole = tf.not_equal(batch[-1], "")
            with tf.control_dependencies([tf.debugging.Assert(whole, [path, "is cut short"])]):
                return tf.identity(batch)

        # Not take(rows): tf.data's optimizer crashes on a count that is computed in a function.
        marked = records.concatenate(tf.data.Dataset.from_tensors(""))
        return marked.batch(rows).take(1).map(checked)


@contextmanager
def naming_damage(dataset: Dataset) -> Iterator[None]:
    """Turn a failure to read `dataset` into an error that names the shard.

    TensorFlow reports a bad checksum without the file's name, so this has to look for it.
    """
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
        say(f"Reading failed. Checking {dataset.path} for damage.")
        try:
            dataset.verify()
        except TokenloomError as damage:
            raise damage from None
        raise
