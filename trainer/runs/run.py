"""A run's record in run.json, and the decision to start, resume, extend or refuse a run.

The record says what is being trained, and on which rows. Only the chief worker reads or writes it.

With `--follow`, the chief records a phase each time it takes up commits, before any step uses it.
So all workers agree, and a resumed run meets each commit at the same step.

`checkpoint.json` and `run.json` have no checksum of their own. Their fields' names are checked, and
so is every value that is stored twice: the step, the validation loss, the model's sizes, the
weights of datasets, and each setting that you gave. A `run.json` that fails is refused. A change
goes unnoticed in a figure for the log, or in what the trainer chose for itself: a default learning
rate, batch size or warm-up, and where a later phase of `--follow` begins.
"""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import orjson

from tokenloom.base.errors import TokenloomError, check_format, listed
from tokenloom.base.options import differences
from tokenloom.base.progress import warn
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.dataset.revisions import Revision
from tokenloom.pipeline.storage.base import scheme
from tokenloom.trainer.model.config import family_of, sizes_of
from tokenloom.trainer.model.huggingface import ModelFiles
from tokenloom.trainer.runs import checkpoints, metrics
from tokenloom.trainer.runs.checkpoints import Checkpoint
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.runs.mirror import WorkingCopy
from tokenloom.trainer.runs.plan import RunPlan, make_plan
from tokenloom.trainer.settings import BALANCED_MUON, Custom, TrainSettings

FORMAT = 4  # the newest; see `Run.planned`


class Revised(TokenloomError):
    """`remove` or `rebuild` has changed the rows that a run draws on."""

    def __init__(self, dataset: Dataset, revision: Revision) -> None:
        super().__init__(
            f"this run cannot go on exactly, because {dataset.path} has other rows since "
            f"{revision}.",
            advice="Start it again with --overwrite, or go on from its weights with --init RUN "
            "--out NEW." + " Those keep what they learned of the text." * bool(revision.removed),
        )


class MixturePart(NamedTuple):
    """An open dataset, or some commits of one, and its weight among the rows of training."""

    dataset: Dataset
    weight: float = 1.0
    first_row: int = 0  # where in this part's stream of rows the mixture begins
    number: int = 0  # the dataset's place in the run, which gives it a row order of its own


@dataclass(frozen=True)
class StoredPart:
    """A `MixturePart` as run.json records it."""

    dataset: int  # the dataset's place in the run
    commits: list[list[int]]  # ranges, each from a first commit to a last
    fingerprint: str
    weight: float
    first_row: int

    def view(self, dataset: Dataset) -> Dataset:
        """Return this part's commits of `dataset`, which must still hold the same rows."""
        view = dataset.only(self.commits)
        if (view.ranges, view.fingerprint) != (self.commits, self.fingerprint):
            if revised := dataset.revised_since(self.commits[-1][1]):
                raise Revised(dataset, revised[-1])
            raise TokenloomError(f"{dataset.path} does not hold the rows that the run began with")
        return view


@dataclass(frozen=True)
class Phase:
    """Steps that draw on the same commits. With the seed, the phases decide every step's rows."""

    first_step: int
    feeds: list[StoredPart]

    @classmethod
    def of(cls, first_step: int, parts: Iterable[MixturePart]) -> Self:
        feeds = [
            StoredPart(number, dataset.ranges, dataset.fingerprint, weight, first_row)
            for dataset, weight, first_row, number in parts
        ]
        return cls(first_step, feeds)

    def parts(self, datasets: Sequence[Dataset]) -> list[MixturePart]:
        return [
            MixturePart(
                feed.view(datasets[feed.dataset]), feed.weight, feed.first_row, feed.dataset
            )
            for feed in self.feeds
        ]


@dataclass(frozen=True)
class NamedDataset:
    """A dataset as the user named it."""

    path: str  # a resumed run does not compare this, because a dataset may move
    weight: float


@dataclass(frozen=True)
class Run:
    """The contents of run.json."""

    settings: dict[str, Any]  # as the user gave them
    plan: RunPlan
    datasets: list[NamedDataset]
    phases: list[Phase]
    init_paths: list[str]  # the ways to name the folder that --init pointed to
    format: int = FORMAT

    @classmethod
    def new(
        cls,
        settings: TrainSettings,
        custom: Custom,
        plan: RunPlan,
        parts: Sequence[MixturePart],
        out: str,
    ) -> Self:
        phase = Phase.of(0, (part._replace(number=number) for number, part in enumerate(parts)))
        given, init_paths = _given(settings, custom), _init_paths(settings, out)
        return cls(given, plan, _named(parts), [phase], init_paths).planned(plan)

    def planned(self, plan: RunPlan) -> Self:
        """Give a run that has taken no step another plan, and the oldest format that holds it."""
        is_old = family_of(plan.config) == "gpt2" and plan.cpu_precision is None
        format = 4 if plan.optimizer == BALANCED_MUON else 2 if is_old else 3
        return dataclasses.replace(self, plan=plan, format=format)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        phases = [
            Phase(phase["first_step"], [StoredPart(**feed) for feed in phase["feeds"]])
            for phase in fields["phases"]
        ]
        datasets = [NamedDataset(**named) for named in fields["datasets"]]
        plan = RunPlan.from_json(fields["plan"])
        return cls(
            fields["settings"], plan, datasets, phases, fields["init_paths"], fields["format"]
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / checkpoints.RUN_FILE
        try:
            fields = orjson.loads(path.read_bytes())
            check_format(str(path), fields["format"], FORMAT)
            with contextlib.suppress(TokenloomError):  # the config's sizes are impossible
                run = cls.from_json(fields)
                if fields["format"] > 0 and run._is_sound():
                    return run
        except (ValueError, LookupError, TypeError, AttributeError):
            pass
        raise _damaged(path, "or was not written by tokenloom")

    def _is_sound(self) -> bool:
        """Whether all that is stored twice agrees, since run.json has no checksum."""
        TrainSettings.check_stored(self.settings)
        TrainSettings.check_stored(
            {"optimizer": self.plan.optimizer, "precision": self.plan.cpu_precision}
        )
        chosen = vars(self.plan) | self._defaults() | {"dropout": self.plan.config.dropout}
        chosen["architecture"] = family_of(self.plan.config)
        given = {name: self.settings[name] for name in chosen.keys() & self.settings.keys()}
        if isinstance(self.settings["learning_rate"], str):  # it describes the user's schedule
            del given["learning_rate"]
        weights = np.zeros((len(self.phases), len(self.datasets)))
        for phase, row in zip(self.phases, weights, strict=True):
            for feed in phase.feeds:
                row[feed.dataset] += feed.weight
        starts = [phase.first_step for phase in self.phases]
        return (
            all(value in (None, chosen[name]) for name, value in given.items())
            and self.settings.keys() >= {"model", "init", "steps", "loss", *self._defaults()}
            and np.allclose(weights, [named.weight for named in self.datasets], 1e-12, 0)
            and starts[0] == 0
            and starts == sorted(starts)
            and not any(feed.first_row for feed in self.phases[0].feeds)
        )

    def write(self, folder: Path) -> None:
        path = folder / checkpoints.RUN_FILE
        partial = path.with_suffix(".json.partial")
        fields = dataclasses.asdict(self)
        if self.format == 1:  # a resumed run keeps its format
            del fields["plan"]["shares"]
        if self.plan.cpu_precision is None:
            del fields["plan"]["cpu_precision"]
        partial.write_bytes(orjson.dumps(fields, option=orjson.OPT_INDENT_2))
        checkpoints.sync(partial)
        partial.replace(path)

    def phase_after(self, step: int) -> Phase:
        """Return the phase of the step that follows `step` finished ones."""
        return next(phase for phase in reversed(self.phases) if phase.first_step <= step)

    def view(self, number: int, dataset: Dataset) -> Dataset:
        """Return the run's dataset of this number, with only the commits that the run draws on."""
        feeds = [feed for feed in self.phases[-1].feeds if feed.dataset == number]
        return dataset.only([span for feed in feeds for span in feed.view(dataset).ranges])

    def continued(
        self, settings: TrainSettings, custom: Custom, parts: Sequence[MixturePart], out: str
    ) -> Self:
        """Return this run extended to `settings.steps`. Refuse any other change to its result."""
        stored, wanted = dict(self.settings), _given(settings, custom)
        stored["steps"] = max(stored["steps"], settings.steps)
        for name, value in self._defaults().items():
            if stored[name] in (None, value) and wanted[name] == value:
                stored[name] = value  # spelling out a default changes nothing
        family = family_of(self.plan.config)
        if (settings.architecture or (family if settings.init else "gpt2")) == family:
            del wanted["architecture"]  # it is the same, whether or not it is spelled out
        else:
            stored["architecture"] = family
        if set(self.init_paths) & set(_init_paths(settings, out)):
            stored["init"] = wanted["init"]
        if changes := differences(stored, wanted) + self._changed_data(parts):
            raise TokenloomError(
                f"{out} holds a different run: {listed(changes)}.",
                advice="Start it again with --overwrite, or go on from its weights with "
                f"--init {out} --out NEW.",
            )
        return dataclasses.replace(
            self,
            settings=self.settings | {"steps": settings.steps},
            plan=dataclasses.replace(self.plan, steps=settings.steps),
            datasets=_named(parts),
        )

    def _changed_data(self, parts: Sequence[MixturePart]) -> list[str]:
        if len(parts) != len(self.datasets):
            return [f"it was trained on {listed(named.path for named in self.datasets)}"]
        changes = []
        for number, (part, named) in enumerate(zip(parts, self.datasets, strict=True)):
            if part.weight != named.weight:
                was, now = f"{named.weight:g}", f"{part.weight:g}"
                changes.append(f"the weight of {part.dataset.path} was {was} and is now {now}")
            try:
                self.view(number, part.dataset)
            except Revised:
                raise
            except TokenloomError:
                changes.append(f"{part.dataset.path} does not hold the rows that {named.path} held")
        return changes

    def _defaults(self) -> dict[str, Any]:
        """Return the values that the plan chose for settings that may be left unset."""
        plan, sizes = self.plan, sizes_of(self.plan.config)
        names = ("batch_size", "learning_rate", "warmup_steps", "optimizer")
        shape = {"layers": sizes.layers, "heads": sizes.heads, "width": sizes.width}
        return shape | {name: getattr(plan, name) for name in names}


@dataclass(frozen=True)
class Start:
    """Where a call of `train` begins."""

    run: Run
    step: int = 0
    state: dict[str, Any] | None = None  # the logbook's state at that step
    weights: Checkpoint | ModelFiles | None = None  # only the chief knows these


def decide_start(
    out: str, folder: Path, parts: Sequence[MixturePart], settings: TrainSettings, custom: Custom
) -> Start:
    """Decide where to begin, or refuse. `folder` is the working copy of `out`, and is only read."""
    # It is read even under --overwrite, which must not delete a folder that only looks like a run.
    stored = Run.read(folder) if checkpoints.is_run(folder) else None
    # A run without a checkpoint has nothing to lose, so it starts again with any settings.
    if stored and not settings.overwrite and (checkpoint := checkpoints.find(folder)):
        configs = stored.plan.config, ModelFiles(str(checkpoint.path), checkpoint.path).config
        if len({dataclasses.replace(config, dropout=0.0) for config in configs}) > 1:
            raise _damaged(folder / checkpoints.RUN_FILE, "since its checkpoints have other sizes")
        run = stored.continued(settings, custom, parts, out)
        for number, part in enumerate(parts):
            if not settings.follow and run.view(number, part.dataset).ranges != part.dataset.ranges:
                warn(
                    f"{part.dataset.path} has grown since this run began, and the run keeps to the "
                    f"rows it had then. To take up the rest, add --follow."
                )
        return Start(run, checkpoint.step, checkpoint.state, checkpoint)

    init = None if settings.init is None else locate(settings.init)
    own = (folder / checkpoints.FOLDER).resolve()
    is_own = init and init.folder and init.folder.resolve().is_relative_to(own)
    if is_own or (scheme(out) and f"{settings.init}/".startswith(out.rstrip("/") + "/")):
        raise TokenloomError(
            f"--init {settings.init} is the run that --overwrite would delete.",
            advice="Choose another --out.",
            option="out",
        )
    plan = make_plan(settings, [part.dataset for part in parts], init)
    return Start(Run.new(settings, custom, plan, parts, out), weights=init)


def is_out_of_patience(copy: WorkingCopy, step: int, settings: TrainSettings) -> bool:
    """Whether --patience ends the run at this step. The log decides, so a resumed run agrees."""
    limit = settings.patience
    return limit is not None and metrics.evaluations_since_best(copy.folder, step) >= limit


def begin(copy: WorkingCopy, start: Start) -> None:
    """Delete what will be done again, and write run.json.

    Checkpoints are deleted first, so that a kill cannot leave them beside another run's record.
    """
    checkpoints.discard_after(copy.folder, start.step)
    copy.push()
    start.run.write(copy.folder)
    metrics.discard_after(copy.folder, start.step)
    if start.step == 0:
        shutil.rmtree(copy.folder / checkpoints.BOARD, ignore_errors=True)
        for page in (copy.folder / checkpoints.REPORT, *copy.folder.glob("report-data*.html")):
            page.unlink(missing_ok=True)
    copy.push()


def _damaged(path: Path, more: str) -> TokenloomError:
    return TokenloomError(
        f"{path} is damaged, {more}.", advice="Restore it from a copy, or choose another --out."
    )


def _given(settings: TrainSettings, custom: Custom) -> dict[str, Any]:
    values = settings.result_values() | {"loss": None} | dict(custom.descriptions)
    if settings.init is None:
        values["model"] = settings.preset
    return values


def _named(parts: Sequence[MixturePart]) -> list[NamedDataset]:
    paths = (part.dataset.path for part in parts)
    absolute = (path if scheme(path) else os.path.abspath(path) for path in paths)
    return [NamedDataset(path, part.weight) for path, part in zip(absolute, parts, strict=True)]


def _init_paths(settings: TrainSettings, out: str) -> list[str]:
    """Return the paths by which a resumed run knows that --init is the same model.

    One is the real path, however it was spelled. The other is the path relative to the run, which
    stays the same when the two are moved together.
    """
    init = settings.init or ""
    # RUN/best is no folder itself, so this asks about its parent too.
    is_local = os.path.isdir(init) or os.path.isdir(os.path.dirname(init))
    paths = [os.path.realpath(init)] if is_local else []
    if (is_local or scheme(init)) and scheme(init) == scheme(out):
        paths.append(os.path.relpath(init, out))
    return paths
