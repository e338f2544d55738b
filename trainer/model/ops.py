"""The operations that a model is built from, most of them with a gradient written by hand.

Automatic differentiation keeps everything that a norm or a GELU computes. `linear` keeps only their
input and computes the rest again in the backward pass, which takes a third less memory for
activations. `recomputed` does the same for a whole block.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.trainer.model.config import NORM_EPSILON

# The build of TensorFlow for TPUs has XLA for them alone, so there the host runs plain graphs.
HOST_HAS_XLA = not any(distributions(name="tensorflow-tpu"))


def has_accelerator() -> bool:
    """Whether to shape the work for a GPU or a TPU, and not for a CPU's kernels and caches."""
    return any(map(tf.config.list_logical_devices, ("GPU", "TPU")))


@dataclass(frozen=True)
class Dropout:
    """Dropout whose mask is a pure function of a row's key, the site and the element's place.

    A row therefore gets the same mask in any batch, on any replica, with or without XLA.
    TensorFlow's stateless generators take one seed per call, not one per row, and change their
    algorithm under XLA. This is an integer hash, which XLA fuses into the operation beside it.
    """

    rate: float = 0.0
    keys: tf.Tensor | None = None  # int32 [batch, 2]; None turns dropout off

    def __call__(self, x: tf.Tensor, site: str) -> tf.Tensor:
        """Drop elements of `x`, whose leading dimension is the batch or a multiple of it."""
        if self.keys is None or self.rate == 0:
            return x
        keys = tf.bitcast(tf.cast(self.keys, tf.int32), tf.uint32)
        first = _mix(keys[:, :1] ^ _word(zlib.crc32(site.encode())))
        second = _mix(keys[:, 1:] ^ first)
        places = tf.cast(tf.range(tf.size(x) // tf.shape(keys)[0]), tf.uint32)
        bits = tf.reshape(_mix(_mix(places + first) ^ second), tf.shape(x))
        keep = bits >= _word(int(self.rate * 2**32))
        return tf.cast(tf.where(keep, tf.cast(x, tf.float32) * (1 / (1 - self.rate)), 0.0), x.dtype)


def _mix(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser: every input bit flips every output bit half of the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ tf.bitwise.right_shift(bits, _word(shift))) * _word(factor)
    return bits ^ tf.bitwise.right_shift(bits, _word(16))


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


# An operation returns its result, and a function from the result's gradient to the arguments'.
Pulled = tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]
Operation = Callable[..., Pulled]

_GELU_SLOPE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715
_STRIP = 64


def unchanged(x: tf.Tensor) -> Pulled:
    return x, lambda up: [up]


def layer_norm(x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor) -> Pulled:
    centred = x - _mean(x)
    shrink = tf.math.rsqrt(_mean(tf.square(centred)) + NORM_EPSILON)
    unit = centred * shrink

    def pull_back(up: tf.Tensor) -> list[tf.Tensor]:
        to_unit = up * gain
        to_x = (to_unit - _mean(to_unit) - unit * _mean(to_unit * unit)) * shrink
        return [to_x, tf.reduce_sum(up * unit, 0), tf.reduce_sum(up, 0)]

    return unit * gain + bias, pull_back


def gelu(x: tf.Tensor) -> Pulled:
    """Compute GELU by the approximation with tanh that GPT-2 uses."""
    square = tf.square(x)
    gate = 0.5 + 0.5 * tf.tanh(x * (_GELU_SLOPE + _GELU_SLOPE * _GELU_CUBE * square))

    def pull_back(up: tf.Tensor) -> list[tf.Tensor]:
        steepness = 2 * _GELU_SLOPE + 6 * _GELU_SLOPE * _GELU_CUBE * square
        return [up * gate * (1 + x * (1 - gate) * steepness)]

    return x * gate, pull_back


def rms_norm(x: tf.Tensor, gain: tf.Tensor, epsilon: float) -> Pulled:
    shrink = tf.math.rsqrt(_mean(tf.square(x)) + epsilon)
    unit = x * shrink

    def pull_back(up: tf.Tensor) -> list[tf.Tensor]:
        to_unit = up * gain
        return [(to_unit - unit * _mean(to_unit * unit)) * shrink, tf.reduce_sum(up * unit, 0)]

    return unit * gain, pull_back


def swiglu(gate: tf.Tensor, value: tf.Tensor) -> Pulled:
    """Compute SiLU(gate) × value, in the gate's type."""
    opening, wide = tf.sigmoid(gate), tf.cast(value, gate.dtype)
    silu = gate * opening

    def pull_back(up: tf.Tensor) -> list[tf.Tensor]:
        return [up * wide * (opening + silu * (1 - opening)), tf.cast(up * silu, value.dtype)]

    return silu * wide, pull_back


def rotated(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
    """Turn pairs of channels by an angle each. A pair has a channel in either half of a head."""

    def turn(x: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
        first, second = tf.split(tf.cast(x, tf.float32), 2, -1)
        turned = tf.concat([first * cos - second * sin, second * cos + first * sin], -1)
        return tf.cast(turned, x.dtype)

    return tf.custom_gradient(lambda x: (turn(x, sin), lambda up: turn(up, -sin)))(x)


def softmax(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Compute the softmax of `scores + mask` in float32, and return it in the scores' type.

    Only that result is kept for the gradient. In 16 bits it is a third of what would be otherwise.
    """

    @tf.custom_gradient
    def shares_of(scores: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        shares = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + mask), scores.dtype)

        def backward(up: tf.Tensor) -> tf.Tensor:
            wide, up = tf.cast(shares, tf.float32), tf.cast(up, tf.float32)
            return tf.cast((up - tf.reduce_sum(up * wide, -1, keepdims=True)) * wide, scores.dtype)

        return shares, backward

    return shares_of(scores)


def linear(
    x: tf.Tensor, matrix: tf.Tensor, first: Operation = unchanged, *parameters: tf.Tensor
) -> tf.Tensor:
    """Return `first(x, *parameters) @ matrix`.

    `first` computes in float32, and the product in the matrix's type.
    """

    def operand(x: tf.Tensor, parameters: tuple[tf.Tensor, ...]) -> Pulled:
        result, pull_back = first(tf.cast(x, tf.float32), *parameters)
        return tf.cast(result, matrix.dtype), pull_back

    @tf.custom_gradient
    def product(x: tf.Tensor, matrix: tf.Tensor, *parameters: tf.Tensor) -> Pulled:
        def backward(up: tf.Tensor) -> list[tf.Tensor]:
            left, pull_back = operand(
                x if first is unchanged else _after_gradient(x, up), parameters
            )
            to_x, *others = pull_back(tf.cast(tf.matmul(up, matrix, transpose_b=True), tf.float32))
            return [tf.cast(to_x, x.dtype), _transposed_product(left, up), *others]

        return tf.matmul(operand(x, parameters)[0], matrix), backward

    return product(x, matrix, *parameters)


def projections(
    x: tf.Tensor, matrices: Sequence[tf.Tensor], first: Operation, *parameters: tf.Tensor
) -> list[tf.Tensor]:
    """As `linear`, for matrices of [out, in] that share their operand."""

    def operand(x: tf.Tensor, parameters: Sequence[tf.Tensor]) -> Pulled:
        result, pull_back = first(tf.cast(x, tf.float32), *parameters)
        return tf.cast(result, matrices[0].dtype), pull_back

    @tf.custom_gradient
    def products(x: tf.Tensor, *others: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., list]]:
        own, parameters = others[: len(matrices)], others[len(matrices) :]

        def backward(*ups: tf.Tensor) -> list[tf.Tensor]:
            left, pull_back = operand(
                x if first is unchanged else _after_gradient(x, ups[0]), parameters
            )
            parts = [tf.cast(part, tf.float32) for part in map(tf.matmul, ups, own)]
            to_x, *rest = pull_back(sum(parts[1:], parts[0]))
            return [tf.cast(to_x, x.dtype), *(_transposed_product(up, left) for up in ups), *rest]

        left = operand(x, parameters)[0]
        return [tf.matmul(left, matrix, transpose_b=True) for matrix in own], backward

    return list(products(x, *matrices, *parameters))


def recomputed(block: keras.layers.Layer, x: tf.Tensor, context: Any) -> tf.Tensor:
    """Return `block(x, context)`, keep only `x`, and run the block again for its gradient.

    That is a third more work. Dropout is stateless, so both passes agree.
    """

    def apply(x: tf.Tensor, *weights: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(list(zip(block.weights, weights, strict=True))):
            return block(x, context=context)

    @tf.custom_gradient
    def without_activations(
        x: tf.Tensor, *weights: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[..., list]]:
        def backward(up: tf.Tensor) -> list[tf.Tensor]:
            again = _after_gradient(x, up)
            with tf.GradientTape() as tape:
                tape.watch([again, *weights])
                output = apply(again, *weights)
            return tape.gradient(output, [again, *weights], up)

        return apply(x, *weights), backward

    return without_activations(x, *map(tf.convert_to_tensor, block.weights))


def centred(table: tf.Tensor, vocab_size: int, dtype: Any) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Cast the output table. For 16 bits, first subtract its mean row, and return that row too.

    That shifts all logits of a token alike, which the softmax ignores. Pretrained GPT-2's lie near
    -88 otherwise, where bfloat16 has steps of 0.5. The mean of a sample of rows serves as well.
    """
    if tf.as_dtype(dtype).size > 2:
        return tf.cast(table, dtype), None
    centre = tf.stop_gradient(tf.reduce_mean(table[: vocab_size : vocab_size // 1024 + 1], 0))
    return tf.cast(table - centre, dtype), centre


def _after_gradient(x: tf.Tensor, up: tf.Tensor) -> tf.Tensor:
    """Return `x` behind a dependency on the gradient `up`.

    XLA then recomputes what follows from `x` in the backward pass. Otherwise it would merge that
    with the forward pass, and keep the result after all.
    """
    probe = up[:1, :1]
    return tf.where(tf.math.is_nan(probe), tf.cast(probe, x.dtype), x)


def _transposed_product(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """Return aᵀ b.

    On a CPU, XLA's fast kernels take no transposed left side, and its slow kernel has no bfloat16.
    So there the narrower side is transposed in memory first.
    """
    sizes = (a.shape[0], a.shape[1], b.shape[1])
    in_strips = all(size and size > _STRIP and size % _STRIP == 0 for size in sizes)
    if not in_strips or has_accelerator():
        return tf.matmul(a, b, transpose_a=True)
    if a.shape[1] > b.shape[1]:
        return _transposed(tf.matmul(_transposed(b), a))
    return tf.matmul(_transposed(a), b)


def _transposed(x: tf.Tensor) -> tf.Tensor:
    """Transpose by strips of rows. XLA would fold a plain transposition back into the product."""
    rows, columns = x.shape
    strips = tf.reshape(x, [rows // _STRIP, _STRIP, columns])
    return tf.reshape(tf.transpose(strips, [2, 0, 1]), [columns, rows])


def _mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(x, -1, keepdims=True)


def view(variable: Any) -> NDArray[Any]:
    """Return a variable's values without the copy that `numpy()` makes.

    Drop the result before the next step, or that step cannot update the variable in place.
    """
    return np.asarray(memoryview(tf.convert_to_tensor(variable)))
