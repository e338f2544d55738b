"""A batch of documents: the one form in which they travel from a reader to the packer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

BATCH_BYTES = 2 << 20
MAX_RECORD_BYTES = 200_000_000

# What a reader or a cleaner can record about a document. One more line here makes a column that is
# carried through cleaning, the shuffle, dedup and augmentation. It is None where nobody sets it.
# The Read stage adds columns of its own, such as `source` and `hash`.
COLUMNS = {
    "line": pa.int64(),  # A reader counts from 1 within the part of the file that it was given.
    "id": pa.string(),
}

# The reasons for which a reader drops a record.
MALFORMED, TOO_LARGE = "malformed", "too_large"


class Drop(NamedTuple):
    line: int
    reason: str
    detail: str = ""


@dataclass
class DocumentBatch:
    """Texts, columns with a value for each text, and the records that were dropped among them.

    A text is a `str` to readers, cleaners and augmenters, UTF-8 `bytes` to the shuffle and the
    tokenizer, and an array of token ids to the packer.

    A column is a list while documents are read and cleaned, since a list is cheap to append to.
    After the shuffle it stays an Arrow array, so that its values never become Python objects.
    Only a batch of lists can grow or drop documents.
    """

    texts: list[Any] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=lambda: {"line": [], "id": []})
    drops: list[Drop] = field(default_factory=list)
    member: str = ""  # which file of an archive or sheet of a workbook all of these are from
    origin: str = ""  # the source that all of these first came from, if they are read back

    def source_name(self, file: str) -> str:
        return self.origin or (f"{file}/{self.member}" if self.member else file)

    @property
    def lines(self) -> list[int]:
        return self.column("line")

    @property
    def ids(self) -> list[str | None]:
        return self.column("id")

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        """Make a batch of the rows of a spill, whose column `text` holds the texts."""
        columns = {name: table[name] for name in table.column_names if name != "text"}
        return cls(table["text"].to_pylist(), columns)

    def column(self, name: str) -> list[Any]:
        """Return a column's values. Before the shuffle, assigning to them changes the batch."""
        if name not in self.columns and name not in COLUMNS:
            raise KeyError(f"{name} is not declared in COLUMNS")
        values = self.columns.setdefault(name, [])
        if not isinstance(values, list):
            return values.to_pylist()
        values += [None] * (len(self.texts) - len(values))  # `add` leaves other columns short.
        return values

    def add(self, text: str, line: int, id: str | None = None) -> None:
        """Append a document. To give it another column, assign to `column(name)[-1]` next."""
        self.texts.append(text)
        self.columns["line"].append(line)
        self.columns["id"].append(id)

    def extend(self, other: Self) -> None:
        """Append the documents of another batch, without its drops."""
        for name in other.columns:
            self.column(name).extend(other.column(name))
        self.texts += other.texts

    def shift_lines(self, by: int) -> None:
        self.columns["line"] = [line + by for line in self.lines]
        self.drops = [drop._replace(line=drop.line + by) for drop in self.drops]

    def drop(self, line: int, reason: str, detail: str = "") -> None:
        """Record that the record at this line gave no document."""
        self.drops.append(Drop(line, reason, detail))

    def drop_too_large(self, line: int) -> None:
        self.drop(line, TOO_LARGE, f"the record is over the limit of {MAX_RECORD_BYTES:,} bytes")

    def drop_where(self, unwanted: Sequence[bool | str], reason: str) -> None:
        """Drop the flagged documents. A string in place of True becomes the drop's detail."""
        for line, cause in compress(zip(self.lines, unwanted, strict=True), unwanted):
            self.drop(line, reason, cause if isinstance(cause, str) else "")
        wanted = [not flag for flag in unwanted]
        self.columns = {name: list(compress(self.column(name), wanted)) for name in self.columns}
        self.texts = list(compress(self.texts, wanted))

    def take(self, places: Sequence[int] | NDArray[np.integer]) -> "DocumentBatch":
        """Return the documents at these places, in that order, without the drops."""
        texts = [self.texts[at] for at in np.asarray(places).tolist()]
        return DocumentBatch(texts, self.columns_at(places))

    def columns_at(self, places: Sequence[int] | NDArray[np.integer]) -> dict[str, Any]:
        """Return the columns of those documents, for a batch that has other texts."""
        indices, taken = np.asarray(places, np.int64), {}
        for name, values in self.columns.items():
            if isinstance(values, list):
                taken[name] = list(map(self.column(name).__getitem__, indices))
            else:
                taken[name] = values.take(indices)
        return taken

    def table(self) -> pa.Table:
        """Return every column as Arrow. The texts are left out, since they are costly to copy."""
        arrays = dict(self.columns)
        for name, kind in COLUMNS.items():
            if name not in arrays:
                arrays[name] = pa.nulls(len(self.texts), kind)
            elif isinstance(arrays[name], list):
                arrays[name] = pa.array(self.column(name), kind)
        return pa.table(arrays)
