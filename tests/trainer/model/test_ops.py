import re

import numpy as np
import pytest
import tensorflow as tf

from tokenloom import GPT2, GPT2Config
from tokenloom.trainer.loop import optimizer
from tokenloom.trainer.model.config import NORM_EPSILON
from tokenloom.trainer.model.objective import Objective
from tokenloom.trainer.model.ops import gelu, layer_norm, linear, softmax, unchanged


def stock_norm(x, gain, bias):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, bias, gain, NORM_EPSILON)


def value_and_gradients(function, arguments, up):
    with tf.GradientTape() as tape:
        tape.watch(arguments)
        result = function(*arguments)
    return [result, *tape.gradient(result, arguments, up)]


# Odd sizes take the plain product; multiples of 64 turn the left side, or the right one.
@pytest.mark.parametrize("rows, width, out", [(5, 7, 3), (128, 128, 192), (192, 256, 128)])
@pytest.mark.parametrize(
    "first, stock, parameters",
    [
        (unchanged, tf.identity, 0),
        (layer_norm, stock_norm, 2),
        (gelu, lambda x: tf.nn.gelu(x, approximate=True), 0),
    ],
    ids=["plain", "norm", "gelu"],
)
def test_the_gradients_are_those_of_stock_operations_in_float64(
    first, stock, parameters, rows, width, out
):
    rng = np.random.default_rng(0)
    shapes = [(rows, out), (rows, width), (width, out), *[(width,)] * parameters]
    up, *arguments = (tf.constant(rng.normal(0.5, 2, shape), tf.float32) for shape in shapes)
    ours = value_and_gradients(lambda x, w, *p: linear(x, w, first, *p), arguments, up)
    up, *arguments = (tf.cast(t, tf.float64) for t in (up, *arguments))
    exact = value_and_gradients(lambda x, w, *p: stock(x, *p) @ w, arguments, up)
    for got, wanted in zip(ours, exact, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max(), rtol=0)


@pytest.mark.parametrize(("dtype", "error"), [(tf.float32, 1e-6), (tf.bfloat16, 1e-2)])
def test_the_softmax_and_its_gradient_are_the_stock_ones(dtype, error):
    up, scores = tf.cast(np.random.default_rng(0).normal(size=(2, 6, 6)), dtype)
    mask = tf.where(np.tri(6, dtype=bool), 0.0, -1e30)
    ours = value_and_gradients(lambda x: softmax(x, mask), [scores], up)
    up, scores, mask = (tf.cast(t, tf.float64) for t in (up, scores, mask))
    exact = value_and_gradients(lambda x: tf.nn.softmax(x + mask), [scores], up)
    for got, wanted in zip(ours, exact, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(tf.cast(got, tf.float64), wanted, atol=error, rtol=0)


@pytest.mark.skipif(tf.config.list_physical_devices("GPU"), reason="about XLA's CPU kernels")
def test_no_bfloat16_product_is_left_to_a_plain_loop():
    """Which is 20 to 40 times as slow, and what XLA does if it folds a transposition back late."""
    with optimizer.computing_in("bfloat16"):
        model = GPT2(GPT2Config(vocab_size=512, n_positions=128, n_embd=128, n_layer=1, n_head=2))

    @tf.function(jit_compile=True, autograph=False)
    def gradients(ids):
        with tf.GradientTape() as tape:
            loss, _ = Objective(model.backbone).loss((ids, ids, tf.ones(ids.shape)))
        return tape.gradient(loss, model.trainable_weights)

    program = gradients.experimental_get_compiler_ir(tf.ones((4, 128), tf.int32))("optimized_hlo")
    entry = program[program.index("\nENTRY") :]
    assert re.search(r"= \w+\[128,512\]", entry)
    assert not re.findall(r"= bf16\S+ dot\(.*", entry)
