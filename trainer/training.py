"""`tokenloom train`: decide whether to start, resume, extend, refuse or do nothing.

All of that is decided before TensorFlow is imported.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.progress import warn
from tokenloom.trainer import checkpoints, metrics, pretrained
from tokenloom.trainer.checkpoints import Checkpoint
from tokenloom.trainer.plan import make_plan
from tokenloom.trainer.quiet import import_tensorflow
from tokenloom.trainer.run import Run, claimed
from tokenloom.trainer.settings import TrainSettings


@dataclass(frozen=True)
class TrainResult:
    path: str
    steps: int
    loss: float  # the mean over the last logged steps
    val_loss: float | None  # None without a validation split
    val_bits_per_byte: float | None
    tokens_per_second: float  # over the steps of the last call that took any, without compiling
    parameters: int
    seconds: float  # of this call
    trained: bool  # False if the run was finished already


def train(data: Sequence[str], out: str, settings: TrainSettings) -> TrainResult:
    began = time.monotonic()
    if len(data) != 1:
        raise TokenloomError(f"a run trains on one dataset, and {len(data)} were given.")
    if "://" in out:
        raise TokenloomError(f"--out must be a local folder, not {out}.")
    dataset, folder = Dataset.open(data[0]), Path(out)
    with claimed(folder):
        run, dataset, start = _starting_point(folder, dataset, settings)
        if isinstance(start, Checkpoint) and start.step == run.plan.steps:
            figures, trained = start.state["figures"], False
        else:
            figures, trained = _train_from(start, folder, run, dataset, settings), True
    return TrainResult(
        path=out,
        steps=run.plan.steps,
        loss=figures["loss"],
        val_loss=figures.get("val_loss"),
        val_bits_per_byte=figures.get("val_bits_per_byte"),
        tokens_per_second=figures["tokens_per_second"],
        parameters=run.plan.config.parameters,
        seconds=time.monotonic() - began,
        trained=trained,
    )


def _starting_point(
    folder: Path, dataset: Dataset, settings: TrainSettings
) -> tuple[Run, Dataset, Checkpoint | pretrained.Source | None]:
    """The run, the version of the dataset that it reads, and where its weights come from."""
    # Read even under --overwrite, which must not delete what only looks like a run.
    stored = Run.read(folder) if checkpoints.is_run(folder) else None
    # A run without a checkpoint has nothing to lose, so it starts again with any settings.
    if stored and not settings.overwrite and (checkpoint := checkpoints.find(folder)):
        run = stored.continued(settings, dataset, folder)
        pinned = run.pinned(dataset)
        if pinned.version < dataset.version:
            warn(
                f"{dataset.path} has grown since this run began, and the run keeps to the rows "
                f"it had then. To train on all of it: --init {folder} --out NEW."
            )
        return run, pinned, checkpoint

    init = None if settings.init is None else pretrained.locate(settings.init)
    own = (folder / checkpoints.FOLDER).resolve()
    if init and init.folder and init.folder.resolve().is_relative_to(own):
        raise TokenloomError(
            f"--init {settings.init} is the run that --overwrite would delete. "
            "Choose another --out."
        )
    return Run.new(settings, make_plan(settings, dataset, init), dataset), dataset, init


def _train_from(
    start: Checkpoint | pretrained.Source | None,
    folder: Path,
    run: Run,
    dataset: Dataset,
    settings: TrainSettings,
) -> dict[str, Any]:
    dataset.check_sizes()
    _ = dataset.tokenizer  # every checkpoint holds it, so a damaged one must not wait until then

    import_tensorflow()
    from tokenloom.trainer.loop import Loop

    loop = Loop(folder, run, dataset, settings, start)
    # Only now, with the devices found and the weights loaded, is anything deleted. Checkpoints go
    # before run.json changes, so that no kill can leave them under another run's name.
    step = start.step if isinstance(start, Checkpoint) else 0
    checkpoints.discard_after(folder, step)
    run.write(folder)
    metrics.discard_after(folder, step)
    return loop.finish()
