"""`tokenloom train`: open the datasets, decide where the run begins, and hand it to the loop.

On one machine, TensorFlow is imported only once there is a step to take, so a refusal or a run that
is already finished is reported at once.
"""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.options import differences
from tokenloom.pipeline.dataset import Dataset
from tokenloom.trainer.data.mixture import Mixture, split_weight, wait_for_a_batch
from tokenloom.trainer.devices.memory import check_memory
from tokenloom.trainer.devices.startup import import_tensorflow, retain_freed_memory
from tokenloom.trainer.devices.team import Team
from tokenloom.trainer.devices.topology import Topology, choose, has_nvidia_gpu
from tokenloom.trainer.model.config import sizes_of
from tokenloom.trainer.model.huggingface import ModelFiles
from tokenloom.trainer.runs import checkpoints
from tokenloom.trainer.runs.mirror import WorkingCopy, working_copy
from tokenloom.trainer.runs.plan import for_replicas
from tokenloom.trainer.runs.run import MixturePart, Run, Start, decide_start, is_out_of_patience
from tokenloom.trainer.settings import Custom, TrainSettings

if TYPE_CHECKING:
    from tokenloom.trainer.loop.reuse import Learners


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns. `step` and the losses are the last line of metrics.jsonl."""

    path: str  # `out`
    step: int  # the last one taken
    loss: float  # the mean over the last logged steps
    val_loss: float | None  # None without a validation split
    val_bits_per_byte: float | None  # the same, in bits per byte of UTF-8
    best_step: int | None  # that of RUN/best, the checkpoint with the lowest validation loss
    best_val_loss: float | None  # that checkpoint's
    tokens_per_second: float  # over the steps of the last call that took any, without compiling
    parameters: int  # of the model
    wall_seconds: float  # how long this call took
    trained: bool  # False if the run was finished already


def train(
    data: Sequence[str | MixturePart],
    out: str,
    settings: TrainSettings,
    custom: Custom | None = None,
    learners: "Learners | None" = None,
) -> TrainResult:
    """Start, resume or extend the run at `out`.

    Each item of `data` is DATASET[:WEIGHT], or some commits of a dataset that is already open.
    Calls that are given the same `learners` share their compiled steps.
    """
    began, custom, topology = time.monotonic(), custom or Custom(), choose(settings)
    with contextlib.ExitStack() as stack:
        strategy, team = _join(topology, settings, custom, stack)
        copy, start = None, None
        with team.together():
            mixture = _open(data, settings)
            _check_patience(mixture, settings)
            if team.is_chief:
                copy = stack.enter_context(working_copy(out))
                start = decide_start(out, copy.folder, mixture.parts, settings, custom)
        start = _as_the_chief_decided(team, start)
        run, figures = start.run, start.state["figures"] if start.state else {}
        has_stopped = team.from_chief(copy and is_out_of_patience(copy, start.step, settings))
        trains = start.step < run.plan.steps and not has_stopped

        if trains:
            seq_len, on_cpu = mixture.lead.manifest.seq_len, not (topology.tpu or has_nvidia_gpu())
            with team.together():
                datasets = _checked_datasets(mixture, run, team)
                check_memory(run.plan, seq_len, (settings.devices or 1) if on_cpu else 0)
            retain_freed_memory(run.plan.config.parameters)
            import_tensorflow(topology.tpu)
            from tokenloom.trainer.devices.strategy import device_kind, make_strategy
            from tokenloom.trainer.loop.loop import Loop
            from tokenloom.trainer.loop.step import Learner

            strategy = strategy or (learners and learners.strategy)
            strategy = strategy or make_strategy(topology, settings)
            if start.step == 0:
                rows = sum(p.dataset.totals("train")["rows"] for p in run.phases[0].parts(datasets))
                plan = for_replicas(run.plan, settings, strategy.num_replicas_in_sync, rows)
                is_open = settings.precision == "auto" and device_kind(strategy) == "CPU"
                if not team.any(not (is_open and _gains_by_bfloat16(start))):
                    plan = replace(plan, cpu_precision="bfloat16")
                start = replace(start, run=run.planned(plan))
            make_learner = learners.get if learners else Learner
            learner = make_learner(strategy, start.run.plan, seq_len, settings, custom)
            figures = Loop(learner, team, out, copy, start, datasets, settings).finish()
        best = team.from_chief(_best(copy))
    return TrainResult(
        path=out,
        step=figures["step"],
        loss=figures["loss"],
        val_loss=figures.get("val_loss"),
        val_bits_per_byte=figures.get("val_bits_per_byte"),
        best_step=best[0],
        best_val_loss=best[1],
        tokens_per_second=figures["tokens_per_second"],
        parameters=run.plan.config.parameters,
        wall_seconds=time.monotonic() - began,
        trained=trains,
    )


def _join(
    topology: Topology, settings: TrainSettings, custom: Custom, stack: contextlib.ExitStack
) -> tuple[Any, Team]:
    """Connect to the other workers, if there are any, and return the strategy and the team.

    This comes before anything else, so that even a refusal reaches every worker.
    """
    if topology.workers == 1:
        return None, Team()
    import_tensorflow()
    from tokenloom.trainer.devices.strategy import make_strategy, make_team, naming_lost_workers

    strategy = make_strategy(topology, settings)
    stack.enter_context(naming_lost_workers())
    team = make_team(strategy, topology)
    # Workers that evaluated at different steps would wait for each other for ever.
    own = {"loss": None, **vars(settings), **custom.descriptions, "metrics": len(custom.metrics)}
    chiefs, *others = team.gather(own | {"init": None, "overwrite": None})
    for rank, theirs in enumerate(others, 1):
        if changes := differences(chiefs, theirs):
            raise TokenloomError(
                f"worker {rank} has other settings than worker 0: {listed(changes)}.",
                advice="Give every worker the same command.",
            )
    return strategy, team


def _open(data: Sequence[str | MixturePart], settings: TrainSettings) -> Mixture:
    if not data:
        raise TokenloomError(
            "there is no dataset to train on.", advice="Name one that `prepare` wrote."
        )
    parts = []
    for item in data:
        if isinstance(item, str):
            path, weight = split_weight(item)
            dataset = wait_for_a_batch(path, settings) if settings.follow else Dataset.open(path)
            item = MixturePart(dataset, weight)
        parts.append(item)
    mixture = Mixture(parts)
    mixture.check()
    return mixture


def _check_patience(mixture: Mixture, settings: TrainSettings) -> None:
    if settings.patience and not any(dataset.shards("val") for dataset in mixture.datasets):
        raise TokenloomError(
            f"--patience needs a validation split, and {mixture.lead.path} has none.",
            advice="Prepare it with a larger --val-fraction.",
            option="patience",
        )


def _gains_by_bfloat16(start: Start) -> bool:
    """Whether a new run on this CPU should take it.

    Weights that begin as exact bfloat16 numbers are rounded back to those until they have moved
    far, so a short run would score another model than it exports.
    """
    from tokenloom.trainer.loop.optimizer import suits_bfloat16

    if isinstance(start.weights, ModelFiles) and start.weights.is_bfloat16():
        return False
    return suits_bfloat16(sizes_of(start.run.plan.config).width)


def _as_the_chief_decided(team: Team, start: Start | None) -> Start:
    run, step, state = team.from_chief(start and [start.run, start.step, start.state])
    return start or Start(Run.from_json(run), step, state)


def _checked_datasets(mixture: Mixture, run: Run, team: Team) -> list[Dataset]:
    """Return this worker's datasets, once they are known to hold the run's rows."""
    datasets = mixture.datasets
    if not team.is_chief:  # the chief may have opened them a commit later
        datasets = [dataset.refreshed() for dataset in datasets]
    if [part.weight for part in mixture.parts] != [named.weight for named in run.datasets]:
        raise TokenloomError("its datasets or their weights are not those of worker 0.")
    for number, dataset in enumerate(datasets):
        run.view(number, dataset).check_sizes()
    # Every checkpoint holds the tokenizer. Loading it here finds damage before the first is due.
    _ = mixture.lead.tokenizer
    return datasets


def _best(copy: WorkingCopy | None) -> tuple[int | None, float | None]:
    """Return the step and the validation loss of the run's best checkpoint."""
    best = checkpoints.best(copy.folder) if copy else None
    return (best.step, best.state["val_loss"]) if best else (None, None)
