"""Token noise: some inputs become random tokens, while the targets stay as they were.

A model that cannot trust its context is slower to learn a small corpus by heart.
"""

import tensorflow as tf

from tokenloom.pipeline.dataset import Manifest

_HALF = 31  # of a draw's 64 bits, this many say whether to replace, and as many say with what


def replace_tokens(
    inputs: dict[str, tf.Tensor], draws: tf.Tensor, rate: float, manifest: Manifest
) -> dict[str, tf.Tensor]:
    """Replace each input with probability `rate`. `draws` is a random int64 for each.

    End-of-text is neither replaced nor drawn, so it still means that a document begins.
    """
    ids, end = inputs["input_ids"], manifest.end_of_text_id
    whether, what = (
        tf.cast(tf.bitwise.bitwise_and(bits, 2**_HALF - 1), tf.int32)
        for bits in (draws, tf.bitwise.right_shift(draws, _HALF))
    )
    others = what % (manifest.vocab_size - 1)
    others += tf.cast(others >= end, tf.int32)
    chosen = (whether < int(rate * 2**_HALF)) & (ids != end) & (inputs["segment_ids"] > 0)
    return inputs | {"input_ids": tf.where(chosen, others, ids)}
