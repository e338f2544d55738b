"""GPT-2's transformer in Keras 3, with its weights named and laid out as in a Hugging Face file.

Between the embedding and the final norm, a batch is one matrix of [batch × length, width], so that
every product with a weight is a plain 2-D one. The residual stream, the norms and the softmax are
float32 under any dtype policy.

A .keras file finds each weight by the attribute names of these layers and by the class name
`Block`, so those are part of its format.
"""

import math

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.trainer.model.attention import attend
from tokenloom.trainer.model.backbone import VOCABULARY_MULTIPLE, Backbone, Context
from tokenloom.trainer.model.config import GPT2Config
from tokenloom.trainer.model.layers import Embedding, Layer, LayerNorm, Linear, normal


class Attention(Layer):
    def __init__(self, name: str, config: GPT2Config, rng: np.random.Generator) -> None:
        super().__init__(name)
        self.heads, self.width = config.n_head, config.n_embd
        # The keys' bias cancels in the softmax. Its gradient is rounding error alone, which Adam
        # would scale up to full steps that differ from one number of replicas to another.
        keys = range(self.width, 2 * self.width)
        self.into = Linear(f"{name}.c_attn", normal(rng, self.width, 3 * self.width), fixed=keys)
        self.out = Linear(f"{name}.c_proj", _residual_normal(rng, self.width, config))

    def call(self, x: tf.Tensor, norm: LayerNorm, context: Context) -> tf.Tensor:
        batch, length = tf.shape(context.visible)[0], tf.shape(context.visible)[1]
        query, key, value = (
            tf.reshape(part, [batch, length, self.heads, self.width // self.heads])
            for part in tf.split(self.into.of_normed(x, norm), 3, axis=-1)
        )
        return self.out(attend(query, key, value, context, self.name))


class FeedForward(Layer):
    def __init__(self, name: str, config: GPT2Config, rng: np.random.Generator) -> None:
        super().__init__(name)
        self.into = Linear(f"{name}.c_fc", normal(rng, config.n_embd, 4 * config.n_embd))
        self.out = Linear(f"{name}.c_proj", _residual_normal(rng, 4 * config.n_embd, config))

    def call(self, x: tf.Tensor, norm: LayerNorm) -> tf.Tensor:
        return self.out.of_gelu(self.into.of_normed(x, norm))


class Block(Layer):
    def __init__(self, name: str, config: GPT2Config, rng: np.random.Generator) -> None:
        super().__init__(name)
        self.attention_norm = LayerNorm(f"{name}.ln_1", config.n_embd)
        self.attention = Attention(f"{name}.attn", config, rng)
        self.feed_forward_norm = LayerNorm(f"{name}.ln_2", config.n_embd)
        self.feed_forward = FeedForward(f"{name}.mlp", config, rng)

    def call(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        update = self.attention(x, norm=self.attention_norm, context=context)
        x += context.dropout(tf.cast(update, x.dtype), self.attention.out.name)
        update = self.feed_forward(x, norm=self.feed_forward_norm)
        return x + context.dropout(tf.cast(update, x.dtype), self.feed_forward.out.name)


class GPT2Backbone(Backbone):
    FILE_PREFIX = "transformer."
    UNUSED_TENSORS = (".attn.bias", ".attn.masked_bias")  # older files hold attention masks

    def __init__(self, config: GPT2Config, seed: int) -> None:
        super().__init__(config, seed)
        # NumPy draws the weights, so they depend on the seed and not on the device or strategy.
        rng = np.random.default_rng(seed)
        table = normal(rng, config.vocab_size, config.n_embd)
        self.tokens = Embedding("wte", table, VOCABULARY_MULTIPLE)
        self.positions = Embedding("wpe", normal(rng, config.n_positions, config.n_embd))
        self.blocks = [Block(f"h.{i}", config, rng) for i in range(config.n_layer)]
        self.final_norm = LayerNorm("ln_f", config.n_embd)

    def hidden_states(self, ids: tf.Tensor, positions: tf.Tensor, context: Context) -> tf.Tensor:
        x = self.tokens(tf.reshape(ids, [-1])) + self.positions(tf.reshape(positions, [-1]))
        x = context.dropout(x, self.tokens.name)
        for block in self.blocks:
            x = self.run_block(block, x, context)
        shape = [tf.shape(ids)[0], tf.shape(ids)[1], self.sizes.width]
        return tf.reshape(self.final_norm(x), shape)

    def cache_shapes(self) -> dict[str, tuple[int, int]]:
        heads = self.sizes.heads
        return {block.attention.name: (heads, self.sizes.width // heads) for block in self.blocks}

    def muon_matrices(self) -> dict[str, int]:
        # Queries, keys and values are three maps, which c_attn holds side by side.
        return {
            name: 3 if ".c_attn." in name else 1
            for name, weight in self.named_weights().items()
            if name.startswith("h.") and len(weight.shape) == 2
        }

    def activation_bytes(self, seq_len: int) -> int:
        per_token = 100 * self.sizes.width + 5 * self.sizes.heads * seq_len  # per block, measured
        return per_token * seq_len * (2 if self.recompute else self.sizes.layers)


def _residual_normal(
    rng: np.random.Generator, rows: int, config: GPT2Config
) -> NDArray[np.float32]:
    """Draw smaller weights, so that the sum of all blocks' outputs does not grow with depth."""
    return normal(rng, rows, config.n_embd) / np.float32(math.sqrt(2 * config.n_layer))
