"""Scatter: key each slice of a spill by its bucket, and write out what reading dropped."""

from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.plan import Placed
from tokenloom.pipeline.stages.rejects import write_rejects
from tokenloom.pipeline.stages.spill import Spill, write_spill
from tokenloom.pipeline.stages.tally import TALLIES, Tally

FIRST_BANDS = TALLIES - 1  # buckets of band keys count down from here
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # its multiples spread evenly over all keys


def scatter(job: Job, element: Placed | Tally) -> list[tuple[int, Any]]:
    if isinstance(element, Tally):
        return [(TALLIES, element)]
    plan, spill = element.plan, element.spill
    if element.holds == "drops":
        return [(TALLIES, Tally(rejects=_write_drops(job, spill)))]
    if element.holds == "bands":
        slices = spill.by_bucket(job.storage, plan.band_buckets)
        return [(FIRST_BANDS - n, Placed(plan, rows, "bands")) for n, rows in slices]
    if job.settings.dedup == "off":
        spill = _salted(job, spill)
    slices = spill.by_bucket(job.storage, plan.buckets)
    return [(bucket, Placed(plan, rows, "documents")) for bucket, rows in slices]


def _write_drops(job: Job, spill: Spill) -> list[str]:
    table = spill.table(job.storage)
    columns = [
        table[name].cast(pa.large_string()).to_pylist() for name in ("source", "first_source")
    ]
    first_lines = table["first_line"].to_numpy() + spill.lines_before
    rest = (table[name].to_pylist() for name in ("line", "reason", "detail"))
    return write_rejects(job, zip(columns[0], *rest, columns[1], first_lines.tolist(), strict=True))


def _salted(job: Job, spill: Spill) -> Spill:
    """Repeats that are kept must not all go to one bucket, so mix in each one's place."""
    table = spill.table(job.storage)
    keys = table["key"].to_numpy() + table["order"].to_numpy().astype(np.uint64) * _GOLDEN_RATIO
    table = table.set_column(0, "key", pa.array(keys)).take(np.argsort(keys))
    return write_spill(job.storage, f"{spill.name}.salted", table)
