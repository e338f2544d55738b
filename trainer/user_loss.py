"""A user's own loss, summed over real tokens, for both `train` and `fit`."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.progress import warn

_ONE_HOT_KINDS = (
    keras.losses.CategoricalCrossentropy,
    keras.losses.CategoricalFocalCrossentropy,
    keras.metrics.CategoricalAccuracy,
    keras.metrics.CategoricalCrossentropy,
    keras.metrics.TopKCategoricalAccuracy,
)
_ONE_HOT_FUNCTIONS = (keras.metrics.categorical_accuracy, keras.metrics.top_k_categorical_accuracy)


def expects_probabilities(given: Any) -> bool:
    """Whether this loss or metric is one of Keras's cross-entropies, without from_logits."""
    if getattr(given, "__module__", "").startswith("keras.") and inspect.isfunction(given):
        return "from_logits" in inspect.signature(given).parameters
    return _setting(given, "from_logits") is False


def targets_for(given: Any, targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Token ids, or one-hot rows for the Keras losses and metrics that need them."""
    one_hot = isinstance(given, _ONE_HOT_KINDS) or given in _ONE_HOT_FUNCTIONS
    return tf.one_hot(targets, logits.shape[-1]) if one_hot else targets


def _setting(loss: Any, name: str) -> Any:
    """Or None. Some Keras losses keep a setting as an attribute, and others only pass it on."""
    return getattr(loss, name, getattr(loss, "_fn_kwargs", {}).get(name))


class UserLoss:
    """A Keras loss, or a function `f(targets, logits)` that gives a loss for each token."""

    def __init__(self, loss: Any) -> None:
        if isinstance(loss, type) and issubclass(loss, keras.losses.Loss):
            raise TokenloomError(f"the loss is the class {loss.__name__}. Pass an instance of it.")
        if isinstance(loss, str) or not callable(loss):
            raise TokenloomError(
                f"the loss must be a Keras loss or a function of (targets, logits), not {loss!r}.\n"
                "For plain cross-entropy, pass no loss."
            )
        if expects_probabilities(loss):
            raise TokenloomError(
                "this loss expects probabilities, and the model gives logits.\n"
                "Use keras.losses.SparseCategoricalCrossentropy(from_logits=True), or pass no loss."
            )
        if getattr(loss, "reduction", None) == "sum":
            warn('the loss is averaged over real tokens, although its reduction is "sum".')
        self.ignore_class: int | None = _setting(loss, "ignore_class")
        self._loss = loss
        # A Keras loss's `call` is the part before its own reduction.
        self._function: Callable[..., Any] = (
            loss.call if isinstance(loss, keras.losses.Loss) else loss
        )
        self._warned = False

    def summed(self, targets: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """The sum over tokens of weight × loss. `targets` and `weights` are [batch, length]."""
        targets = tf.where(weights == 0, tf.zeros_like(targets), targets)  # such as -100
        given = targets_for(self._loss, targets, logits)
        losses = tf.cast(self._function(given, logits), tf.float32)
        if losses.shape.rank == 0:
            if not self._warned:
                warn(
                    "the loss returns one number for the whole batch, so padding counts in it. "
                    "Return a loss for each token, [batch, length], and padding is left out."
                )
            self._warned = True
        elif not losses.shape.is_compatible_with(weights.shape):
            raise TokenloomError(
                f"the loss returns the shape {losses.shape}, for targets of {targets.shape} and "
                f"logits of {logits.shape}.\nReturn a loss for each token, shaped as the targets."
            )
        return tf.reduce_sum(tf.where(weights == 0, 0.0, losses * weights))
