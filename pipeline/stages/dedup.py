"""Dedup: of equal or nearly equal documents, keep only the first, across commits too.

A text that `remove` has taken out is dropped here as well.

Equal documents have the same hash, so they meet in one bucket, where Write calls `deduplicate`.
Near duplicates share a MinHash band key instead. With --dedup near, the Match stage finds them in
buckets of band keys, and sends each match on to the bucket of its document.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenloom.pipeline.dataset import dedup_index, index
from tokenloom.pipeline.dataset.commits import rows_of
from tokenloom.pipeline.dataset.revisions import REMOVED
from tokenloom.pipeline.dataset.schema import BandRun
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.accounting import DUPLICATE, TALLIES, Reject, Tally
from tokenloom.pipeline.stages.plan import Placed
from tokenloom.pipeline.stages.shuffle import FIRST_BANDS, scatter
from tokenloom.pipeline.stages.spill import Spill, first_of_equals, gather, write_spill

NEAR_DUPLICATE = "near_duplicate"
_PLACE = pa.schema([index.HASHES.field(name) for name in ("source", "line")])

Places = NDArray[np.int64]


def deduplicate(
    job: Job, documents: pa.Table, matches: Sequence[Spill]
) -> tuple[Places, list[Reject]]:
    """Return the places of the documents to keep, ordered by hash, and rejects for the others."""
    if job.settings.dedup == "off":
        numbers = index.numbers_of(documents["hash"])
        kept, rejects = np.lexsort((documents["order"].to_numpy(), *numbers.T[::-1])), []
    else:
        kept, repeats, firsts = _find_repeats(job, "hashes", documents)
        rejects = _rejects(DUPLICATE, documents, repeats, firsts)
    if job.removed:
        is_removed = _were_removed(job, documents["hash"])[kept]
        places = rows_of(documents.select(["source", "line"]).cast(_PLACE).take(kept[is_removed]))
        rejects += [(source, line, REMOVED, "", "", 0) for source, line in places]
        kept = kept[~is_removed]
    if matches:
        # A reject names the earliest document that it matched, which may be a reject itself.
        matched = gather(job.storage, matches).sort_by(
            [(name, "ascending") for name in ("order", "first_order", "source", "line")]
        )
        matched_orders, orders = matched["order"].to_numpy(), documents["order"].to_numpy()[kept]
        is_near = np.isin(orders, matched_orders)
        firsts = matched.take(np.searchsorted(matched_orders, orders[is_near]))
        rejects += _rejects(NEAR_DUPLICATE, documents, kept[is_near], firsts)
        kept = kept[~is_near]
    return kept, rejects


def match(job: Job, group: tuple[int, Iterable[Any]]) -> list[tuple[int, Any]]:
    """Find the near duplicates in one bucket of band keys. Any other group passes through."""
    key, members = group[0], list(group[1])
    if key > FIRST_BANDS:
        return [(key, member) for member in members]
    plan, name = members[0].plan, f"bands{FIRST_BANDS - key:05}"
    new = gather(job.storage, [member.spill for member in members])
    kept, repeats, firsts = _find_repeats(job, "bands", new)
    matches = pa.table(
        {
            "key": new["document_key"].take(repeats),
            "order": new["order"].take(repeats),
            "first_order": firsts["order"],
            "source": firsts["source"],
            "line": firsts["line"],
        }
    )
    spill = write_spill(job.storage, job.scratch(name), matches.sort_by("key").combine_chunks())
    runs = _store_bands(job, name, new.select(index.BANDS.names).take(kept))
    return [(TALLIES, Tally(bands=runs)), *scatter(job, Placed(plan, spill, "matches"))]


def _were_removed(job: Job, hashes: pa.ChunkedArray) -> NDArray[np.bool_]:
    files = [dedup_index.RunFile(name, 0, 2**64 - 1, 0, 0) for name in job.removed]
    found = dedup_index.find(job.storage, "hashes", files, index.numbers_of(hashes)[:, 0])
    return index.is_among(hashes, found["hash"].to_pylist())


def _find_repeats(
    job: Job, kind: dedup_index.Kind, new: pa.Table
) -> tuple[Places, Places, pa.Table]:
    """Sort new rows by their hash or band key, and find those that repeat an earlier row.

    Returns the places of the rows to keep, the places of the repeats, and for each repeat the
    source, line and order of the row that came first. A committed row has the order -1.
    """
    names = ["hash" if kind == "hashes" else "key", "source", "line"]
    keys = index.numbers_of(new[names[0]])[:, 0]
    old = dedup_index.find(job.storage, kind, job.shared_runs(kind), keys)
    old = old.append_column("order", pa.array(np.full(len(old), -1)))
    rows = pa.concat_tables([old, new.select([*names, "order"])], promote_options="permissive")
    numbers = index.numbers_of(rows.column(0))
    order = np.lexsort((rows["order"].to_numpy(), *numbers.T[::-1]))
    firsts = order[first_of_equals(numbers[order])]
    is_new = order >= len(old)
    kept, repeats = is_new & (firsts == order), is_new & (firsts != order)
    named = rows.select(["source", "line", "order"]).take(firsts[repeats])
    return order[kept] - len(old), order[repeats] - len(old), named


def _rejects(reason: str, documents: pa.Table, places: Places, firsts: pa.Table) -> list[Reject]:
    """Reject the documents at these places. Each is a duplicate of the same row of `firsts`."""
    repeats = documents.select(["source", "line"]).take(places)
    columns = (side[name].to_pylist() for side in (repeats, firsts) for name in ("source", "line"))
    return [
        (source, line, reason, "", first_source, first_line)
        for source, line, first_source, first_line in zip(*columns, strict=True)
    ]


def _store_bands(job: Job, name: str, bands: pa.Table) -> list[BandRun]:
    """Store the band keys that are new, for later commits to match against."""
    if len(bands) == 0:
        return []
    data = index.encode_sorted(bands.cast(index.BANDS).combine_chunks())
    path = f"index/{job.number}-{name}-{xxh3_64_hexdigest(data)}.parquet"
    job.storage.write(path, data)
    return [BandRun(path, *(f"{bands['key'][at].as_py():016x}" for at in (0, -1)))]
