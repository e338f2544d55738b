"""The learning rate at each step."""

from dataclasses import dataclass

import tensorflow as tf

DECAY_SHARE = 0.7


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, a plateau, and a linear decay to zero over the last 70% of the steps."""

    peak: float
    warmup_steps: int
    steps: int

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        """The rate of the update that follows `step` finished ones, as in a Keras schedule."""
        rising = tf.cast(step + 1, tf.float32) / max(self.warmup_steps, 1)
        falling = tf.cast(self.steps - step, tf.float32) / (DECAY_SHARE * self.steps)
        return self.peak * tf.minimum(tf.minimum(rising, falling), 1.0)
