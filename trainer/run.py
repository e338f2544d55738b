"""A run's folder, and run.json: what is being trained, on which rows."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import orjson
from xxhash import xxh3_128_hexdigest

from tokenloom.errors import TokenloomError, listed
from tokenloom.options import differences
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.dataset.storage import Storage
from tokenloom.trainer import checkpoints, metrics
from tokenloom.trainer.plan import Plan
from tokenloom.trainer.settings import TrainSettings

FORMAT = 1


@dataclass(frozen=True)
class Feed:
    """One dataset's part in a phase."""

    path: str  # for the reader of run.json only: a dataset may move
    commits: int
    fingerprint: str
    weight: float = 1.0
    first_row: int = 0  # where in this dataset's stream of rows the phase begins

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        return cls(os.path.abspath(dataset.path), dataset.version, _fingerprint(dataset))


@dataclass(frozen=True)
class Phase:
    """Steps that draw on the same commits. With the seed, the phases decide every step's rows."""

    first_step: int
    feeds: list[Feed]


@dataclass(frozen=True)
class Run:
    settings: dict[str, Any]  # as the user gave them
    plan: Plan
    phases: list[Phase]
    init_folder: str | None  # where --init pointed, so that any spelling of that path is the same
    format: int = FORMAT

    @classmethod
    def new(cls, settings: TrainSettings, plan: Plan, dataset: Dataset) -> Self:
        return cls(_given(settings), plan, [Phase(0, [Feed.of(dataset)])], _init_folder(settings))

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / checkpoints.RUN_FILE
        try:
            fields = orjson.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise TokenloomError(
                    f"{path} has format {fields['format']}, and this tokenloom reads up to "
                    f"{FORMAT}. Upgrade tokenloom."
                )
            phases = [
                Phase(phase["first_step"], [Feed(**feed) for feed in phase["feeds"]])
                for phase in fields["phases"]
            ]
            return cls(
                fields["settings"],
                Plan.from_json(fields["plan"]),
                phases,
                fields.get("init_folder"),
            )
        except (ValueError, KeyError, TypeError):
            raise TokenloomError(
                f"{path} is damaged, or was not written by tokenloom.\n"
                "Restore it from a copy, or choose another --out."
            ) from None

    def write(self, folder: Path) -> None:
        path = folder / checkpoints.RUN_FILE
        partial = path.with_suffix(".json.partial")
        partial.write_bytes(orjson.dumps(self, option=orjson.OPT_INDENT_2))
        checkpoints.sync(partial)
        partial.replace(path)

    def first_row(self, step: int) -> int:
        """Where in the stream of rows the run stands after `step` steps."""
        phase = self.phases[-1]
        return phase.feeds[0].first_row + (step - phase.first_step) * self.plan.batch_size

    def pinned(self, dataset: Dataset) -> Dataset:
        """The dataset without the commits that came after the current phase began."""
        count = self.phases[-1].feeds[0].commits
        return dataclasses.replace(dataset, commits=dataset.commits[:count])

    def continued(self, settings: TrainSettings, dataset: Dataset, folder: Path) -> Self:
        """This run, extended to `settings.steps`. Any other change to its result is refused."""
        stored, wanted = dict(self.settings), _given(settings)
        stored["steps"] = max(stored["steps"], settings.steps)
        for name, value in self._defaults().items():
            if stored[name] in (None, value) and wanted[name] == value:
                stored[name] = value  # spelling out a default changes nothing
        if self.init_folder and self.init_folder == _init_folder(settings):
            stored["init"] = wanted["init"]
        changes = differences(stored, wanted)
        feed = self.phases[-1].feeds[0]
        if _fingerprint(self.pinned(dataset)) != feed.fingerprint:
            changes.append(f"{dataset.path} does not hold the rows that {feed.path} held")
        if changes:
            raise TokenloomError(
                f"{folder} holds a different run: {listed(changes)}.\n"
                "Start it again with --overwrite, or go on from its weights with "
                f"--init {folder} --out NEW."
            )
        return dataclasses.replace(
            self,
            settings=self.settings | {"steps": settings.steps},
            plan=dataclasses.replace(self.plan, steps=settings.steps),
        )

    def _defaults(self) -> dict[str, Any]:
        plan, config = self.plan, self.plan.config
        return {
            "layers": config.n_layer,
            "heads": config.n_head,
            "width": config.n_embd,
            **{n: getattr(plan, n) for n in ("batch_size", "learning_rate", "warmup_steps")},
        }


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other trainers out of a folder that is a run, or can become one without any loss."""
    if folder.exists() and not folder.is_dir():
        raise TokenloomError(f"{folder} is a file, and a run is a folder. Choose another --out.")
    if is_dataset(folder):
        raise TokenloomError(f"{folder} is a dataset. Choose another --out for the run.")
    existed = folder.exists()
    with Storage(str(folder)).lock():
        taken = [name for name in (metrics.FILE, checkpoints.FOLDER) if (folder / name).exists()]
        if taken and not checkpoints.is_run(folder):
            raise TokenloomError(
                f"{folder} is not a run, yet it holds {listed(taken)}. Choose another --out."
            )
        try:
            yield
        finally:
            if not existed and not any(folder.iterdir()):  # refused before any work
                folder.rmdir()


def _given(settings: TrainSettings) -> dict[str, Any]:
    values = settings.result_values()
    if settings.init is None:
        values["model"] = settings.preset
    return values


def _init_folder(settings: TrainSettings) -> str | None:
    local = settings.init is not None and os.path.isdir(settings.init)
    return os.path.realpath(str(settings.init)) if local else None


def _fingerprint(dataset: Dataset) -> str:
    parts = [dataset.manifest.tokenizer_sha256, *(shard.checksum for shard in dataset.shards())]
    return xxh3_128_hexdigest(" ".join(parts).encode())
