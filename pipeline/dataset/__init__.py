"""The dataset format (docs/dataset.md). It needs neither Beam nor TensorFlow."""

from tokenloom.pipeline.dataset.log import Block, Dataset, is_dataset
from tokenloom.pipeline.dataset.schema import SPLITS, Commit, Manifest, Shard

__all__ = ["SPLITS", "Block", "Commit", "Dataset", "Manifest", "Shard", "is_dataset"]
