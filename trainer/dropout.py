"""Dropout whose mask is a pure function of a row's key, the site and the element's place."""

import zlib
from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Dropout:
    """So a row gets the same mask in any batch, on any replica, with or without XLA.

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
        return tf.where(keep, x * (1 / (1 - self.rate)), tf.zeros((), x.dtype))


def _mix(bits: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser: every input bit flips every output bit half of the time."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ tf.bitwise.right_shift(bits, _word(shift))) * _word(factor)
    return bits ^ tf.bitwise.right_shift(bits, _word(16))


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)
