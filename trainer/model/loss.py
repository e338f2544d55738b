"""The output layer and the cross-entropy as one operation, which never holds all the logits.

In 16 bits the output table is centred on its mean row before the cast. Pretrained GPT-2's logits
lie near -88 otherwise, where bfloat16 has steps of 0.5.
"""

from collections.abc import Callable

import tensorflow as tf

from tokenloom.trainer.model.ops import centred, has_accelerator

Tiles = list[tf.Tensor]  # the parts of a tensor that is cut along the vocabulary


def summed_loss(
    hidden: tf.Tensor, table: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, vocab_size: int
) -> tf.Tensor:
    """Return the sum over tokens of weight × cross-entropy, in nats, as a float32 scalar.

    The logits are `hidden` times the float32 `table`, whose rows from `vocab_size` on are padding.
    Products are taken in the type of `hidden`. The result is a sum so that the caller can divide
    it by the count of real tokens over all replicas.
    """
    hidden = tf.reshape(hidden, [-1, table.shape[1]])
    targets = tf.reshape(tf.cast(targets, tf.int32), [-1])
    weights = tf.reshape(tf.cast(weights, tf.float32), [-1])

    @tf.custom_gradient
    def output_loss(hidden: tf.Tensor, table: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple]]:
        table, _ = centred(table, vocab_size, hidden.dtype)
        loss, to_hidden, to_table = _in_chunks(hidden, table, targets, weights, vocab_size)
        return loss, lambda up: (tf.cast(up * to_hidden, hidden.dtype), up * to_table)

    return output_loss(hidden, tf.convert_to_tensor(table))


def _in_chunks(
    hidden: tf.Tensor, table: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, vocab_size: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Compute the loss and its gradients for `hidden` and `table`, a chunk of tokens at a time.

    Each chunk's gradients are taken while its logits are at hand, so none is kept or recomputed.
    Where only the loss is used, XLA removes that work.
    """
    tokens, width = tf.shape(hidden)[0], hidden.shape[1]
    count = tf.maximum(-(-tokens // _chunk_tokens(table.shape[0])), 1)  # a replica may get no row
    size = -(-tokens // count)
    spare = [[0, count * size - tokens]]
    hidden = tf.reshape(tf.pad(hidden, [*spare, [0, 0]]), [count, size, width])
    targets, weights = (tf.reshape(tf.pad(t, spare), [count, size]) for t in (targets, weights))
    rows = table.shape[0] if has_accelerator() else _tile_rows(width)
    tiles = [table[first : first + rows] for first in range(0, table.shape[0], rows)]

    # On a CPU, a product that has to transpose its left side takes a quarter longer. So that is
    # done once, out here, and the table's gradient is summed as [width, vocabulary].
    columns = tf.transpose(hidden, [0, 2, 1])

    def add_chunk(i: tf.Tensor, loss: tf.Tensor, to_hidden: tf.TensorArray, sums: Tiles) -> tuple:
        chunk, turned = hidden[i], columns[i]
        logits = [_product(chunk, tile, transpose_b=True) for tile in tiles]
        more, to_logits = _cross_entropy(logits, targets[i], weights[i], vocab_size)
        to_logits = [tf.cast(up, chunk.dtype) for up in to_logits]
        to_hidden = to_hidden.write(i, sum(map(_product, to_logits, tiles)))
        sums = [before + _product(turned, up) for before, up in zip(sums, to_logits, strict=True)]
        return i + 1, loss + more, to_hidden, sums

    zeros = [tf.zeros(tile.shape[::-1]) for tile in tiles]
    start = 0, tf.zeros(()), tf.TensorArray(tf.float32, count), zeros
    _, loss, to_hidden, to_tiles = tf.while_loop(
        lambda i, *_: i < count, add_chunk, start, parallel_iterations=1, maximum_iterations=count
    )
    to_table = tf.concat(list(map(tf.transpose, to_tiles)), 0)
    return loss, tf.reshape(to_hidden.stack(), [-1, width])[:tokens], to_table


def _chunk_tokens(vocabulary: int) -> int:
    """A chunk has 16 MB of logits, but enough tokens to repay a pass over the table's gradient.

    An accelerator's has 512 MB. That pass moves 8 bytes for every 6 operations of a token, and an
    H100 does about 300 operations for each byte it moves. So the pass takes as long as 400 tokens.
    """
    logits, fewest = (1 << 27, 2048) if has_accelerator() else (1 << 22, 512)
    return max(logits // vocabulary, fewest)


def _tile_rows(width: int) -> int:
    """On a CPU, a tile holds 16 MB of the table.

    A larger product's scratch space is mapped and faulted in anew each time, which took a fifth of
    the output layer's time with GPT-2's vocabulary.
    """
    return max((1 << 22) // max(width, 512) // 128, 1) * 128


def _product(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    return tf.cast(tf.matmul(a, b, transpose_b=transpose_b), tf.float32)


def _cross_entropy(
    logits: Tiles, targets: tf.Tensor, weights: tf.Tensor, vocab_size: int
) -> tuple[tf.Tensor, Tiles]:
    """Return the weighted sum and its gradient. Columns from `vocab_size` on are padding."""
    real, hits, chosen, first = [], [], 0.0, 0
    for tile in logits:
        ids, places = tf.range(tile.shape[1]), targets - first
        is_padded = first + tile.shape[1] > vocab_size
        real.append(tile + tf.where(first + ids < vocab_size, 0.0, -1e30) if is_padded else tile)
        hits.append(tf.where(ids == places[:, None], weights[:, None], 0.0))
        # A target may lie in another tile, or with weight 0 in none, as transformers' -100 does.
        inside = tf.clip_by_value(places, 0, tile.shape[1] - 1)
        chosen += tf.where(inside == places, tf.gather(tile, inside, batch_dims=1), 0.0)
        first += tile.shape[1]
    largest = tf.reduce_max([tf.reduce_max(tile, -1) for tile in real], 0)
    odds = [tf.exp(tile - largest[:, None]) for tile in real]
    total = sum(tf.reduce_sum(tile, -1) for tile in odds)
    loss = tf.reduce_sum(weights * (tf.math.log(total) + (largest - chosen)))
    share = (weights / total)[:, None]
    return loss, [tile * share - hit for tile, hit in zip(odds, hits, strict=True)]
