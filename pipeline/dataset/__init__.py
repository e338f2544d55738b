"""The dataset format (docs/formats.md). It needs neither Beam nor TensorFlow."""

from tokenloom.pipeline.dataset.dataset import BlockTable, Dataset, is_dataset
from tokenloom.pipeline.dataset.schema import SPLITS, Commit, Manifest, Shard

__all__ = ["SPLITS", "BlockTable", "Commit", "Dataset", "Manifest", "Shard", "is_dataset"]
