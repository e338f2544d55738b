"""Exact dedup within one bucket, and against the same range of hashes in earlier commits."""

import numpy as np
import pyarrow as pa

from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.rejects import DUPLICATE, Reject
from tokenloom.pipeline.stages.spill import first_of_equals, halves

_NAMES = ["hash", "source", "line"]


def deduplicate(job: Job, table: pa.Table) -> tuple[pa.Table, list[Reject]]:
    """The first of each set of equal documents, in the order of their hashes, and the others."""
    numbers, places = halves(table["hash"]), table["order"].to_numpy()
    if job.settings.dedup == "off":
        return table.take(np.lexsort((places, *numbers.T[::-1]))), []
    committed = _committed(job, int(numbers[:, 0].min()), int(numbers[:, 0].max()))
    old = sum(map(len, committed))
    named = pa.concat_tables([*committed, table.select(_NAMES)], promote_options="permissive")
    numbers = halves(named["hash"])
    order = np.lexsort((np.concatenate([np.full(old, -1), places]), *numbers.T[::-1]))
    firsts = order[first_of_equals(numbers[order])]
    repeats, kept = (order >= old) & (firsts != order), (order >= old) & (firsts == order)
    columns = (
        named[name].take(rows).to_pylist()
        for rows in (order[repeats], firsts[repeats])
        for name in ("source", "line")
    )
    rejects = [(s, n, DUPLICATE, "", of, at) for s, n, of, at in zip(*columns, strict=True)]
    return table.take(order[kept] - old), rejects


def _committed(job: Job, lowest: int, highest: int) -> list[pa.Table]:
    tables = []
    for shard in job.shards:
        if int(shard.lowest_hash, 16) <= highest and lowest <= int(shard.highest_hash, 16):
            table = index.read(job.storage, shard.index, _NAMES)
            keys = halves(table["hash"])[:, 0]
            tables.append(table.filter((keys >= np.uint64(lowest)) & (keys <= np.uint64(highest))))
    return tables
