"""The shuffle: the Scatter stage keys each slice of a spill by its bucket, and Merge joins slices.

On gs:// each slice costs a request, and 1 TB has 60,000 spills for 16,000 buckets, which makes a
billion slices. So a large job shuffles in two steps. With n the square root of the buckets, the
spills fall into n groups, and each is cut into n ranges of keys. `merge` joins a group's slices of
one range into a spill of about one bucket's size, which only n buckets need. That makes ten million
slices in all. Near dedup's band keys take the same two steps, and then its matches do.

A job is large above 256 buckets, which is about 4 GB of text.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.accounting import TALLIES, Tally, write_rejects
from tokenloom.pipeline.stages.plan import Placed
from tokenloom.pipeline.stages.receipts import once
from tokenloom.pipeline.stages.spill import Spill, gather, write_spill

FIRST_BANDS = TALLIES - 1  # The buckets of band keys count down from here.
DIRECT_BUCKETS = 256  # With more, a slice of 16 MB of text would be under 64 kB.
_FIRST_MERGE = 1 << 40  # The keys of the groups to merge lie above every bucket's.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)  # Its multiples spread evenly over all keys.


def scatter(job: Job, element: Placed | Tally) -> list[tuple[int, Any]]:
    """Cut a spill into keyed slices. A spill of drops is written to rejects/ instead."""
    if isinstance(element, Tally):
        return [(TALLIES, element)]
    if element.holds == "drops":
        return [(TALLIES, Tally(rejects=_write_drops(job, element.spill)))]
    if element.holds == "documents" and job.settings.dedup == "off":
        element = Placed(element.plan, _salted(job, element.spill), "documents")
    if not job.storage.is_remote or _buckets(element) <= DIRECT_BUCKETS:
        return _to_buckets(job, element)
    side = math.isqrt(_buckets(element))
    group = xxh3_64_intdigest(element.spill.name.encode()) % side
    first = _FIRST_MERGE * {"documents": 1, "bands": 2, "matches": 3}[element.holds] + group * side
    slices = element.spill.by_bucket(job.storage, side)
    return [(first + n, Placed(element.plan, rows, element.holds)) for n, rows in slices]


def merge(job: Job, group: tuple[int, Iterable[Any]]) -> list[tuple[int, Any]]:
    """Join a group of slices and cut it into buckets. Any other group passes through."""
    key, members = group[0], list(group[1])
    if key < _FIRST_MERGE:
        return [(key, member) for member in members]

    def joined() -> Spill:
        # The slices are sorted, so that a second run writes the same file.
        table = gather(job.storage, sorted((m.spill for m in members), key=lambda s: s.name))
        return write_spill(job.storage, job.scratch(f"merged-{key}"), table.sort_by("key"))

    spill = once(job, f"merge-{key}", Spill, joined, lambda done: [done.name])
    return _to_buckets(job, Placed(members[0].plan, spill, members[0].holds))


def _buckets(placed: Placed) -> int:
    return placed.plan.band_buckets if placed.holds == "bands" else placed.plan.buckets


def _to_buckets(job: Job, placed: Placed) -> list[tuple[int, Any]]:
    return [
        (FIRST_BANDS - n if placed.holds == "bands" else n, Placed(placed.plan, rows, placed.holds))
        for n, rows in placed.spill.by_bucket(job.storage, _buckets(placed))
    ]


def _write_drops(job: Job, spill: Spill) -> list[str]:
    table = spill.table(job.storage)
    columns = [
        table[name].cast(pa.large_string()).to_pylist() for name in ("source", "first_source")
    ]
    first_lines = table["first_line"].to_numpy() + spill.lines_before
    rest = (table[name].to_pylist() for name in ("line", "reason", "detail"))
    return write_rejects(job, zip(columns[0], *rest, columns[1], first_lines.tolist(), strict=True))


def _salted(job: Job, spill: Spill) -> Spill:
    """Mix each document's order into its key, so that kept repeats do not crowd one bucket."""
    table = spill.table(job.storage)
    keys = table["key"].to_numpy() + table["order"].to_numpy().astype(np.uint64) * _GOLDEN_RATIO
    table = table.set_column(0, "key", pa.array(keys)).take(np.argsort(keys))
    return write_spill(job.storage, f"{spill.name}.salted", table)
