"""What the built-in augmenters share. Each declares its parameters as a setting is declared."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tokenloom.options import Settings, option


@dataclass(frozen=True)
class BuiltIn(Settings):
    name: ClassVar[str]
    p: float = option(1.0, "probability that a copy passes through it", minimum=0, maximum=1)

    def __str__(self) -> str:
        """With every parameter, so that a later change of a default is noticed."""
        return f"{self.name}:" + ",".join(f"{k}={v}" for k, v in self.result_values().items())


@dataclass(frozen=True)
class TextAugmenter(BuiltIn):
    def __call__(self, text: str, rng: np.random.Generator) -> str:
        """The changed text. The chain has drawn `p` already."""
        raise NotImplementedError
