"""Copies of conversations, in which only the user's turns are changed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from tokenloom.pipeline.augment.chain import Augmentation
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.text.chat import USER, Turn


def conversation_copies(
    augmentation: Augmentation,
    documents: DocumentBatch,
    conversations: Sequence[list[Turn]],
    counts: Counter[str],
) -> Iterator[tuple[int, int, list[Turn]]]:
    """Yield each copy after its original's place and its number. `counts` gets those left out.

    Each of the user's turns passes through the steps as a text of its own. If one is discarded, the
    whole copy is.
    """
    asked = [
        (owner, at)
        for owner, turns in enumerate(conversations)
        for at, turn in enumerate(turns)
        if turn.role == USER
    ]
    questions = DocumentBatch(
        [conversations[owner][at].content.encode() for owner, at in asked],
        documents.columns_at([owner for owner, _ in asked]),
    )
    changed = {
        (*asked[copy.owner], copy.variant): copy.text.decode()
        for batch in augmentation.text_copies(questions, counts)
        for copy in batch
    }
    variants, failed = range(1, augmentation.copies + 1), augmentation.failed_among(documents)
    for (owner, turns), variant in product(enumerate(conversations), variants):
        if owner in failed:
            continue
        copy = [
            Turn(USER, changed.get((owner, at, variant), "")) if turn.role == USER else turn
            for at, turn in enumerate(turns)
        ]
        if copy == turns:
            counts["unchanged"] += 1
        elif all(turn.content for turn in copy):
            yield owner, variant, copy
        else:
            counts["discarded"] += 1
