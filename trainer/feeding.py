"""A user's data on its way into Keras's compiled steps.

Each batch passes through NumPy first. There its values can be checked, and a fault can be an
exception with a plain message: XLA drops assertions, and clamps an id that is out of range.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tokenloom.errors import TokenloomError

Prepare = Callable[[Any, Any, Any], tuple[Any, ...]]  # takes x, y and weights

_OUR_ERROR = re.compile(r"TokenloomError: (.*?)\nTraceback", re.DOTALL)


def plain(data: Any) -> Any:
    """Keras takes neither transformers' BatchEncoding, which is no dict, nor lists of rows."""
    if isinstance(data, Mapping):
        return {name: plain(value) for name, value in data.items() if value is not None}
    if not isinstance(data, list | str) or any(np.ndim(part) > 1 for part in data[:1]):
        return data
    try:
        return np.asarray(data)
    except ValueError:
        raise _uneven_rows() from None


def fed(step: Callable[..., Any], prepare: Prepare, model: keras.Model) -> Callable[..., Any]:
    """Keras's train or test function, on prepared batches."""
    latest = None

    def function(iterator: Iterator[Any]) -> Any:
        nonlocal latest
        with _unwrapping():
            batches = list(itertools.islice(iterator, model.steps_per_execution))
        if not batches and iterator is not latest:
            raise TokenloomError(
                "the data has no batch for this epoch.\nCheck that it is not empty, nor a "
                "generator that was used up: a list or a tf.data.Dataset can be read again."
            )
        latest = iterator
        if not batches:
            raise StopIteration
        return step(iter([prepared(b, prepare, model.distribute_strategy) for b in batches]))

    return function


def prepared(batch: Any, prepare: Prepare, strategy: tf.distribute.Strategy) -> Any:
    """`prepare` sees the whole batch, and each replica then gets its own rows back."""
    shares = [tf.nest.map_structure(_array, s) for s in strategy.experimental_local_results(batch)]
    if len(shares) == 1:
        return tf.nest.map_structure(tf.constant, prepare(*_three(shares[0])))
    whole = prepare(*_three(tf.nest.map_structure(_joined, *shares)))
    ends = np.cumsum([0, *(len(tf.nest.flatten(share)[0]) for share in shares)])

    def share(context: tf.distribute.experimental.ValueContext) -> Any:
        start, stop = ends[context.replica_id_in_sync_group :][:2]
        return tf.nest.map_structure(lambda rows: tf.constant(rows[start:stop]), whole)

    return strategy.experimental_distribute_values_from_function(share)


def _three(batch: Any) -> tuple[Any, Any, Any]:
    if isinstance(batch, tuple | list) and len(batch) > 3:
        raise TokenloomError(
            f"a batch has {len(batch)} parts, and can be x, (x, y) or (x, y, weights).\n"
            'Name the inputs in a dict, as in {"input_ids": ids, "attention_mask": mask}.'
        )
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    if isinstance(weights, Mapping) and set(weights) == {"labels"}:  # Keras nests them as y is
        weights = weights["labels"]
    return plain(x), plain(y), weights


def _array(value: Any) -> Any:
    if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        raise _uneven_rows()
    if value is None or isinstance(value, tf.experimental.Optional):  # tf.data's form of None
        return None
    return value if isinstance(value, Mapping) else np.asarray(value)


def _joined(*parts: Any) -> Any:
    return None if parts[0] is None else np.concatenate(parts)


def _uneven_rows() -> TokenloomError:
    return TokenloomError(
        "the rows differ in length.\nPad them and pass an attention_mask, as "
        "tokenizer(texts, padding=True) does, or use tokenloom.text_dataset."
    )


@contextlib.contextmanager
def _unwrapping() -> Iterator[None]:
    """tf.data passes on what a Python generator raised as text, inside an error of its own."""
    try:
        yield
    except tf.errors.OpError as error:
        if ours := _OUR_ERROR.search(error.message):
            raise TokenloomError(ours[1]) from None
        raise
