"""Augmented copies of training documents."""

from tokenloom.pipeline.augment.chain import Augmentation

__all__ = ["Augmentation"]
