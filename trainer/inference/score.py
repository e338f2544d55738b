"""How well a model predicts text. TensorFlow is imported only once there is something to score."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import Progress, warn
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.dataset.packing import Packed, pack_conversations, pack_documents
from tokenloom.pipeline.text.chat import ASSISTANT, bytes_said, encoder_of, turns_of
from tokenloom.pipeline.text.tokenizer import Tokenizer
from tokenloom.trainer.data.in_memory import batches, groups
from tokenloom.trainer.devices.startup import import_tensorflow, retain_freed_memory
from tokenloom.trainer.model.config import Config, family_of, sizes_of
from tokenloom.trainer.model.huggingface import ModelFiles
from tokenloom.trainer.runs.locate import ModelName, locate

_BATCH_TOKENS = 2048
_LONGEST_ROW = 4096  # a Llama may state a context of 131,072, whose attention no machine holds
_GROUP_BYTES = 1 << 24  # texts are packed this much at a time, so that any amount fits in memory


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float  # per byte of UTF-8, so it compares models with different tokenizers
    tokens: int  # each document's closing end-of-text included; of a conversation, only replies

    @classmethod
    def of(cls, nats: float, tokens: int, text_bytes: float) -> "Score":
        loss = nats / tokens
        perplexity = math.inf if loss > 709 else math.exp(loss)
        return cls(loss, perplexity, nats / math.log(2) / text_bytes, tokens)


def score_texts(model_name: str, texts: Iterable[str], chat: bool = False) -> Score:
    """Score every token of every text, and its closing end-of-text, once. Empty texts are skipped.

    As in training, a text begins after the first token, and is cut if it is longer than the
    context. With `chat`, the texts are conversations, of which only the replies are scored.
    """
    files = locate(model_name)
    if chat:
        _check_chats(files, model_name)
    return _score_texts(files, texts, chat)


def score_dataset(model_name: str, dataset_path: str | os.PathLike[str]) -> Score:
    """Score a dataset's validation split: its rows if they suit the model, and else its texts."""
    dataset = Dataset.open(dataset_path)
    totals, seq_len = dataset.totals("val"), dataset.manifest.seq_len
    if not totals["rows"]:
        raise TokenloomError(
            f"{dataset.path} has no validation split.",
            advice="Prepare it with a larger --val-fraction, or name the text files to score.",
        )
    dataset.check_sizes()
    files = locate(model_name)
    same_ids = files.require_tokenizer().sha256 == dataset.tokenizer.sha256
    if not same_ids or seq_len > sizes_of(files.config).context:
        if dataset.is_chat:
            _check_chats(files, model_name)
            raise TokenloomError(
                f"{dataset.path} holds conversations with another tokenizer, template or context "
                f"than {model_name}'s.",
                advice="Score a file of conversations instead, with --chat.",
            )
        return _score_texts(files, (document["text"] for document in dataset.documents("val")))
    return score_sample(files, dataset, "val", totals["rows"] * seq_len)


def score_sample(model: ModelName, dataset: Dataset, split: str, tokens: int) -> Score:
    """Score about this many tokens, from all over a split: the same ones for every model."""
    loss = _loss_function(locate(model))

    from tokenloom.trainer.data.blocks import naming_damage
    from tokenloom.trainer.data.reader import sampled_batches

    totals, seq_len = dataset.totals(split), dataset.manifest.seq_len
    count = min(max(tokens // seq_len, 1), totals["rows"])
    with naming_damage(dataset):
        rows = sampled_batches(dataset, split, _batch_rows(count, seq_len), count)
        nats, scored = _sum(loss, rows, totals["tokens"] * count // totals["rows"])
    # Rows do not record their bytes, so a sample is taken to be as dense as the whole.
    return Score.of(nats, scored, scored * dataset.bytes_per_target(split))


def _check_chats(files: ModelFiles, model_name: str) -> None:
    """Refuse a model without a template by its name, since it may be one of several."""
    if files.require_tokenizer().chat is None:
        raise TokenloomError(
            f"{model_name} has no chat template, so it cannot be scored on conversations.",
            advice="Train it on a dataset that was prepared with --chat.",
            option="chat",
        )


def _score_texts(files: ModelFiles, texts: Iterable[str], chat: bool = False) -> Score:
    tokenizer, context = files.require_tokenizer(), sizes_of(files.config).context
    if family_of(files.config) != "gpt2":
        context = min(context, _LONGEST_ROW)
    parts = groups(_rendered(texts, tokenizer) if chat else texts, _GROUP_BYTES)
    first = next(parts, None)
    if first is None:
        raise TokenloomError("there is no text to score: the input is empty.")
    loss = _loss_function(files)
    nats, tokens, text_bytes = 0.0, 0, 0
    for group in itertools.chain([first], parts):
        packed, size = (_conversations if chat else _documents)(group, tokenizer, context)
        rows = batches([packed], _batch_rows(*packed.tokens.shape))
        more, count = _sum(loss, rows, int(packed.segment_lengths.sum()))
        nats, tokens, text_bytes = nats + more, tokens + count, text_bytes + size
    return Score.of(nats, tokens, text_bytes)


def _rendered(conversations: Iterable[str], tokenizer: Tokenizer) -> Iterator[str]:
    """Yield the conversations that the model's template renders."""
    encoder = encoder_of(tokenizer)
    for number, text in enumerate(conversations, 1):
        if refusal := encoder.refusal(turns_of(text)):
            warn(f"skipped conversation {number:,}: {refusal.removesuffix('.')}.")
        else:
            yield text


def _documents(texts: list[bytes], tokenizer: Tokenizer, context: int) -> tuple[Packed, int]:
    """Return the rows, and the bytes of text that they score."""
    documents, end = tokenizer.encode_batch(texts), tokenizer.end_of_text_id
    length = _row_length(max(map(len, documents)), context)
    return pack_documents(documents, length, end, first_id=tokenizer.first_id), sum(map(len, texts))


def _conversations(texts: list[bytes], tokenizer: Tokenizer, context: int) -> tuple[Packed, int]:
    conversations = [turns_of(text.decode()) for text in texts]
    encoded = list(map(encoder_of(tokenizer).encode, conversations))
    length = _row_length(max(len(one.ids) for one in encoded), context)
    size = sum(bytes_said(turns, ASSISTANT) for turns in conversations)
    return pack_conversations(encoded, length, tokenizer.end_of_text_id), size


def _row_length(longest: int, context: int) -> int:
    """Short texts get short rows, which changes the cost of attention and not the result."""
    return min(max(1 << longest.bit_length(), 64), context)


def _batch_rows(rows: int, row_length: int) -> int:
    return min(max(_BATCH_TOKENS // row_length, 1), rows)


def _loss_function(files: ModelFiles) -> Callable[..., Any]:
    import_tensorflow()
    retain_freed_memory(files.config.parameters)
    backbone, loss = _compiled(files.config)
    backbone.read_weights(files)
    return loss


@functools.lru_cache(maxsize=1)
def _compiled(config: Config) -> tuple[Any, Callable[..., Any]]:
    """Return a backbone and its loss, and keep them: `retrain` scores several of one size."""
    import tensorflow as tf

    from tokenloom.trainer.model.architectures import new_backbone
    from tokenloom.trainer.model.objective import Objective
    from tokenloom.trainer.model.ops import HOST_HAS_XLA

    backbone = new_backbone(config)
    objective = Objective(backbone)
    loss = tf.function(
        lambda batch: objective.loss(batch)[0], jit_compile=HOST_HAS_XLA, autograph=False
    )
    return backbone, loss


def _sum(
    loss: Callable[..., Any], rows: Iterable[tuple[Any, ...]], tokens: int
) -> tuple[float, int]:
    """Return the summed loss in nats, and the count of tokens. `tokens` is how many to expect."""
    nats, scored = 0.0, 0
    with Progress("eval", tokens, "tokens") as progress:
        for batch in rows:
            nats += float(loss(batch))
            scored += int(np.sum(batch[2]))
            progress.advance(int(np.count_nonzero(batch[0]["segment_ids"])))
    return nats, scored
