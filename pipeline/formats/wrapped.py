"""Finding the records in a JSON file that is one object, as APIs and pandas write it."""

from collections.abc import Iterator
from typing import Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.formats.fields import MISSING, Fields, lookup


def records_in(whole: dict[str, Any], fields: Fields, file: str) -> list[Any] | None:
    """Return the records that the object holds, or None if it holds none.

    If none has the text, return the likeliest, so that the error can offer their fields.
    """
    if not whole or fields.is_record(whole):
        return None
    if (column := lookup(whole, fields.among(whole)[0])) is not MISSING:
        return _rows(whole, column)
    members, names, data = list(whole.values()), whole.get("columns"), whole.get("data")
    if isinstance(names, list) and _is_list_of(list, data):  # pandas's orient="split"
        return [dict(zip(map(str, names), row, strict=False)) for row in whole["data"]]
    if _is_numbered(whole) or (_is_list_of(dict, members) and _has(members, fields)):
        return members  # orient="index", or a Series
    lists = dict(_lists(whole))
    if len(fitting := [key for key, items in lists.items() if _has(items, fields)]) > 1:
        raise TokenloomError(
            f"{file} has records under several keys: {listed(fitting[:10])}.",
            advice="Save the list that you want alone, or yield its items from a generator, "
            "FILE.py:NAME.",
        )
    if lists:
        return lists[fitting[0]] if fitting else max(lists.values(), key=len)
    if _is_list_of(list, members) or all(map(_is_numbered, members)):
        return _rows(whole, members[0])
    return None


def _rows(whole: dict[str, Any], like: Any) -> list[Any]:
    """Turn columns into rows. A column is a list, or maps row labels to cells as in pandas."""
    columns = {
        name: cells
        for name, cells in whole.items()
        if type(cells) is type(like)
        and (cells.keys() == like.keys() if isinstance(like, dict) else len(cells) == len(like))
    }
    labels = like if isinstance(like, dict) else range(len(like))
    return [{name: cells[label] for name, cells in columns.items()} for label in labels]


def _lists(whole: dict[str, Any], depth: int = 3) -> Iterator[tuple[str, list[Any]]]:
    """Yield each list that has objects in it, after its dotted name."""
    for key, value in whole.items():
        if isinstance(value, dict) and depth:
            yield from ((f"{key}.{inner}", items) for inner, items in _lists(value, depth - 1))
        elif isinstance(value, list) and dict in map(type, value):
            yield key, value


def _has(items: list[Any], fields: Fields) -> bool:
    return any(isinstance(item, dict) and fields.is_record(item) for item in items[:100])


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and all(map(str.isdecimal, value))
