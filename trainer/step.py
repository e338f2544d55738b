"""One step of training or of validation, on every replica.

    each replica:   summed loss and its gradient, over its rows    (XLA)
    all together:   sum the losses, gradients and token counts     (all-reduce)
    each replica:   divide by the count, clip, update              (XLA)

Only sums are taken before the all-reduce, so the update is the same however the rows are divided
among replicas and accumulated parts, also when rows hold different numbers of tokens.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tokenloom.trainer.loss import summed_loss
from tokenloom.trainer.model import GPT2
from tokenloom.trainer.optimizer import Optimizer
from tokenloom.trainer.reader import Batch

Step = Callable[[], dict[str, float]]


class Sums(NamedTuple):
    loss: tf.Tensor
    tokens: tf.Tensor
    gradients: dict[str, tf.Tensor]


class Steps:
    """Makes the functions that take a step, each on the next element of a distributed iterator."""

    def __init__(
        self, strategy: tf.distribute.Strategy, model: GPT2, optimizer: Optimizer, accumulate: int
    ) -> None:
        self._strategy, self._model, self._optimizer = strategy, model, optimizer
        self._accumulate = accumulate
        # The all-reduce cannot be compiled, so the strategy gets plain functions that call these.
        self._gradients = _compiled(self._gradients_of)
        self._update = _compiled(self._update_with)
        self._loss = _compiled(self._loss_of)

    def training(self, batches: Iterator[Any]) -> Step:
        """Gives the summed `loss`, the `tokens`, the learning `rate` and the gradient's `norm`."""
        return _on_every_replica(self._strategy, self._train, batches)

    def validation(self, batches: Iterator[Any]) -> Step:
        """Gives the summed `loss` and the `tokens`."""
        return _on_every_replica(self._strategy, self._validate, batches)

    def _train(self, element: tuple[Batch, tf.Tensor]) -> dict[str, tf.Tensor]:
        sums = _all_reduce(self._accumulated(element))
        rate, norm = self._update(sums)
        return {"loss": sums.loss, "tokens": sums.tokens, "rate": rate, "norm": norm}

    def _validate(self, batch: Batch) -> dict[str, tf.Tensor]:
        return _all_reduce(self._loss(batch))

    def _accumulated(self, element: tuple[Batch, tf.Tensor]) -> Sums:
        count = self._accumulate
        if count == 1:
            return self._gradients(*element)
        parts = tf.nest.map_structure(lambda t: tf.stack(tf.split(t, count)), element)

        def add_part(i: tf.Tensor, total: Sums) -> tuple[tf.Tensor, Sums]:
            part = tf.nest.map_structure(lambda t: t[i], parts)
            return i + 1, tf.nest.map_structure(tf.add, total, self._gradients(*part))

        zeros = {name: tf.zeros(weight.shape) for name, weight in self._optimizer.weights.items()}
        start = (0, Sums(tf.zeros(()), tf.zeros(()), zeros))
        # One part at a time, or their activations would be in memory together after all.
        return tf.while_loop(lambda i, _: i < count, add_part, start, parallel_iterations=1)[1]

    def _gradients_of(self, batch: Batch, row_keys: tf.Tensor) -> Sums:
        with tf.GradientTape() as tape:
            loss = summed_loss(self._model, *batch, dropout_keys=row_keys)
        gradients = tape.gradient(loss, dict(self._optimizer.weights))
        # An embedding's gradient comes as slices, in which a row may appear many times.
        dense = {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}
        return Sums(loss, tf.reduce_sum(batch[2]), dense)

    def _update_with(self, sums: Sums) -> tuple[tf.Tensor, tf.Tensor]:
        share = 1 / sums.tokens
        return self._optimizer.apply({name: g * share for name, g in sums.gradients.items()})

    def _loss_of(self, batch: Batch) -> dict[str, tf.Tensor]:
        return {"loss": summed_loss(self._model, *batch), "tokens": tf.reduce_sum(batch[2])}


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, jit_compile=True, autograph=False)


def _all_reduce(sums: Any) -> Any:
    replica = tf.distribute.get_replica_context()
    return replica.all_reduce("SUM", sums) if replica.num_replicas_in_sync > 1 else sums


def _on_every_replica(
    strategy: tf.distribute.Strategy,
    function: Callable[[Any], dict[str, tf.Tensor]],
    batches: Iterator[Any],
) -> Step:
    """`function` must return the same scalars on all replicas."""

    # The iterator is captured: as an argument, it would cost a millisecond or two on every call.
    @tf.function(autograph=False)
    def run() -> dict[str, tf.Tensor]:
        return strategy.experimental_local_results(strategy.run(function, (next(batches),)))[0]

    return lambda: {name: float(value) for name, value in run().items()}
