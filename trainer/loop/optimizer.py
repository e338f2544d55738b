"""The optimizer: its update rules, its learning rate schedule, and mixed precision.

Everything here compiles with XLA. Keras's optimizers do not serve, because they all-reduce inside
`apply`, which XLA cannot compile, and they clip before that sum.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import keras
import safetensors.numpy
import tensorflow as tf
from packaging.version import Version

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.devices.compile_cache import processor_features
from tokenloom.trainer.model.ops import view
from tokenloom.trainer.runs.checkpoints import OPTIMIZER

Weights = Mapping[str, tf.Variable]
Tensors = dict[str, tf.Tensor]

DECAY_SHARE = 0.7  # of the steps, over which the learning rate falls to zero
_KEEP_SQUARES = 0.99  # Adam's β₂
_NEWTON_SCHULZ_STEPS, _LINEAR, _CUBIC, _QUINTIC = 5, 3.4445, -4.7750, 2.0315


class Update(NamedTuple):
    rate: tf.Tensor
    norm: tf.Tensor  # of the gradient, before clipping
    overflowed: tf.Tensor  # if so, no weight changed, and the step must be taken again


class Optimizer:
    """Clips a step's gradient, and applies each weight's rule and decay at the scheduled rate.

    Create it in the strategy's scope. Every replica calls `apply` with the same gradients.
    """

    def __init__(
        self,
        weights: Weights,
        schedule: Callable[[tf.Tensor], tf.Tensor],
        weight_decay: float | tf.Variable,
        clip_norm: float,
        decayed: Collection[str] = (),
        muon: Mapping[str, int] | None = None,
        scales_loss: bool = False,
        balanced: bool = False,
    ) -> None:
        """`decayed` and `muon` are a backbone's `decayed_weights()` and `muon_matrices()`."""
        self._decayed, muon = decayed, muon or {}
        self.weights = weights
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.loss_scale = LossScale() if scales_loss else None
        self._schedule, self._weight_decay, self._clip_norm = schedule, weight_decay, clip_norm
        matrices = {n: w for n, w in weights.items() if n in muon}
        others = {name: weight for name, weight in weights.items() if name not in matrices}
        self._adam = AdamW(others, momentum=0.8 if balanced else 0.9)
        self._muon = Muon(matrices, muon, balanced)
        self.has_work_to_share = bool(matrices)

    @property
    def state(self) -> dict[str, tf.Variable]:
        """The variables that a checkpoint must hold beside the weights, by their stored names."""
        state = {"step": self.step} | (self.loss_scale.state if self.loss_scale else {})
        return state | self._adam.state | self._muon.state

    def share(self, gradients: Tensors, replica: tf.Tensor, replicas: int) -> list[tf.Tensor]:
        """Do one replica's part of Muon's work. `apply` takes the sum over all replicas."""
        clipped, _ = self._clipped(gradients)
        return self._muon.orthogonal(clipped, self._muon.next_state(clipped), replica, replicas)

    def apply(self, gradients: Tensors, shared: list[tf.Tensor] | None = None) -> Update:
        clipped, norm = self._clipped(gradients)
        rate = tf.cast(self._schedule(tf.convert_to_tensor(self.step)), tf.float32)
        state = self._muon.next_state(clipped)
        orthogonal = self._muon.orthogonal(clipped, state) if shared is None else shared
        if self.loss_scale is None:
            self._move(clipped, state, orthogonal, rate)
            return Update(rate, norm, tf.constant(False))
        overflowed = self.loss_scale.overflowed(norm)
        tf.cond(overflowed, lambda: None, lambda: self._move(clipped, state, orthogonal, rate))
        return Update(rate, norm, overflowed)

    def _clipped(self, gradients: Tensors) -> tuple[Tensors, tf.Tensor]:
        norm = tf.linalg.global_norm(list(gradients.values()))
        scale = tf.minimum(self._clip_norm / norm, 1.0) if self._clip_norm else 1.0
        return {name: gradient * scale for name, gradient in gradients.items()}, norm

    def _move(
        self, gradients: Tensors, muon_state: Tensors, orthogonal: list[tf.Tensor], rate: tf.Tensor
    ) -> None:
        for name, value in muon_state.items():
            self._muon.state[name].assign(value)
        count = tf.cast(self.step.assign_add(1), tf.float32)
        directions = self._adam.directions(gradients, count) | self._muon.directions(orthogonal)
        for name, direction in directions.items():
            weight = self.weights[name]
            if name in self._decayed:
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


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up, a plateau, and a linear decay to zero over the last 70% of the steps."""

    peak: float
    warmup_steps: int
    steps: int

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        """Return the rate of the update that follows `step` finished ones, as in Keras."""
        rising = tf.cast(step + 1, tf.float32) / max(self.warmup_steps, 1)
        falling = tf.cast(self.steps - step, tf.float32) / (DECAY_SHARE * self.steps)
        return self.peak * tf.minimum(tf.minimum(rising, falling), 1.0)


class AdamW:
    """Adam's direction for each weight. `Optimizer` adds the decoupled weight decay."""

    EPSILON = 1e-8

    def __init__(self, weights: Weights, momentum: float) -> None:
        self._names, self._momentum = list(weights), momentum
        self.state = _zeros(weights, "mean") | _zeros(weights, "square")

    def directions(self, gradients: Tensors, count: tf.Tensor) -> Tensors:
        """Return the direction to subtract from each weight. `count` includes this update."""
        of_mean, of_square = (1 / (1 - keep**count) for keep in (self._momentum, _KEEP_SQUARES))
        directions = {}
        for name in self._names:
            means, squares = self.state[f"{name}.mean"], self.state[f"{name}.square"]
            means.assign(mean := _average(means, gradients[name], self._momentum))
            squares.assign(square := _average(squares, tf.square(gradients[name]), _KEEP_SQUARES))
            directions[name] = mean * of_mean / (tf.sqrt(square * of_square) + self.EPSILON)
        return directions


class Muon:
    """Nesterov momentum with its singular values brought near 1, for the blocks' matrices.

    The method is Keller Jordan's (2024). Each update is scaled to the root mean square of Adam's,
    about 0.2 (arXiv 2502.16982), so that one rate and one decay serve both rules at any width.

    `balanced` first divides each row and each column by the usual size of its gradients, as
    Adafactor does, so that a few loud channels do not decide the singular vectors.
    """

    SIZE = 0.2

    def __init__(self, weights: Weights, maps: Mapping[str, int], balanced: bool) -> None:
        self._maps, self._balanced, self._momentum = maps, balanced, 0.9 if balanced else 0.95
        self._shapes = {name: weight.shape for name, weight in weights.items()}
        self.state = _zeros(weights, "mean")
        # Matrices of one shape go through the iteration as one batch, which compiles once.
        groups = defaultdict(list)
        for name, weight in weights.items():
            rows, columns = weight.shape
            shape = (rows, columns // maps[name]) if maps[name] > 1 else sorted(weight.shape)
            groups[tuple(shape)].append(name)
            if balanced:
                for part, size in (("rows", [rows, 1]), ("columns", [columns])):
                    self.state[f"{name}.{part}"] = tf.Variable(tf.zeros(size), trainable=False)
        self._groups = list(groups.values())

    def next_state(self, gradients: Tensors) -> Tensors:
        """Return what `state` is to hold after this step. No variable changes."""
        values = {}
        for name in self._shapes:
            gradient = gradients[name]
            seen = [("mean", gradient, self._momentum)]
            if self._balanced:
                squares = tf.square(gradient)
                seen.append(("rows", tf.reduce_mean(squares, 1, keepdims=True), _KEEP_SQUARES))
                seen.append(("columns", tf.reduce_mean(squares, 0), _KEEP_SQUARES))
            for part, now, keep in seen:
                values[f"{name}.{part}"] = _average(self.state[f"{name}.{part}"], now, keep)
        return values

    def orthogonal(
        self, gradients: Tensors, state: Tensors, replica: tf.Tensor | int = 0, replicas: int = 1
    ) -> list[tf.Tensor]:
        """Return each group's batch of matrices, with zeros for those of other replicas."""
        results = []
        for names in self._groups:
            batch = tf.concat([self._matrices(name, gradients[name], state) for name in names], 0)
            if replicas == 1:
                results.append(orthogonalised(batch))
                continue
            count, *shape = batch.shape
            padded = tf.pad(batch, [[0, -count % replicas], [0, 0], [0, 0]])
            own = orthogonalised(tf.gather(tf.reshape(padded, [replicas, -1, *shape]), replica))
            placed = tf.where((tf.range(replicas) == replica)[:, None, None, None], own, 0.0)
            results.append(tf.reshape(placed, [-1, *shape])[:count])
        return results

    def directions(self, orthogonal: list[tf.Tensor]) -> Tensors:
        """Give each weight its part of what `orthogonal` returned."""
        directions = {}
        for names, batch in zip(self._groups, orthogonal, strict=True):
            scaled = batch * self.SIZE * batch.shape[2] ** 0.5
            parts = tf.split(scaled, [self._maps[name] for name in names])
            for name, part in zip(names, parts, strict=True):
                joined = tf.concat(tf.unstack(part), 1)
                is_turned = joined.shape != self._shapes[name]
                directions[name] = tf.transpose(joined) if is_turned else joined
        return directions

    def _matrices(self, name: str, gradient: tf.Tensor, state: Tensors) -> tf.Tensor:
        ahead = _average(state[f"{name}.mean"], gradient, self._momentum)
        if self._balanced:
            rows, columns = state[f"{name}.rows"], state[f"{name}.columns"]
            # Either mean is that of all squares. Dividing by it keeps the product from underflow.
            usual = tf.reduce_mean(rows) + 1e-30
            ahead *= tf.math.rsqrt((rows / usual) * (columns / usual) + 1e-6)
        return _as_wide_matrices(ahead, self._maps[name])


def orthogonalised(x: tf.Tensor) -> tf.Tensor:
    """Apply five Newton-Schulz steps to each of a batch of wide matrices.

    A matrix's singular values end between 0.68 and 1.2, except for those that began below about a
    thousandth of its norm.
    """
    x /= tf.sqrt(tf.reduce_sum(tf.square(x), [1, 2], keepdims=True)) + 1e-12
    rows, columns = x.shape[1:]
    if rows < 128 or columns < 2 * rows:
        for _ in range(_NEWTON_SCHULZ_STEPS):
            x = _LINEAR * x + tf.matmul(_higher_terms(tf.matmul(x, x, transpose_b=True)), x)
        return x
    # The same steps on the small Gram matrix alone, which saves 44% of the work at four to one.
    gram, product = tf.matmul(x, x, transpose_b=True), None
    for _ in range(_NEWTON_SCHULZ_STEPS):
        factor = _LINEAR * tf.eye(rows) + _higher_terms(gram)
        product = factor if product is None else tf.matmul(factor, product)
        gram = tf.matmul(factor, tf.matmul(gram, factor))
    return tf.matmul(product, x)


def _higher_terms(gram: tf.Tensor) -> tf.Tensor:
    return _CUBIC * gram + _QUINTIC * tf.matmul(gram, gram)


def _as_wide_matrices(matrix: tf.Tensor, maps: int) -> tf.Tensor:
    """Return a weight's maps as [count, rows, columns], with no more rows than columns."""
    if maps > 1:  # such as queries, keys and values, stored side by side
        return tf.stack(tf.split(matrix, maps, 1))
    return (tf.transpose(matrix) if matrix.shape[0] > matrix.shape[1] else matrix)[None]


def _average(before: tf.Variable | tf.Tensor, value: tf.Tensor, keep: float) -> tf.Tensor:
    """Return the next value of a moving average."""
    return keep * before + (1 - keep) * value


def _zeros(weights: Weights, part: str) -> dict[str, tf.Variable]:
    return {
        f"{name}.{part}": tf.Variable(tf.zeros(weight.shape), trainable=False)
        for name, weight in weights.items()
    }


def auto_precision(device_kind: str) -> str:
    """Choose the type of matrix products: bfloat16 if the device has it, or float16 on older GPUs.

    A CPU gets float32, unless a new run has found that it `suits_bfloat16`.
    Weights, norms, softmax and the optimizer are float32 under every precision.
    """
    if device_kind != "GPU":
        return "bfloat16" if device_kind == "TPU" else "float32"
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    generation = min(detail.get("compute_capability", (0, 0))[0] for detail in details)
    return "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"


def suits_bfloat16(width: int) -> bool:
    """Whether a model trains clearly faster in bfloat16 on this CPU.

    At width 128 it is 1.4 times as fast, and at 64 only 1.07. A CPU without the instructions would
    only widen the numbers again, and no earlier TensorFlow has been measured.
    """
    is_recent = Version(tf.__version__).release >= (2, 22)
    return width >= 128 and is_recent and "avx512_bf16" in processor_features()


@contextlib.contextmanager
def computing_in(precision: str) -> Iterator[None]:
    """Make the layers built inside compute in this type, then restore the caller's Keras policy."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


class LossScale:
    """A power of two that keeps float16 gradients between underflow and overflow.

    It halves when a step overflows, and doubles after `PATIENCE` steps that did not.
    """

    # The loss is a sum over tokens, so its gradient is already far larger than a mean's.
    FIRST, SMALLEST, LARGEST = 2.0**8, 2.0**-14, 2.0**15
    PATIENCE = 1000

    def __init__(self) -> None:
        self.value = tf.Variable(self.FIRST, trainable=False)
        self._calm_steps = tf.Variable(0.0, trainable=False)
        self.state = {"loss_scale": self.value, "loss_scale.calm_steps": self._calm_steps}

    def overflowed(self, norm: tf.Tensor) -> tf.Tensor:
        """Adjust the scale to a step's gradient norm, and say whether to take that step again."""
        value = tf.convert_to_tensor(self.value)
        overflow = ~tf.math.is_finite(norm) & (value > self.SMALLEST)
        calm = tf.where(overflow, 0.0, self._calm_steps + 1)
        factor = tf.where(overflow, 0.5, tf.where(calm >= self.PATIENCE, 2.0, 1.0))
        self.value.assign(tf.minimum(value * factor, self.LARGEST))
        self._calm_steps.assign(calm % self.PATIENCE)
        return overflow
