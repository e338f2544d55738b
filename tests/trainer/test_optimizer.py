import keras
import numpy as np
import pytest
import tensorflow as tf

from tokenloom.trainer.optimizer import Optimizer
from tokenloom.trainer.schedule import Schedule


@pytest.mark.parametrize("clip_norm", [0, 1.5])
def test_updates_match_keras_adamw_with_no_decay_of_vectors(clip_norm):
    rng = np.random.default_rng(0)
    start = {"matrix": rng.normal(size=(3, 4)), "bias": rng.normal(size=4)}
    ours = {name: tf.Variable(value, dtype=tf.float32) for name, value in start.items()}
    theirs = [keras.Variable(value, dtype="float32", name=name) for name, value in start.items()]
    optimizer = Optimizer(ours, lambda step: tf.constant(0.05), 0.1, clip_norm)
    reference = keras.optimizers.AdamW(
        0.05, 0.1, beta_2=0.99, epsilon=1e-8, global_clipnorm=clip_norm or None
    )
    reference.exclude_from_weight_decay(var_names=["bias"])

    for scale in (0.1, 5, 0.2, 2):  # under and over the limit
        gradients = {
            name: tf.constant(scale * rng.normal(size=value.shape), tf.float32)
            for name, value in start.items()
        }
        optimizer.apply(gradients)
        reference.apply(list(gradients.values()), theirs)
    for weight, expected in zip(ours.values(), theirs, strict=True):
        np.testing.assert_allclose(weight.numpy(), expected.numpy(), rtol=0, atol=1e-5)


def test_the_rate_rises_holds_and_falls():
    rates = Schedule(peak=2.0, warmup_steps=10, steps=100)(tf.range(100, dtype=tf.int64)).numpy()
    np.testing.assert_allclose(rates[:10], np.arange(1, 11) / 5, rtol=1e-6)
    np.testing.assert_allclose(rates[10:31], 2, rtol=1e-6)
    np.testing.assert_allclose(rates[30:], np.arange(70, 0, -1) / 35, rtol=1e-6)
