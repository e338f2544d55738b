"""The ledger of retraining's decisions.

An entry is a file that is created only if it is absent, and it holds the whole state after it.
"""

import dataclasses
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import orjson

from tokenloom.base.errors import Busy, TokenloomError, check_format
from tokenloom.pipeline.dataset.commits import Ranges
from tokenloom.pipeline.storage import open_storage

FORMAT = 2  # of an entry that forgets; all others, and cycle.json, are of format 1
FOLDER = "retrain"  # in a recipe's `out`
PROMOTED, REFUSED, ROLLED_BACK, RELEASED = "promoted", "refused", "rolled back", "released"
FORGOT = "forgot"


@dataclass(frozen=True)
class RetrainState:
    """The state after a decision. A model is known by the number of the entry that promoted it."""

    current: int | None = None
    best: dict[str, int] = field(default_factory=dict)  # a model for each text that the gate scores
    accepted: Ranges = field(default_factory=list)  # what the current model has been trained on
    held: Ranges = field(default_factory=list)  # kept out until the user releases them
    released: Ranges = field(default_factory=list)  # by the user, and not yet tried again
    version: int = 0  # of the dataset, at the last cycle
    fingerprint: str = ""  # of that version


@dataclass(frozen=True)
class LedgerEntry:
    number: int
    time: str
    decision: str
    commits: Ranges  # those that were tried, held or released
    state: RetrainState
    figures: dict[str, Any] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    format: int = 1


class Ledger:
    """The entries that existed at its first use, and those appended through this object since."""

    def __init__(self, out: str) -> None:
        self.storage = open_storage(os.path.join(out, FOLDER))

    @cached_property
    def length(self) -> int:
        names = self.storage.names("ledger")
        stems = (os.path.basename(name).removesuffix(".json") for name in names)
        return max((int(stem) for stem in stems if stem.isdecimal()), default=0)

    @cached_property
    def state(self) -> RetrainState:
        return self.entry(self.length).state if self.length else RetrainState()

    def entry(self, number: int) -> LedgerEntry:
        path = self.storage.path(_name(number))
        try:
            fields = orjson.loads(self.storage.read(_name(number)))
            check_format(path, fields["format"], FORMAT)
            return LedgerEntry(**fields | {"state": RetrainState(**fields["state"])})
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            cause = "missing" if isinstance(error, FileNotFoundError) else "damaged"
            raise TokenloomError(f"{path} is {cause}.", advice="Restore it from a copy.") from None

    def entries(self) -> list[LedgerEntry]:
        return self.storage.each(self.entry, range(1, self.length + 1))

    def cuts(self) -> set[int]:
        """Return the commits that some decision has set apart from the one that follows them."""
        states = [entry.state for entry in self.entries()]
        spans = [span for s in states for span in (*s.accepted, *s.held, *s.released)]
        return {cut for first, last in spans for cut in (first - 1, last)}

    def append(
        self, decision: str, commits: Ranges, state: RetrainState, **details: Any
    ) -> LedgerEntry:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = LedgerEntry(self.length + 1, now, decision, commits, state, **details)
        data = orjson.dumps(dataclasses.asdict(entry), option=orjson.OPT_APPEND_NEWLINE)
        if not self.storage.create({_name(entry.number): data}):
            raise Busy(f"another job has written {self.storage.path(_name(entry.number))}.")
        self.length, self.state = entry.number, state
        return entry


def numbers(*several: Ranges) -> set[int]:
    return {n for ranges in several for first, last in ranges for n in range(first, last + 1)}


def _name(number: int) -> str:
    return f"ledger/{number:06d}.json"
