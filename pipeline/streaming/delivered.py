"""The ids of the messages committed last, so that one which is delivered again lands once.

A file in delivered/ is written before its commit, and counts only once the log names the batch
that it is named after. So ids and documents come in by the same single write.
"""

import re
from collections.abc import Container, Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from tokenloom.errors import TokenloomError, check_format
from tokenloom.pipeline.dataset.index import Keys
from tokenloom.pipeline.dataset.storage import Storage

FORMAT = 1
REMEMBERED = 2_000_000  # 16 MB. A message comes again within minutes, or when its reader is back
_FOLDER = "delivered"
_MOST_FILES = 32
_NAME = re.compile(rf"{_FOLDER}/(?P<commit>\d+)-(?P<batch>[0-9a-f]+)-(?P<kind>new|all)\.ids")


def keys_of(ids: Iterable[str]) -> Keys:
    return np.array([xxh3_64_intdigest(id.encode()) for id in ids], "<u8")


def source_name(batch: str) -> str:
    """What the log, the index and rejects call a batch of messages."""
    return f"messages:{batch}"


class Delivered:
    def __init__(self, storage: Storage, known: Container[str], number: int) -> None:
        """`known` has the inputs of the commits before commit `number`."""
        self._storage, self._number = storage, number
        self._names: list[str] = []
        self._merged = False
        spent: list[str] = []
        matches = filter(None, map(_NAME.fullmatch, storage.names(_FOLDER)))
        for match in sorted(matches, key=lambda m: (int(m["commit"]), m["kind"] == "new")):
            if source_name(match["batch"]) not in known:
                spent += [match[0]] * (int(match["commit"]) != number)  # or it is in flight
            elif match["kind"] == "all":
                spent, self._names = spent + self._names, [match[0]]
            else:
                self._names.append(match[0])
        storage.each(storage.delete, spent)

    def among(self, keys: Keys) -> NDArray[np.bool_]:
        order = np.argsort(keys)
        ordered, found = keys[order], np.zeros(len(keys), bool)
        for name in self._names if len(keys) else ():
            old = _load(self._storage, name)
            places = np.minimum(np.searchsorted(ordered, old), len(keys) - 1)
            found[order[places[ordered[places] == old]]] = True
        return found

    def add(self, batch: str, keys: Keys) -> None:
        """Now and then all that is still remembered goes into one file, which replaces the rest."""
        self._write(batch, "new", keys)
        if len(self._names) >= _MOST_FILES and not self._merged:
            earlier = np.concatenate([_load(self._storage, name) for name in self._names])
            self._write(batch, "all", earlier[-REMEMBERED:])
            self._merged = True

    def _write(self, batch: str, kind: str, keys: Keys) -> None:
        data = FORMAT.to_bytes(8, "little") + keys.astype("<u8").tobytes()
        self._storage.create({f"{_FOLDER}/{self._number}-{batch}-{kind}.ids": data})


@lru_cache(maxsize=_MOST_FILES + 1)
def _load(storage: Storage, name: str) -> Keys:
    data = storage.read(name)
    if not data or len(data) % 8:
        raise TokenloomError(
            f"{storage.path(name)} is damaged.\n"
            "Delete it; a message of that commit which is delivered again may then land twice."
        )
    check_format(storage.path(name), int.from_bytes(data[:8], "little"), FORMAT)
    return np.frombuffer(data, "<u8", offset=8)
