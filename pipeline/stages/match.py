"""Match: among documents that share a band's key, all but the first are near duplicates."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.schema import BandRun
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.plan import Placed
from tokenloom.pipeline.stages.rejects import Reject
from tokenloom.pipeline.stages.scatter import FIRST_BANDS
from tokenloom.pipeline.stages.spill import Keys, first_of_equals, gather, write_spill
from tokenloom.pipeline.stages.tally import TALLIES, Tally

NEAR_DUPLICATE = "near_duplicate"
_NAMES = ["key", "source", "line"]


def match(job: Job, group: tuple[int, Iterable[Any]]) -> list[tuple[int, Any]]:
    key, members = group[0], list(group[1])
    if key > FIRST_BANDS:
        return [(key, member) for member in members]
    plan, name = members[0].plan, f"bands{FIRST_BANDS - key:05}"
    new = gather(job.storage, [member.spill for member in members])
    committed = _committed(job, new["key"].to_numpy())
    old = sum(map(len, committed))
    bands = pa.concat_tables([*committed, new.select(_NAMES)], promote_options="permissive")
    keys = bands["key"].to_numpy()
    places = np.concatenate([np.full(old, -1), new["order"].to_numpy()])
    order = np.lexsort((places, keys))
    firsts = order[first_of_equals(keys[order, None])]

    later = (order >= old) & (firsts != order)
    matches = pa.table(
        {
            "key": new["document_key"].take(order[later] - old),
            "order": places[order[later]],
            "first_order": places[firsts[later]],
            "source": bands["source"].take(firsts[later]),
            "line": bands["line"].take(firsts[later]),
        }
    )
    spill = write_spill(job.storage, job.scratch(name), matches.sort_by("key").combine_chunks())
    slices = spill.by_bucket(job.storage, plan.buckets)
    runs = _store(job, name, bands.take(order[(order >= old) & ~later]))
    return [(TALLIES, Tally(bands=runs)), *((n, Placed(plan, s, "matches")) for n, s in slices)]


def drop_matched(documents: pa.Table, matches: pa.Table) -> tuple[pa.Table, list[Reject]]:
    """Each reject names the earliest document that it matched, which may be a reject itself."""
    matches = matches.sort_by(
        [(n, "ascending") for n in ("order", "first_order", "source", "line")]
    )
    matched, places = matches["order"].to_numpy(), documents["order"].to_numpy()
    unwanted = np.isin(places, matched)
    sides = documents.filter(unwanted), matches.take(np.searchsorted(matched, places[unwanted]))
    columns = (side[name].to_pylist() for side in sides for name in ("source", "line"))
    rejects = [(s, n, NEAR_DUPLICATE, "", of, at) for s, n, of, at in zip(*columns, strict=True)]
    return documents.filter(~unwanted), rejects


def _committed(job: Job, keys: Keys) -> list[pa.Table]:
    lowest, highest = int(keys.min()), int(keys.max())
    tables = (
        index.read(job.storage, run.path)
        for run in job.bands
        if int(run.lowest_key, 16) <= highest and lowest <= int(run.highest_key, 16)
    )
    return [table.filter(np.isin(table["key"].to_numpy(), keys)) for table in tables]


def _store(job: Job, name: str, bands: pa.Table) -> list[BandRun]:
    """Keep the keys that are new, for later commits to match against."""
    if len(bands) == 0:
        return []
    data = index.encode(bands.cast(index.BANDS).combine_chunks())
    path = f"index/{job.number}-{name}-{xxh3_64_hexdigest(data)}.parquet"
    job.storage.write(path, data)
    return [BandRun(path, *(f"{bands['key'][at].as_py():016x}" for at in (0, -1)))]
