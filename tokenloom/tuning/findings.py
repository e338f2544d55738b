"""What a finished search says: the candidate to use, and how much that gains."""

import math
from dataclasses import dataclass
from functools import cached_property

from tokenloom.base.progress import duration, size
from tokenloom.tuning.candidates import Candidate
from tokenloom.tuning.search import Arm, Search, Step
from tokenloom.tuning.stretch import stretch
from tokenloom.tuning.trials import Trial

_MOST_WORTH = 10  # the estimate rests on one halving of the text, and does not reach further
_LITTLE_VALIDATION = 2000  # bytes
_UNEQUAL = 1.3  # times the steps of the other arm's best


@dataclass(frozen=True)
class Findings:
    search: Search
    ngram_bits: float
    validation_bytes: int

    @property
    def plain(self) -> Trial:
        return self.search.plain.best

    @property
    def augmented(self) -> Trial | None:
        return self.search.augmented.best if self.search.augmented else None

    @property
    def noise(self) -> float | None:
        return self.search.noise

    @property
    def arms(self) -> dict[str, list[Step]]:
        return {arm.name.capitalize(): arm.steps for arm in self.search.arms}

    @cached_property
    def winning_arm(self) -> Arm:
        # A tie goes to the plain arm, and the benefit of the doubt to the other.
        return min(self.search.arms, key=lambda arm: arm.best.bits * (1 - arm.doubt))

    @property
    def winner(self) -> Trial:
        return self.winning_arm.best

    @cached_property
    def chosen(self) -> Candidate:
        """The winner. Unless more steps failed to help, it trains for longer than a trial could."""
        search, arm, candidate = self.search, self.winning_arm, self.winner.candidate
        # Such a failure counts against sampled text only once a trial was as long as the recipe.
        can_stretch = search.repeats and candidate.mix.sampled
        if can_stretch and (arm.longer_gained is not False or candidate.steps < search.start.steps):
            return stretch(self.winner, search)
        if arm.longer_gained is False:
            return candidate
        steps = candidate.steps * (2 if arm.longer_gained and not search.repeats else 1)
        steps = max(steps, search.start.steps)
        if arm is search.plain:
            steps = min(steps, max(search.safe_steps, candidate.steps))
        return candidate._replace(steps=steps)

    @property
    def _training_seconds(self) -> float:
        """Estimate how long the chosen recipe's steps take."""
        rows = self.search.trials.plan.batch_size
        work = self.chosen.work * (self.chosen.batch_size or rows) / rows
        return self.winner.working_seconds * work / self.winner.candidate.work

    @property
    def _is_fair(self) -> bool:
        """Whether the better arm cannot owe its lead to having trained for longer."""
        arms = sorted(self.search.arms, key=lambda arm: arm.best.bits)
        better, worse = arms[0], arms[-1]
        is_longer = better.best.candidate.steps >= _UNEQUAL * worse.best.candidate.steps
        return not is_longer or worse.longer_gained is False

    @property
    def worth(self) -> float | None:
        """How many times the text the baseline would need, if each doubling gained the same."""
        half = self.search.half
        if half is None or not self._is_fair:
            return None
        if not self.winner.bits < self.plain.bits < half.bits < math.inf:
            return None
        doublings = math.log(self.plain.bits / self.winner.bits, half.bits / self.plain.bits)
        return float(2 ** min(doublings, math.log2(_MOST_WORTH)))

    @property
    def sentences(self) -> list[str]:
        winner, chosen = self.winner, self.chosen
        lines = [
            f"In {duration(self.search.spent)} of trials, the best had {winner.bits:.4f} bits per "
            f"byte on {size(self.validation_bytes)} of validation text, {self.winning_arm.name}."
        ]
        if not any(map(_is_tuned, self.search.arms)):
            lines.insert(0, "There was too little time to tune anything. Give it more --minutes.")
        augmented = self.augmented
        if augmented and math.isfinite(augmented.bits + self.plain.bits):
            change = _against(augmented.bits, self.plain.bits)
            tuned = "tuned" if _is_tuned(self.search.plain) else "untuned"
            lines.append(
                f"With augmentation, the score is {change} the {tuned} baseline's."
                if self._is_fair
                else "The trials do not show whether augmentation helps: the best with it had "
                f"{augmented.candidate.steps:,} steps, and the best without it "
                f"{self.plain.candidate.steps:,}."
            )
        if worth := self.worth:
            about = "over" if worth >= _MOST_WORTH else "about"
            lines.append(f"That gain is worth {about} {worth:.2g} times the text.")
        lines.append(
            f"Counting 6-grams of characters scores {self.ngram_bits:.4f}, and the best trial is "
            f"{_against(winner.bits, self.ngram_bits)} that."
        )
        lines.append(
            "There was no time to measure the noise between seeds."
            if self.noise is None
            else f"Two seeds differ by about {self.noise:.1%}, and no smaller gain was kept."
        )
        if (arm := self.search.augmented) and _is_tuned(arm) and (doubt := arm.doubt):
            lines.append(
                "Trials shorter than the recipe favour too little augmentation, so any change to "
                f"it had to gain a further {doubt:.1%}. With more --minutes, smaller gains count."
            )
        if chosen != winner.candidate:
            rows = f" of {chosen.batch_size:,} rows" if chosen.batch_size else ""
            now, before = (f"{one.mix.sampled:.0%}" for one in (chosen, self.search.start))
            more = f", with {now} of its rows sampled where yours had {before}" * (now != before)
            lines.append(
                f"The recipe trains for {chosen.steps:,} steps{rows}{more}, in about "
                f"{duration(self._training_seconds)}. No trial tried that: the best had "
                f"{winner.candidate.steps:,} steps."
            )
        if self.search.start.mix.teaches_infilling and not chosen.mix.teaches_infilling:
            lines.append("The recipe has lost fim, so its model cannot fill in a gap.")
        if self.validation_bytes < _LITTLE_VALIDATION:
            lines.append("So little validation text may favour a setting by chance.")
        return lines


def _is_tuned(arm: Arm) -> bool:
    """Whether any trial changed more than the length of the arm's first."""
    return any(step.key != "steps" for step in arm.steps[1:])


def _against(bits: float, other: float) -> str:
    return f"{abs(bits / other - 1):.1%} {'under' if bits < other else 'over'}"
