"""What the Keras models share: a backbone, a tokenizer, `compile`, `fit`, and the .keras file."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tokenloom.base.errors import TokenloomError, check_format
from tokenloom.base.progress import warn
from tokenloom.pipeline.text.pretrained import load_tokenizer
from tokenloom.pipeline.text.tokenizer import Tokenizer, TokenizerView
from tokenloom.trainer.data.in_memory import raising_kept_errors
from tokenloom.trainer.keras_api.adapter import (
    CheckedSteps,
    WholeEpochs,
    from_table,
    plain,
    plain_validation,
    prepared,
)
from tokenloom.trainer.model import huggingface
from tokenloom.trainer.model.backbone import Backbone
from tokenloom.trainer.model.config import Config, family_of, special_ids_of, stored_config
from tokenloom.trainer.model.inputs import NAMES, checked
from tokenloom.trainer.runs.plan import default_rate, text_tokens

# The format of a .keras file covers the config, the layers' attribute names, and the order of the
# weights within each layer.
FORMAT = 2
_GPT2_FORMAT = 1  # a GPT-2's file has nothing newer, so earlier releases can load it
_BATCHED = (tf.data.Dataset, keras.utils.PyDataset, Iterator)


class BackboneModel(keras.Model):
    """A Keras model on a backbone. A subclass says what its batches and its objective are."""

    config: Config  # its size
    backbone: Backbone  # a Keras layer from the same inputs to hidden states, which can be frozen
    _OWN_ARGUMENTS: tuple[str, ...] = ()  # a subclass's arguments, which a .keras file must hold
    _COLUMN_ALIASES: ClassVar[dict[str, str]] = {}  # what a table may call an input, and its name

    def __init__(self, backbone: Backbone, name: str | None) -> None:
        strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        # If Keras sees a strategy here, `fit` begins by averaging the replicas' shares of a raw
        # batch, which fails for uneven shares and for boolean masks. A strategy's scope belongs to
        # a graph, so a new graph hides it. Keras then learns of it from `distribute_strategy`.
        with tf.Graph().as_default():
            super().__init__(name=name)
        self._own_strategy = strategy
        self.config = backbone.config
        self.backbone = backbone
        self._tokenizer: Tokenizer | None = None
        self._pretrained = False
        self._fitted: frozenset[int] | None = None  # the weights that the compiled step trains

    @property
    def distribute_strategy(self) -> tf.distribute.Strategy:
        return self._own_strategy or tf.distribute.get_strategy()

    @property
    def tokenizer(self) -> TokenizerView | None:
        """[A tokenizer](#a-tokenizer) or None. Set it to whatever `prepare` takes but `train:N`."""
        return None if self._tokenizer is None else TokenizerView(self._tokenizer)

    @tokenizer.setter
    def tokenizer(self, value: Any) -> None:
        if isinstance(value, str) and value.startswith("train:"):
            raise TokenloomError(
                f"{value} needs text to learn from.",
                advice="Give it to prepare or text_dataset, and the "
                "model that dataset's tokenizer.",
            )
        tokenizer = None if value is None else load_tokenizer(value)
        if tokenizer is not None:
            huggingface.check_tokenizer(tokenizer, self.config)
            end = tokenizer.end_of_text_id
            if special_ids_of(self.config)["eos_token_id"] not in (None, end):
                warn(f"the tokenizer ends a text with {end}, which replaces eos_token_id.")
        self._tokenizer = tokenizer

    def __call__(self, inputs: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if keywords.keys() & NAMES:
            raise TokenloomError(
                'the inputs go in one dict: model({"input_ids": ids, "attention_mask": mask}).'
            )
        inputs = plain(inputs)
        if tf.executing_eagerly() and not any(
            map(keras.backend.is_keras_tensor, tf.nest.flatten(inputs))
        ):
            inputs = checked(inputs, self.config)  # Keras would reword an error raised inside
        return super().__call__(inputs, *arguments, **keywords)

    def compile(
        self,
        optimizer: Any = None,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        """As in Keras, but the optimizer defaults to AdamW and the loss to cross-entropy."""
        # Scripts for transformers' TensorFlow models ask for the model's own loss in this way.
        if [getattr(one, "__func__", None) for one in _several(loss)] == [keras.Model.compute_loss]:
            loss = None
        with self.distribute_strategy.scope():
            objective = self._compile_objective(
                loss, loss_weights, _several(metrics), _several(weighted_metrics)
            )
            given = {
                "loss": loss,
                "loss_weights": loss_weights,
                "metrics": metrics,
                "weighted_metrics": weighted_metrics,
            }
            super().compile(
                self._default_optimizer() if optimizer is None else optimizer,
                *map(objective.get, given),
                *arguments,
                **keywords,
            )
        self.loss, self._fitted = loss, None
        if optimizer is None:  # Keras's config of ours would forget which weights do not decay
            given["optimizer"] = None
        self._given = SimpleNamespace(**given)  # in a dict, Keras would track the metrics

    def fit(self, *arguments: Any, **keywords: Any) -> keras.callbacks.History:
        """As in Keras. docs/guide.md lists the forms that the data can take."""
        options = self._options(super().fit, arguments, keywords)
        if (validation := options.get("validation_data")) is not None:
            options["validation_data"] = plain_validation(
                validation, self._implied_y, self._COLUMN_ALIASES
            )
        _check_iterators_last(options)
        if isinstance(options.get("x"), tf.data.Dataset | Iterator):
            options.setdefault("shuffle", False)  # or Keras warns about its own default
        callbacks = options.get("callbacks")
        if isinstance(callbacks, keras.callbacks.CallbackList):
            callbacks = callbacks.callbacks
        options["callbacks"] = [WholeEpochs(), *_several(callbacks)]
        with raising_kept_errors():
            return super().fit(**options)

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        options = self._options(super().evaluate, arguments, keywords)
        data = options.get("x")
        is_unsized = isinstance(data, tf.data.Dataset) and int(data.cardinality()) < 0
        if self.compiled:  # otherwise Keras is about to refuse
            self.make_test_function()
            self.test_function.ends_epochs = options.get("steps") is None and (
                is_unsized or isinstance(data, Iterator)
            )
        with raising_kept_errors():
            return super().evaluate(**options)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        with raising_kept_errors():
            return super().predict(**self._options(super().predict, arguments, keywords))

    def make_train_function(self, force: bool = False) -> None:
        trainable = frozenset(map(id, self.trainable_weights))
        if not trainable:
            raise TokenloomError("every weight is frozen, so there is nothing to train.")
        if not force and self._fitted not in (None, trainable):
            raise TokenloomError(
                "weights were frozen or unfrozen.", advice="Call compile() again first."
            )
        self._fitted = trainable
        if self._own_strategy and not self.optimizer.built:
            with self._own_strategy.scope():
                self.optimizer.build(self.trainable_variables)
        if force or self.train_function is None:
            super().make_train_function(force)
            self.train_function: Any = CheckedSteps(
                self.train_function, self._batch, self, "stop_training"
            )

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            super().make_test_function(force)
            self.test_function: Any = CheckedSteps(
                self.test_function, self._batch, self, "stop_evaluating"
            )

    def make_predict_function(self, force: bool = False) -> None:
        if force or self.predict_function is None:
            super().make_predict_function(force)
            step, strategy = self.predict_function, self.distribute_strategy
            self.predict_function: Any = lambda batches: step(
                [prepared(b, lambda x, *_: (checked(x, self.config),), strategy) for b in batches]
            )

    def get_config(self) -> dict[str, Any]:
        return {
            "format": _GPT2_FORMAT if family_of(self.config) == "gpt2" else FORMAT,
            "config": dataclasses.asdict(self.config),
            "name": self.name,
            "tokenizer": self._tokenizer and self._tokenizer.json.decode(),
            "pretrained": self._pretrained,
            "frozen": not self.backbone.trainable,
            **{name: getattr(self, name) for name in self._OWN_ARGUMENTS},
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        check_format("this .keras file", config.get("format", 1), FORMAT)
        own = {name: config[name] for name in cls._OWN_ARGUMENTS}
        make: Callable[..., Self] = cls  # a subclass, which takes a config and not a backbone
        model = make(stored_config(config["config"]), **own, name=config["name"])
        model.tokenizer = config["tokenizer"] and Tokenizer(config["tokenizer"])
        model._pretrained = config["pretrained"]
        model.backbone.trainable = not config["frozen"]
        return model

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        given = keras.saving.serialize_keras_object(vars(self._given))
        return super().get_compile_config() | given | {"stepped": self.optimizer.built}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        if config:
            given = {name: value for name, value in config.items() if name != "stepped"}
            self.compile(**keras.saving.deserialize_keras_object(given))
            if config["stepped"]:  # otherwise the file holds no state for the optimizer
                self.optimizer.build(self.trainable_variables)

    def _batch(self, x: Any, y: Any, weights: Any) -> tuple[Any, ...]:
        """Check a batch of NumPy arrays, and return it in the form that `train_step` takes."""
        raise NotImplementedError

    def _compile_objective(
        self, loss: Any, loss_weights: Any, metrics: list[Any], weighted_metrics: list[Any]
    ) -> dict[str, Any]:
        """Take these arguments of `compile`, and return by name those that Keras is to handle."""
        raise NotImplementedError

    def _implied_y(self, x: Any) -> Any:
        """Return a `y` that means the same as none. Without a `y`, Keras ignores the weights."""
        raise NotImplementedError

    def _check_options(self, options: dict[str, Any]) -> None:
        """Refuse what Keras would misapply to this model."""

    def _default_optimizer(self) -> keras.Optimizer:
        rate = default_rate(self.config, self._pretrained)
        optimizer = keras.optimizers.AdamW(rate, weight_decay=0.1, beta_2=0.99, global_clipnorm=1.0)
        optimizer.exclude_from_weight_decay(self._undecayed())
        return optimizer

    def _undecayed(self) -> list[keras.Variable]:
        decayed, named = self.backbone.decayed_weights(), self.backbone.named_weights()
        return [weight for name, weight in named.items() if name not in decayed]

    def _options(
        self, method: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the arguments of `method` by name, checked, and in forms that Keras takes."""
        options = inspect.signature(method).bind(*arguments, **keywords).arguments
        options |= options.pop("kwargs", {})
        options["x"] = from_table(options.get("x"), self._COLUMN_ALIASES)
        options |= {n: plain(options[n]) for n in options.keys() & {"x", "y", "sample_weight"}}
        self._check_options(options)
        data = options.get("x")
        weighted = any(options.get(name) is not None for name in ("sample_weight", "class_weight"))
        if weighted and options.get("y") is None and not isinstance(data, _BATCHED):
            options["y"] = self._implied_y(data)
        if isinstance(data, tf.data.Dataset):
            # `fit` validates by calling `evaluate` with its own batch_size and its CallbackList.
            is_from_fit = isinstance(options.get("callbacks"), keras.callbacks.CallbackList)
            if options.get("batch_size") and not is_from_fit:
                warn("batch_size has no effect on a tf.data.Dataset. Use its .batch(N).")
            ours, theirs = self._tokenizer, getattr(data, "tokenizer", None)
            if ours and theirs and text_tokens(ours) != text_tokens(load_tokenizer(theirs)):
                raise TokenloomError(
                    "the dataset and the model have different tokenizers.",
                    advice="Make the dataset with model.tokenizer.",
                )
            if ours and theirs and ours.end_of_text_id != theirs.end_of_text_id and not is_from_fit:
                warn(
                    f"the dataset does not end documents with the model's {ours.end_of_text!r}. "
                    "Make it with model.tokenizer, or set model.tokenizer to the dataset's."
                )
        elif callable(data):
            raise TokenloomError(
                "the data is a function.",
                advice="For a generator of strings, pass "
                "tokenloom.text_dataset(function, tokenizer).",
            )
        elif isinstance(data, np.ndarray) and (data.ndim != 2 or data.dtype.kind not in "iuf"):
            checked(data, self.config)  # this refuses it, more clearly than Keras would
        return options


def _check_iterators_last(options: dict[str, Any]) -> None:
    """Refuse to read an iterator twice. Keras would replay only its first two batches."""
    epochs = options.get("epochs", 1) - options.get("initial_epoch", 0)
    every = options.get("validation_freq", 1)
    validations = epochs // every if isinstance(every, int) else len(every)
    for name, steps, passes in (
        ("x", "steps_per_epoch", epochs),
        ("validation_data", "validation_steps", validations),
    ):
        if isinstance(options.get(name), Iterator) and options.get(steps) is None and passes > 1:
            raise TokenloomError(
                f"{name} is an iterator, which is used up after one epoch.",
                advice=f"Pass the tf.data.Dataset itself or arrays, or repeat it and set {steps}.",
            )


def _several(given: Any) -> list[Any]:
    return [item for item in tf.nest.flatten(given) if item is not None]
