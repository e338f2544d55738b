"""The public Keras models: the language models, and GPT-2 as a classifier of whole texts."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.trainer.inference.generate import Decoder
from tokenloom.trainer.keras_api.batches import as_numbers, labelled_batch, next_token_batch
from tokenloom.trainer.keras_api.fit import BackboneModel
from tokenloom.trainer.keras_api.head import HeadlessFiles, with_head
from tokenloom.trainer.model import huggingface
from tokenloom.trainer.model.architectures import new_backbone
from tokenloom.trainer.model.config import (
    Config,
    GPT2Config,
    LlamaConfig,
    family_of,
    special_ids_of,
)
from tokenloom.trainer.model.inputs import Inputs, unpack
from tokenloom.trainer.model.layers import Linear
from tokenloom.trainer.model.objective import Example, Objective, check_loss, check_metric
from tokenloom.trainer.runs import export
from tokenloom.trainer.runs.locate import ModelName, locate
from tokenloom.trainer.settings import GenerateSettings, whole_number

_ONE_OF_MANY = keras.losses.SparseCategoricalCrossentropy | keras.losses.CategoricalCrossentropy
_CLASS_NAMES = {"gpt2": "GPT2", "llama": "Llama"}


class LanguageModel(BackboneModel):
    """Predicts each next token. A subclass is the public name of one architecture."""

    _FAMILY: ClassVar[str]  # as --architecture names it

    def __init__(self, config: Config, seed: int, name: str | None) -> None:
        super().__init__(new_backbone(config, whole_number("seed", seed, 0)), name)
        self._decoder = Decoder(self.backbone)
        self._objective = Objective(self.backbone)
        self.built = True

    def call(self, inputs: Inputs, training: bool = False) -> tf.Tensor:
        return self.backbone.logits(self.backbone(inputs, training=training))

    @classmethod
    def from_pretrained(cls, name: ModelName, dropout: float | None = None) -> Self:
        """From a hub name, a Hugging Face folder, or a run's newest checkpoint."""
        files = locate(name)
        config: Any = files.config
        if family_of(config) != cls._FAMILY:
            other = _CLASS_NAMES[family_of(config)]
            raise TokenloomError(
                f"{files.name} is a {other}, not a {_CLASS_NAMES[cls._FAMILY]}.",
                advice=f"Load it with tokenloom.{other}.from_pretrained.",
            )
        make: Callable[..., Self] = cls  # a subclass, which needs only the config
        model = make(config if dropout is None else dataclasses.replace(config, dropout=dropout))
        model.backbone.read_weights(files)
        model.tokenizer = files.tokenizer
        model._pretrained = True
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that transformers loads, with the tokenizer if there is one."""
        export.publish(folder, lambda into: self.backbone.write_folder(into, self._tokenizer))

    def generate(
        self, prompt: str | Sequence[int] | NDArray[np.integer] = "", **settings: Any
    ) -> str | list[int]:
        """The prompt and its continuation: text for text, and ids for ids.

        Takes `max_new_tokens`, `temperature` (0 is greedy), `top_k`, `top_p`, `suffix` and `seed`.
        The tokenizer's first token, or else end-of-text, is put before a text; ids are taken as
        they are. With `chat=True` the text is a user's message, and the result is the reply alone.
        """
        chosen = GenerateSettings.from_mapping(settings)
        if isinstance(prompt, str):
            return self._decoder.text(prompt, chosen, self._tokenizer)
        return self._decoder.ids(prompt, chosen, self._tokenizer)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, *self._objective.metrics]

    def train_step(self, data: Example) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            total, count = self._measure(data, training=True)
            # The optimizer sums the replicas' gradients, so each divides by the count of all.
            everywhere = tf.distribute.get_replica_context().all_reduce("SUM", count)
            loss = self.optimizer.scale_loss(tf.math.divide_no_nan(total, everywhere))
        weights = self.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return self._logs(total, count)

    def test_step(self, data: Example) -> dict[str, tf.Tensor]:
        return self._logs(*self._measure(data, training=False))

    def _measure(self, batch: Example, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Update the metrics, and return the summed loss and the weight of the tokens in it."""
        inputs, targets, weights = batch
        if type(self).call is LanguageModel.call:
            keys = self.backbone.draw_keys(tf.shape(targets)[0]) if training else None
            total, logits = self._objective.loss(batch, keys)
        else:  # a subclass's own `call` must not be bypassed
            total, logits = self._objective.loss(batch, logits=self(inputs, training=training))
        self._objective.update_metrics(batch, logits)
        return total, tf.reduce_sum(weights)

    def _logs(self, total: tf.Tensor, count: tf.Tensor) -> dict[str, tf.Tensor]:
        mean_loss = next(metric for metric in self.metrics if metric.name == "loss")
        mean_loss.update_state(tf.math.divide_no_nan(total, count), sample_weight=count)
        return self.get_metrics_result()

    def _compile_objective(
        self, loss: Any, loss_weights: Any, metrics: list[Any], weighted_metrics: list[Any]
    ) -> dict[str, Any]:
        if loss_weights is not None:
            raise TokenloomError("this model has one output, so it takes no loss_weights.")
        # transformers' TensorFlow models had more outputs, so scripts say [loss, None, None].
        if isinstance(loss, list | tuple) and loss and all(rest is None for rest in loss[1:]):
            loss = loss[0]
        objective = Objective(
            self.backbone, loss, [*metrics, *weighted_metrics], fuses_keras_loss=True
        )
        names = ["loss", *objective.names]
        if twice := [name for name in names if names.count(name) > 1]:
            raise TokenloomError(
                f'two results are named "{twice[0]}".', advice="Give a metric another name."
            )
        self._objective = objective
        return {}

    def _check_options(self, options: dict[str, Any]) -> None:
        if options.get("class_weight") is not None:
            raise TokenloomError(
                "class_weight needs one label per row, and this model has one per token.",
                advice="Pass sample_weight, with the shape [batch, length].",
            )

    def _implied_y(self, x: Any) -> Any:
        return x.get("labels", x.get("input_ids")) if isinstance(x, dict) else x

    def _batch(self, x: Any, y: Any, weights: Any) -> tuple[Any, ...]:
        return next_token_batch(x, y, weights, self.config, self._objective.ignore_class)


# Keras finds a class by its registered name, so a .keras file loads wherever the class has moved.
@keras.saving.register_keras_serializable("tokenloom")
class GPT2(LanguageModel):
    """A GPT-2 language model. Calling it returns float32 logits, [batch, length, vocab_size].

    It takes token ids, [batch, length], or a dict of `input_ids` and any of:

    - `segment_ids`: 1, 2, 3… for the documents in a row and 0 for padding. Attention stays inside
      a segment.
    - `attention_mask`: 0 for padding, on either side.
    - `position_ids`: by default they count from 0 in each segment, and skip padding.
    """

    _FAMILY = "gpt2"

    def __init__(self, config: GPT2Config, seed: int = 0, *, name: str | None = None) -> None:
        config = _from_transformers(config)
        if not isinstance(config, GPT2Config):
            raise TokenloomError(
                f"GPT2 takes a GPT2Config, ours or transformers', not a {type(config).__name__}.",
                advice="To load a model, use GPT2.from_pretrained.",
            )
        super().__init__(config, seed, name)


@keras.saving.register_keras_serializable("tokenloom")
class Llama(LanguageModel):
    """A language model of the Llama family, such as SmolLM2, Llama 3 or Qwen2.

    It has `GPT2`'s inputs, outputs and methods. For random weights, `config` is transformers'
    `LlamaConfig` or `Qwen2Config`, or the `config` of another `Llama`.
    """

    _FAMILY = "llama"

    def __init__(self, config: Any, seed: int = 0, *, name: str | None = None) -> None:
        config = _from_transformers(config)
        if not isinstance(config, LlamaConfig):
            raise TokenloomError(
                "Llama takes transformers' LlamaConfig or Qwen2Config, not a "
                f"{type(config).__name__}.",
                advice="To load a model, use Llama.from_pretrained.",
            )
        super().__init__(config, seed, name)


@keras.saving.register_keras_serializable("tokenloom")
class GPT2Classifier(BackboneModel):
    """Takes GPT2's inputs, a text to a row, and returns float32 logits, [batch, num_labels].

    `base` is a config, for random weights, or a GPT2, whose backbone it then shares and trains.
    """

    num_labels: int  # logits per row
    _OWN_ARGUMENTS = ("num_labels",)
    _COLUMN_ALIASES: ClassVar[dict[str, str]] = {"label": "labels"}

    def __init__(
        self, base: GPT2Config | GPT2, num_labels: int, seed: int = 0, *, name: str | None = None
    ) -> None:
        base = _from_transformers(base)
        if not isinstance(base, GPT2Config | GPT2):
            raise TokenloomError(
                f"GPT2Classifier takes a GPT2Config or a GPT2, not a {type(base).__name__}.",
                advice="To load a model, use GPT2Classifier.from_pretrained.",
            )
        num_labels, seed = whole_number("num_labels", num_labels), whole_number("seed", seed, 0)
        backbone = base.backbone if isinstance(base, GPT2) else new_backbone(base, seed)
        super().__init__(backbone, name)
        if isinstance(base, GPT2):
            self.tokenizer, self._pretrained = base._tokenizer, base._pretrained
        self.num_labels = num_labels
        # The weights are small, because a few of GPT-2's final activations are in the hundreds.
        shape = backbone.sizes.width, self.num_labels
        draws = np.random.default_rng([seed, 1]).standard_normal(shape, np.float32)
        self._head: Linear = Linear("score", draws / np.float32(backbone.sizes.width))
        self.built = True

    @classmethod
    def from_pretrained(
        cls, name: ModelName, num_labels: int | None = None, dropout: float | None = None
    ) -> Self:
        """A saved classifier, or a new output layer on whatever `GPT2.from_pretrained` loads."""
        found = locate(name)
        files = HeadlessFiles(found.name, found.folder)
        base = GPT2.from_pretrained(files, dropout)
        stored = files.heads[0].shape[1] if files.heads else None
        if (count := stored if num_labels is None else num_labels) is None:
            raise TokenloomError(
                f"{files.name} is not a classifier, so it needs a new output layer.",
                advice="Give its size with num_labels.",
                option="num_labels",
            )
        model = cls(base, count)
        if count == stored:
            model._head.weight.assign(files.heads[0])
        elif stored:
            warn(f"{files.name} has {stored} labels, so the output layer for {count} is new.")
        return model

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that transformers' `AutoModelForSequenceClassification` loads."""
        given = special_ids_of(self.config)["eos_token_id"]
        pad = self._tokenizer.end_of_text_id if self._tokenizer else given
        if pad is None:
            warn(
                "the model has no tokenizer and so no pad token, and transformers will take one "
                "row at a time. Set model.tokenizer, or pass pad_token_id to its from_pretrained."
            )
        fields = {
            "architectures": ["GPT2ForSequenceClassification"],
            "id2label": {str(label): f"LABEL_{label}" for label in range(self.num_labels)},
            "pad_token_id": pad,
            "problem_type": self._problem_type(),
        }

        def write(into: Path) -> None:
            weight, bias = self._head.weight.numpy(), self._head.bias.numpy()
            tensors = with_head(self.backbone.stored_tensors(), weight, bias)
            huggingface.write_folder(into, self.config, tensors, self._tokenizer, fields)

        export.publish(folder, write)

    def _problem_type(self) -> str | None:
        """Name the loss as transformers does. Its pipelines choose softmax or sigmoid by this."""
        if not self.compiled:
            return None
        if self.loss is None or isinstance(self.loss, keras.losses.BinaryCrossentropy):
            return "multi_label_classification"
        if isinstance(self.loss, _ONE_OF_MANY):
            return "single_label_classification"
        is_squared = self.loss in ("mse", "mean_squared_error", keras.losses.mean_squared_error)
        return (
            "regression"
            if is_squared or isinstance(self.loss, keras.losses.MeanSquaredError)
            else None
        )

    def call(self, inputs: Inputs, training: bool = False) -> tf.Tensor:
        hidden = self.backbone(inputs, training=training)
        _, _, segments = unpack(inputs, self.config)
        last = tf.reduce_max(tf.where(segments != 0, tf.range(tf.shape(segments)[1]), 0), axis=1)
        # A product picks the last token's state, because a gather's gradient would be sparse.
        chosen = tf.einsum("bl,blw->bw", tf.one_hot(last, tf.shape(hidden)[1]), hidden)
        return tf.cast(self._head(chosen), tf.float32)

    def _undecayed(self) -> list[keras.Variable]:
        return [*super()._undecayed(), self._head.bias]

    def _compile_objective(
        self, loss: Any, loss_weights: Any, metrics: list[Any], weighted_metrics: list[Any]
    ) -> dict[str, Any]:
        if loss is None:
            loss = keras.losses.BinaryCrossentropy(from_logits=True)
        check_loss(loss, "BinaryCrossentropy")
        for metric in (*metrics, *weighted_metrics):
            check_metric(metric)
        if not isinstance(loss, _ONE_OF_MANY):
            metrics = list(map(_on_logits, metrics))
            weighted_metrics = list(map(_on_logits, weighted_metrics))
        return {
            "loss": loss,
            "loss_weights": loss_weights,
            "metrics": metrics or None,
            "weighted_metrics": weighted_metrics or None,
        }

    def _check_options(self, options: dict[str, Any]) -> None:
        one_class = self.num_labels == 1 or isinstance(getattr(self, "loss", None), _ONE_OF_MANY)
        if options.get("class_weight") is not None and not one_class:
            raise TokenloomError(
                "class_weight needs one class per row, and these rows can have several labels.",
                advice="Pass sample_weight, or weigh the labels in a loss of your own.",
            )
        if isinstance(y := options.get("y"), np.ndarray):
            as_numbers(y)  # this refuses text, more clearly than Keras would

    def _implied_y(self, x: Any) -> Any:
        return x.get("labels") if isinstance(x, dict) else None

    def _batch(self, x: Any, y: Any, weights: Any) -> tuple[Any, ...]:
        batch = labelled_batch(x, y, self.config, self.num_labels, self.loss)
        return batch if weights is None else (*batch, weights)


def _from_transformers(given: Any) -> Any:
    """Convert a config of transformers to ours, and return anything else as it is."""
    if not (hasattr(given, "model_type") and hasattr(given, "to_dict")):
        return given
    fields = given.to_dict()
    config: Any = huggingface.config_from(fields, "the config")
    # transformers leaves these at GPT-2's 50256, however small the vocabulary is.
    ids = {name: fields.get(name) for name in special_ids_of(config)}
    ids = {name: id[0] if id and isinstance(id, list) else id for name, id in ids.items()}
    known = {name: id for name, id in ids.items() if id in range(config.vocab_size)}
    return dataclasses.replace(config, **known)


def _on_logits(metric: Any) -> Any:
    """Adapt a metric to logits.

    Keras's binary metrics assume probabilities, and its "accuracy" assumes one label per row.
    """
    if metric in ("accuracy", "acc", "binary_accuracy"):
        return keras.metrics.BinaryAccuracy(name=metric, threshold=0.0)
    if isinstance(metric, str) and metric.lower() == "auc":
        return keras.metrics.AUC(name=metric, from_logits=True)
    if isinstance(metric, str) and metric.lower() in ("precision", "recall"):
        return getattr(keras.metrics, metric.capitalize())(name=metric, thresholds=0.0)
    if getattr(metric, "threshold", None) == 0.5 or getattr(metric, "thresholds", None) == [0.5]:
        warn(f"{metric.name} cuts the logits at 0.5. For a probability of a half, cut them at 0.")
    elif isinstance(metric, keras.metrics.AUC) and not metric.get_config()["from_logits"]:
        warn(f"{metric.name} expects probabilities, and gets logits. Give it from_logits=True.")
    return metric
