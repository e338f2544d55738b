"""A split's blocks as columns, since a terabyte has three million."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Block(NamedTuple):
    """Consecutive rows of a shard, at which a reader can start."""

    path: str  # the shard's full path
    offset: int
    size: int  # in bytes
    rows: int


@dataclass(frozen=True, eq=False)
class BlockTable:
    paths: list[str]
    shards: NDArray[np.integer]  # places in `paths`
    offsets: NDArray[np.integer]
    sizes: NDArray[np.integer]
    rows: NDArray[np.integer]

    def __len__(self) -> int:
        return len(self.shards)

    def __getitem__(self, at: int) -> Block:
        numbers = (int(column[at]) for column in (self.offsets, self.sizes, self.rows))
        return Block(self.paths[self.shards[at]], *numbers)
