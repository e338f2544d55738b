"""Which dataset each row of training comes from. Needs no TensorFlow.

Each part of a mixture is its own stream of epochs, and the parts take turns in a fixed pattern. So
a resumed run finds its place in every stream by counting, and nothing is drawn or replayed. Under
`train --follow`, a dataset's new commits join the mixture as new parts. Under `--shares`, the kinds
of row within a part take turns in the same way.
"""

import dataclasses
import math
import time
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.storage.base import scheme
from tokenloom.trainer.runs.plan import batch_size, lead_dataset, text_tokens
from tokenloom.trainer.runs.run import MixturePart, Phase, Run
from tokenloom.trainer.settings import KINDS, TrainSettings, parse_shares

# The pattern repeats after this many turns, so shares are exact to 0.01%. Changing it would change
# the rows of stored runs.
PERIOD = 10_000
POLL_SECONDS = 1.0  # between two looks for new commits


@dataclasses.dataclass(frozen=True)
class Mixture:
    parts: Sequence[MixturePart]

    @property
    def datasets(self) -> list[Dataset]:
        return [part.dataset for part in self.parts]

    @property
    def lead(self) -> Dataset:
        """The dataset whose tokenizer serves for all."""
        return lead_dataset(self.datasets)

    @property
    def shares(self) -> list[float]:
        total = sum(part.weight for part in self.parts)
        return [part.weight / total for part in self.parts]

    @cached_property
    def turns(self) -> NDArray[np.int64]:
        return turns_of(self.shares)

    def places(self, rows: int) -> list[int]:
        """Return where each part's stream stands once the mixture has given this many rows."""
        counts = turns_taken(self.turns, rows)
        return [part.first_row + count for part, count in zip(self.parts, counts, strict=True)]

    def check(self) -> None:
        """Refuse datasets whose rows cannot share a batch."""
        lead = self.lead
        for dataset in self.datasets:
            ours, theirs = dataset.manifest, lead.manifest
            if ours.seq_len != theirs.seq_len:
                raise TokenloomError(
                    f"{dataset.path} has rows of {ours.seq_len:,} tokens, and {lead.path} of "
                    f"{theirs.seq_len:,}.",
                    advice="To mix them, prepare both with the same --seq-len.",
                )
            if ours.tokenizer_sha256 != theirs.tokenizer_sha256 and (
                ours.token_dtype != theirs.token_dtype
                or ours.end_of_text_id != theirs.end_of_text_id
                or text_tokens(dataset.tokenizer) != text_tokens(lead.tokenizer)
                # Tokens that were added for fim and for chat would have the same ids.
                or not dataset.tokenizer.vocabulary.items() <= lead.tokenizer.vocabulary.items()
                or (dataset.is_chat and dataset.tokenizer.chat != lead.tokenizer.chat)
            ):
                raise TokenloomError(
                    f"{dataset.path} was made with another tokenizer than {lead.path}.",
                    advice=f"To mix them, prepare it with --tokenizer {lead.path}.",
                )


def turns_of(shares: Sequence[float]) -> NDArray[np.int64]:
    """Return the stream that gives each row of one period. Each one's turns are evenly spread."""
    counts = [max(round(share * PERIOD), 1) for share in shares]
    times = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    owners = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
    return owners[np.argsort(times, kind="stable")]


def turns_taken(turns: NDArray[np.int64], rows: int) -> list[int]:
    """Count how many of the first `rows` rows each stream gives."""
    periods, rest = divmod(rows, len(turns))
    whole = np.bincount(turns)
    return list(map(int, periods * whole + np.bincount(turns[:rest], minlength=len(whole))))


def kind_shares(kinds: NDArray[np.int8], shares: str | None) -> dict[int, float]:
    """Divide a dataset's turns among those kinds of row that it has and that --shares names.

    `kinds` has the kind of each row. Without any such kind, all rows are drawn equally often.
    """
    counts = np.bincount(kinds, minlength=len(KINDS))
    weights = (counts > 0) * np.array(parse_shares(shares) if shares else 0)
    weights = weights if weights.any() else counts
    return {kind: float(w / weights.sum()) for kind, w in enumerate(weights) if w}


def split_weight(argument: str) -> tuple[str, float]:
    """Split DATASET[:WEIGHT]. A colon is part of the path unless a number follows it."""
    path, colon, text = argument.rpartition(":")
    try:
        weight = float(text)
    except ValueError:
        return argument, 1.0
    if not colon or (not scheme(argument) and is_dataset(argument)):
        return argument, 1.0
    if not 0 < weight < math.inf:
        raise TokenloomError(f"the weight of {path} must be a number above 0, not {text}.")
    return path, weight


def wait_for_a_batch(path: str, settings: TrainSettings) -> Dataset:
    """Open a dataset as soon as it exists and has enough training rows for one step."""
    dataset, said = None, False
    while True:
        if dataset is not None or is_dataset(path):
            dataset = dataset.refreshed() if dataset else Dataset.open(path)
            if _rows(dataset) >= batch_size(settings, dataset.manifest.seq_len):
                return dataset
        if not said:
            say(f"Waiting for {path} to hold a batch of rows.")
        said = True
        time.sleep(POLL_SECONDS)


def has_new_rows(run: Run, datasets: Sequence[Dataset]) -> bool:
    """Whether the datasets have training rows that the run has not taken up."""
    return any(_rows(_new_commits(run, number, dataset)) for number, dataset in enumerate(datasets))


def with_new_commits(run: Run, datasets: Sequence[Dataset], step: int) -> Run:
    """Return the run with one more phase, which begins after `step` and draws on all commits.

    Every row of a dataset is drawn at the same rate, whenever it came. New commits become a part
    of their own, so that the epoch of the older ones goes on. Parts of similar size are merged and
    begin a new epoch, which keeps their number logarithmic in the number of commits.
    """
    last = run.phases[-1]
    mixture = Mixture(last.parts(datasets))
    places = mixture.places((step - last.first_step) * run.plan.batch_size)
    going = [p._replace(first_row=place) for p, place in zip(mixture.parts, places, strict=True)]
    weighted = []
    for number, dataset in enumerate(datasets):
        parts = [part for part in going if part.number == number]
        if _rows(new := _new_commits(run, number, dataset)):
            while parts and _rows(parts[-1].dataset) <= 2 * _rows(new):
                new = dataset.only([*parts.pop().dataset.ranges, *new.ranges])
            # Begin at an epoch that no earlier part had, so that merged rows get a new order.
            parts.append(MixturePart(new, first_row=step * _rows(new), number=number))
        per_row = run.datasets[number].weight / sum(_rows(part.dataset) for part in parts)
        weighted += [part._replace(weight=per_row * _rows(part.dataset)) for part in parts]
    return dataclasses.replace(run, phases=[*run.phases, Phase.of(step, weighted)])


def _new_commits(run: Run, number: int, dataset: Dataset) -> Dataset:
    known = max(feed.commits[-1][1] for feed in run.phases[-1].feeds if feed.dataset == number)
    return dataset.only([[known + 1, dataset.version]])


def _rows(dataset: Dataset) -> int:
    return int(dataset.totals("train")["rows"])
