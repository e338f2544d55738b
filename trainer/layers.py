"""The parts of a GPT-2 that hold weights, named and laid out as in a Hugging Face file."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.trainer.dropout import Dropout
from tokenloom.trainer.linear import Operation, gelu, layer_norm, linear, unchanged


@dataclasses.dataclass(frozen=True)
class Context:
    """What the blocks share in one pass."""

    visible: tf.Tensor  # bool [batch, queries, keys]
    dropout: Dropout = dataclasses.field(default_factory=Dropout)
    # In decoding: takes a layer's name and its new keys and values, and returns all so far.
    cache: Callable[[str, tf.Tensor, tf.Tensor], Sequence[tf.Tensor]] | None = None


class Layer(keras.layers.Layer):
    """Complete once constructed. It casts for itself, so that the residuals can stay float32."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.built = True

    def parameter(self, name: str, value: NDArray[np.floating]) -> keras.Variable:
        def initial(shape: Any, dtype: Any = None) -> tf.Tensor:
            return tf.constant(value, dtype)

        return self.add_weight(shape=value.shape, initializer=initial, autocast=False, name=name)


class Embedding(Layer):
    def __init__(self, name: str, table: NDArray[np.float32]) -> None:
        super().__init__(name)
        self.weight = self.parameter("weight", table)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        # The stock gradient is sparse, which suits neither an all-reduce nor XLA.
        @tf.custom_gradient
        def look_up(table: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
            rows = table.shape[0]
            return tf.gather(table, ids), lambda up: tf.math.unsorted_segment_sum(up, ids, rows)

        return look_up(tf.convert_to_tensor(self.weight))


class Linear(Layer):
    """[tokens, in] to [tokens, out], in the policy's compute type."""

    def __init__(self, name: str, matrix: NDArray[np.float32], fixed: range = range(0)) -> None:
        """The `fixed` part of the bias gets no gradient."""
        super().__init__(name)
        self._fixed = np.isin(np.arange(matrix.shape[1]), fixed)
        self.weight = self.parameter("weight", matrix)
        self.bias = self.parameter("bias", np.zeros(matrix.shape[1], np.float32))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._of(x, unchanged)

    def of_normed(self, x: tf.Tensor, norm: "LayerNorm") -> tf.Tensor:
        return self._of(x, layer_norm, norm.weight, norm.bias)

    def of_gelu(self, x: tf.Tensor) -> tf.Tensor:
        return self._of(x, gelu)

    def _of(self, x: tf.Tensor, first: Operation, *parameters: keras.Variable) -> tf.Tensor:
        weight, bias = (tf.cast(t, self.compute_dtype) for t in (self.weight, self.bias))
        if self._fixed.any():
            bias = tf.where(self._fixed, tf.stop_gradient(bias), bias)
        return linear(x, weight, first, *map(tf.convert_to_tensor, parameters)) + bias


class LayerNorm(Layer):
    def __init__(self, name: str, width: int) -> None:
        super().__init__(name)
        self.weight = self.parameter("weight", np.ones(width, np.float32))
        self.bias = self.parameter("bias", np.zeros(width, np.float32))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return layer_norm(x, self.weight, self.bias)[0]
