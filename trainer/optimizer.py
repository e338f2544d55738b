"""AdamW, written so that the whole update compiles into one XLA program on each replica.

Keras's optimizers all-reduce inside `apply`, which keeps XLA out, and clip before they do.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
import tensorflow as tf

from tokenloom.errors import TokenloomError

FILE = "optimizer.safetensors"

Weights = Mapping[str, tf.Variable]


class AdamW:
    """The rule for one weight: its state, and the direction in which the weight should fall."""

    BETA_1, BETA_2, EPSILON = 0.9, 0.99, 1e-8

    def __init__(self, weight: tf.Variable) -> None:
        self.state = {
            name: tf.Variable(tf.zeros(weight.shape), trainable=False)
            for name in ("mean", "square")
        }

    def direction(self, gradient: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """`count` is the number of updates, this one included."""
        mean = self.BETA_1 * self.state["mean"] + (1 - self.BETA_1) * gradient
        square = self.BETA_2 * self.state["square"] + (1 - self.BETA_2) * tf.square(gradient)
        self.state["mean"].assign(mean)
        self.state["square"].assign(square)
        size = tf.sqrt(square * (1 / (1 - self.BETA_2**count))) + self.EPSILON
        return mean * (1 / (1 - self.BETA_1**count)) / size


class Optimizer:
    """Clips a step's gradient, and applies each weight's rule and decay at the scheduled rate.

    Create it in the strategy's scope. Every replica calls `apply` with the same gradients.
    """

    def __init__(
        self,
        weights: Weights,
        schedule: Callable[[tf.Tensor], tf.Tensor],
        weight_decay: float,
        clip_norm: float,
    ) -> None:
        self.weights = weights
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self._schedule, self._weight_decay, self._clip_norm = schedule, weight_decay, clip_norm
        self._rules = {name: AdamW(weight) for name, weight in weights.items()}

    def apply(self, gradients: Mapping[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Take one step. Returns its rate, and the gradient's norm before clipping."""
        norm = tf.linalg.global_norm(list(gradients.values()))
        scale = tf.minimum(self._clip_norm / norm, 1.0) if self._clip_norm else 1.0
        rate = self._schedule(tf.convert_to_tensor(self.step))
        count = tf.cast(self.step.assign_add(1), tf.float32)
        for name, weight in self.weights.items():
            direction = self._rules[name].direction(gradients[name] * scale, count)
            if weight.shape.rank > 1:  # biases and the gains of norms do not decay
                direction += self._weight_decay * weight
            weight.assign_sub(rate * direction)
        return rate, norm

    def save(self, folder: Path) -> None:
        arrays = {name: np.asarray(variable.numpy()) for name, variable in self._state().items()}
        try:
            safetensors.numpy.save_file(arrays, folder / FILE)
        except safetensors.SafetensorError as error:
            raise TokenloomError(f"cannot write {folder / FILE}: {error}") from None
        # safetensors makes the file private to its owner.
        (folder / FILE).chmod(folder.stat().st_mode & 0o666)

    def load(self, folder: Path) -> None:
        with safetensors.safe_open(folder / FILE, "numpy") as file:
            for name, variable in self._state().items():
                variable.assign(file.get_tensor(name))

    def _state(self) -> dict[str, tf.Variable]:
        return {"step": self.step} | {
            f"{name}.{part}": variable
            for name, rule in self._rules.items()
            for part, variable in rule.state.items()
        }
