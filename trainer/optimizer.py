"""The optimizer, written so that the whole update compiles into one XLA program on each replica.

Keras's optimizers all-reduce inside `apply`, which keeps XLA out, and clip before they do.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors.numpy
import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.trainer.checkpoints import OPTIMIZER
from tokenloom.trainer.precision import LossScale
from tokenloom.trainer.rules import AdamW, Muon, Tensors, Weights
from tokenloom.trainer.views import view


class Update(NamedTuple):
    rate: tf.Tensor
    norm: tf.Tensor  # of the gradient, before clipping
    overflowed: tf.Tensor  # if so, no weight changed, and the step is to be taken again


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
        rule: str = "adamw",
        scales_loss: bool = False,
    ) -> None:
        self.weights = weights
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.loss_scale = LossScale() if scales_loss else None
        self._schedule, self._weight_decay, self._clip_norm = schedule, weight_decay, clip_norm
        matrices = {n: w for n, w in weights.items() if rule == "muon" and Muon.suits(n, w)}
        others = {name: weight for name, weight in weights.items() if name not in matrices}
        self._rules: list[AdamW | Muon] = [AdamW(others), Muon(matrices)]

    @property
    def state(self) -> dict[str, tf.Variable]:
        state = {"step": self.step} | (self.loss_scale.state if self.loss_scale else {})
        return state | {name: part for rule in self._rules for name, part in rule.state.items()}

    def apply(self, gradients: Tensors) -> Update:
        norm = tf.linalg.global_norm(list(gradients.values()))
        rate = tf.cast(self._schedule(tf.convert_to_tensor(self.step)), tf.float32)
        if self.loss_scale is None:
            self._move(gradients, rate, norm)
            return Update(rate, norm, tf.constant(False))
        overflowed = self.loss_scale.overflowed(norm)
        tf.cond(overflowed, lambda: None, lambda: self._move(gradients, rate, norm))
        return Update(rate, norm, overflowed)

    def _move(self, gradients: Tensors, rate: tf.Tensor, norm: tf.Tensor) -> None:
        scale = tf.minimum(self._clip_norm / norm, 1.0) if self._clip_norm else 1.0
        clipped = {name: gradient * scale for name, gradient in gradients.items()}
        count = tf.cast(self.step.assign_add(1), tf.float32)
        for rule in self._rules:
            for name, direction in rule.directions(clipped, count).items():
                weight = self.weights[name]
                if weight.shape.rank > 1:  # biases and the gains of norms do not decay
                    direction += self._weight_decay * weight
                weight.assign_sub(rate * direction)

    def save(self, folder: Path) -> None:
        arrays = {name: view(variable) for name, variable in self.state.items()}
        try:
            safetensors.numpy.save_file(arrays, folder / OPTIMIZER)
        except safetensors.SafetensorError as error:
            raise TokenloomError(f"cannot write {folder / OPTIMIZER}: {error}") from None
        # safetensors makes the file private to its owner.
        (folder / OPTIMIZER).chmod(folder.stat().st_mode & 0o666)

    def load(self, folder: Path) -> None:
        with safetensors.safe_open(folder / OPTIMIZER, "numpy") as file:
            stored = set(file.keys())
            for name, variable in self.state.items():
                # With --precision auto, only some of a run's machines may have used float16.
                if name in stored or not name.startswith("loss_scale"):
                    variable.assign(file.get_tensor(name))
