"""The tf.data pipelines that turn a dataset into batches.

A batch is `({input_ids, position_ids, segment_ids}, targets, weights)`, and every tensor in it has
the static shape [rows, seq_len]. Segments count from 1 within a row. Padding has segment 0 and
weight 0, and a batch with too few rows is filled with rows of padding. In a conversation, only the
replies have weight.

Token noise is drawn with stateless ops, from the seed, the step and the row's place in the whole
batch.
"""

import os
from typing import Any

import tensorflow as tf

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset, Manifest
from tokenloom.pipeline.text.tokenizer import TokenizerView
from tokenloom.trainer.data import shuffle
from tokenloom.trainer.data.arrays import blocks_of, check_split
from tokenloom.trainer.data.blocks import Blocks
from tokenloom.trainer.data.mixture import Mixture, kind_shares
from tokenloom.trainer.runs.run import MixturePart
from tokenloom.trainer.settings import whole_number

Batch = tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor]

_PARALLEL_BATCHES = 4  # how many batches are parsed at once
_PREFETCHED_BATCHES = 16  # how many finished batches may wait for the model
_NOISE_BITS = 31  # this many bits of a draw decide whether to replace a token, and as many by what

# No function here branches on a tensor, and AutoGraph takes seconds to find that out.
_without_autograph = tf.autograph.experimental.do_not_convert


@_without_autograph
def load_dataset(
    path: str | os.PathLike[str],
    *,
    batch_size: int = 8,
    split: str = "train",
    seed: int = 0,
    token_noise: float = 0.0,
) -> tf.data.Dataset:
    """One epoch of a prepared dataset, for `model.fit` or a loop of your own.

    Elements are `({input_ids, position_ids, segment_ids}, targets, weights)`, and the targets are
    already aligned with the inputs. Each row comes once; the last batch is filled with rows of
    weight 0. The training split has a new order every time it is iterated, and a new
    `token_noise` share of its inputs is replaced at random. The validation split gets no noise.
    """
    check_split(split)
    batch_size, seed = whole_number("batch_size", batch_size), whole_number("seed", seed, 0)
    if not 0 <= token_noise < 1:
        raise TokenloomError(
            f"token_noise must be at least 0 and below 1, not {token_noise!r}.",
            option="token_noise",
        )
    dataset = Dataset.open(path)
    dataset.check_sizes()
    batches = _epoch(dataset, split, batch_size, seed, token_noise)
    batches.tokenizer = TokenizerView(dataset.tokenizer)  # `fit` compares it with the model's
    return batches


def _epoch(
    dataset: Dataset, split: str, batch_size: int, seed: int, token_noise: float
) -> tf.data.Dataset:
    if split == "val":
        return validation_batches(dataset, batch_size)
    blocks = _blocks(dataset, split)
    batches = _batches(shuffle.fresh_epoch(blocks, seed), blocks.total_rows, batch_size, dataset)
    if not token_noise:
        return batches

    def noisy(batch: Batch, number: tf.Tensor) -> Batch:
        draws = shuffle.token_draws(seed, number, batch_size, dataset.manifest.seq_len)
        return replace_tokens(batch[0], draws, token_noise, dataset.manifest), *batch[1:]

    numbers = tf.data.Dataset.random(seed, rerandomize_each_iteration=True)
    return _prefetched(tf.data.Dataset.zip(batches, numbers).map(noisy, _PARALLEL_BATCHES))


@_without_autograph
def validation_batches(
    dataset: Dataset, batch_size: int, max_rows: int | None = None
) -> tf.data.Dataset:
    """Give each validation row once, or the first `max_rows` of them, always in the same order."""
    blocks = _blocks(dataset, "val")
    count = min(blocks.total_rows, max_rows or blocks.total_rows)
    return _batches(blocks.read(tf.range(blocks.count)).take(count), count, batch_size, dataset)


@_without_autograph
def sampled_batches(
    dataset: Dataset, split: str, batch_size: int, max_rows: int
) -> tf.data.Dataset:
    """Give up to `max_rows` different rows from all over a split, and always the same ones."""
    blocks = _blocks(dataset, split)
    count = min(blocks.total_rows, max_rows)
    return _batches(shuffle.stream(blocks, seed=0).take(count), count, batch_size, dataset)


@_without_autograph
def training_batches(
    data: Dataset | Mixture,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    first_row: int = 0,
    *,
    context: tf.distribute.InputContext | None = None,
    accumulate: int = 1,
    token_noise: float = 0.0,
    shares: str | None = None,
) -> tf.data.Dataset:
    """Give `(batch, row_keys)` without end: for each step, one for each replica of this worker.

    Step `first_step` takes `batch_size` rows, from the stream's row `first_row` on. Each row gets
    its noise and a key for dropout before the rows are divided among the replicas, so neither
    depends on the number of replicas. Rows of padding are added until every replica's share can be
    split into `accumulate` equal parts.
    """
    mixture = data if isinstance(data, Mixture) else Mixture([MixturePart(data)])
    context, manifest = context or tf.distribute.InputContext(), mixture.lead.manifest
    has_chat = any(dataset.is_chat for dataset in mixture.datasets)
    replicas = context.num_replicas_in_sync
    share = -(-batch_size // (replicas * accumulate)) * accumulate

    def own(whole: tf.Tensor) -> tf.Tensor:
        return _own_rows(_filled(whole, replicas * share), context)

    def finished(step: tf.Tensor, records: tf.Tensor) -> tuple[Batch, tf.Tensor]:
        inputs, targets, weights = parse(own(records), manifest, has_chat)
        if token_noise:
            draws = own(shuffle.token_draws(seed, step, batch_size, manifest.seq_len))
            inputs = replace_tokens(inputs, draws, token_noise, manifest)
        return (inputs, targets, weights), own(shuffle.row_keys(seed, step, batch_size))

    rows = shuffle.mixed(mixture, [_kinds(d, shares) for d in mixture.datasets], seed, first_row)
    steps = rows.batch(batch_size, drop_remainder=True).enumerate(first_step)
    return _endless(_by_replica(steps.map(finished, _PARALLEL_BATCHES), context))


@_without_autograph
def shared_out(batches: tf.data.Dataset, context: tf.distribute.InputContext) -> tf.data.Dataset:
    """Repeat global batches without end, each divided into one for each replica of this worker."""

    def own(*batch: Batch) -> Batch:
        return tf.nest.map_structure(lambda whole: _own_rows(whole, context), batch)

    return _endless(_by_replica(batches.repeat().map(own), context))


def parse(records: tf.Tensor, manifest: Manifest, has_chat: bool = False) -> Batch:
    """Decode serialised rows into a batch. An empty string becomes a row of padding.

    With `has_chat`, some rows may have weights. In the others, every token counts.
    """
    dtype = tf.as_dtype(manifest.token_dtype)
    shape = [records.shape[0], manifest.seq_len]
    weights = tf.io.FixedLenFeature([], tf.string, b"\1" * manifest.seq_len)
    row = tf.io.parse_example(
        records,
        {
            "tokens": tf.io.FixedLenFeature([], tf.string, bytes(manifest.seq_len * dtype.size)),
            "segment_lengths": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
            "segment_previous": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
            **({"weights": weights} if has_chat else {}),
        },
    )
    # decode_raw has no uint32, and no vocabulary reaches the sign bit.
    tokens = tf.io.decode_raw(row["tokens"], tf.int32 if dtype == tf.uint32 else dtype)
    targets = tf.reshape(tf.cast(tokens, tf.int32), shape)

    # A row's padding counts as its last segment, with the number 0. Then one range for each segment
    # gives every position, several times as fast as a running sum along the row would.
    lengths = tf.cast(row["segment_lengths"], tf.int32)  # [rows, the most segments in a row]
    padding = manifest.seq_len - tf.reduce_sum(lengths, 1, keepdims=True)
    spans = tf.reshape(tf.concat([lengths, padding], 1), [-1])
    numbers = tf.tile(tf.pad(tf.range(tf.shape(lengths)[1]) + 1, [[0, 1]]), shape[:1])

    def counting_from(firsts: tf.Tensor | int) -> tf.Tensor:
        ranges = tf.raw_ops.RaggedRange(starts=firsts, limits=firsts + spans, deltas=1)
        return tf.reshape(ranges.rt_dense_values, shape)

    positions = counting_from(0)
    segments = counting_from(numbers) - positions
    real = tf.sign(segments)

    found = tf.where(lengths > 0)
    columns = tf.gather_nd(tf.cumsum(row["segment_lengths"], 1, exclusive=True), found)
    starts = tf.stack([found[:, 0], columns], axis=1)
    previous = tf.cast(tf.gather_nd(row["segment_previous"], found), tf.int32)
    inputs = {
        "input_ids": tf.tensor_scatter_nd_update(tf.roll(targets, 1, 1), starts, previous),
        "position_ids": positions * real,
        "segment_ids": segments,
    }
    if has_chat:
        real *= tf.reshape(tf.cast(tf.io.decode_raw(row["weights"], tf.uint8), tf.int32), shape)
    return inputs, targets, tf.cast(real, tf.float32)


def replace_tokens(
    inputs: dict[str, tf.Tensor], draws: tf.Tensor, rate: float, manifest: Manifest
) -> dict[str, tf.Tensor]:
    """Apply token noise: replace each input token by a random one, with probability `rate`.

    The targets stay as they were. A model that cannot trust its context is slower to learn a small
    corpus by heart. `draws` holds a random int64 for each token.

    End-of-text is neither replaced nor drawn, so it still means that a document begins. A
    tokenizer's own first token is not replaced either.
    """
    end, bits = manifest.end_of_text_id, 2**_NOISE_BITS - 1
    # All that follows is done for the few tokens that are drawn, and not for the whole batch.
    places = tf.where(tf.bitwise.bitwise_and(draws, bits) < int(rate * 2**_NOISE_BITS))
    ids, segments, what = (
        tf.gather_nd(whole, places) for whole in (inputs["input_ids"], inputs["segment_ids"], draws)
    )
    what = tf.bitwise.bitwise_and(tf.bitwise.right_shift(what, _NOISE_BITS), bits)
    others = tf.cast(what, tf.int32) % (manifest.vocab_size - 1)
    others += tf.cast(others >= end, tf.int32)
    chosen = (ids != end) & (segments > 0)
    if manifest.first_id is not None:
        chosen &= ids != manifest.first_id
    noisy = tf.tensor_scatter_nd_update(inputs["input_ids"], places, tf.where(chosen, others, ids))
    return inputs | {"input_ids": noisy}


def without_autotuning(batches: tf.data.Dataset) -> tf.data.Dataset:
    """Turn tf.data's autotuning off. Every pipeline that we build must end with this.

    Dropping an autotuned iterator can block for a minute or more, wherever the garbage collector
    happens to run. In a trial, 3 of 19 drops blocked with autotuning, and none of 40 without.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return batches.with_options(options)


def _blocks(dataset: Dataset, split: str) -> Blocks:
    return Blocks(blocks_of(dataset, split))


def _kinds(dataset: Dataset, shares: str | None) -> shuffle.Kinds:
    if shares is None or not dataset.manifest.settings.get("copies"):
        return [(_blocks(dataset, "train"), 1.0)]
    blocks, kinds = dataset.blocks("train"), dataset.row_kinds()
    return [(Blocks(blocks, kinds == k), share) for k, share in kind_shares(kinds, shares).items()]


def _batches(rows: tf.data.Dataset, count: int, size: int, dataset: Dataset) -> tf.data.Dataset:
    """Parse `count` serialised rows into batches of `size`."""
    batches = rows.batch(size).map(
        lambda records: parse(_filled(records, size), dataset.manifest, dataset.is_chat),
        _PARALLEL_BATCHES,
    )
    counted = batches.apply(tf.data.experimental.assert_cardinality(-(-count // size)))
    # Under several workers, tf.distribute would otherwise try to share out files, not rows.
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return _prefetched(counted).with_options(options)


def _own_rows(whole: tf.Tensor, context: tf.distribute.InputContext) -> tf.Tensor:
    """Cut this worker's rows from a global batch."""
    count = whole.shape[0] // context.num_input_pipelines
    return whole[context.input_pipeline_id * count :][:count]


def _by_replica(batches: tf.data.Dataset, context: tf.distribute.InputContext) -> tf.data.Dataset:
    """Divide each of this worker's batches into one for each of its replicas."""
    replicas = context.num_replicas_in_sync // context.num_input_pipelines

    def divided(*batch: Any) -> Any:
        return tf.nest.map_structure(lambda t: tf.reshape(t, [replicas, -1, *t.shape[1:]]), batch)

    return batches if replicas == 1 else batches.map(divided).unbatch()


def _endless(elements: tf.data.Dataset) -> tf.data.Dataset:
    # tf.distribute keeps the shapes static only if it is told that the dataset has no end.
    endless = elements.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return _prefetched(endless)


def _prefetched(batches: tf.data.Dataset) -> tf.data.Dataset:
    return without_autotuning(batches.prefetch(_PREFETCHED_BATCHES))


def _filled(rows: tf.Tensor, count: int) -> tf.Tensor:
    """Lengthen `rows` to `count`, with zeros or empty strings."""
    if rows.shape[0] == count:
        return rows
    filling = tf.zeros([count, *rows.shape[1:]], rows.dtype)
    return tf.ensure_shape(tf.concat([rows, filling], 0)[:count], filling.shape)
