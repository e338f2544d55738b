"""Texts in memory as batches in the reader's form, with nothing on disk.

`text_dataset` reads and augments its texts afresh in every epoch. `eval` uses `groups` and
`batches` before it has a model, so TensorFlow is imported only by the functions that need it.
"""

import contextlib
import functools
import itertools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset.packing import Packed, pack_documents
from tokenloom.pipeline.dataset.tfrecord import Row
from tokenloom.pipeline.text.tokenizer import Ids, Tokenizer, TokenizerView
from tokenloom.pipeline.text.vocabulary import SAMPLE_BYTES
from tokenloom.trainer.data.arrays import Batch, batch_of
from tokenloom.trainer.data.tables import is_streamed, texts_of

if TYPE_CHECKING:
    import tensorflow as tf

_GROUP_BYTES = 1 << 20  # this much is shuffled and packed together, so the first batch waits for it

Texts = Callable[[], Iterable[Any]] | Iterable[Any]
# Takes texts, their ids and an epoch's seed. Returns augmented copies' ids and variant numbers.
Augment = Callable[[list[bytes], list[Ids], int], tuple[list[Ids], list[int]]]
# Takes the name of a user's code and what it is doing, and explains whatever that code raises.
Blame = Callable[[str, str], contextlib.AbstractContextManager[None]]
_Item = TypeVar("_Item")


class Reader(NamedTuple):
    read: Callable[[], Iterable[str]]  # goes through the texts once
    is_fixed: bool = False  # whether it always gives the same texts in the same order


def packed_dataset(
    reader: Reader,
    tokenizer: Tokenizer,
    augment: Augment | None,
    seq_len: int,
    batch_size: int,
    seed: int,
) -> "tf.data.Dataset":
    """Return a dataset that holds, in each epoch, every text and new augmented copies of it."""
    import tensorflow as tf

    from tokenloom.trainer.data.reader import without_autotuning

    epochs = itertools.count()

    def packs(epoch: int) -> Iterator[Packed]:
        rng = np.random.default_rng([seed, epoch])
        epoch_seed = int(rng.integers(2**63))
        for group in groups(reader.read(), _GROUP_BYTES):
            texts = [group[at] for at in rng.permutation(len(group))]  # new neighbours each epoch
            ids = tokenizer.encode_batch(texts)
            copies, numbers = augment(texts, ids, epoch_seed) if augment else ([], [])
            variants, end = np.array([0] * len(ids) + numbers), tokenizer.end_of_text_id
            yield pack_documents(
                ids + copies, seq_len, end, first_id=tokenizer.first_id, variants=variants, rng=rng
            )

    @functools.cache
    def first_length() -> tf.Tensor:
        rows = sum(len(packed.tokens) for packed in packs(0))
        return tf.constant(-(-rows // batch_size), tf.int64)

    spec = tf.TensorSpec([batch_size, seq_len], tf.int32)
    inputs = dict.fromkeys(("input_ids", "position_ids", "segment_ids"), spec)
    generated = tf.data.Dataset.from_generator(
        lambda: keeping_errors(batches(packs(next(epochs)), batch_size)),
        output_signature=(inputs, spec, tf.TensorSpec(spec.shape, tf.float32)),
    )
    if reader.is_fixed and not augment:  # a group fills as many rows in any order
        generated = generated.apply(tf.data.experimental.assert_cardinality(first_length()))
    dataset = without_autotuning(generated.prefetch(2))
    dataset.tokenizer = TokenizerView(tokenizer)
    if reader.is_fixed and augment:
        # New copies make the epochs differ a little in length. The first one's length serves for a
        # schedule, but tf.data and `fit` must not hold the others to it.
        estimated = without_autotuning(dataset)
        estimated.tokenizer, estimated.cardinality = dataset.tokenizer, first_length
        estimated._unestimated = dataset
        return estimated
    return dataset


def without_estimate(dataset: "tf.data.Dataset") -> "tf.data.Dataset":
    """Return the same batches, with an unknown cardinality if theirs is only an estimate."""
    return getattr(dataset, "_unestimated", dataset)


def vocabulary_sample(reader: Reader) -> list[bytes]:
    return next(groups(reader.read(), SAMPLE_BYTES))


def text_reader(texts: Texts, seed: int, name_of: Callable[[Any], str], blamed: Blame) -> Reader:
    """Return a way to go through the texts. A list or a table is copied and shuffled here."""
    import tensorflow as tf

    if isinstance(texts, tf.data.Dataset):
        if getattr(texts.element_spec, "dtype", None) != tf.string:
            raise TokenloomError(f"the dataset must hold strings, not {texts.element_spec}.")
        return Reader(
            lambda: _strings(
                "the dataset", lambda: (t for part in texts for t in np.ravel(part.numpy())), blamed
            )
        )
    if callable(texts):
        return Reader(lambda: _strings(name_of(texts), texts, blamed))
    if isinstance(texts, Iterator):
        raise TokenloomError(
            "a generator can be read only once, and every epoch reads the texts again.",
            advice="Pass the function itself, not called, or a list.",
        )
    column = texts_of(texts)
    if isinstance(column, str | bytes | os.PathLike) or not isinstance(column, Iterable):
        raise TokenloomError(
            "texts must be a generator function, a list, a table or a tf.data.Dataset of strings, "
            f"not a {type(column).__name__}.",
            advice="For files, use prepare and load_dataset.",
        )
    if is_streamed(column):
        return Reader(lambda: _strings("the dataset", lambda: column, blamed))
    held = list(_strings("the list" if column is texts else "the column", lambda: column, blamed))
    shuffled = [held[at] for at in np.random.default_rng(seed).permutation(len(held))]
    return Reader(lambda: shuffled, is_fixed=True)


def _strings(name: str, start: Callable[[], Iterable[Any]], blamed: Blame) -> Iterator[str]:
    """Yield the texts that are not empty, and refuse whatever is not valid text."""

    def items() -> Iterator[Any]:
        with blamed(name, "to give texts"):
            given = start()
        given = texts_of(given)
        if isinstance(given, str | bytes):
            raise TokenloomError(f"{name} must yield its texts, not return one.")
        with blamed(name, "to give texts"):
            yield from given

    found = False
    for number, item in enumerate(items(), 1):
        is_record = isinstance(item, Mapping)
        item = item.get("text", item) if is_record else item
        if not isinstance(item, str | bytes | None):
            raise TokenloomError(
                f"a text must be a string, not {reprlib.repr(item)}.",
                advice='Give the text alone, or under the key "text".' if is_record else "",
                place=f"{name}, text {number:,}",
            )
        if item:
            try:  # encoding refuses a lone surrogate
                text = (item if isinstance(item, bytes) else item.encode()).decode()
            except UnicodeError:
                raise TokenloomError(
                    "it is not valid UTF-8.", place=f"{name}, text {number:,}"
                ) from None
            found = True
            yield text
    if not found:
        raise TokenloomError(f"{name} has no text.")


def groups(texts: Iterable[str], group_bytes: int) -> Iterator[list[bytes]]:
    """Yield the texts as UTF-8, about `group_bytes` at a time. Empty texts are skipped."""
    group: list[bytes] = []
    size = 0
    for text in filter(None, texts):
        group.append(text.encode())
        size += len(group[-1])
        if size >= group_bytes:
            yield group
            group, size = [], 0
    if group:
        yield group


def batches(packs: Iterable[Packed], size: int) -> Iterator[Batch]:
    """Yield the rows of all packs, `size` at a time. The last batch is filled up with padding."""
    rows = (_row(packed, number) for packed in packs for number in range(len(packed.tokens)))
    while some := list(itertools.islice(rows, size)):
        yield batch_of(some, size, len(some[0].tokens))


def _row(packed: Packed, number: int) -> Row:
    pieces = slice(*packed.row_starts[number : number + 2])
    return Row(
        packed.tokens[number],
        packed.segment_lengths[pieces].tolist(),
        packed.segment_previous[pieces].tolist(),
        None if packed.weights is None else packed.weights[number],
    )


# tf.data runs a generator in a thread of its own, and passes on what that raises only as text
# inside an error of its own. So each open `raising_kept_errors` has a list here for the exception.
_kept_errors: dict[object, list[TokenloomError]] = {}


def keep_error(error: TokenloomError) -> None:
    """Hand an error that is about to pass through tf.data to `raising_kept_errors`."""
    for kept in list(_kept_errors.values()):
        kept.append(error)


def keeping_errors(items: Iterator[_Item]) -> Iterator[_Item]:
    """Wrap a generator that tf.data will run, so that its error reaches `raising_kept_errors`."""
    try:
        # `yield from` would close a user's generator with this one, and they may want to reuse it.
        for item in items:  # noqa: UP028
            yield item
    except TokenloomError as error:
        keep_error(error)
        raise


@contextlib.contextmanager
def raising_kept_errors() -> Iterator[None]:
    """Where tf.data fails because of a generator, raise that generator's own exception again."""
    import tensorflow as tf

    key = object()
    kept = _kept_errors[key] = []
    try:
        yield
    except tf.errors.UnknownError:
        if kept:
            raise kept[0] from kept[0].__cause__
        raise
    finally:
        del _kept_errors[key]
