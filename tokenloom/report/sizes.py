"""How much text a dataset has from each source, in each format and of each length.

These figures come from the shards' indexes alone, and leave out augmented copies.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tokenloom.base.progress import size
from tokenloom.pipeline.dataset.commits import rows_of
from tokenloom.pipeline.formats import chosen_format, format_by_name
from tokenloom.pipeline.settings import with_format
from tokenloom.report.sample import Reader

MOST_ROWS = 10
_EDGES = [step * 10**power for power in range(1, 9) for step in (1, 3)]  # of the lengths' bins


class Share(NamedTuple):
    name: str
    documents: float
    text_bytes: float
    sources: int = 1


@dataclass(frozen=True)
class Sizes:
    is_exact: bool
    sources: list[Share]
    lengths: NDArray[np.int64]  # in bytes, of each document that was looked at
    weights: NDArray[np.float64]  # how many documents each of those stands for
    longer_than_a_row: float  # a share of the documents

    @classmethod
    def of(cls, reader: Reader) -> Self:
        documents, amounts = defaultdict[str, float](float), defaultdict[str, float](float)
        lengths, weights, long = [np.empty(0, np.int64)], [np.empty(0)], 0.0
        for (_, weight), entries in reader.originals(reader.indexed):
            grouped = entries.group_by("source", use_threads=False)
            sums = grouped.aggregate([("text_bytes", "count"), ("text_bytes", "sum")])
            for source, count, amount in rows_of(sums):
                documents[source] += weight * count
                amounts[source] += weight * amount
            lengths.append(entries["text_bytes"].to_numpy())
            weights.append(np.full(len(entries), weight))
            long += weight * np.count_nonzero(np.diff(entries["rows"].combine_chunks().offsets) > 1)
        sources = [Share(name, count, amounts[name]) for name, count in documents.items()]
        columns = np.concatenate(lengths), np.concatenate(weights)
        return cls(reader.is_all_indexed, sources, *columns, long / max(columns[1].sum(), 1))

    @property
    def text_bytes(self) -> float:
        return float(self.lengths @ self.weights)

    @property
    def median(self) -> int:
        order = np.argsort(self.lengths)
        below = self.weights[order].cumsum()
        return int(self.lengths[order[np.searchsorted(below, below[-1] / 2)]])

    def folder(self) -> str:
        """Return the folder that all sources lie in, with its last slash, or else ""."""
        start = os.path.commonprefix([source.name for source in self.sources])  # noqa: RUF071
        folder = start[: start.rfind("/") + 1]
        return "" if folder == "/" or folder.endswith("://") else folder

    def by_source(self) -> list[Share]:
        """List the sources within `folder`. Many are summed by the folder or archive below it."""
        start = len(self.folder())

        def top(name: str) -> str:
            end = name.find("/", max(name.find("://", start) + 3, start + 1))
            return name[start : end + 1 or None]

        return self._summed(top if len(self.sources) > MOST_ROWS else lambda name: name[start:])

    def by_format(self, settings: Mapping[str, Any]) -> list[Share]:
        return self._summed(lambda name: _format_name(name, with_format(settings)["format"]))

    def by_length(self) -> list[Share]:
        bins = np.searchsorted(_EDGES, self.lengths, "right")
        counts, amounts = (
            np.bincount(bins, w) for w in (self.weights, self.weights * self.lengths)
        )
        ends = [size(edge).replace(".0", "") for edge in _EDGES]
        names = [f"under {ends[0]}", *(f"from {end}" for end in ends)]
        return [Share(names[at], counts[at], amounts[at]) for at in range(bins.min(), len(counts))]

    def _summed(self, key: Callable[[str], str]) -> list[Share]:
        """Sum the sources by a key. The largest come first, and one row named "" has the rest."""
        groups = defaultdict[str, list[Share]](list)
        for source in self.sources:
            groups[key(source.name)].append(source)
        rows = [_total(name, members) for name, members in groups.items()]
        rows.sort(key=lambda row: (-row.text_bytes, row.name))
        if len(rows) <= MOST_ROWS + 1:
            return rows
        return [*rows[:MOST_ROWS], _total("", rows[MOST_ROWS:])]


def _format_name(source: str, choice: str) -> str:
    """Name the format that a source was read in, as far as its name tells."""
    if format := chosen_format(source, choice):
        return format.name
    if named := format_by_name(source):
        return f"{named.name}, read as text"
    whole = chosen_format(os.path.dirname(source), choice)  # a sheet is named after its workbook
    return whole.name if whole and whole.is_document else "not told by its name"


def _total(name: str, shares: list[Share]) -> Share:
    _, documents, amounts, sources = zip(*shares, strict=True)
    return Share(name, sum(documents), sum(amounts), sum(sources))
