import keras
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from small_run import run

from tokenloom import GPT2Config
from tokenloom.trainer.loop.optimizer import LossScale, Optimizer, Schedule, orthogonalised
from tokenloom.trainer.model.architectures import new_backbone
from tokenloom.trainer.runs.checkpoints import newest_checkpoint


@pytest.mark.parametrize("clip_norm", [0, 1.5])
def test_updates_match_keras_adamw_with_no_decay_of_vectors(clip_norm):
    rng = np.random.default_rng(0)
    start = {"matrix": rng.normal(size=(3, 4)), "bias": rng.normal(size=4)}
    ours = {name: tf.Variable(value, dtype=tf.float32) for name, value in start.items()}
    theirs = [keras.Variable(value, dtype="float32", name=name) for name, value in start.items()]
    optimizer = Optimizer(ours, lambda step: tf.constant(0.05), 0.1, clip_norm, {"matrix"})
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


def test_weight_decay_takes_its_share_of_matrices_and_none_of_vectors(data, tmp_path):
    def after_a_step(name, **changes):
        run(data, tmp_path / name, steps=1, debug=True, **changes)
        return load_file(newest_checkpoint(tmp_path / name) / "model.safetensors")

    start = after_a_step("start", learning_rate=0)
    plain = after_a_step("plain", learning_rate=0.1, weight_decay=0)
    decayed = after_a_step("decayed", learning_rate=0.1, weight_decay=0.5)
    for name, weight in start.items():
        share = 0.1 * 0.5 if weight.ndim > 1 else 0
        np.testing.assert_allclose(plain[name] - decayed[name], share * weight, rtol=0, atol=1e-6)


def test_the_rate_rises_holds_and_falls():
    rates = Schedule(peak=2.0, warmup_steps=10, steps=100)(tf.range(100, dtype=tf.int64)).numpy()
    np.testing.assert_allclose(rates[:10], np.arange(1, 11) / 5, rtol=1e-6)
    np.testing.assert_allclose(rates[10:31], 2, rtol=1e-6)
    np.testing.assert_allclose(rates[30:], np.arange(70, 0, -1) / 35, rtol=1e-6)


def test_muon_moves_each_map_by_its_gradients_singular_vectors_alone():
    rng = np.random.default_rng(0)
    shapes = {
        "h.0.attn.c_attn.weight": (8, 24),
        "h.0.mlp.c_proj.weight": (32, 8),
        "wte.weight": (5, 8),
    }
    weights = {name: tf.Variable(tf.zeros(shape)) for name, shape in shapes.items()}
    gradients = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    gradients["h.0.attn.c_attn.weight"][:, :8] *= 1000  # which must not drown the other two maps
    muon = new_backbone(GPT2Config(5, 4, 8, 1, 2)).muon_matrices()
    Optimizer(weights, lambda step: tf.constant(1.0), 0, 0, muon=muon).apply(gradients)

    def maps(tensors):
        joined, tall = (np.asarray(tensors[name]) for name in list(shapes)[:2])
        return [*np.split(joined, 3, axis=1), tall]

    for gradient, moved in zip(maps(gradients), maps(weights), strict=True):
        left, _, right = np.linalg.svd(gradient, full_matrices=False)
        middle = left.T @ -moved @ right.T / (0.2 * max(moved.shape) ** 0.5)
        np.testing.assert_allclose(middle, np.diag(np.diag(middle)), atol=1e-4)
        assert 0.68 < np.diag(middle).min() <= np.diag(middle).max() < 1.21
    # The embedding is AdamW's, whose first step is the gradient's sign.
    np.testing.assert_allclose(weights["wte.weight"], -np.sign(gradients["wte.weight"]), atol=1e-4)


def test_an_overflow_changes_nothing_but_the_loss_scale():
    weights = {"bias": tf.Variable([1.0, 2.0])}
    optimizer = Optimizer(weights, lambda step: tf.constant(0.5), 0, 1, scales_loss=True)
    assert optimizer.apply({"bias": tf.constant([np.inf, 1])}).overflowed
    assert (weights["bias"].numpy().tolist(), int(optimizer.step)) == ([1, 2], 0)
    assert float(optimizer.loss_scale.value) == LossScale.FIRST / 2

    assert not optimizer.apply({"bias": tf.constant([1.0, 1])}).overflowed
    np.testing.assert_allclose(weights["bias"], [0.5, 1.5], atol=1e-5)
    calm = tf.function(lambda: optimizer.loss_scale.overflowed(tf.constant(1.0)))
    for _ in range(LossScale.PATIENCE - 1):
        calm()
    assert float(optimizer.loss_scale.value) == LossScale.FIRST


@pytest.mark.parametrize("rank", [128, 5])
def test_a_wide_matrix_gets_the_same_steps_through_its_gram_matrix(rank):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(128, rank)) * np.logspace(0, -4, rank)) @ rng.normal(size=(rank, 512))
    left, values, right = np.linalg.svd(x / np.linalg.norm(x), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    found = orthogonalised(tf.constant(x[None], tf.float32))[0].numpy()
    expected = left * values @ right
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


SHAPES = {"joined": (8, 24), "tall": (32, 8), "wide": (8, 32), "square": (8, 8), "table": (5, 8)}
MAPS = {"joined": 3, "tall": 1, "wide": 1, "square": 1}


def balanced_optimizer():
    weights = {name: tf.Variable(tf.zeros(shape)) for name, shape in SHAPES.items()}
    return Optimizer(weights, lambda step: tf.constant(1.0), 0, 1, muon=MAPS, balanced=True)


def some_gradients(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def test_balanced_muon_is_not_led_by_a_loud_row_or_column():
    def likeness(optimizer):
        """The cosine between the updates for a gradient of signs, and for one with loud parts."""
        even, moved = {name: np.sign(g) for name, g in some_gradients(0).items()}, []
        for loudness in (1, 20):
            gradients, made = {name: g.copy() for name, g in even.items()}, optimizer()
            gradients["tall"][:3] *= loudness
            gradients["tall"][:, 2] *= loudness
            made.apply(gradients)
            moved.append(made.weights["tall"].numpy().ravel())
        return np.corrcoef(moved)[0, 1]

    def plain():
        return Optimizer(balanced_optimizer().weights, lambda step: 1.0, 0, 1, muon=MAPS)

    assert likeness(balanced_optimizer) > 0.999 and likeness(plain) < 0.8


def test_a_step_without_a_gradient_moves_nothing():
    optimizer = balanced_optimizer()
    optimizer.apply({name: tf.zeros(shape) for name, shape in SHAPES.items()})
    assert not any(weight.numpy().any() for weight in optimizer.weights.values())


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_replicas_share_the_matrices_and_make_the_same_update(replicas):
    alone, together = balanced_optimizer(), balanced_optimizer()
    for gradients in map(some_gradients, range(2)):
        shares = [together.share(gradients, tf.constant(n), replicas) for n in range(replicas)]
        counts = [sum(int(np.any(group, (1, 2)).sum()) for group in own) for own in shares]
        assert sum(counts) == 6 and max(counts) == -(-4 // replicas) + 1
        together.apply(gradients, [sum(parts) for parts in zip(*shares, strict=True)])
        alone.apply(gradients)
    for name, weight in alone.weights.items():
        np.testing.assert_allclose(together.weights[name], weight, rtol=0, atol=1e-5)
