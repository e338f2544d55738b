"""The loss on a dataset's validation split, during training."""

import math

import tensorflow as tf

from tokenloom.pipeline.dataset import Dataset
from tokenloom.trainer.reader import validation_batches
from tokenloom.trainer.step import Steps

_DEFAULT_TOKENS = 65_536


class Validation:
    """Scores the same rows every time: the first `max_rows`, or all if that is 0."""

    def __init__(
        self,
        strategy: tf.distribute.Strategy,
        steps: Steps,
        dataset: Dataset,
        share: int,
        max_rows: int | None,
    ) -> None:
        """`share` is the number of rows that a replica scores at once."""
        if max_rows is None:
            max_rows = max(_DEFAULT_TOKENS // dataset.manifest.seq_len, 1)
        batches = validation_batches(dataset, share * strategy.num_replicas_in_sync, max_rows)
        # Counting by reading finds a damaged shard now, and not after hours of training.
        self._count = sum(1 for _ in batches)
        # Endless, so that shapes stay static and no replica has to detect the end.
        self._step = steps.validation(
            iter(strategy.experimental_distribute_dataset(batches.repeat()))
        )
        # Rows do not record their bytes, so a part of the split is taken to be as dense as all.
        totals = dataset.totals("val")
        self._tokens_per_byte = totals["tokens"] / totals["text_bytes"]

    def __call__(self) -> dict[str, float]:
        sums = [self._step() for _ in range(self._count)]
        loss = sum(part["loss"] for part in sums) / sum(part["tokens"] for part in sums)
        return {"val_loss": loss, "val_bits_per_byte": loss * self._tokens_per_byte / math.log(2)}
