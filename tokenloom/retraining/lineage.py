"""What the models of a ledger have to do with a dataset that `remove` or `rebuild` has changed."""

from collections.abc import Iterable

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.dataset.commits import Ranges, ranges
from tokenloom.retraining.ledger import PROMOTED, Ledger, LedgerEntry, numbers
from tokenloom.trainer.model.config import sizes_of
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.runs.plan import text_tokens


def check_dataset(ledger: Ledger, dataset: Dataset) -> None:
    """Refuse a dataset that is not the ledger's own, or a revision of it."""
    state = ledger.state
    if state.version and dataset.fingerprint_at(state.version) != state.fingerprint:
        raise TokenloomError(
            f"{dataset.path} is not the dataset that {ledger.storage.root} was trained on.",
            advice="Restore that one, or give the recipe another out, with train.init at the "
            "model.",
        )


def removals_learned(entries: Iterable[LedgerEntry], dataset: Dataset) -> dict[int, list[int]]:
    """Return for each promoted model the removals whose text it or an ancestor was trained on."""
    learned: dict[int, list[int]] = {}
    for entry in (entry for entry in entries if entry.decision == PROMOTED):
        own = {
            revision.number
            for revision in dataset.revised_since(entry.state.version)
            if _overlap(revision.tainted, entry.state.accepted)
        }
        learned[entry.number] = sorted(own.union(learned.get(entry.figures["from_model"], ())))
    return learned


def sources_of(dataset: Dataset) -> dict[int, list[str]]:
    """Return the inputs that each commit read."""
    table = dataset.stored.table
    pairs = zip(table["number"].to_pylist(), table["inputs"].to_pylist(), strict=True)
    return {number: [name for name, _ in inputs] for number, inputs in pairs if inputs}


def shares_tokens(model: str, dataset: Dataset) -> bool:
    """Whether the dataset's ids still mean to this model what they did."""
    is_unchanged = all(
        revision.tokenizer_before == dataset.manifest.tokenizer_sha256
        for revision in dataset.revisions
    )
    return is_unchanged or (
        text_tokens(locate(model).require_tokenizer()) == text_tokens(dataset.tokenizer)
    )


def context_of(model: str) -> int:
    return sizes_of(locate(model).config).context


def with_merged(held: Ranges, dataset: Dataset) -> Ranges:
    """Add the commits that a rebuild has merged with held ones, not knowing of this ledger."""
    for revision in dataset.revisions:
        held = ranges(numbers(held, [span for span in revision.merged if _overlap([span], held)]))
    return held


def _overlap(some: Ranges, others: Ranges) -> bool:
    return any(first <= end and start <= last for first, last in some for start, end in others)
