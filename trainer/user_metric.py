"""A user's own metric, over real tokens, for both `train` and `fit`."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.trainer.user_loss import expects_probabilities, targets_for

_CHOICES = 'Pass "accuracy", a Keras metric, or a function of (targets, logits).'

# These score each output on its own, and a language model chooses one token among many.
_UNSUITED = (
    keras.metrics.AUC,
    keras.metrics.BinaryAccuracy,
    keras.metrics.BinaryCrossentropy,
    keras.metrics.FBetaScore,
    keras.metrics.MeanAbsoluteError,
    keras.metrics.MeanSquaredError,
    keras.metrics.Precision,
    keras.metrics.Recall,
)


def as_metric(given: Any) -> keras.Metric:
    """A Keras metric of `targets_for(metric, ...)` and logits, with the tokens' weights."""
    if given in ("accuracy", "acc"):
        return keras.metrics.SparseCategoricalAccuracy(name=given)
    check_takes_logits(given)
    metric = keras.metrics.get(given)
    if isinstance(metric, _UNSUITED) or type(metric) in (keras.metrics.Mean, keras.metrics.Sum):
        raise TokenloomError(f"{type(metric).__name__} does not score next tokens. {_CHOICES}")
    if not isinstance(metric, keras.Metric):
        return _TokenMean(metric)
    if isinstance(given, str):
        metric.name = given
    return metric


def check_takes_logits(given: Any) -> None:
    """Refuse what is no metric, or would give a wrong figure for logits without a word."""
    if given in ("accuracy", "acc"):
        return
    if isinstance(given, type):
        raise TokenloomError(f"the metric is the class {given.__name__}. Pass an instance of it.")
    try:
        metric = keras.metrics.get(given)
    except (TypeError, ValueError):
        metric = None
    if metric is None:
        raise TokenloomError(f"{given!r} is not a metric. {_CHOICES}")
    if type(metric) is keras.metrics.Accuracy:
        raise TokenloomError('Accuracy() compares ids, and the model gives logits. Use "accuracy".')
    if expects_probabilities(metric):
        raise TokenloomError(
            f"the metric {_name(metric)} expects probabilities, and the model gives logits.\n"
            "Use its class in keras.metrics, with from_logits=True."
        )


class _TokenMean(keras.metrics.Mean):
    """The mean of a function of `(targets, logits)`, which knows nothing of padding."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(name=_name(function))
        self._function = function
        self._reduces = False

    def update_state(self, targets: tf.Tensor, logits: tf.Tensor, sample_weight: tf.Tensor) -> None:
        if not self._reduces:
            values = self._values(targets, logits)
            self._reduces = values.shape.rank in (0, 1)
            if not self._reduces and not values.shape.is_compatible_with(targets.shape):
                raise TokenloomError(
                    f'the metric "{self.name}" returns the shape {values.shape}, for targets of '
                    f"{targets.shape}.\nReturn a value for each token, shaped as the targets."
                )
        if self._reduces:  # its own mean would count padding, so it gets one row of real tokens
            real = [tf.boolean_mask(part, sample_weight != 0)[None] for part in (targets, logits)]
            values = tf.reduce_mean(self._values(*real))
            sample_weight = tf.reduce_sum(sample_weight)
        super().update_state(tf.where(sample_weight == 0, 0.0, values), sample_weight)

    def _values(self, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        given = self._function
        function = given.call if isinstance(given, keras.losses.Loss) else given
        return tf.cast(function(targets_for(given, targets, logits), logits), tf.float32)


def _name(metric: Any) -> str:
    name = getattr(metric, "__name__", None) or getattr(metric, "name", type(metric).__name__)
    return str(name).strip("<>")
