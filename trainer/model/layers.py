"""The small layers that an architecture or a classifier's head is built from."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.trainer.model.ops import (
    Operation,
    Pulled,
    gelu,
    layer_norm,
    linear,
    projections,
    rms_norm,
    unchanged,
)


class Layer(keras.layers.Layer):
    """A layer that has its weights once it is constructed.

    It does its own casting, so that the residual stream can stay float32 under any dtype policy.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)
        self.built = True

    def parameter(self, name: str, value: NDArray[np.floating]) -> keras.Variable:
        def initial(shape: Any, dtype: Any = None) -> tf.Tensor:
            return tf.constant(value, dtype)

        return self.add_weight(shape=value.shape, initializer=initial, autocast=False, name=name)


class Embedding(Layer):
    def __init__(self, name: str, table: NDArray[np.float32], multiple: int = 1) -> None:
        """Rows of zeros are added to the table, up to a multiple of `multiple`."""
        super().__init__(name)
        self.weight = self.parameter("weight", np.pad(table, ((0, -len(table) % multiple), (0, 0))))

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        # The stock gradient is sparse, which suits neither an all-reduce nor XLA.
        @tf.custom_gradient
        def look_up(table: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
            rows = table.shape[0]
            return tf.gather(table, ids), lambda up: tf.math.unsorted_segment_sum(up, ids, rows)

        return look_up(tf.convert_to_tensor(self.weight))


class Linear(Layer):
    """Maps [tokens, in] to [tokens, out], in the dtype policy's compute type."""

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


class Projection(Layer):
    """The weights of a linear map as PyTorch stores them, [out, in]. `project` applies them."""

    def __init__(self, name: str, matrix: NDArray[np.float32], has_bias: bool) -> None:
        super().__init__(name)
        self.weight = self.parameter("weight", matrix)
        self.bias = self.parameter("bias", np.zeros(len(matrix), np.float32)) if has_bias else None


def project(
    x: tf.Tensor, layers: Sequence[Projection], first: Operation = unchanged, *parameters: tf.Tensor
) -> list[tf.Tensor]:
    """Apply each layer to `first(x, *parameters)`, in the dtype policy's compute type."""
    dtype = layers[0].compute_dtype
    matrices = [tf.cast(layer.weight, dtype) for layer in layers]
    results = projections(x, matrices, first, *map(tf.convert_to_tensor, parameters))
    return [
        result if layer.bias is None else result + tf.cast(layer.bias, dtype)
        for layer, result in zip(layers, results, strict=True)
    ]


class RMSNorm(Layer):
    def __init__(self, name: str, width: int, epsilon: float) -> None:
        super().__init__(name)
        self._epsilon = epsilon
        self.weight = self.parameter("weight", np.ones(width, np.float32))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.operation(x, self.weight)[0]

    def operation(self, x: tf.Tensor, gain: tf.Tensor) -> Pulled:
        return rms_norm(x, gain, self._epsilon)


def normal(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    """Draw first weights."""
    return rng.standard_normal(shape, np.float32) * np.float32(0.02)
