"""The training loop, which every worker runs.

It takes batches from the data and hands them to the step, and now and then validates, logs and
saves. `TrainingData` and `Validation`, below it, say which rows those batches hold.
"""

import bisect
import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tokenloom.base.errors import Diverged, TokenloomError, listed
from tokenloom.base.progress import Progress, counted, say, warn
from tokenloom.base.signals import Interruption
from tokenloom.pipeline.dataset import Dataset
from tokenloom.trainer.data import mixture
from tokenloom.trainer.data.blocks import naming_damage
from tokenloom.trainer.data.mixture import Mixture
from tokenloom.trainer.data.reader import shared_out, training_batches, validation_batches
from tokenloom.trainer.devices.startup import returning_freed_memory
from tokenloom.trainer.devices.strategy import DistributedBatches, describe
from tokenloom.trainer.devices.team import Team
from tokenloom.trainer.loop.logs import Forecast, Logbook, announce
from tokenloom.trainer.loop.step import Learner, StepResult
from tokenloom.trainer.runs import checkpoints, metrics
from tokenloom.trainer.runs.mirror import WorkingCopy
from tokenloom.trainer.runs.run import Phase, Revised, Run, Start, begin, is_out_of_patience
from tokenloom.trainer.settings import TrainSettings

# Starting a reader is slow. To bound its share of the time, --follow waits this many times as long
# as the last start took before it looks for commits again.
_PATIENCE = 10
_REVISION_SECONDS = 10.0  # between two looks for a `remove` or a `rebuild`
_VALIDATION_TOKENS = 65_536  # how many an evaluation scores by default
# The default time between checkpoints. An accelerator may take 250 steps in a second or in an hour.
_CPU_CHECKPOINT_STEPS, _CHECKPOINT_SECONDS = 250, 600.0


class Loop:
    def __init__(
        self,
        learner: Learner,
        team: Team,
        out: str,
        copy: WorkingCopy | None,
        start: Start,
        datasets: Sequence[Dataset],
        settings: TrainSettings,
    ) -> None:
        """Only the chief has a `copy` of the folder `out`."""
        self._learner, self._team, self._out, self._copy = learner, team, out, copy
        self._start, self._datasets, self._settings = start, datasets, settings
        self._step = self._saved_step = start.step
        self._last_step = start.run.plan.steps
        self._saves_by_time = not (settings.checkpoint_every or learner.on_cpu)
        self._checkpoint_every = settings.checkpoint_every or (
            self._last_step if self._saves_by_time else _CPU_CHECKPOINT_STEPS
        )
        self._saved_at = time.monotonic()
        self._checked_step: int | None = None  # the last at which the weights were found finite
        self._val_loss: float | None = None  # that of the current step
        self._first_mixture = Mixture(start.run.phases[0].parts(datasets))
        with team.together():
            if start.weights is not None:
                learner.load(start.weights)
            self._validation = Validation(learner, team, self._first_mixture, settings.eval_rows)
        if len(set(precisions := team.gather(learner.precision))) > 1:
            raise TokenloomError(
                f"the workers' devices suit different precisions: {listed(precisions)}.",
                advice="Name one with --precision.",
                option="precision",
            )
        team.copy_from_chief(learner.variables)
        self._data = TrainingData(learner, team, start.run, datasets)
        self._train: Callable[[int], StepResult]  # takes steps on the current phase's batches
        self._book, self._forecast = Logbook(learner.objective, start.state), Forecast()

    def finish(self) -> dict[str, Any]:
        """Train to the plan's last step or until patience runs out. Return that step's figures."""
        learner = self._learner
        devices = f"{describe(learner.strategy, self._team.size)}, in {learner.precision}"
        if learner.accumulate > 1:
            devices += f", each step in {learner.accumulate} parts"
        announce(self._start.run, self._first_mixture, devices, self._step)
        self._warn_of_idle_replicas()
        with contextlib.ExitStack() as stack:
            for opened in (self._book, self._data):
                stack.callback(opened.close)
            stack.callback(lambda: self._validation.close())  # it may be replaced meanwhile
            interruption = stack.enter_context(Interruption())
            for dataset in self._datasets:
                stack.enter_context(naming_damage(dataset))
            self._take_first_step(interruption)
            self._take_other_steps(interruption)
        return self._book.figures

    def _warn_of_idle_replicas(self) -> None:
        learner = self._learner
        if idle := learner.idle_replicas:
            replicas, rows = learner.strategy.num_replicas_in_sync, self._start.run.plan.batch_size
            warn(
                f"a batch of {counted(rows, 'row')} leaves {idle} of the {replicas} "
                f"replicas idle. A new run with --batch-size "
                f"{learner.rows_at_once * learner.accumulate} would use them all."
            )

    def _take_first_step(self, interruption: Interruption) -> None:
        """Take the step that compiles, which would spoil the progress line's estimate of time."""
        say("Running eagerly (--debug)." if self._settings.debug else "Compiling the first step.")
        with returning_freed_memory(self._start.run.plan.config.parameters):
            result = self._take_steps()
        if self._settings.overwrite and self._team.any(interruption.requested):
            interruption.stop()  # the user may have just noticed that flag, and want the old run
        # Nothing is deleted until the devices, the weights and the loss have all been seen to work.
        with self._team.together():
            if self._copy:
                begin(self._copy, self._start)
                self._book.open(self._copy.folder, self._start.step)
        self._do_what_is_due(result)

    def _take_other_steps(self, interruption: Interruption) -> None:
        with Progress("train", self._last_step, "steps", self._step) as progress:
            while self._step < self._last_step and not self._team.any(interruption.requested):
                before = self._step
                if self._settings.follow:
                    self._data.follow(self._step, self._copy)
                self._do_what_is_due(self._take_steps())
                progress.advance(self._step - before, self._book.note)
        if self._step < self._last_step:
            with self._team.together():
                self._save()
            again = "The same command" + " without --overwrite" * self._settings.overwrite
            say(f"Stopped and saved at step {self._step:,}. {again} goes on from it.")
        if self._step < self._last_step or self._team.any(interruption.requested):
            interruption.stop()

    def _take_steps(self) -> StepResult:
        """Take the next steps. If an accelerator's memory runs out, take them in more parts."""
        while True:
            with contextlib.suppress(tf.errors.ResourceExhaustedError):
                return self._try_steps()
            self._use_more_parts()

    def _use_more_parts(self) -> None:
        learner, settings = self._learner, self._settings
        # Other workers would not know to begin the step again, and half an update cannot be undone.
        may_retry = self._team.size == 1 and not settings.accumulate and learner.is_at(self._step)
        # On a CPU, TensorFlow can crash the process some time after a failed allocation.
        if learner.on_cpu or not (may_retry and learner.can_divide):
            ways = [
                f"--accumulate {2 * learner.accumulate}" * learner.can_divide,
                "--recompute" * (not settings.recompute),
                "a smaller model",
            ]
            raise TokenloomError(
                "a step does not fit in memory.", advice=f"Use {listed(filter(None, ways), 'or')}."
            )
        learner.double_parts()
        say(f"Memory ran out, so each step is now computed in {learner.accumulate} parts.")
        self._data.close()
        self._validation.close()  # its batches shrink with the parts
        self._validation = Validation(learner, self._team, self._first_mixture, settings.eval_rows)

    def _try_steps(self) -> StepResult:
        """Take as many steps as one call may. A phase's first step is slow, and is taken alone."""
        is_new, limit = self._data.is_new_phase(self._step), self._learner.steps_per_call
        limits = limit, self._steps_until_due(), self._data.steps_left_in_phase(self._step)
        count = 1 if is_new else min(limits)
        began = time.perf_counter()
        try:
            if is_new:
                batches = self._data.batches_after(self._step)
                self._train = self._learner.steps.training(batches, several=limit > 1)
            result = self._train(count)
        except tf.errors.InvalidArgumentError as error:
            if "unsupported operations" not in error.message:
                raise
            raise TokenloomError(
                "the loss or a metric has an operation that XLA cannot compile, such as tf.print "
                "or tf.py_function.",
                advice="Take it out, or run eagerly with debug=True.",
            ) from None
        seconds = time.perf_counter() - began
        self._book.add(result, seconds, compiled=is_new)
        if not is_new:
            self._forecast.add(count, seconds, self._last_step - self._step - count)
        elif self._step > self._start.step:  # the very first step spent its time on compiling
            self._data.look_again_in(_PATIENCE * seconds)
        self._step += count
        self._require_finite("the loss", result.sums[0])
        self._require_finite("the gradient", result.norm)
        return result

    def _do_what_is_due(self, result: StepResult) -> None:
        settings = self._settings
        evaluates, saves = map(self._is_due, (settings.eval_every, self._checkpoint_every))
        if self._saves_by_time:  # only the chief knows of every save, so its clock decides
            is_late = time.monotonic() - self._saved_at >= _CHECKPOINT_SECONDS
            saves |= self._team.any(self._team.is_chief and is_late)
        scores = self._validation.scores() if evaluates else {}
        self._val_loss = scores.get("val_loss")
        self._require_finite("the validation loss", self._val_loss or 0.0)
        if scores or self._is_due(settings.log_every):
            self._book.log(self._step, result, scores)
            self._data.refuse_revised()
        if scores and settings.patience and self._step < self._last_step:
            is_spent = bool(self._copy and is_out_of_patience(self._copy, self._step, settings))
            if self._team.any(is_spent):
                self._last_step, saves = self._step, True
        if evaluates or saves:
            with self._team.together():
                if evaluates:
                    self._sample()
                if saves or self._is_best():
                    self._save()

    def _steps_until_due(self) -> int:
        settings = self._settings
        intervals = (settings.log_every, settings.eval_every, self._checkpoint_every)
        return min(self._last_step - self._step, *(n - self._step % n for n in intervals))

    def _is_due(self, every: int) -> bool:
        return self._step % every == 0 or self._step == self._last_step

    def _is_best(self) -> bool:
        if self._copy is None or self._val_loss is None:
            return False
        best = checkpoints.best(self._copy.folder, self._validation.rows)
        return best is None or self._val_loss < best.state["val_loss"]

    def _sample(self) -> None:
        if self._copy and (length := self._settings.sample_tokens):
            self._require_finite_weights()
            lead = self._first_mixture.lead
            question = lead.first_question if lead.is_chat else None
            text = self._learner.sample(lead.tokenizer, length, question)
            self._book.log_sample(self._step, text)

    def _save(self) -> None:
        if self._copy and self._saved_step < self._step:
            self._require_finite_weights()
            folder = self._copy.folder
            for name in (metrics.FILE, metrics.SAMPLES):  # a resumed run will not log these again
                checkpoints.sync(folder / name)
            write = functools.partial(self._learner.write, self._first_mixture.lead.tokenizer)
            state = self._book.state | {
                "val_loss": self._val_loss,
                "val_rows": self._validation.rows,
            }
            checkpoints.save(folder, self._step, state, write)
            checkpoints.prune(folder, self._settings.keep_checkpoints)
            self._copy.push()
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _require_finite_weights(self) -> None:
        """Check the weights at most once a step, because that reads all of them."""
        if self._checked_step != self._step:
            self._require_finite("a weight", self._learner.largest_weight())
            self._checked_step = self._step

    def _require_finite(self, name: str, value: float) -> None:
        if math.isfinite(value):
            return
        advice = "Train again with a lower --learning-rate"
        if self._saved_step:
            advice += (
                f" and --overwrite, or go on from the intact checkpoint of step "
                f"{self._saved_step:,} with --init {self._out} --out NEW"
            )
        raise Diverged(
            f"{name} is not finite at step {self._step:,}: {value}.", advice=f"{advice}."
        )


class TrainingData:
    """The training batches of each of a run's phases. Under --follow it also adds phases."""

    def __init__(self, learner: Learner, team: Team, run: Run, datasets: Sequence[Dataset]) -> None:
        self._learner, self._team, self._run, self._datasets = learner, team, run, list(datasets)
        self._phase: Phase | None = None
        self._batches: DistributedBatches | None = None
        self._next_look, self._checked_at = 0.0, time.monotonic()

    def is_new_phase(self, step: int) -> bool:
        """Whether the step after `step` needs a new reader."""
        return self._run.phase_after(step) is not self._phase

    def steps_left_in_phase(self, step: int) -> int:
        phases = self._run.phases
        later = bisect.bisect_right(phases, step, key=lambda phase: phase.first_step)
        return (phases[later].first_step if later < len(phases) else self._run.plan.steps) - step

    def batches_after(self, step: int) -> DistributedBatches:
        """Close the current reader, and start one at the rows of the step after `step`."""
        self.close()
        plan, self._phase = self._run.plan, self._run.phase_after(step)
        read = functools.partial(
            training_batches,
            Mixture(self._phase.parts(self._datasets)),
            plan.batch_size,
            plan.seed,
            first_step=step,
            first_row=(step - self._phase.first_step) * plan.batch_size,
            accumulate=self._learner.accumulate,
            token_noise=plan.token_noise,
            shares=plan.shares,
        )
        self._batches = DistributedBatches(
            self._learner.strategy, self._team, lambda context: read(context=context)
        )
        return self._batches

    def refuse_revised(self) -> None:
        """Stop if the run's rows have been removed or rebuilt, since the reader may hold them."""
        with self._team.together():
            if self._team.is_chief and time.monotonic() >= self._checked_at + _REVISION_SECONDS:
                self._checked_at = time.monotonic()
                try:
                    self._run.phases[-1].parts([one.refreshed() for one in self._datasets])
                except (TokenloomError, OSError) as error:
                    if isinstance(error, Revised):  # any other fault is the reader's to find
                        raise

    def look_again_in(self, seconds: float) -> None:
        """Keep `follow` from looking for new commits for this long."""
        self._next_look = time.monotonic() + seconds

    def follow(self, step: int, copy: WorkingCopy | None) -> None:
        """If the datasets have new commits, add a phase that takes them up after `step`.

        The chief looks for them, and records the phase before it begins. A resumed run first goes
        through the phases that are already on record.
        """
        team = self._team
        if step <= self._run.phases[-1].first_step:
            return
        if not team.any(team.is_chief and time.monotonic() >= self._next_look):
            return
        self.look_again_in(mixture.POLL_SECONDS)
        with team.together():
            if team.is_chief:
                self._datasets = [dataset.refreshed() for dataset in self._datasets]
        if not team.any(team.is_chief and mixture.has_new_rows(self._run, self._datasets)):
            return
        versions = team.from_chief([dataset.version for dataset in self._datasets])
        with team.together():
            pairs = zip(self._datasets, versions, strict=True)
            self._datasets = [dataset.refreshed(version) for dataset, version in pairs]
            self._run = mixture.with_new_commits(self._run, self._datasets, step)
            if copy:
                self._run.write(copy.folder)
                copy.push()
        heads = ", ".join(f"{d.path} up to commit {d.version:,}" for d in self._datasets)
        say(f"From step {step + 1:,}, training on {heads}.")

    def close(self) -> None:
        """Stop reading. The next step, if there is one, starts a new reader."""
        self._phase = None
        if self._batches:
            self._batches.close()


class Validation:
    """Scores the same rows every time: the first `max_rows` of each dataset, or all if that is 0.

    A mixture's scores are means by weight, over the datasets that have a validation split.
    """

    def __init__(self, learner: Learner, team: Team, data: Mixture, max_rows: int | None) -> None:
        if max_rows is None:
            max_rows = max(_VALIDATION_TOKENS // data.lead.manifest.seq_len, 1)
        self._learner, self._team, self._max_rows = learner, team, max_rows
        self._parts = [part for part in data.parts if part.dataset.shards("val")]
        sizes = [part.dataset.totals("val")["rows"] for part in self._parts]
        self.rows: int = sum(min(size, max_rows or size) for size in sizes)
        self._sizes = [part.dataset.bytes_per_target("val") for part in self._parts]
        self._readers = contextlib.ExitStack()
        self._batch_counts = []
        for part in self._parts:
            # Counting the batches by reading them finds damage now, and not after hours.
            with naming_damage(part.dataset):
                counts = [bool(np.any(batch[2])) for batch in self._batches(part.dataset)]
            if not any(counts):
                raise TokenloomError(
                    f"no token counts in the loss in the rows of {part.dataset.path} that an "
                    "evaluation scores.",
                    advice="Use a larger --eval-rows.",
                    option="eval_rows",
                )
            self._batch_counts.append(len(counts))

    def scores(self) -> dict[str, float]:
        """Return the scores by their names in the log, or none without a validation split."""
        scores = []
        for size, step, count in zip(self._sizes, self._steps, self._batch_counts, strict=True):
            sums = np.array([step() for _ in range(count)], np.float64).sum(0).tolist()
            loss = sums[0] / sums[1]
            # Rows do not record their bytes, so these rows are taken to be as dense as the split.
            bits = loss / size / math.log(2)
            own = self._learner.objective.results(sums[2:])
            scores.append({"loss": loss, "bits_per_byte": bits, **own})
        weights = [part.weight for part in self._parts]
        return {
            f"val_{name}": float(np.average([score[name] for score in scores], weights=weights))
            for name in (scores[0] if scores else ())
        }

    def close(self) -> None:
        self._readers.close()

    @functools.cached_property
    def _steps(self) -> list[Callable[[], Any]]:
        """For each dataset, a function that scores its next batch. The first use starts reading."""
        return [self._start_reading(part.dataset) for part in self._parts]

    def _start_reading(self, dataset: Dataset) -> Callable[[], Any]:
        # The batches repeat for ever, so that shapes stay static and no replica must find the end.
        batches = DistributedBatches(
            self._learner.strategy,
            self._team,
            lambda context: shared_out(self._batches(dataset), context),
        )
        self._readers.callback(batches.close)
        return self._learner.steps.validation(batches)

    def _batches(self, dataset: Dataset) -> tf.data.Dataset:
        return validation_batches(dataset, self._learner.rows_at_once, self._max_rows)
