"""What a run says as it begins. Needs no TensorFlow."""

from tokenloom.pipeline.dataset.history import spelled
from tokenloom.progress import duration, say
from tokenloom.trainer.mixture import Mixture, Part
from tokenloom.trainer.run import Run

# In docs/scarce-data.md, a run without a remedy is at its best after about this many.
_MANY_EPOCHS = 10
_OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon"}


def announce(run: Run, data: Mixture, devices: str, step: int) -> None:
    plan, config = run.plan, run.plan.config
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
        f"Training {config.parameters:,} parameters (layers {config.n_layer}, heads "
        f"{config.n_head}, width {config.n_embd}) from {origin}, on {devices}.\n"
        f"{plan.steps:,} steps of {plan.batch_size:,} rows of {data.lead.manifest.seq_len:,} "
        f"tokens make {passes}, with {_OPTIMIZERS[plan.optimizer]} {rate}."
    )
    if (preset := run.settings["model"] or "").startswith("gpt2") and not step:
        say(f"--model names only a size. To fine-tune that model, use --init {preset} instead.")
    if max(epochs) >= _MANY_EPOCHS:
        advice = "\n`tokenloom init INPUT` writes a recipe that suits scarce text."
        say(
            f"This run sees a row up to {max(epochs):,.0f} times, so it may learn them by heart."
            + advice * (not config.dropout)
        )
    if step:
        say(f"Resuming after step {step:,}.")
    if not any(part.dataset.shards("val") for part in data.parts):
        say(f"There is no validation split in {data.name}, so there is no validation loss.")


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
                f"Expect about {expected} for the {steps_left:,} step{'s' * (steps_left > 1)} "
                "left, plus evaluations. Ctrl-C saves and stops."
            )


def _name(part: Part, data: Mixture) -> str:
    """Retraining mixes the new and the old commits of one dataset."""
    dataset = part.dataset
    if sum(other.dataset.path == dataset.path for other in data.parts) == 1:
        return dataset.path
    commits = spelled(dataset.ranges)
    return f"commit{'s' * (not commits.isdigit())} {commits} of {dataset.path}"
