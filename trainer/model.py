"""GPT-2 as a Keras language model: the backbone, its tied output layer, and a step of `fit`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.errors import TokenloomError
from tokenloom.trainer import export, generation, pretrained
from tokenloom.trainer.backbone import Backbone
from tokenloom.trainer.config import GPT2Config, whole_number
from tokenloom.trainer.decoder import Decoder
from tokenloom.trainer.fitting import BackboneModel
from tokenloom.trainer.generate_settings import GenerateSettings
from tokenloom.trainer.inputs import Inputs
from tokenloom.trainer.labels import next_token_batch
from tokenloom.trainer.objective import Objective

_SMALLEST_CACHE = 128


@keras.saving.register_keras_serializable("tokenloom")
class GPT2(BackboneModel):
    """A GPT-2 language model. Calling it returns float32 logits, [batch, length, vocab_size].

    It takes token ids, [batch, length], or a dict of `input_ids` and any of:

    - `segment_ids`: 1, 2, 3… for the documents in a row and 0 for padding. Attention stays inside
      a segment.
    - `attention_mask`: 0 for padding, on either side.
    - `position_ids`: by default they count from 0 in each segment, and skip padding.
    """

    def __init__(self, config: GPT2Config, seed: int = 0, *, name: str | None = None) -> None:
        if not isinstance(config, GPT2Config):
            raise TokenloomError(
                f"GPT2 takes a tokenloom.GPT2Config, not a {type(config).__name__}. "
                "To load a model, use GPT2.from_pretrained."
            )
        super().__init__(Backbone(config, whole_number("seed", seed, 0)), name)
        self._cache: Decoder | None = None
        self._objective = Objective()
        self.built = True

    def call(self, inputs: Inputs, training: bool = False) -> tf.Tensor:
        return self._logits(self.backbone(inputs, training=training))

    def _logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """The output layer, which shares its weights with the token embedding."""
        table = tf.cast(self.backbone.tokens.weight, self.compute_dtype)
        padded = tf.einsum("...w,vw->...v", tf.cast(hidden, self.compute_dtype), table)
        return tf.cast(padded[..., : self.config.vocab_size], tf.float32)

    def _named_weights(self) -> dict[str, keras.Variable]:
        """Every weight by its Hugging Face name, such as `h.0.attn.c_attn.weight`."""
        return {".".join(weight.path.split("/")[-2:]): weight for weight in self.weights}

    @classmethod
    def from_pretrained(cls, name: pretrained.Name, dropout: float | None = None) -> Self:
        """From a hub name, a Hugging Face folder, or a run's newest checkpoint."""
        source = pretrained.locate(name)
        config = source.config
        model = cls(config if dropout is None else dataclasses.replace(config, dropout=dropout))
        pretrained.load_weights(model, source)
        model.tokenizer = source.tokenizer
        model._pretrained = True
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that transformers loads, with the tokenizer if there is one."""
        export.publish(folder, lambda into: pretrained.write_folder(self, self._tokenizer, into))

    def generate(
        self, prompt: str | Sequence[int] | NDArray[np.integer] = "", **settings: Any
    ) -> str | list[int]:
        """The prompt and its continuation: text for text, and ids for ids.

        Takes `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `suffix` and `seed`.
        End-of-text is put before a text; ids are taken as they are.
        """
        chosen = GenerateSettings.from_mapping(settings)
        if isinstance(prompt, str):
            return generation.generate(self, prompt, chosen)
        return generation.generate_ids(self, prompt, chosen)

    def _decoder(self, length: int) -> Decoder:
        """A key-value cache for `length` tokens. It is kept, since a new one has to compile."""
        if self._cache is None or self._cache.capacity < length:
            capacity = max(1 << (length - 1).bit_length(), _SMALLEST_CACHE)
            self._cache = Decoder(self, min(capacity, self.config.n_positions))
        return self._cache

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, *self._objective.metrics]

    def train_step(self, data: tuple[Inputs, tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            total, count = self._objective.measure(self, *data, training=True)
            # The optimizer sums the replicas' gradients, so each divides by the count of all.
            everywhere = tf.distribute.get_replica_context().all_reduce("SUM", count)
            loss = self.optimizer.scale_loss(tf.math.divide_no_nan(total, everywhere))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return self._logs(total, count)

    def test_step(self, data: tuple[Inputs, tf.Tensor, tf.Tensor]) -> dict[str, tf.Tensor]:
        return self._logs(*self._objective.measure(self, *data, training=False))

    def _logs(self, total: tf.Tensor, count: tf.Tensor) -> dict[str, tf.Tensor]:
        self._loss_tracker.update_state(tf.math.divide_no_nan(total, count), sample_weight=count)
        return self.get_metrics_result()

    def _compile_objective(
        self, loss: Any, loss_weights: Any, metrics: list[Any], weighted_metrics: list[Any]
    ) -> dict[str, Any]:
        if loss_weights is not None:
            raise TokenloomError("GPT2 has one output, so it takes no loss_weights.")
        self._objective = Objective(loss, [*metrics, *weighted_metrics])
        return {}

    def _check_options(self, options: dict[str, Any]) -> None:
        if options.get("class_weight") is not None:
            raise TokenloomError(
                "class_weight needs one label per row, and GPT2 has one per token.\n"
                "Pass sample_weight, with the shape [batch, length]."
            )

    def _implied_y(self, x: Any) -> Any:
        return x.get("labels", x.get("input_ids")) if isinstance(x, dict) else x

    def _batch(self, x: Any, y: Any, weights: Any) -> tuple[Any, ...]:
        return next_token_batch(x, y, weights, self.config, self._objective.ignore_class)
