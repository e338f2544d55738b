"""The loss and the metrics of `GPT2.compile`, over real tokens only."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import keras
import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.trainer.inputs import Inputs
from tokenloom.trainer.loss import summed_loss
from tokenloom.trainer.user_loss import UserLoss, targets_for
from tokenloom.trainer.user_metric import as_metric

if TYPE_CHECKING:
    from tokenloom.trainer.model import GPT2


class Objective:
    def __init__(self, loss: Any = None, metrics: Sequence[Any] = ()) -> None:
        # transformers' TensorFlow models had more outputs, so scripts say [loss, None, None].
        if isinstance(loss, list | tuple) and loss and all(rest is None for rest in loss[1:]):
            loss = loss[0]
        if loss is None:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self._loss = UserLoss(loss)
        self.ignore_class = self._loss.ignore_class
        self.metrics = list(map(as_metric, metrics))
        names = ["loss", *(metric.name for metric in self.metrics)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise TokenloomError(f'two results are named "{twice[0]}". Give a metric another name.')
        self._needs_logits = (
            bool(metrics) or type(loss) is not keras.losses.SparseCategoricalCrossentropy
        )

    def measure(
        self, model: "GPT2", inputs: Inputs, targets: tf.Tensor, weights: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Update the metrics. Returns the summed loss, and the weight of the tokens in that sum."""
        # A subclass's own `call` must not be bypassed.
        if not self._needs_logits and type(model).call.__module__.startswith("tokenloom."):
            keys = model.backbone.draw_keys(tf.shape(targets)[0]) if training else None
            return summed_loss(model, inputs, targets, weights, keys), tf.reduce_sum(weights)
        logits = model(inputs, training=training)
        for metric in self.metrics:
            given = targets_for(metric, targets, logits)
            metric.update_state(given, tf.stop_gradient(logits), sample_weight=weights)
        return self._loss.summed(targets, logits, weights), tf.reduce_sum(weights)
