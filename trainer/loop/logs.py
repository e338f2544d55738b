"""What a run reports: its opening lines, metrics.jsonl, samples.jsonl and TensorBoard's events."""

import dataclasses
import html
import itertools
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tokenloom.base.errors import listed
from tokenloom.base.progress import counted, duration, say, warn
from tokenloom.pipeline.dataset.commits import spelled
from tokenloom.trainer.data.mixture import Mixture, kind_shares
from tokenloom.trainer.loop.step import StepResult
from tokenloom.trainer.model.config import sizes_of
from tokenloom.trainer.model.objective import Objective
from tokenloom.trainer.runs import metrics
from tokenloom.trainer.runs.checkpoints import BOARD
from tokenloom.trainer.runs.run import MixturePart, Run
from tokenloom.trainer.settings import BALANCED_MUON, KINDS, parse_shares

_protos = tf.compat.v1
# On 36 kB of English, a run with no remedy for overfitting was best after about this many epochs.
_MANY_EPOCHS = 10
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon", BALANCED_MUON: "balanced Muon"}


def announce(run: Run, data: Mixture, devices: str, step: int) -> None:
    """Say what is about to be trained, and point out what the user may not have meant."""
    plan, config, sizes = run.plan, run.plan.config, sizes_of(run.plan.config)
    epochs = [
        plan.steps * plan.batch_size * share / part.dataset.totals("train")["rows"]
        for part, share in zip(data.parts, data.shares, strict=True)
    ]
    passes = f"{epochs[0]:,.2f} epochs"
    if len(epochs) > 1:
        passes = ", ".join(
            f"{count:,.2f} epochs of {_name(part, data)} ({share:.1%} of the rows)"
            for count, part, share in zip(epochs, data.parts, data.shares, strict=True)
        )
    rate = f"at a peak learning rate of {plan.learning_rate:g}"
    if isinstance(run.settings["learning_rate"], str):
        rate = "on your schedule"
    origin = run.settings["init"] or "random weights"
    say(
        f"Training {config.parameters:,} parameters (layers {sizes.layers}, heads "
        f"{sizes.heads}, width {sizes.width}) from {origin}, on {devices}.\n"
        f"{plan.steps:,} steps of {plan.batch_size:,} rows of {data.lead.manifest.seq_len:,} "
        f"tokens make {passes}, with {_OPTIMIZERS[plan.optimizer]} {rate}."
    )
    if plan.shares:
        epochs = [
            max(_announce_shares(plan.shares, part, count))
            for part, count in zip(data.parts, epochs, strict=True)
        ]
    if (preset := run.settings["model"] or "").startswith("gpt2") and not step:
        say(f"--model names only a size. To fine-tune that model, use --init {preset} instead.")
    if max(epochs) >= _MANY_EPOCHS:
        advice = "\n`tokenloom init INPUT` writes a recipe that suits scarce text."
        say(
            f"This run sees a row up to {max(epochs):,.0f} times, so it may learn them by heart."
            + advice * (not config.dropout and not plan.shares)
        )
    if step:
        say(f"Resuming after step {step:,}.")
    if not any(part.dataset.shards("val") for part in data.parts):
        names = listed(dict.fromkeys(dataset.path for dataset in data.datasets))
        say(f"There is no validation split in {names}, so there is no validation loss.")


def _announce_shares(wanted: str, part: MixturePart, epochs: float) -> list[float]:
    """Say how a dataset's rows are drawn by kind, and return the epochs of each kind."""
    kinds = part.dataset.row_kinds()
    if not kinds.any():
        return [epochs]
    shares = kind_shares(kinds, wanted)
    passes = {kind: share * epochs / (kinds == kind).mean() for kind, share in shares.items()}
    rows = listed(f"{s:.0%} {KINDS[k]} ({passes[k]:,.1f} epochs)" for k, s in shares.items())
    say(f"The rows of {part.dataset.path} are {rows}.")
    for kind, weight in enumerate(parse_shares(wanted)):
        if weight and kind not in shares:
            warn(f"{part.dataset.path} has no {KINDS[kind]} rows, so that share goes unused.")
    return list(passes.values())


def _name(part: MixturePart, data: Mixture) -> str:
    """Name a part by its path, and by its commits too if the mixture has that dataset twice."""
    dataset = part.dataset
    if sum(other.dataset.path == dataset.path for other in data.parts) == 1:
        return dataset.path
    commits = spelled(dataset.ranges)
    return f"commit{'s' * (not commits.isdigit())} {commits} of {dataset.path}"


class Forecast:
    """Says once how long the rest of a run will take, as soon as a few steps have been timed."""

    ENOUGH_SECONDS = 1.0

    def __init__(self) -> None:
        self._steps, self._seconds = 0, 0.0

    def add(self, steps: int, seconds: float, steps_left: int) -> None:
        if self._seconds >= self.ENOUGH_SECONDS:
            return
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        if self._seconds >= self.ENOUGH_SECONDS and steps_left:
            expected = duration(steps_left * self._seconds / self._steps)
            say(
                f"Expect about {expected} for the {counted(steps_left, 'step')} left, "
                "plus evaluations. Ctrl-C saves and stops."
            )


@dataclasses.dataclass
class StepTotals:
    """Sums over some steps. A checkpoint stores these fields by name."""

    sums: list[float] = dataclasses.field(default_factory=list)  # as in `StepResult`
    timed_tokens: float = 0.0  # this and the next two leave out the steps that compiled
    seconds: float = 0.0
    waited: float = 0.0
    compile_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._compiled_rate = 0.0  # not stored, since a resumed run compiles again

    def add(self, result: StepResult, seconds: float, compiled: bool) -> None:
        """`compiled` says that these steps' time includes compiling."""
        pairs = itertools.zip_longest(self.sums, result.sums, fillvalue=0.0)
        self.sums = [before + float(more) for before, more in pairs]
        if compiled:
            self.compile_seconds += seconds
            self._compiled_rate = float(result.tokens) / seconds
        else:
            self.timed_tokens += float(result.tokens)
            self.seconds += seconds
            self.waited += float(result.waited)

    def mean_loss(self, otherwise: float) -> float:
        """`otherwise` stands in if no token of these steps counted in the loss."""
        return self.sums[0] / self.sums[1] if self.sums[1] else otherwise

    @property
    def tokens_per_second(self) -> float:
        """The speed without the step that compiled, unless there was no other step."""
        return self.timed_tokens / self.seconds if self.timed_tokens else self._compiled_rate

    @property
    def input_wait(self) -> float:
        return self.waited / self.seconds if self.seconds else 0.0


class Logbook:
    """Sums a run's figures over steps, logs them, and carries them across checkpoints.

    Every worker keeps one. It writes files only after `open`, which only the chief calls.
    """

    def __init__(self, objective: Objective, state: dict[str, Any] | None) -> None:
        """`state` is that of the checkpoint from which the run resumes, if there is one."""
        self._objective = objective
        self._folder: Path | None = None
        self._board: Board | None = None
        self._unlogged = StepTotals(**state["unlogged"]) if state else StepTotals()
        # JSON stores a sum that is not finite as null.
        self._unlogged.sums = [math.nan if x is None else x for x in self._unlogged.sums]
        self._logged: dict[str, Any] = dict(state["figures"]) if state else {}
        self._whole = StepTotals()  # the steps of this call of `train`
        self._seconds = self._logged.get("seconds", 0.0) + self._unlogged.seconds
        # Metrics may change between calls. Their sums so far then mean something else.
        if state and state["metrics"] != [objective.names, objective.size]:
            del self._unlogged.sums[2:]

    def open(self, folder: Path, step: int) -> None:
        self._folder, self._board = folder, Board(folder, step)

    def add(self, result: StepResult, seconds: float, compiled: bool) -> None:
        for totals in (self._unlogged, self._whole):
            totals.add(result, seconds, compiled)

    def log(self, step: int, result: StepResult, scores: dict[str, float]) -> None:
        figures = {
            "loss": self._unlogged.mean_loss(self._logged.get("loss", 0.0)),
            "tokens_per_second": round(self._unlogged.tokens_per_second, 1),
            "input_wait": round(self._unlogged.input_wait, 5),
            "learning_rate": float(result.rate),
            "gradient_norm": float(result.norm),
            **self._objective.results(self._unlogged.sums[2:]),
            **scores,
        }
        line = {"step": step, **figures, "seconds": round(self._seconds + self._whole.seconds, 3)}
        if self._folder and self._board:
            metrics.append(self._folder, metrics.FILE, line)
            self._board.scalars(step, figures)
        self._logged |= line
        self._unlogged = StepTotals()

    def log_sample(self, step: int, text: str) -> None:
        if self._folder and self._board:
            metrics.append(self._folder, metrics.SAMPLES, {"step": step, "text": text})
            self._board.text(step, "sample", text)

    @property
    def figures(self) -> dict[str, Any]:
        """The latest value of each figure, with the speed over all steps of this call."""
        speed = {"tokens_per_second": self._whole.tokens_per_second} if self._whole.sums else {}
        return self._logged | speed

    @property
    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold for a resumed run to log the same lines."""
        return {
            "unlogged": dataclasses.asdict(self._unlogged),
            "figures": self.figures,
            "metrics": [self._objective.names, self._objective.size],
        }

    @property
    def note(self) -> str:
        """The speed and the losses, for the progress line."""
        parts = [f"{self._whole.tokens_per_second:,.0f} tokens/s"]
        for key, name in (("loss", "loss"), ("val_loss", "val")):
            if key in self._logged:
                parts.append(f"{name} {self._logged[key]:.3f}")
        return ", ".join(parts)

    def close(self) -> None:
        if self._board:
            self._board.close()


class Board:
    """Writes event files for TensorBoard without using it, as TensorFlow does not install it."""

    def __init__(self, run: Path, step: int) -> None:
        """Start a file that withdraws the events after `step`, since those steps will be redone."""
        folder = run / BOARD
        folder.mkdir(exist_ok=True)
        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.tokenloom"
        self._writer = tf.io.TFRecordWriter(str(folder / name))
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log=_protos.SessionLog(status=_protos.SessionLog.START))

    def scalars(self, step: int, figures: Mapping[str, float]) -> None:
        values = [_protos.Summary.Value(tag=tag, simple_value=v) for tag, v in figures.items()]
        self._write(step=step, summary=_protos.Summary(value=values))

    def text(self, step: int, tag: str, text: str) -> None:
        # Without <pre>, TensorBoard would render the text as Markdown.
        tensor = tf.make_tensor_proto(f"<pre>{html.escape(text)}</pre>")
        value = _protos.Summary.Value(tag=tag, tensor=tensor)
        value.metadata.plugin_data.plugin_name = "text"
        self._write(step=step, summary=_protos.Summary(value=[value]))

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(_protos.Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
