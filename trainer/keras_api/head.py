"""A classifier's output layer in a Hugging Face folder, where it has no bias.

Saving folds the bias into that layer and the final norm, which keeps the logits and changes the
last hidden states. The config's `problem_type` follows the compiled loss, if that is one of Keras's
cross-entropies or the mean squared error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.model.config import sizes_of
from tokenloom.trainer.model.huggingface import ModelFiles

_HEAD = "score.weight"
_GAIN, _SHIFT = "transformer.ln_f.weight", "transformer.ln_f.bias"


def with_head(
    tensors: dict[str, NDArray[Any]], weight: NDArray[Any], bias: NDArray[Any]
) -> dict[str, NDArray[Any]]:
    """Add an output layer, [width, labels], to a backbone's tensors, and fold its bias in.

    The final norm gives `gain * n + shift`, where the entries of n sum to 0. We store a norm that
    gives `n + 1`. A column with a mean of 0 then sees only n, and a constant column only the 1.
    So each column can carry its own bias, whatever the weights are.
    """
    if bias.any():
        weight, ones = weight.astype(np.float64), np.ones(len(weight), np.float32)
        scaled, offset = tensors[_GAIN][:, None] * weight, tensors[_SHIFT] @ weight + bias
        weight = scaled - scaled.mean(axis=0) + offset / len(weight)
        tensors = tensors | {_GAIN: ones, _SHIFT: ones.copy()}
    return tensors | {_HEAD: np.ascontiguousarray(weight.T, np.float32)}


@dataclass(frozen=True)
class HeadlessFiles(ModelFiles):
    """A model's files, whose `tensors` set a classifier's output layer aside in `heads`."""

    heads: list[NDArray[np.float32]] = field(default_factory=list)  # at most one, [width, labels]

    def tensors(self, unused: tuple[str, ...] = ()) -> Iterator[tuple[Path, str, NDArray[Any]]]:
        for path, name, value in super().tensors(unused):
            if name != _HEAD:
                yield path, name, value
            elif value.shape[1:] == (width := sizes_of(self.config).width,):
                self.heads.append(value.T.astype(np.float32))
            else:
                raise TokenloomError(
                    f"{path} holds {name} with the shape {value.shape}; the model needs "
                    f"(labels, {width})."
                )
