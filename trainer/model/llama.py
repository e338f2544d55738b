"""The Llama family's transformer, with its weights named and laid out as in a Hugging Face file.

It differs from GPT-2 in RMSNorm, rotary positions, SwiGLU, and heads of keys and values that
several queries share. As there, a batch is one matrix of [batch × length, width], and the residual
stream, the norms, the rotation and the softmax are float32 under any dtype policy.

A .keras file finds each weight by the attribute names of these layers and by the class name
`Block`, so those are part of its format.
"""

import dataclasses
import math

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.trainer.model.attention import attend
from tokenloom.trainer.model.backbone import VOCABULARY_MULTIPLE, Backbone, Context
from tokenloom.trainer.model.config import LlamaConfig
from tokenloom.trainer.model.layers import Embedding, Layer, Projection, RMSNorm, normal, project
from tokenloom.trainer.model.ops import rotated, swiglu


class Attention(Layer):
    def __init__(self, name: str, config: LlamaConfig, rng: np.random.Generator) -> None:
        super().__init__(name)
        self.size, width = config.head_dim, config.hidden_size
        queries, keys = config.query_width, config.key_width
        self.query, self.key, self.value = (
            Projection(f"{name}.{letter}_proj", normal(rng, rows, width), config.has_qkv_bias)
            for letter, rows in (("q", queries), ("k", keys), ("v", keys))
        )
        matrix = _residual_normal(rng, queries, config)
        self.out = Projection(f"{name}.o_proj", matrix, config.attention_bias)

    def call(self, x: tf.Tensor, norm: RMSNorm, context: Context) -> tf.Tensor:
        batch, length = tf.shape(context.visible)[0], tf.shape(context.visible)[1]
        query, key, value = (
            tf.reshape(part, [batch, length, part.shape[1] // self.size, self.size])
            for part in project(x, [self.query, self.key, self.value], norm.operation, norm.weight)
        )
        query, key = (rotated(part, *context.rotation) for part in (query, key))
        return project(attend(query, key, value, context, self.name), [self.out])[0]


class FeedForward(Layer):
    def __init__(self, name: str, config: LlamaConfig, rng: np.random.Generator) -> None:
        super().__init__(name)
        inner, width, bias = config.intermediate_size, config.hidden_size, config.mlp_bias
        self.gate = Projection(f"{name}.gate_proj", normal(rng, inner, width), bias)
        self.up = Projection(f"{name}.up_proj", normal(rng, inner, width), bias)
        self.down = Projection(f"{name}.down_proj", _residual_normal(rng, inner, config), bias)

    def call(self, x: tf.Tensor, norm: RMSNorm) -> tf.Tensor:
        gate, up = project(x, [self.gate, self.up], norm.operation, norm.weight)
        return project(gate, [self.down], swiglu, up)[0]


class Block(Layer):
    def __init__(self, name: str, config: LlamaConfig, rng: np.random.Generator) -> None:
        super().__init__(name)
        width, epsilon = config.hidden_size, config.rms_norm_eps
        self.attention_norm = RMSNorm(f"{name}.input_layernorm", width, epsilon)
        self.attention = Attention(f"{name}.self_attn", config, rng)
        self.feed_forward_norm = RMSNorm(f"{name}.post_attention_layernorm", width, epsilon)
        self.feed_forward = FeedForward(f"{name}.mlp", config, rng)

    def call(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        update = self.attention(x, norm=self.attention_norm, context=context)
        x += context.dropout(tf.cast(update, x.dtype), self.attention.out.name)
        update = self.feed_forward(x, norm=self.feed_forward_norm)
        return x + context.dropout(tf.cast(update, x.dtype), self.feed_forward.down.name)


class LlamaBackbone(Backbone):
    FILE_PREFIX = "model."
    UNUSED_TENSORS = (".rotary_emb.inv_freq",)  # older files hold what follows from the config

    config: LlamaConfig

    def __init__(self, config: LlamaConfig, seed: int) -> None:
        super().__init__(config, seed)
        # NumPy draws the weights, so they depend on the seed and not on the device or strategy.
        rng, shape = np.random.default_rng(seed), (config.vocab_size, config.hidden_size)
        self.tokens = Embedding("embed_tokens", normal(rng, *shape), VOCABULARY_MULTIPLE)
        self.blocks = [Block(f"layers.{i}", config, rng) for i in range(config.num_hidden_layers)]
        self.final_norm = RMSNorm("norm", config.hidden_size, config.rms_norm_eps)
        self.head: Embedding | None = None
        if not config.tie_word_embeddings:
            self.head = Embedding("lm_head", normal(rng, *shape), VOCABULARY_MULTIPLE)

    def hidden_states(self, ids: tf.Tensor, positions: tf.Tensor, context: Context) -> tf.Tensor:
        angles = tf.cast(positions, tf.float32)[:, :, None, None] * _frequencies(self.config)
        context = dataclasses.replace(context, rotation=(tf.cos(angles), tf.sin(angles)))
        x = context.dropout(self.tokens(tf.reshape(ids, [-1])), self.tokens.name)
        for block in self.blocks:
            x = self.run_block(block, x, context)
        shape = [tf.shape(ids)[0], tf.shape(ids)[1], self.sizes.width]
        return tf.reshape(self.final_norm(x), shape)

    def output_table(self) -> keras.Variable:
        return (self.head or self.tokens).weight

    def cache_shapes(self) -> dict[str, tuple[int, int]]:
        shape = self.config.num_key_value_heads, self.config.head_dim
        return {block.attention.name: shape for block in self.blocks}

    def muon_matrices(self) -> dict[str, int]:
        return {name: 1 for name in self.named_weights() if name.endswith("_proj.weight")}

    def activation_bytes(self, seq_len: int) -> int:
        config = self.config
        kept = config.hidden_size + config.query_width + config.key_width + config.intermediate_size
        per_token = 9 * kept + 3 * self.sizes.heads * seq_len  # per block, measured
        return per_token * seq_len * (2 if self.recompute else self.sizes.layers)


def _frequencies(config: LlamaConfig) -> NDArray[np.float32]:
    """Return the angle by which each pair of a head's channels turns from one position to the next.

    Llama 3 reaches a longer context by slowing the pairs that turned only a few times within the
    original one. This is in float32, as in transformers, because late positions magnify rounding.
    """
    exponents = np.arange(0, config.head_dim, 2, dtype=np.float32) / config.head_dim
    # NumPy's power in float32 is a bit off on some processors.
    periods = (config.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies: NDArray[np.float32] = np.reciprocal(periods)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    turns = scaling.original_max_position_embeddings / (2 * math.pi / frequencies)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return ((1 - kept) * frequencies / scaling.factor + kept * frequencies).astype(np.float32)


def _residual_normal(
    rng: np.random.Generator, columns: int, config: LlamaConfig
) -> NDArray[np.float32]:
    """Draw smaller weights, so that the sum of all blocks' outputs does not grow with depth."""
    shrink = np.float32(math.sqrt(2 * config.num_hidden_layers))
    return normal(rng, config.hidden_size, columns) / shrink
