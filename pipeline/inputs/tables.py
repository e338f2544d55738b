"""Documents that a Python caller has in memory, as lines of JSON."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa

from tokenloom.base.errors import TokenloomError

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Table:
    """Marks strings or records as documents, where a bare string would be a path."""

    rows: Any
    name: str = "<table>"

    def json_lines(self) -> Iterator[bytes]:
        for number, row in enumerate(_rows(self.rows), 1):
            try:
                yield json_line(None if isinstance(row, float) and row != row else row)
            except TypeError as error:
                raise TokenloomError(f"{error}.", place=f"{self.name}, item {number:,}") from None


def is_table(value: Any) -> bool:
    """Return whether this is a list of dicts, or a table of pandas, Arrow, Polars or `datasets`."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping) and not is_table(value[0])
    return any(hasattr(type(value), name) for name in ("column_names", "columns", "read_all"))


def _rows(table: Any) -> Iterable[Any]:
    if isinstance(table, Mapping):
        if is_table(table):  # a DatasetDict
            advice = f"Choose one, as in data[{next(iter(table), 'train')!r}]."
            raise TokenloomError("this dataset has several splits.", advice=advice)
        raise TokenloomError("a dict is not a table.", advice="Pass a list of dicts.")
    if hasattr(table, "iloc"):  # pandas, whose columns of mixed types Arrow would refuse
        for start in range(0, len(table), _ROWS_AT_ONCE):
            rows = table.iloc[start : start + _ROWS_AT_ONCE].astype(object)
            rows = rows.where(rows.notna(), None)
            yield from rows.to_dict("records") if rows.ndim == 2 else rows
    elif isinstance(table, pa.Array | pa.ChunkedArray):
        yield from (value.as_py() for value in table)
    elif hasattr(table, "__arrow_c_stream__") and is_table(table):
        for batch in pa.RecordBatchReader.from_stream(table):
            for start in range(0, len(batch), _ROWS_AT_ONCE):
                yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()
    elif hasattr(table, "collect"):
        raise TokenloomError("this table is lazy.", advice="Pass what its collect() returns.")
    else:  # `datasets` may have been told to give tensors or frames
        yield from table.with_format(None) if hasattr(table, "with_format") else table


def json_line(item: Any) -> bytes:
    if not isinstance(item, str | Mapping | None):
        raise TypeError(f"a document must be a string or a dict, not a {type(item).__name__}")
    item = dict(item) if isinstance(item, Mapping) else item
    try:
        return orjson.dumps(item, option=orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # a lone surrogate, or a field that is no JSON
        return f"{json.dumps(item, skipkeys=True, default=_any_value)}\n".encode()


def _any_value(value: Any) -> Any:
    """Stand in for a value that is no JSON. Bytes get no string, which would pass for text."""
    return [] if isinstance(value, bytes) else str(value)
