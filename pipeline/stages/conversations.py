"""What the Read, Write and Commit stages do otherwise with --chat."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenloom.base.progress import warn
from tokenloom.pipeline.augment import Augmentation
from tokenloom.pipeline.augment.conversations import conversation_copies
from tokenloom.pipeline.batch import MALFORMED, DocumentBatch
from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.packing import exchange_lengths
from tokenloom.pipeline.stages.accounting import Tally
from tokenloom.pipeline.text.chat import (
    ASSISTANT,
    Encoded,
    Refused,
    Turn,
    bytes_said,
    encoder_of,
    turns_of,
)
from tokenloom.pipeline.text.tokenizer import Tokenizer

_CUT, _CUT_WITHIN = "cut_conversations", "cut_within_turns"


def drop_refused(batch: DocumentBatch, tokenizer: Tokenizer) -> None:
    """Drop what the template does not render, such as two turns in a row by one speaker."""
    refusals = map(encoder_of(tokenizer).refusal, map(turns_of, batch.texts))
    batch.drop_where(list(refusals), MALFORMED)


def tokenized(
    documents: DocumentBatch,
    tokenizer: Tokenizer,
    augmentation: Augmentation | None,
    row_length: int,
    tally: Tally,
) -> DocumentBatch:
    """Return the conversations encoded, each followed by its copies, which have its columns."""
    conversations = [turns_of(text.decode()) for text in documents.texts]
    encode = encoder_of(tokenizer).encode
    made = [(owner, 0, turns, encode(turns)) for owner, turns in enumerate(conversations)]
    for *_, encoded in made:
        if len(encoded.ids) - 1 > row_length:
            tally.repairs[_CUT] += 1
            if max(exchange_lengths(encoded)) > row_length:
                tally.repairs[_CUT_WITHIN] += 1
    if augmentation:
        copies = conversation_copies(augmentation, documents, conversations, tally.copies)
        made += _encoded(copies, tokenizer, tally.copies)
    made.sort(key=lambda one: one[:2])
    owners, variants, said, encodings = zip(*made, strict=True)
    columns = {
        "variant": np.array(variants, np.int32),
        "text_bytes": list(map(bytes_said, said)),
        "reply_tokens": [int(encoded.is_reply[1:].sum()) for encoded in encodings],
        "reply_bytes": [bytes_said(turns, ASSISTANT) for turns in said],
        index.SAMPLED: [False] * len(made),
    }
    own = {name: pa.array(values) for name, values in columns.items()}
    return DocumentBatch(list(encodings), documents.columns_at(owners) | own)


def _encoded(
    copies: Iterator[tuple[int, int, list[Turn]]], tokenizer: Tokenizer, counts: Counter[str]
) -> Iterator[tuple[int, int, list[Turn], Encoded]]:
    for owner, variant, turns in copies:
        try:
            yield owner, variant, turns, encoder_of(tokenizer).encode(turns)
            counts["kept"] += 1
        except Refused:
            counts["discarded"] += 1


def judge(tally: Tally, row_length: int) -> None:
    """Warn if many replies are parted from their questions."""
    if (cut := tally.repairs[_CUT_WITHIN]) * 10 > tally.kept:
        warn(
            f"in {cut:,} of {tally.kept:,} conversations, a question with its reply is longer than "
            f"a row of {row_length:,} tokens.\nThe model then learns a part of the reply without "
            "the question. Use a larger --seq-len."
        )
