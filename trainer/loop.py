"""The training loop: step, and now and then validate, log and save."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.progress import Progress, say
from tokenloom.trainer import checkpoints, metrics, pretrained
from tokenloom.trainer.blocks import naming_damage
from tokenloom.trainer.checkpoints import Checkpoint
from tokenloom.trainer.interruption import Interruption
from tokenloom.trainer.memory import retain_freed_memory
from tokenloom.trainer.metrics import Tally
from tokenloom.trainer.model import GPT2
from tokenloom.trainer.optimizer import Optimizer
from tokenloom.trainer.reader import training_batches
from tokenloom.trainer.run import Run
from tokenloom.trainer.schedule import Schedule
from tokenloom.trainer.settings import TrainSettings
from tokenloom.trainer.step import Steps
from tokenloom.trainer.strategy import describe, make_strategy
from tokenloom.trainer.validation import Validation

# In docs/scarce-data.md, a run without a remedy is at its best after about this many.
_MANY_EPOCHS = 10


class Loop:
    """A model with its optimizer and its rows. Nothing is written before `finish`."""

    def __init__(
        self,
        folder: Path,
        run: Run,
        dataset: Dataset,
        settings: TrainSettings,
        start: Checkpoint | pretrained.Source | None,
    ) -> None:
        self._folder, self._plan, self._dataset = folder, run.plan, dataset
        self._settings, plan = settings, run.plan
        retain_freed_memory()
        self._strategy = strategy = make_strategy(settings)
        with strategy.scope():
            self._model = GPT2(plan.config, seed=plan.seed)
            weights = {name: weight.value for name, weight in self._model.named_weights().items()}
            schedule = Schedule(plan.learning_rate, plan.warmup_steps, plan.steps)
            self._optimizer = Optimizer(weights, schedule, plan.weight_decay, plan.clip_norm)
        steps = Steps(strategy, self._model, self._optimizer, settings.accumulate)

        self._step = self._saved_step = 0
        self._unlogged, self._whole = Tally(), Tally()
        self._logged: dict[str, Any] = {}
        if isinstance(start, Checkpoint):
            self._restore(start)
        elif start is not None:
            pretrained.load_weights(self._model, start)

        def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
            return training_batches(
                dataset,
                plan.batch_size,
                plan.seed,
                self._step,
                run.first_row(self._step),
                context=context,
                accumulate=settings.accumulate,
                token_noise=plan.token_noise,
            )

        self._train = steps.training(iter(strategy.distribute_datasets_from_function(batches)))
        self._validation = None
        if dataset.shards("val"):
            share = -(-plan.batch_size // (strategy.num_replicas_in_sync * settings.accumulate))
            with naming_damage(dataset):
                self._validation = Validation(strategy, steps, dataset, share, settings.eval_rows)

    def finish(self) -> dict[str, Any]:
        """Train to the plan's last step, and return the figures that its checkpoint holds."""
        self._announce()
        with Interruption() as interruption, naming_damage(self._dataset):
            # The first step compiles, and would spoil the estimate of the time left.
            say("Compiling the first step.")
            self._advance(first=True)
            with Progress("train", self._plan.steps, "steps", self._step) as progress:
                while self._step < self._plan.steps and not interruption.requested:
                    self._advance(first=False)
                    progress.advance(1, self._note())
            if self._step < self._plan.steps:
                self._save()
                say(f"Stopped and saved at step {self._step:,}. The same command goes on from it.")
                interruption.stop()
        return self._figures()

    def _advance(self, first: bool) -> None:
        began = time.perf_counter()
        try:
            taken = self._train()
        except tf.errors.ResourceExhaustedError:
            raise TokenloomError(
                "a step does not fit in memory.\n"
                f"Compute it in more parts, with --accumulate {2 * self._settings.accumulate}."
            ) from None
        seconds = time.perf_counter() - began
        self._step += 1
        self._require_finite("the loss", taken["loss"])
        self._require_finite("the gradient", taken["norm"])
        for tally in (self._unlogged, self._whole):
            tally.add(taken["loss"], taken["tokens"], seconds, compiled=first)

        scores = {}
        if self._validation and self._is_due(self._settings.eval_every):
            scores = self._validation()
            self._require_finite("the validation loss", scores["val_loss"])
        if scores or self._is_due(self._settings.log_every):
            self._log({"learning_rate": taken["rate"], "gradient_norm": taken["norm"], **scores})
        if self._is_due(self._settings.checkpoint_every):
            self._save()

    def _is_due(self, every: int) -> bool:
        return self._step % every == 0 or self._step == self._plan.steps

    def _log(self, figures: dict[str, float]) -> None:
        line = {
            "step": self._step,
            "loss": self._unlogged.mean_loss,
            "tokens_per_second": round(self._unlogged.tokens_per_second, 1),
            **figures,
        }
        metrics.append(self._folder, line)
        self._logged |= line
        self._unlogged = Tally()

    def _figures(self) -> dict[str, Any]:
        return self._logged | {"tokens_per_second": self._whole.tokens_per_second}

    def _save(self) -> None:
        if self._saved_step == self._step:
            return
        for weight in self._model.weights:
            self._require_finite("a weight", float(np.abs(weight).max()))

        def write(folder: Path) -> None:
            pretrained.write_folder(self._model, self._dataset.tokenizer, folder)
            self._optimizer.save(folder)

        # A resumed run will not log these steps again.
        checkpoints.sync(self._folder / metrics.FILE)
        state = {"unlogged": dataclasses.asdict(self._unlogged), "figures": self._figures()}
        checkpoints.save(self._folder, self._step, state, write)
        self._saved_step = self._step

    def _restore(self, checkpoint: Checkpoint) -> None:
        pretrained.load_weights(self._model, checkpoint.path)
        self._optimizer.load(checkpoint.path)
        self._step = self._saved_step = checkpoint.step
        self._unlogged = Tally(**checkpoint.state["unlogged"])
        self._logged = dict(checkpoint.state["figures"])

    def _require_finite(self, name: str, value: float) -> None:
        if math.isfinite(value):
            return
        advice = f"Train again with a --learning-rate below {self._plan.learning_rate:g}"
        if self._saved_step:
            advice += (
                f" and --overwrite, or go on from the intact checkpoint of step "
                f"{self._saved_step:,} with --init {self._folder} --out NEW"
            )
        raise TokenloomError(f"{name} is not finite at step {self._step:,}: {value}.\n{advice}.")

    def _announce(self) -> None:
        plan, config = self._plan, self._plan.config
        epochs = plan.steps * plan.batch_size / self._dataset.totals("train")["rows"]
        say(
            f"Training {config.parameters:,} parameters (layers {config.n_layer}, heads "
            f"{config.n_head}, width {config.n_embd}) on {describe(self._strategy)}.\n"
            f"{plan.steps:,} steps of {plan.batch_size:,} rows of "
            f"{self._dataset.manifest.seq_len:,} tokens make {epochs:,.2f} epochs, "
            f"at a peak learning rate of {plan.learning_rate:g}."
        )
        if epochs >= _MANY_EPOCHS:
            say(
                f"This run sees each row {epochs:,.0f} times, so it may learn them by heart.\n"
                "The recipe for scarce data, examples/scarce.yaml, prepares with --augment "
                "sentence_shuffle --augment word_delete --augment word_swap --augment "
                "typo:rate=0.03 --copies 90, and trains with --dropout 0.1 --weight-decay 0.5."
            )
        if self._step:
            say(f"Resuming after step {self._step:,}.")
        if self._validation is None:
            say(f"{self._dataset.path} has no validation split, so there is no validation loss.")

    def _note(self) -> str:
        parts = [f"{self._whole.tokens_per_second:,.0f} tokens/s"]
        for key, name in (("loss", "loss"), ("val_loss", "val")):
            if key in self._logged:
                parts.append(f"{name} {self._logged[key]:.3f}")
        return ", ".join(parts)
