"""Which trials to run in the time that there is.

There are two arms, with augmentation and without. In short trials, each changes one setting at a
time, and keeps a change that gains more than the noise between seeds. The best of each arm then
trains for as long as the time allows, and that decides. The search depends only on the trials'
scores and times, so after a kill it takes the same way again.

Short trials mislead about a recipe that repeats its text many times. They end before a model can
learn the text by heart, so every step towards less augmentation looks like a gain. For such a
recipe, the arm with augmentation has longer trials, and the more they fall short of the recipe, the
more a change must gain.

The search has four parts:

1. Each arm starts from the recipe, with as many steps as fit in a thirty-sixth of the time. A
   recipe without augmenters gets the usual ones. A new model without augmentation starts with a
   dropout of at least 0.1 and a weight decay of at least 1.
2. Each is run again with another seed. The difference is the noise.
3. Until 62% of the time has gone, each arm changes one setting at a time, and keeps a change that
   gains more than the noise. The baseline gets a third of that time.
4. Each arm's best trains for as long as the rest allows, unless more steps have already failed to
   help it. A baseline that could memorise its text gets there by doubling, and stops when that
   fails. The baseline also trains on half of the text.

For a recipe that passes over its text more than four times, a trial with augmentation takes a
twelfth of the time, and gets no second seed unless it is as short as the baseline's. For each
halving by which it falls short of the recipe's steps, a change must gain 1% more, and so must the
baseline to win.

The last trial prices the gain. If each doubling of the text gained what that one did, the baseline
would need the printed multiple of the text to match the winner.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import duration
from tokenloom.tuning.candidates import AUGMENTED_MOVES, PLAIN_MOVES, Candidate, Change, Move
from tokenloom.tuning.trials import Trial, Trials

_PROBE_STEPS = 30
_SHORT_TRIAL = 1 / 36  # of the time
_SHORT_TRIALS = 0.62  # of the time, together
_REPEATING_TRIAL = 1 / 12  # of the time, with augmentation, for a recipe that repeats its text
_DOUBT = 0.01  # the further gain that such a trial needs, for each halving of the recipe's steps
_MANY_EPOCHS = 4
_LONGEST = 8  # times as long as a short trial
_START_SECONDS = 3.0  # that a trial takes beside its steps, if it compiles nothing
_PREPARING = 1.25  # making the copies adds this much to a trial's steps
_LEAST_NOISE = 0.001  # two seeds may agree by chance


class Step(NamedTuple):
    """A trial, and how it compared with the best of its arm before it."""

    key: str
    label: str
    bits: float
    gain: float | None  # as a share of that one's bits per byte
    is_kept: bool

    @property
    def cells(self) -> list[str]:
        if not math.isfinite(self.bits):
            return ["failed", "", ""]
        change = "" if self.gain is None else f"{-self.gain:+.1%}"
        return [f"{self.bits:.4f}", change, "kept" if self.is_kept and change else ""]


@dataclass
class Arm:
    name: str
    best: Trial
    moves: Sequence[Move]
    weight: float  # its claim on the time
    doubt: float  # what a change must gain beyond the noise
    steps: list[Step] = field(default_factory=list)
    seconds: float = 0.0
    tried: set[Candidate] = field(default_factory=set)
    longer_gained: bool | None = None  # None if nothing says whether more steps would

    def changes(self) -> Iterator[Change]:
        """Go round the moves until a whole round has brought nothing."""
        before = None
        while before is not self.best:
            before = self.best
            for move in self.moves:
                base = self.best
                for change in move(base.candidate):
                    if self.best is base and change.candidate not in self.tried:
                        yield change


class Search:
    def __init__(self, trials: Trials, start: Candidate, seconds: float, augment: bool) -> None:
        self.trials, self.start, self.seconds, self.spent = trials, start, seconds, 0.0
        self._compiled: set[object] = set()
        self.noise: float | None = None  # the usual difference between two seeds, as a share
        self.half: Trial | None = None  # the best without augmentation, on half of the text

        # A pretrained model takes seconds for a step.
        count = min(start.steps, _PROBE_STEPS if start.shape else 3)
        probe = self._take(start.plain()._replace(steps=count), "measuring the speed")
        if not math.isfinite(probe.bits):
            raise TokenloomError(
                "the first trial diverged.", advice="Lower train.learning_rate in the recipe."
            )
        self._probe = probe

        def steps_in(share: float) -> int:
            steps = rounded(share * seconds * count / max(probe.working_seconds, 1e-6))
            return min(max(steps, count), start.steps, trials.most_steps)

        epochs = trials.epochs(start, trials.training_bytes)
        self.repeats = epochs > _MANY_EPOCHS
        self.safe_steps = rounded(start.steps * _MANY_EPOCHS / epochs)  # without augmentation
        short = steps_in(_SHORT_TRIAL)
        plain = start.plain()._replace(steps=short)
        self.plain = self._begin("without augmentation", plain, PLAIN_MOVES, 1, 0)
        self.augmented = None
        if augment:
            first = self._lasting(start, steps_in(_REPEATING_TRIAL) if self.repeats else short)
            doubt = _DOUBT * math.log2(start.steps / first.steps) if self.repeats else 0
            self.augmented = self._begin("with augmentation", first, AUGMENTED_MOVES, 2, doubt)
        self.arms = [arm for arm in (self.plain, self.augmented) if arm]

    def run(self) -> None:
        self._measure_noise()
        self._climb()
        self._lengthen()
        half = _halved(self.plain.best.candidate)
        if self.augmented and self._fits(self._cost(half, self.plain.best)):
            self.half = self._take(half, "without augmentation, on half of the text", text="half")

    def _lasting(self, candidate: Candidate, steps: int) -> Candidate:
        """Return the same settings for a trial of another length."""
        return candidate.stretched(steps) if self.repeats else candidate._replace(steps=steps)

    def _begin(
        self, name: str, candidate: Candidate, moves: Sequence[Move], weight: float, doubt: float
    ) -> Arm:
        label = f"the start, for {candidate.steps:,} steps"
        trial = self._take(candidate, f"{name}, {label}")
        first = Step("", label, trial.bits, None, True)
        return Arm(name, trial, moves, weight, doubt, [first], tried={candidate})

    def _measure_noise(self) -> None:
        ratios = []
        for arm in self.arms:
            is_short = arm.best.candidate.steps == self.plain.best.candidate.steps
            if is_short and self._fits(self._cost(arm.best.candidate, arm.best), _SHORT_TRIALS):
                again = self._take(arm.best.candidate, f"{arm.name}, with another seed", seed=1)
                ratios.append(again.bits / arm.best.bits)
        if finite := [ratio for ratio in ratios if 0 < ratio < math.inf]:
            self.noise = math.sqrt(fmean((ratio - 1) ** 2 for ratio in finite))

    def _climb(self) -> None:
        going = [(arm, arm.changes()) for arm in self.arms]
        while going:
            arm, changes = turn = min(going, key=lambda one: one[0].seconds / one[0].weight)
            fitting = (
                c for c in changes if self._fits(self._cost(c.candidate, arm.best), _SHORT_TRIALS)
            )
            if change := next(fitting, None):
                self._try(arm, change, arm.doubt)
            else:
                going.remove(turn)

    def _lengthen(self) -> None:
        """Give the time that is left to longer trials of each arm's best."""
        # An arm that gained nothing by training longer is overfitting already.
        arms = [arm for arm in self.arms if arm.longer_gained is not False]
        for arm in arms:
            sharing = arms[arms.index(arm) :]
            work = sum(self._work_seconds(one.best.candidate, one.best) for one in sharing)
            half = self.plain.best.working_seconds / 2 if self.augmented else 0
            work, fixed = (work + half, 0.0) if arm is self.plain else (work, half)
            left = self.seconds - self.spent - fixed - _START_SECONDS * (len(sharing) + 1)
            factor = min(0.95 * left / max(work, 1e-6), _LONGEST)
            steps = min(rounded(factor * arm.best.candidate.steps), self.trials.most_steps)
            if arm is self.plain and self.repeats:
                self._double(arm, steps)
            elif steps >= 1.3 * arm.best.candidate.steps:
                longer = self._lasting(arm.best.candidate, steps)
                self._try(arm, Change("steps", f"{steps:,} steps", longer))

    def _double(self, arm: Arm, room: int) -> None:
        """Double the steps while that gains. One leap would land where the text is memorised."""
        while arm.longer_gained is not False and room >= 1.3 * arm.best.candidate.steps:
            steps = min(2 * arm.best.candidate.steps, room)
            longer = arm.best.candidate._replace(steps=steps)
            self._try(arm, Change("steps", f"{steps:,} steps", longer))
            room -= steps

    def _try(self, arm: Arm, change: Change, doubt: float = 0) -> None:
        trial, before = self._take(change.candidate, f"{arm.name}, {change.label}"), arm.best
        arm.tried.add(change.candidate)
        arm.seconds += trial.seconds
        gain = 1 - trial.bits / before.bits if math.isfinite(trial.bits + before.bits) else None
        is_kept = trial.bits < before.bits * (1 - max(self.noise or 0, _LEAST_NOISE) - doubt)
        arm.steps.append(Step(change.key, change.label, trial.bits, gain, is_kept))
        if change.candidate.steps != before.candidate.steps:
            is_longer = change.candidate.steps > before.candidate.steps
            if is_longer or is_kept:
                arm.longer_gained = is_longer and is_kept
        if is_kept:
            arm.best = trial

    def _take(self, candidate: Candidate, label: str, seed: int = 0, text: str = "train") -> Trial:
        left = duration(max(self.seconds - self.spent, 0))
        trial = self.trials.take(candidate, f"{label} ({left} left)", seed, text)
        self.spent += trial.seconds
        self._compiled.add(_program(candidate))
        return trial

    def _fits(self, seconds: float, share: float = 1.0) -> bool:
        return self.spent + seconds <= share * self.seconds

    def _cost(self, candidate: Candidate, like: Trial) -> float:
        """Estimate a trial's seconds from those of another."""
        if candidate.steps > self.trials.most_steps:
            return math.inf
        compiling = self._probe.seconds - self._probe.working_seconds
        start = _START_SECONDS if _program(candidate) in self._compiled else compiling
        return start + self._work_seconds(candidate, like)

    def _work_seconds(self, candidate: Candidate, like: Trial) -> float:
        like = like if math.isfinite(like.bits) else self._probe  # a failed trial has no speed
        preparing = _PREPARING if candidate.mix.edited or candidate.mix.sampled else 1
        return like.working_seconds * preparing * candidate.work / like.candidate.work


def _program(candidate: Candidate) -> object:
    """Return what decides whether two candidates share a compiled step."""
    return candidate.shape, candidate.vocabulary, candidate.dropout


def _halved(candidate: Candidate) -> Candidate:
    return candidate._replace(steps=max(candidate.steps // 2, 1))


def rounded(steps: float) -> int:
    """Round down to two significant digits."""
    unit = 10 ** max(len(str(max(int(steps), 1))) - 2, 0)
    return int(steps) // unit * unit
