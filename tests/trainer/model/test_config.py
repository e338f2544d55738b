"""Reading the config.json of a model of the Llama family."""

import dataclasses

import orjson
import pytest

from tokenloom import TokenloomError
from tokenloom.trainer.model.config import LlamaConfig, RopeScaling, stored_config
from tokenloom.trainer.model.huggingface import ModelFiles, config_from

# The sizes of Llama 3.2 1B.
FIELDS = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "hidden_act": "silu",
    "attention_dropout": 0.0,
}
SCALING = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_theta": 500000, "rope_scaling": {"rope_type": "llama3", **SCALING}},
        {"rope_theta": 500000, "rope_scaling": {"type": "llama3", **SCALING}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **SCALING}},
    ],
)
def test_each_spelling_of_rotary_positions_gives_the_same_config(rope):
    config = config_from(FIELDS | rope, "config.json")
    assert (config.rope_theta, config.rope_scaling) == (500000, RopeScaling(32, 1, 4, 8192))
    assert (config.head_dim, config.parameters) == (64, 1_235_814_400)
    assert stored_config(orjson.loads(orjson.dumps(dataclasses.asdict(config)))) == config


def test_transformers_supplies_what_an_old_config_leaves_out(tmp_path):
    left_out = ("num_key_value_heads", "tie_word_embeddings", "attention_dropout")
    old = {name: value for name, value in FIELDS.items() if name not in left_out}
    (tmp_path / "config.json").write_bytes(orjson.dumps(old))
    expected = LlamaConfig(128256, 131072, 2048, 8192, 16, 32, 32, 64, tie_word_embeddings=False)
    assert ModelFiles("old", tmp_path).config == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma2"}, "not a GPT-2, Llama or Qwen2: its model_type is 'gemma2'"),
        ({"hidden_act": "gelu"}, "hidden_act to 'gelu'"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_scaling is 'linear'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters is 'yarn'"),
        ({"rope_parameters": {"full_attention": {}}}, "one set of parameters"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor must be a number above 0"),
        ({"rope_theta": "large"}, "rope_theta must be a number"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["sliding_attention"]}, "layer_types"),
        ({"num_key_value_heads": 5}, "no multiple of num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads must be"),
        ({"head_dim": 63}, "head_dim is 63"),
        ({"tie_word_embeddings": "yes"}, "tie_word_embeddings must be true or false"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(change, message):
    with pytest.raises(TokenloomError, match=message) as refusal:
        config_from(FIELDS | change, "their/config.json")
    assert "their/config.json" in str(refusal.value)
