"""Beam counters, for a runner's own page. Without metrics, as on Dask, they do nothing.

No result depends on them: a commit's counts travel as data, in tallies.
"""

from collections.abc import Iterable
from typing import Any

from tokenloom.pipeline.dataset import Commit
from tokenloom.pipeline.graph import StageFunction
from tokenloom.pipeline.stages.accounting import TALLIES, Tally
from tokenloom.pipeline.stages.read import read
from tokenloom.pipeline.stages.write import write

_NAMESPACE = "tokenloom"


def count_stage(stage: StageFunction, element: Any, outputs: Iterable[Any]) -> None:
    """Count one call of a stage, so that the counters of a long job rise as it goes."""
    if stage is read:
        _count(Tally.merged(task.tally for task in outputs))
    elif stage is write and element[0] != TALLIES:  # those are earlier stages' tallies
        _count(Tally.merged(outputs))


def count_commit(commit: Commit) -> None:
    """Count a whole commit. A stream does, since it may give a job up and make it again."""
    tally = Tally(commit.documents_read, commit.documents_kept, shards=commit.shards)
    tally.dropped.update(commit.dropped)
    tally.copies.update(commit.copies)
    _count(tally)


def _count(tally: Tally) -> None:
    from apache_beam.metrics import Metrics  # runners/beam.py has imported Beam by now

    counts = {
        "documents_read": tally.read,
        "documents_kept": tally.kept,
        **{f"dropped_{reason}": count for reason, count in tally.dropped.items()},
        **{f"copies_{outcome}": count for outcome, count in tally.copies.items()},
        "tokens": sum(shard.tokens for shard in tally.shards),
    }
    for name, count in counts.items():
        if count:
            Metrics.counter(_NAMESPACE, name).inc(count)
