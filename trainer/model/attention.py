"""Softmax attention, in which several query heads may share one head of keys and values."""

import itertools

import tensorflow as tf

from tokenloom.trainer.model.backbone import Context
from tokenloom.trainer.model.ops import softmax


def attend(
    query: tf.Tensor, key: tf.Tensor, value: tf.Tensor, context: Context, name: str
) -> tf.Tensor:
    """Mix the values that each query may see. `name` is the layer's, for the cache and dropout.

    The arguments are [batch, length, heads, size], and the result is [batch × length, width].
    The queries that share a head become rows of one product, so no key or value is repeated.
    """
    batch, length = tf.shape(query)[0], tf.shape(query)[1]
    heads, size = key.shape[2:]
    group = query.shape[2] // heads
    query = tf.reshape(query, [batch, length, heads, group * size])
    query, key, value = (tf.transpose(part, [0, 2, 1, 3]) for part in (query, key, value))
    query = tf.reshape(query, [batch, heads, length * group, size]) * size**-0.5
    if context.cache is not None:
        key, value = context.cache(name, key, value)
    bands = []
    for start, stop in _bands(None if context.cache else context.visible.shape[1]):
        queries = query[:, :, start * group : stop and stop * group]
        scores = tf.matmul(queries, key[:, :, :stop], transpose_b=True)
        mask = tf.where(context.visible[:, None, start:stop, :stop], 0.0, -1e30)
        mask = tf.repeat(mask, group, axis=2) if group > 1 else mask
        shares = context.dropout(softmax(scores, mask), f"{name}.{start}")
        bands.append(tf.matmul(shares, value[:, :, :stop]))
    mixed = tf.reshape(tf.concat(bands, axis=2), [batch, heads, length, group * size])
    return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads * group * size])


def _bands(length: int | None) -> list[tuple[int, int | None]]:
    """Divide the queries into ranges. Each skips the later keys, which it could not see anyway.

    Two bands save a quarter of attention's work and memory, and four save three eighths. More, or
    bands of under 128 queries, gain nothing on a CPU and take longer to compile. The bands are
    the same on every device, because dropout's masks depend on them.
    """
    if length is None or length < 256:
        return [(0, None)]
    count = min(length // 128, 4)
    return list(itertools.pairwise(length * i // count for i in range(count + 1)))
