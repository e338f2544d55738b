"""The outcomes as Markdown tables and as a plot."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, stdev

import numpy as np
from matplotlib.figure import Figure

from evidence.trial import Outcome, Store, Trial


@dataclass(frozen=True)
class Arm:
    """A method at its chosen settings, with an outcome per seed."""

    name: str
    trial: Trial
    outcomes: list[Outcome]

    def bits(self, part: str) -> list[float]:
        return [outcome.bits[part] for outcome in self.outcomes]

    def changes(self, baseline: "Arm", part: str) -> list[float]:
        """In percent of the baseline's loss with the same seed."""
        pairs = zip(self.bits(part), baseline.bits(part), strict=False)
        return [100 * (ours / theirs - 1) for ours, theirs in pairs]


def results_table(arms: list[Arm], baseline: Arm) -> str:
    lines = [
        "| method | seeds | clean | change | with typos | change |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for arm in arms:
        cells = [arm.name, str(len(arm.outcomes))]
        for part in ("test", "test_typos"):
            bits = arm.bits(part)
            spread = f" ± {stdev(bits):.3f}" if len(bits) > 1 else ""
            change = "" if arm is baseline else f"{mean(arm.changes(baseline, part)):+.1f}%"
            cells += [f"{mean(bits):.3f}{spread}", change]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def search_table(store: Store, candidates: dict[str, list[Trial]], arms: list[Arm]) -> str:
    lines = [
        "| method | settings that differ from the defaults | best step | clean | with typos |",
        "|---|---|--:|--:|--:|",
    ]
    for arm in arms:
        for trial in candidates[arm.name]:
            outcome, mark = store.read(trial), "**" * (trial == arm.trial)
            lines.append(
                f"| {arm.name} | {_settings(trial)} | {outcome.best_step} "
                f"| {mark}{outcome.bits['choice']:.3f}{mark} | {outcome.bits['choice_typos']:.3f} |"
            )
    return "\n".join(lines)


def plot(arms: list[Arm], baseline: Arm, curves: list[Arm], path: Path) -> None:
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, *others = figure.subplots(1, 3, width_ratios=[1.4, 1, 1])
    for arm in curves:
        points = np.array([outcome.curve for outcome in arm.outcomes])
        steps, bits = points[0, :, 0], points[:, :, 1]
        left.plot(steps, bits.mean(0), label=arm.name)
        left.fill_between(steps, bits.min(0), bits.max(0), alpha=0.2)
    left.set(title="While training, on the choice part", xlabel="step", ylabel="bits per byte")
    left.legend(frameon=False)

    compared = [arm for arm in reversed(arms) if arm is not baseline]
    for axes, part, title in zip(
        others, ("test", "test_typos"), ("Test, clean", "Test, with typos"), strict=True
    ):
        for row, arm in enumerate(compared):
            changes = arm.changes(baseline, part)
            axes.barh(row, mean(changes), color="#7fbf9b" if mean(changes) < 0 else "#e3a08f")
            axes.plot(changes, [row] * len(changes), "k.", markersize=4)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(compared)), [arm.name * (part == "test") for arm in compared])
        axes.set(title=title, xlabel="% from the baseline (dots: seeds)")
    figure.savefig(path, dpi=100)


def _settings(trial: Trial) -> str:
    defaults = dataclasses.asdict(Trial())
    changed = {k: v for k, v in dataclasses.asdict(trial).items() if v != defaults[k]}
    specs = [f"`{spec}`" for spec in changed.pop("augment", ())]
    return ", ".join([*specs, *(f"{k.replace('_', ' ')} {v:g}" for k, v in changed.items())])
