"""The settings that tuning searches, and the changes to them that it tries."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from tokenloom.base.progress import counted
from tokenloom.pipeline.augment.sampling import Ngram
from tokenloom.pipeline.augment.specs import parse
from tokenloom.recipe.load import Recipe
from tokenloom.recipe.suggest.mix import Mix, odds_times, usual_edits
from tokenloom.recipe.write import Choice
from tokenloom.trainer.settings import Shape, parse_shares
from tokenloom.tuning.rewriting import is_rewrite, rewrites_of

_HEAD_WIDTH = 32
_FEW_SAMPLED = 0.15  # below this share of the rows, none at all is tried too
_FURTHER_EDITS = ("noise:rate=0.02", "resegment:rate=0.05", "crop:rate=0.2")


class Candidate(NamedTuple):
    """The part of a recipe that tuning may change."""

    mix: Mix
    steps: int
    dropout: float
    weight_decay: float
    learning_rate: float
    vocabulary: int | None  # None if the tokenizer is given
    shape: Shape | None  # None with --init
    batch_size: int | None = None  # None for the recipe's own, which every trial has

    @classmethod
    def of(cls, recipe: Recipe, learning_rate: float) -> Self:
        """Begin with the recipe's own settings. If it has no augmenters, add the usual ones."""
        train = recipe.train
        return cls(
            _mix_of(recipe) if recipe.prepare.copies else _usual_mix(recipe),
            train.steps,
            train.dropout,
            train.weight_decay,
            learning_rate,
            recipe.prepare.vocabulary_to_learn,
            None if train.init else train.shape,
        )

    def plain(self) -> Self:
        """Drop augmentation. A new model then needs the other remedies for overfitting."""
        if self.shape is None:
            return self._replace(mix=Mix())
        dropout, decay = max(self.dropout, 0.1), max(self.weight_decay, 1.0)
        return self._replace(mix=Mix(), dropout=dropout, weight_decay=decay)

    def stretched(self, steps: int) -> Self:
        """Change the length of a recipe that repeats its text, and its shares to suit."""
        return self._replace(steps=steps, mix=self.mix.stretched(steps / self.steps))

    @property
    def weights(self) -> int:
        """About how many a new model has, but for the table of a given tokenizer."""
        layers, _, width = self.shape or (0, 0, 0)
        return width * (12 * layers * width + (self.vocabulary or 0))

    @property
    def work(self) -> float:
        """A number that grows as the time of training does."""
        if self.shape is None:
            return self.steps
        layers, _, width = self.shape
        return self.steps * width * (12 * layers * (width + 64) + (self.vocabulary or 0))

    def prepare_choices(self, epochs: float) -> list[Choice]:
        learned = [Choice("tokenizer", f"train:{self.vocabulary}")] if self.vocabulary else []
        return learned + self.mix.prepare_choices(epochs)

    def train_choices(self) -> list[Choice]:
        values = self.shape._asdict() if self.shape else {}
        names = ("steps", "learning_rate", "dropout", "weight_decay")
        values |= {name: getattr(self, name) for name in names}
        values |= {"batch_size": self.batch_size} if self.batch_size else {}
        return [*(Choice(*item) for item in values.items()), *self.mix.train_choices()]


class Change(NamedTuple):
    key: str  # the setting of the recipe that it is about
    label: str
    candidate: Candidate


# A move yields the changes to one setting, the likeliest first. The first that helps is kept.
Move = Callable[[Candidate], Iterator[Change]]


def _mix_of(recipe: Recipe) -> Mix:
    specs, copies, train = recipe.prepare.augment, recipe.prepare.copies or 0, recipe.train
    steps = {spec: parse(spec) for spec in specs}
    others = (spec for spec in specs if not is_rewrite(spec) and not isinstance(steps[spec], Ngram))
    # Rewriting comes first. After an edit, every copy of every trial would be a new request.
    edits = (*rewrites_of(recipe), *others)
    ngram = next((step for step in steps.values() if isinstance(step, Ngram)), Ngram(p=0))
    own = [f"{k}={v}" for k, v in vars(ngram).items() if k != "p" and v != getattr(Ngram, k)]
    weights = [1, copies * (1 - ngram.p), copies * ngram.p]
    original, edited, sampled = parse_shares(train.shares) if train.shares else weights
    edited, sampled = edited * bool(edits), sampled * bool(ngram.p)
    total = original + edited + sampled or 1
    spec = f"ngram:{','.join(own)}".removesuffix(":")
    return Mix(edits, edited / total, sampled / total, spec, train.token_noise)


def _usual_mix(recipe: Recipe) -> Mix:
    noise = recipe.train.token_noise
    if recipe.train.init:  # a pretrained model writes far better than an n-gram model does
        return Mix(usual_edits(), 0.35, token_noise=noise)
    return Mix(usual_edits(), 0.45, 0.35, token_noise=noise or 0.1)


def _steps(now: Candidate) -> Iterator[Change]:
    for steps in (now.steps // 2, now.steps * 2):
        if steps:
            yield Change("steps", f"{steps:,} steps", now._replace(steps=steps))


def _weight_decay(now: Candidate) -> Iterator[Change]:
    for decay in (max(now.weight_decay * 2, 0.1), now.weight_decay / 2):
        yield Change("weight_decay", f"weight decay {decay:g}", now._replace(weight_decay=decay))


def _dropout(now: Candidate) -> Iterator[Change]:
    for rate in (round(now.dropout + 0.1, 2), max(round(now.dropout - 0.1, 2), 0)):
        if rate <= 0.5:
            yield Change("dropout", f"dropout {rate:g}", now._replace(dropout=rate))


def _learning_rate(now: Candidate) -> Iterator[Change]:
    for rate in (now.learning_rate * 2, now.learning_rate / 2):
        yield Change("learning_rate", f"learning rate {rate:g}", now._replace(learning_rate=rate))


def _vocabulary(now: Candidate) -> Iterator[Change]:
    for size in (now.vocabulary * 2, now.vocabulary // 2) if now.vocabulary else ():
        if 300 <= size <= 1 << 16:
            yield Change("tokenizer", f"a vocabulary of {size:,}", now._replace(vocabulary=size))


def _size(now: Candidate) -> Iterator[Change]:
    if now.shape is None:
        return
    for sign in (1, -1):
        heads = now.shape.width // _HEAD_WIDTH
        heads += sign * max(heads // 4, 1)
        shape = Shape(max(now.shape.layers + sign, 1), heads, heads * _HEAD_WIDTH)
        if heads > 0:
            label = f"{counted(shape.layers, 'layer')} of width {shape.width}"
            yield Change("width", label, now._replace(shape=shape))


def _sampled(now: Candidate) -> Iterator[Change]:
    """Double or halve the odds of a sampled row, which means the same in a run of any length."""
    old = now.mix.sampled
    shares = [round(odds_times(old, k), 2) for k in (2, 0.5)] if old else [0.2]
    for share in [*shares, 0] if old < _FEW_SAMPLED else shares:
        if share < 1 and (share or now.mix.edited):
            mix = now.mix.with_sampled(share)
            yield Change("shares", f"{share:.0%} of rows sampled", now._replace(mix=mix))


def _edited_share(now: Candidate) -> Iterator[Change]:
    """Trade edited copies against originals."""
    for difference in (0.2, -0.2) if now.mix.edits else ():
        share = min(max(now.mix.edited + difference, 0), 1 - now.mix.sampled)
        may_vanish = now.mix.sampled and not now.mix.teaches_infilling
        if abs(share - now.mix.edited) > 0.02 and (share or may_vanish):
            mix = now.mix._replace(edited=share)
            yield Change("shares", f"{share:.0%} of rows edited", now._replace(mix=mix))


def _token_noise(now: Candidate) -> Iterator[Change]:
    for difference in (0.05, -0.05):
        if 0 <= (rate := round(now.mix.token_noise + difference, 2)) <= 0.5:
            mix = now.mix._replace(token_noise=rate)
            yield Change("token_noise", f"token noise {rate:g}", now._replace(mix=mix))


def _rates(now: Candidate) -> Iterator[Change]:
    for factor, word in ((2, "doubled"), (0.5, "halved")):
        edits = [_with_rate_times(spec, factor) for spec in now.mix.edits]
        yield from _edited(now, edits, f"the edits' rates {word}")


def _with_rate_times(spec: str, factor: float) -> str:
    step = parse(spec)
    if (rate := getattr(step, "rate", None)) is None:
        return spec
    name, _, arguments = spec.partition(":")
    others = [item for item in arguments.split(",") if item and not re.match(r"\s*rate\s*=", item)]
    return f"{name}:" + ",".join([f"rate={min(rate * factor, 1):g}", *others])


def _no_rewriting(now: Candidate) -> Iterator[Change]:
    """Where nothing else augments, the baseline is this trial."""
    others = [spec for spec in now.mix.edits if not is_rewrite(spec)]
    if others and len(others) < len(now.mix.edits):
        yield from _edited(now, others, "without rewrite")
    elif not others and now.mix.edited and now.mix.sampled:
        mix = now.mix._replace(edits=(), edited=0.0)
        yield Change("augment", "without rewrite", now._replace(mix=mix))


def _fewer_edits(now: Candidate) -> Iterator[Change]:
    for spec in now.mix.edits:
        others = [other for other in now.mix.edits if other != spec]
        # `fim` teaches a skill, and is not there for the score.
        if others and not spec.startswith("fim") and not is_rewrite(spec):
            yield from _edited(now, others, f"without {spec}")


def _more_edits(now: Candidate) -> Iterator[Change]:
    names = {spec.partition(":")[0] for spec in now.mix.edits}
    for spec in _FURTHER_EDITS:
        name = spec.partition(":")[0]
        if name not in names and (now.vocabulary or name != "resegment"):  # it needs a BPE
            yield from _edited(now, [*now.mix.edits, spec], f"with {spec}")


def _edited(now: Candidate, edits: Sequence[str], label: str) -> Iterator[Change]:
    if now.mix.edited:
        yield Change("augment", label, now._replace(mix=now.mix._replace(edits=tuple(edits))))


# There may be time for only a few moves, so the likeliest and the cheapest come first.
PLAIN_MOVES = [_steps, _weight_decay, _learning_rate, _dropout, _vocabulary, _size]
AUGMENTED_MOVES = [
    _no_rewriting,  # It costs the user the most, so it is the first to be judged.
    _sampled,
    _weight_decay,
    _edited_share,
    _token_noise,
    _rates,
    _learning_rate,
    _size,
    _vocabulary,
    _dropout,
    _more_edits,
    _fewer_edits,
]
