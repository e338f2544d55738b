from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from tokenloom import GPT2, GPT2Config, load_dataset
from tokenloom.trainer.loop.optimizer import computing_in
from tokenloom.trainer.model import loss
from tokenloom.trainer.model.objective import Objective

END = 256


@pytest.fixture(scope="module")
def model():
    model = GPT2(GPT2Config(vocab_size=257, n_positions=16, n_embd=16, n_layer=1, n_head=2))
    # First weights are so small that a token's context hardly matters to its loss.
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign_add(rng.normal(0, 0.3, weight.shape))
    return model


def summed_loss(model, *batch):
    return Objective(model.backbone).loss(batch)[0]


def plain_loss(model, ids, targets, weights=1.0):
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, model(ids))
    return tf.reduce_sum(losses * weights)


def test_a_packed_rows_loss_is_that_of_its_documents_alone(model, commit_shards, tmp_path):
    texts = ["warp", "weft", "to"]
    commit_shards(tmp_path, [texts])
    ((inputs, targets, weights),) = load_dataset(tmp_path, batch_size=1)
    assert inputs["segment_ids"].numpy().max() == 3 and weights[0, -1] == 0

    alone = sum(
        float(plain_loss(model, np.array([[END, *ids]]), np.array([[*ids, END]])))
        for ids in map(str.encode, texts)
    )
    assert float(summed_loss(model, inputs, targets, weights)) == pytest.approx(alone, rel=1e-5)
    unseparated = summed_loss(model, inputs["input_ids"], targets, weights)
    assert float(unseparated) != pytest.approx(alone, rel=1e-3)


# Of tiles of 100, the third is partly padding and the fourth wholly.
@pytest.mark.parametrize(
    ("chunk", "tile", "compiled"), [(100, 512, False), (7, 100, False), (7, 100, True)]
)
def test_chunks_give_the_plain_loss_and_gradients(model, monkeypatch, chunk, tile, compiled):
    monkeypatch.setattr(loss, "_chunk_tokens", lambda vocabulary: chunk)
    monkeypatch.setattr(loss, "_tile_rows", lambda width: tile)
    rng = np.random.default_rng(1)
    ids, targets = rng.integers(0, 257, (2, 3, 11))
    weights = rng.choice(np.float32([0, 0.5, 1]), (3, 11))

    def with_gradients(function, targets):
        with tf.GradientTape() as tape:
            mean = function(model, ids, targets, weights) / 33
        return [mean, *tape.gradient(mean, model.weights)]

    ours = tf.function(with_gradients, jit_compile=True) if compiled else with_gradients
    ignored = np.where(weights == 0, -100, targets)
    pairs = zip(ours(summed_loss, ignored), with_gradients(plain_loss, targets), strict=True)
    for got, expected in pairs:
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bits_tell_apart_logits_that_all_lie_far_from_zero(model, precision):
    with computing_in(precision):
        narrow = GPT2(model.config)
    wide, rng = GPT2(model.config), np.random.default_rng(2)
    for each in (narrow, wide):  # as in pretrained GPT-2, all rows share a large part
        each.set_weights(model.get_weights())
        each.backbone.final_norm.bias.assign_add(np.full(16, 2.0))
        each.backbone.tokens.weight.assign_sub(np.full((384, 16), 30.0))
    ids, targets = rng.integers(0, 257, (2, 3, 11))
    assert np.max(wide(ids)) < -500
    hidden = wide.backbone(ids)
    np.testing.assert_allclose(narrow.backbone.logits(hidden), wide(ids), rtol=0, atol=0.1)

    # As in training. Uncompiled, a CPU that lacks bfloat16 rounds a product's partial sums too.
    @tf.function(jit_compile=True)
    def loss_and_gradient(hidden, dtype):
        table = wide.backbone.output_table()
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            mean = loss.summed_loss(tf.cast(hidden, dtype), table, targets, ids * 0 + 1 / 33, 257)
        return mean, tape.gradient(mean, hidden)

    got, expected = loss_and_gradient(hidden, precision), loss_and_gradient(hidden, "float32")
    assert float(got[0]) == pytest.approx(float(expected[0]), abs=0.01)
    np.testing.assert_allclose(got[1], expected[1], rtol=0, atol=1e-3)


def test_an_accelerator_gets_few_large_products_and_the_same_loss(monkeypatch):
    rng = np.random.default_rng(3)
    hidden, table = (rng.normal(size=(rows, 8)).astype(np.float32) for rows in (1100, 20_096))
    targets = rng.integers(0, 20_000, 1100)

    def loss_and_logits(has_accelerator):
        monkeypatch.setattr(loss, "has_accelerator", lambda: has_accelerator)
        with mock.patch.object(loss, "_cross_entropy", wraps=loss._cross_entropy) as called:
            total = loss.summed_loss(hidden, table, targets, np.ones(1100), 20_000)
        return float(total), [tile.shape for call in called.call_args_list for tile in call[0][0]]

    (on_cpu, small), (on_gpu, large) = map(loss_and_logits, (False, True))
    assert len(small) == 9 and large == [(1100, 20_096)]
    assert on_gpu == pytest.approx(on_cpu, rel=1e-6)
