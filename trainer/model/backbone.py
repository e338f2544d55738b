"""The interface through which the rest of the trainer uses a model of any architecture.

An architecture is a subclass of `Backbone`. It computes hidden states, and tells the loss, the
optimizer, the decoder and the checkpoints what they need to know about its weights.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.text.tokenizer import Tokenizer
from tokenloom.trainer.model import huggingface
from tokenloom.trainer.model.config import Config, sizes_of
from tokenloom.trainer.model.inputs import Inputs, unpack
from tokenloom.trainer.model.layers import Embedding, Layer
from tokenloom.trainer.model.ops import HOST_HAS_XLA, Dropout, centred, recomputed, view

VOCABULARY_MULTIPLE = 128  # accelerators multiply matrices of such sizes fastest
_OUTPUT_LAYER = "lm_head.weight"  # a file may hold tied weights under this name too, or only


@dataclasses.dataclass(frozen=True)
class Context:
    """What the blocks share in one pass."""

    visible: tf.Tensor  # bool [batch, queries, keys]
    dropout: Dropout = dataclasses.field(default_factory=Dropout)
    # In decoding, this takes a layer's name and its new keys and values, and returns all so far.
    cache: Callable[[str, tf.Tensor, tf.Tensor], Sequence[tf.Tensor]] | None = None
    rotation: tuple[tf.Tensor, ...] = ()  # the cosines and sines of rotary positions


class Backbone(Layer):
    """Token ids to hidden states, float32 [batch, length, width].

    A subclass sets `tokens`, and implements the methods that raise NotImplementedError. It names
    each layer that holds weights as Hugging Face's files do, such as `h.0.attn.c_attn`.
    """

    tokens: Embedding  # the input embedding, padded to VOCABULARY_MULTIPLE
    FILE_PREFIX = ""  # what a Hugging Face file puts before each weight's name
    UNUSED_TENSORS: tuple[str, ...] = ()  # name endings of tensors in such a file that are skipped

    def __init__(self, config: Config, seed: int) -> None:
        super().__init__("backbone")
        self.config, self.sizes = config, sizes_of(config)
        self.seeds = keras.random.SeedGenerator(seed % 2**31) if config.dropout else None
        self.recompute = False  # whether to run each block again for its gradient, to save memory

    def hidden_states(self, ids: tf.Tensor, positions: tf.Tensor, context: Context) -> tf.Tensor:
        """Run the model on `ids` and `positions`, which are both [batch, length]."""
        raise NotImplementedError

    def cache_shapes(self) -> dict[str, tuple[int, int]]:
        """Return the count and the size of the key-value heads, by attention layer's name."""
        raise NotImplementedError

    def muon_matrices(self) -> dict[str, int]:
        """Return the weights that suit Muon, and how many maps each holds side by side."""
        raise NotImplementedError

    def activation_bytes(self, seq_len: int) -> int:
        """Estimate the memory that training needs for each row of this length, on a CPU."""
        raise NotImplementedError

    def output_table(self) -> keras.Variable:
        """Return the output layer's matrix, [padded vocabulary, width]. By default it is tied."""
        return self.tokens.weight

    def named_weights(self) -> dict[str, keras.Variable]:
        """Return every weight by its Hugging Face name, without FILE_PREFIX."""
        return {".".join(weight.path.split("/")[-2:]): weight for weight in self.weights}

    def decayed_weights(self) -> set[str]:
        """Return the names of the weights that decay. Biases and the gains of norms do not."""
        return {name for name, weight in self.named_weights().items() if len(weight.shape) > 1}

    def call(
        self, inputs: Inputs, dropout_keys: tf.Tensor | None = None, training: bool = False
    ) -> tf.Tensor:
        """`dropout_keys` is int32 [batch, 2], a seed for each row. `training` draws new ones."""
        ids, positions, segments = unpack(inputs, self.config)
        if dropout_keys is None and training:
            dropout_keys = self.draw_keys(tf.shape(ids)[0])
        # Padding is a segment like any other, so every token sees itself and no softmax is empty.
        places = tf.range(tf.shape(ids)[1])
        visible = (segments[:, :, None] == segments[:, None, :]) & (places[:, None] >= places)
        context = Context(visible, Dropout(self.config.dropout, dropout_keys))
        return self.hidden_states(ids, positions, context)

    def run_block(self, block: Layer, x: tf.Tensor, context: Context) -> tf.Tensor:
        """Blocks are unrolled. A loop over 12 traces 1.4 s sooner, and compiles 1 s longer."""
        return recomputed(block, x, context) if self.recompute else block(x, context=context)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Apply the output layer. The result is float32, and has no columns for the padding."""
        vocab_size, dtype = self.config.vocab_size, self.compute_dtype
        table, centre = centred(tf.convert_to_tensor(self.output_table()), vocab_size, dtype)
        padded = tf.einsum("...w,vw->...v", tf.cast(hidden, dtype), table)
        logits = tf.cast(padded[..., :vocab_size], tf.float32)
        if centre is None:
            return logits
        return logits + tf.reduce_sum(tf.cast(hidden, tf.float32) * centre, -1, keepdims=True)

    def draw_keys(self, rows: tf.Tensor) -> tf.Tensor | None:
        """Draw new `dropout_keys`, or return None if the model has no dropout."""
        if self.seeds is None:
            return None
        # A replica's share of the last batch can be empty, and dropout divides by the row count.
        keys = keras.random.randint((tf.maximum(rows, 1), 2), 0, 2**30, seed=self.seeds)
        # Every replica's generator is in the same state, so each adds its own number.
        replica = tf.distribute.get_replica_context()
        return keys + tf.cast(replica.replica_id_in_sync_group, keys.dtype) if replica else keys

    def new_cache(self, capacity: int) -> "KeyValueCache":
        return KeyValueCache(self, capacity)

    def read_weights(self, files: huggingface.ModelFiles) -> None:
        """Set every weight from a model's files, holding one of their tensors at a time."""
        weights, vocab_size = self.named_weights(), self.config.vocab_size
        pending, known = dict(weights), min(files.config.vocab_size, vocab_size)
        output = next(name for name, weight in weights.items() if weight is self.output_table())
        for path, stored_name, value in files.tensors(self.UNUSED_TENSORS):
            name = stored_name.removeprefix(self.FILE_PREFIX)
            weight = weights.get(place := output if name == _OUTPUT_LAYER else name)
            if weight is None or place not in (*pending, output):
                raise TokenloomError(f"{path} holds {name}, for which the model has no place.")
            rows = known if self._is_table(weight) else weight.shape[0]
            if value.shape != (shape := (rows, *weight.shape[1:])):
                raise TokenloomError(
                    f"{path} holds {name} with the shape {value.shape}; the model needs {shape}."
                )
            padded = np.zeros(weight.shape, np.float32)
            padded[:rows] = value
            if self._is_table(weight) and known < vocab_size:
                # A new token starts as the average one, which hardly moves the others' odds. The
                # sum is taken in float32, because in bfloat16 it stalls after some hundred rows.
                padded[known:vocab_size] = padded[:rows].mean(axis=0)
            if pending.pop(place, None) is not None:
                weight.assign(padded)
            elif not np.array_equal(view(weight), padded, equal_nan=True):
                raise TokenloomError(
                    f"{files.name} holds {_OUTPUT_LAYER} and {output} with different values.",
                    advice="Its config.json says that the output layer is tied to the embedding.",
                )
        if pending:
            others = f" and {len(pending) - 1} more weights" if len(pending) > 1 else ""
            raise TokenloomError(f"{files.name} lacks {next(iter(pending))}{others}.")

    def write_folder(self, folder: Path, tokenizer: Tokenizer | None) -> None:
        """Write a Hugging Face folder in place. It is for the caller to make that atomic."""
        huggingface.write_folder(folder, self.config, self.stored_tensors(), tokenizer)

    def stored_tensors(self) -> dict[str, NDArray[np.float32]]:
        """Return the weights as a Hugging Face file holds them, without copying them."""
        tensors = {}
        for name, weight in self.named_weights().items():
            rows = self.config.vocab_size if self._is_table(weight) else None
            prefix = "" if name == _OUTPUT_LAYER else self.FILE_PREFIX
            tensors[prefix + name] = view(weight)[:rows]
        return tensors

    def _is_table(self, weight: keras.Variable) -> bool:
        """Whether the weight has a row for each token, followed by padding that is not stored."""
        return weight is self.tokens.weight or weight is self.output_table()


class KeyValueCache:
    """The keys and values of one sequence of up to `capacity` tokens, for decoding.

    The cache has a fixed shape, so `advance` compiles once. It is held in variables, which XLA
    updates in place. As an argument and a result, it would be copied for every token.
    """

    def __init__(self, backbone: Backbone, capacity: int) -> None:
        self._backbone, self.capacity, self.length = backbone, capacity, 0
        dtype = backbone.compute_dtype
        self._stored = {
            layer: [
                tf.Variable(tf.zeros([1, heads, capacity, size], dtype), trainable=False)
                for _ in ("keys", "values")
            ]
            for layer, (heads, size) in backbone.cache_shapes().items()
        }
        self._compiled = tf.function(self._next_logits, jit_compile=HOST_HAS_XLA, autograph=False)

    def start(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Begin a new sequence with `ids`, and return the next token's logits.

        This is not compiled, because the number of ids varies.
        """
        self.length = len(ids)
        return self._next_logits(tf.constant(ids, tf.int32), tf.constant(0)).numpy()

    def advance(self, token: int) -> NDArray[np.float32]:
        """Append a token, and return the next token's logits."""
        logits = self._compiled(tf.constant([token]), tf.constant(self.length))
        self.length += 1
        return logits.numpy()

    def _next_logits(self, ids: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        positions = first + tf.range(ids.shape[0])
        places = {
            heads: tf.stack(tf.meshgrid([0], tf.range(heads), positions, indexing="ij"), -1)
            for heads in {keys.shape[1] for keys, _ in self._stored.values()}
        }

        def remember(layer: str, *new: tf.Tensor) -> list[tf.Tensor]:
            for stored, part in zip(self._stored[layer], new, strict=True):
                stored.scatter_nd_update(places[stored.shape[1]], part)
            return [stored.value() for stored in self._stored[layer]]

        # What an earlier sequence left in the cache lies after these positions, and is not seen.
        visible = positions[:, None] >= tf.range(self.capacity)
        context = Context(visible[None], cache=remember)
        hidden = self._backbone.hidden_states(ids[None], positions[None], context)
        return self._backbone.logits(hidden[:, -1])[0]
