"""The promoted models, and the pointer to the current one. The ledger decides both."""

import contextlib
import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.dataset.commits import Ranges, ranges, spelled
from tokenloom.pipeline.dataset.housekeeping import delete_folder
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import scheme
from tokenloom.retraining import lineage
from tokenloom.retraining.ledger import (
    FOLDER,
    FORGOT,
    FORMAT,
    PROMOTED,
    RELEASED,
    ROLLED_BACK,
    Ledger,
    LedgerEntry,
    RetrainState,
    numbers,
)
from tokenloom.trainer.model.huggingface import CONFIG
from tokenloom.trainer.runs.checkpoints import sync
from tokenloom.trainer.runs.locate import CURRENT, POINTER, POINTER_FORMAT, promoted_model

MARKER = ".tokenloom-retrain"  # says that the folder is ours, so we may delete what is in it


class ModelRegistry:
    """The models under a recipe's `out`. Each is known by the ledger entry that promoted it."""

    def __init__(self, out: str) -> None:
        self.out, self.ledger = out, Ledger(out)
        self._storage = self.ledger.storage

    def path(self, model: int) -> str:
        return self._storage.path(_name(model))

    def has(self, model: int) -> bool:
        return self._storage.exists(f"{_name(model)}/{CONFIG}")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other cycles out, and mend what a killed one left."""
        with self._storage.lock():
            self.ledger = Ledger(self.out)  # another may have decided before the lock was ours
            promoted_model(open_storage(self.out))  # refuses the pointer of a later release
            self._claim()
            self._remove_copied_link()
            self._update_pointer()  # a kill may have come between a decision and its pointer
            self.remove(_name(self.ledger.length + 1))  # or between an export and its decision
            yield
            self._storage.clear_work()

    def record(
        self, decision: str, commits: Ranges, state: RetrainState, **details: Any
    ) -> LedgerEntry:
        """Enter a decision, and point at the model that is current after it."""
        entry = self.ledger.append(decision, commits, state, **details)
        self._update_pointer()
        return entry

    def roll_back(self, model: int | None) -> LedgerEntry:
        """Make `model` current, by default the one that the current one was trained from.

        The commits that it has not learned are held, or the next cycle would learn them again.
        """
        with self.locked():
            state = self.ledger.state
            promoted = {e.number: e for e in self.ledger.entries() if e.decision == PROMOTED}
            others = [number for number in promoted if number != state.current and self.has(number)]
            if model is None and state.current is not None:
                model = promoted[state.current].figures["from_model"]
            if model is None or model not in others:
                cause = f"model {model} is " + ("current" if model == state.current else "not kept")
                raise TokenloomError(
                    f"{'there is no earlier model' if model is None else cause}.",
                    advice=f"The other models that are kept: {listed(map(str, others))}.",
                )
            accepted = numbers(promoted[model].state.accepted)
            after = replace(
                state,
                current=model,
                best={},  # it may be the very model that the user rejects
                accepted=ranges(accepted),
                held=ranges(numbers(state.held, state.accepted) - accepted),
                released=ranges(numbers(state.released) - accepted),
            )
            return self.record(ROLLED_BACK, ranges(numbers(state.accepted) - accepted), after)

    def forget(self, dataset: Dataset) -> LedgerEntry | None:
        """Go back to the last model that has learned no removed text and has the dataset's tokens.

        If none is kept, the next cycle begins from the start. What the later models had learned is
        released to it. Returns None if the current model will do.
        """
        with self.locked():
            lineage.check_dataset(self.ledger, dataset)
            entries, state = self.ledger.entries(), self.ledger.state
            learned, model = lineage.removals_learned(entries, dataset), state.current
            while model and (
                learned[model]
                or not self.has(model)
                or not lineage.shares_tokens(self.path(model), dataset)
            ):
                model = entries[model - 1].figures["from_model"]
            if model == state.current:
                return None
            accepted = entries[model - 1].state.accepted if model else []
            again = numbers(state.accepted) - numbers(accepted)
            released = ranges(numbers(state.released) | again)
            after = replace(state, current=model, best={}, accepted=accepted, released=released)
            return self.record(FORGOT, ranges(again), after, format=FORMAT)

    def release(self, number: int | None) -> LedgerEntry:
        """Offer the next cycle the commits that entry `number` held back, or all held ones."""
        with self.locked():
            state = self.ledger.state
            freed = held = numbers(state.held)
            if number is not None:
                known = 1 <= number <= self.ledger.length
                freed = held & numbers(self.ledger.entry(number).commits) if known else set()
            if not freed:
                of = "" if number is None else f" of entry {number}"
                raise TokenloomError(f"no commit{of} is held. Held commits: {spelled(state.held)}.")
            after = replace(
                state, held=ranges(held - freed), released=ranges(numbers(state.released) | freed)
            )
            return self.record(RELEASED, ranges(freed), after)

    def sweep(self, keep: int) -> None:
        """Delete all models but the last few, the current, the one before it and the best."""
        state, names = self.ledger.state, self._storage.names("models")
        models = sorted(
            int(m[1]) for name in names if (m := re.fullmatch(r"models/(\d{6,})", name))
        )
        before = state.current and self.ledger.entry(state.current).figures["from_model"]
        for model in set(models[:-keep]) - {*state.best.values(), state.current, before}:
            self.remove(_name(model))
        for name in names:
            if re.fullmatch(r"models/\.\d{6,}\.tokenloom-partial", name):
                self.remove(name)

    def remove(self, folder: str) -> None:
        path = self._storage.path(folder)
        if os.path.islink(path):  # the user has moved it; it is theirs now
            return self._storage.delete(folder)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            self._storage.delete(f"{folder}/{CONFIG}")  # first, so that no one loads half a model
            if self._storage.is_remote:
                delete_folder(self._storage, folder)
            else:  # a folder that cannot be deleted must not pass for gone
                shutil.rmtree(path)

    def _claim(self) -> None:
        names = self._storage.names()
        if MARKER in names or self.ledger.length:
            return
        if foreign := [name for name in names if not name.startswith(".")]:
            raise TokenloomError(
                f"{self._storage.path(foreign[0])} is not tokenloom's, and retraining needs that "
                "folder.",
                advice="Give the recipe another out.",
            )
        self._storage.write(MARKER, b"")

    def _remove_copied_link(self) -> None:
        """Make room for the link where `cp -L`, `scp` or zip has turned it into a folder."""
        link, current = Path(self.out, CURRENT), self.ledger.state.current
        if scheme(self.out) or link.is_symlink() or not link.exists():
            return
        names, model = os.listdir(link) if link.is_dir() else None, self.path(current or 0)
        if names is None or filecmp.cmpfiles(link, model, names, shallow=False)[0] != names:
            raise TokenloomError(
                f"{link} is in the way of the link to the current model.", advice="Move it."
            )
        shutil.rmtree(link)

    def _update_pointer(self) -> None:
        current = self.ledger.state.current
        target, out = f"{FOLDER}/{_name(current or 0)}", open_storage(self.out)
        if current is None:
            if out.exists(POINTER) and self.ledger.length:  # it names a model that was forgotten
                if os.path.islink(out.path(CURRENT)):
                    out.delete(CURRENT)
                out.delete(POINTER)
            return
        data = orjson.dumps({"format": POINTER_FORMAT, "model": target}) + b"\n"
        if not out.exists(POINTER) or out.read(POINTER) != data:
            if scheme(self.out):
                out.write(POINTER, data)
            else:  # staged in our own folder: `out` may be the user's, or even a dataset
                self._storage.write(POINTER, data)
                os.replace(self._storage.path(POINTER), out.path(POINTER))
        link, staged = Path(self.out, CURRENT), Path(self._storage.path(CURRENT))
        if not scheme(self.out) and not (link.is_symlink() and os.readlink(link) == target):
            staged.unlink(missing_ok=True)
            staged.symlink_to(target)
            staged.replace(link)
            sync(link.parent)


def _name(model: int) -> str:
    return f"models/{model:06d}"
