"""The Llama backbone and its public class. tests/parity compares its numbers with transformers'."""

import dataclasses

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import load_file, save_file

from tokenloom import GPT2, GPT2Classifier, GPT2Config, Llama, TokenloomError
from tokenloom.trainer.loop.optimizer import computing_in
from tokenloom.trainer.model.architectures import new_backbone
from tokenloom.trainer.model.config import LlamaConfig, RopeScaling
from tokenloom.trainer.model.objective import Objective
from tokenloom.trainer.runs.locate import locate

CONFIG = LlamaConfig(
    *(257, 16, 16, 24, 1, 4, 2, 6),
    tie_word_embeddings=False,
    rope_scaling=RopeScaling(8, 1, 4, 8),
    model_type="qwen2",
)
IDS = np.random.default_rng(0).integers(0, 256, (2, 9))


@pytest.fixture(scope="module")
def model():
    model, rng = Llama(CONFIG), np.random.default_rng(0)
    for weight in model.weights:
        weight.assign_add(rng.normal(0, 0.3, weight.shape))
    return model


def test_a_document_has_the_same_logits_alone_packed_and_after_padding(model):
    segments = np.array([[1, 1, 1, 1, 2, 2, 2, 2, 2], [0, 0, 0, 0, 1, 1, 1, 1, 1]])
    together = model({"input_ids": IDS, "segment_ids": segments})
    np.testing.assert_allclose(together[:, 4:], model(IDS[:, 4:]), rtol=0, atol=1e-5)
    assert np.abs(together[:, 4:] - model(IDS)[:, 4:]).max() > 0.1


def test_the_cache_gives_the_logits_of_a_whole_pass(model):
    cache = model.backbone.new_cache(12)
    decoded = [cache.start(IDS[0, :5].tolist()), *map(cache.advance, IDS[0, 5:].tolist())]
    np.testing.assert_allclose(decoded, model(IDS)[0, 4:], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("precision", "recompute", "limit"),
    [("float32", True, 1e-6), ("bfloat16", True, 0.05), ("float16", False, 0.01)],
)
def test_precisions_and_recomputing_give_the_gradient_of_float32(
    model, precision, recompute, limit
):
    def gradient(backbone):
        with tf.GradientTape() as tape:
            loss, _ = Objective(backbone).loss((IDS[:, :-1], IDS[:, 1:], tf.ones((2, 8))))
        return np.concatenate([np.ravel(part) for part in tape.gradient(loss, backbone.weights)])

    with computing_in(precision):
        other = new_backbone(CONFIG)
    other.set_weights(model.backbone.get_weights())
    other.recompute, expected = recompute, gradient(model.backbone)
    assert np.linalg.norm(gradient(other) - expected) < limit * np.linalg.norm(expected)


@pytest.mark.parametrize("tied", [True, False])
def test_added_tokens_start_as_the_mean_of_bfloat16_tables(tied, tmp_path):
    config = dataclasses.replace(CONFIG, tie_word_embeddings=tied)
    Llama(config).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    stored = {name: value.astype(ml_dtypes.bfloat16) for name, value in load_file(path).items()}
    save_file(stored, path)
    assert sum(value.size for value in stored.values()) == config.parameters
    assert ("lm_head.weight" in stored) != tied

    grown = new_backbone(dataclasses.replace(config, vocab_size=259), seed=1)
    grown.read_weights(locate(tmp_path))
    for name, value in grown.stored_tensors().items():
        expected = stored[name].astype(np.float32)
        if name in ("lm_head.weight", "model.embed_tokens.weight"):
            expected = np.vstack([expected, expected.mean(0), expected.mean(0)])
        np.testing.assert_array_equal(value, expected)


def test_fit_learns_and_a_keras_file_keeps_the_model(tmp_path):
    model = Llama(dataclasses.replace(CONFIG, dropout=0.1))
    model.tokenizer = "bytes"
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(np.tile([256, *b"warp", 256], (30, 1)), batch_size=1, verbose=0)
    model.save(tmp_path / "llama.keras")
    loaded = keras.models.load_model(tmp_path / "llama.keras", compile=False)
    assert (type(loaded), loaded.config) == (Llama, model.config)
    np.testing.assert_array_equal(loaded(IDS), model(IDS))
    assert loaded.generate("w", temperature=0) == "warp"


def test_each_class_names_the_one_that_loads_a_model(model, tmp_path):
    model.save_pretrained(tmp_path)
    for load in GPT2.from_pretrained, GPT2Classifier.from_pretrained:
        with pytest.raises(TokenloomError, match=r"tokenloom\.Llama\.from_pretrained"):
            load(tmp_path)
    with pytest.raises(TokenloomError, match="not a GPT2Config"):
        Llama(GPT2Config(257, 8, 8, 1, 1))
