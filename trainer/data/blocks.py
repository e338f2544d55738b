"""Reading serialised rows from a dataset's shards, with no Python in the input pipeline.

A block is a run of rows in one shard. The dataset's index records where each block begins, so any
block can be read on its own.

The reader takes neighbouring small shards in one read. Each is still a file to open, and on `gs://`
a request; that has not been timed.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say, warn
from tokenloom.pipeline.dataset import BlockTable, Dataset
from tokenloom.pipeline.storage.gcs import EMULATOR
from tokenloom.trainer.runs.run import Revised

_PARALLEL_READS = 8
_READ_ROWS = 256  # small shards are read together, up to about this many rows at a time
_READ_AHEAD = "GCS_READ_CACHE_BLOCK_SIZE_MB"


class Blocks:
    """A table of blocks, as tensors, so that an input pipeline can choose among them."""

    def __init__(self, blocks: BlockTable, wanted: NDArray[np.bool_] | None = None) -> None:
        """With `wanted`, which has a flag for every row, a block gives only its flagged rows."""
        if remote := next((path for path in blocks.paths if path.startswith("gs://")), None):
            _check_file_system(remote)
        rows, self._wanted = blocks.rows.astype(np.int64), None
        if wanted is not None:
            self._wanted = tf.RaggedTensor.from_row_lengths(wanted, rows)
            rows = np.add.reduceat(wanted, np.cumsum(rows) - rows, dtype=np.int64)
        used = np.flatnonzero(rows)
        self.count = len(used)
        self.total_rows = int(rows.sum())
        self.rows = tf.constant(rows[used])
        self._paths = tf.constant(blocks.paths)
        ends, shard_sizes = blocks.offsets + blocks.sizes, np.zeros(len(blocks.paths), np.int64)
        np.maximum.at(shard_sizes, blocks.shards, ends)
        are_last = ends == shard_sizes[blocks.shards]
        # This table has a row for each block, which `_read_together` takes apart.
        places = [blocks.shards, blocks.offsets, blocks.sizes, blocks.rows, are_last]
        self._places = tf.constant(np.stack([*(c[used] for c in places), used], 1, dtype=np.int64))

    def read(self, numbers: tf.Tensor) -> tf.data.Dataset:
        """Read the blocks with these numbers in parallel, and give their rows one by one, in order.

        Setting up a read costs as much as reading a hundred rows, and a stream's shards may hold
        only a few each. So consecutive blocks that each end their shard share one read.
        """
        places = tf.gather(self._places, numbers)
        # Neighbours with the same label are read together.
        alone = -1 - tf.range(tf.size(numbers, tf.int64))
        shared = tf.cumsum(places[:, 3], exclusive=True) // _READ_ROWS
        labels = tf.where(places[:, 4] == 1, shared, alone)
        starts = tf.where(tf.concat([[True], labels[1:] != labels[:-1]], 0))[:, 0]
        stops = tf.concat([starts[1:], [tf.size(numbers, tf.int64)]], 0)
        return (
            tf.data.Dataset.from_tensor_slices((starts, stops))
            .interleave(
                lambda start, stop: self._read_together(places[start:stop]),
                _PARALLEL_READS,
                num_parallel_calls=_PARALLEL_READS,
            )
            .unbatch()
        )

    def read_at_once(self, numbers: tf.Tensor) -> tf.data.Dataset:
        """Give the rows of these blocks as a single vector."""
        return self.read(numbers).batch(tf.reduce_sum(tf.gather(self.rows, numbers)))

    def _read_together(self, places: tf.Tensor) -> tf.data.Dataset:
        """Give one vector of rows, from a single block or from several that end their shards."""
        shards, offsets, sizes, counts, are_last, numbers = tf.unstack(places, 6, axis=1)
        paths, rows, to_the_end = tf.gather(self._paths, shards), tf.reduce_sum(counts), are_last[0]
        # Only the raw op can start at an offset. Its default buffer on gs:// is hundreds of MB.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=paths,
            compression_type="",
            buffer_size=tf.reduce_max(sizes),
            byte_offsets=offsets,
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))

        # A shard that was cut between two records gives too few rows, and no error. So an empty
        # record is appended as an end mark, which leaves a batch to check even if no row is left.
        # When shards are read to their end, the mark must come right after the expected rows.
        def checked(batch: tf.Tensor) -> tf.Tensor:
            found = tf.size(batch, tf.int64) - tf.cast(batch[-1] == "", tf.int64)
            cause = [paths, "is cut short or too long"]
            with tf.control_dependencies([tf.debugging.Assert(found == rows, cause, _READ_ROWS)]):
                batch = tf.identity(batch)[:rows]
            if self._wanted is None:
                return batch
            return tf.boolean_mask(batch, tf.gather(self._wanted, numbers).flat_values)

        # take(rows) would be simpler, but tf.data's optimizer crashes on a computed count.
        marked = records.concatenate(tf.data.Dataset.from_tensors(""))
        return marked.batch(rows + to_the_end).take(1).map(checked)


def _check_file_system(url: str) -> None:
    """Check TensorFlow's own client for gs://, which it sets up when it is imported."""
    if "gs" not in tf.io.gfile.get_registered_schemes():
        raise TokenloomError(
            f"this build of TensorFlow cannot read {url}.",
            advice="Copy the dataset to a local folder, with `gcloud storage rsync -r`.",
        )
    # Google's address is compiled in. The plugin that could be sent elsewhere,
    # tensorflow-io-gcs-filesystem 0.37, crashes in TensorFlow 2.20 and does not load in 2.22.
    if os.environ.get(EMULATOR):
        raise TokenloomError(
            f"TensorFlow ignores {EMULATOR}, and would ask Google for {url}.",
            advice="With an emulator, use a local copy of the dataset.",
        )
    if _READ_AHEAD not in os.environ:
        warn(
            "TensorFlow downloads up to 64 MB from gs:// for each small block of rows. "
            f"To stop that, set {_READ_AHEAD}=0 before it is imported."
        )


@contextmanager
def naming_damage(dataset: Dataset) -> Iterator[None]:
    """Turn a failure to read `dataset` into an error that names the shard.

    TensorFlow reports a bad checksum without the file's name, so the dataset is verified.
    """
    try:
        yield
    except (tf.errors.DataLossError, tf.errors.NotFoundError, tf.errors.InvalidArgumentError):
        if revised := dataset.refreshed().revised_since(len(dataset.log)):
            raise Revised(dataset, revised[-1]) from None
        say(f"Reading failed. Checking {dataset.path} for damage.")
        try:
            dataset.verify()
        except TokenloomError as damage:
            raise damage from None
        raise
    except (
        tf.errors.AbortedError,  # raised when TensorFlow's retries run out
        tf.errors.PermissionDeniedError,
        tf.errors.UnauthenticatedError,
    ) as error:
        if dataset.path.rstrip("/") not in error.message:
            raise
        raise TokenloomError(f"TensorFlow cannot read {dataset.path}: {error.message}") from None
