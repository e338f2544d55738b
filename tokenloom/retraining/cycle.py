"""One cycle of retraining: prepare, train, judge, record.

If a cycle is killed at any point, the next one finishes it.
"""

import contextlib
import math
import shlex
from dataclasses import asdict, dataclass, replace

import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import Busy, Detached, Diverged, TokenloomError, check_format
from tokenloom.base.progress import say, warn
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.dataset.commits import ranges, spelled
from tokenloom.pipeline.inputs.listing import NothingYet
from tokenloom.pipeline.inputs.tasks import texts
from tokenloom.pipeline.mismatch import OtherSettings
from tokenloom.pipeline.prepare import prepare
from tokenloom.recipe.load import Recipe
from tokenloom.retraining import gate, lineage
from tokenloom.retraining.ledger import PROMOTED, REFUSED, LedgerEntry, numbers
from tokenloom.retraining.registry import ModelRegistry
from tokenloom.trainer.runs.export import export, export_with_context
from tokenloom.trainer.runs.plan import batch_size
from tokenloom.trainer.runs.run import MixturePart
from tokenloom.trainer.settings import TrainSettings
from tokenloom.trainer.train import train

_PASSES = 2  # how often a cycle goes over the new rows
# A model that sees an old row more often than this learns it by heart, and is refused.
_MOST_REPLAYS = 4
_LATER_SETTINGS = ("shares", "architecture")
_PENDING, _CANDIDATE, _LENGTHENED = "cycle.json", "candidate", "lengthened"


@dataclass(frozen=True)
class _Pending:
    """A cycle that has begun to train. It keeps to these commits, whatever arrives meanwhile."""

    number: int  # of the entry that it will make
    version: int  # of the dataset
    digest: str  # of all else that decides its result
    format: int = 1


def run_cycle(recipe: Recipe) -> LedgerEntry | str:
    """Return the decision, or a sentence that says why there was nothing to decide."""
    registry = ModelRegistry(recipe.out)
    with registry.locked():
        outcome = _Cycle(recipe, registry).run()
        registry.ledger.storage.delete(_PENDING)
        registry.remove(_CANDIDATE)
        registry.remove(_LENGTHENED)
        registry.sweep(recipe.retrain.keep_models)
    return outcome


class _Cycle:
    def __init__(self, recipe: Recipe, registry: ModelRegistry) -> None:
        self._recipe, self._registry, self._storage = recipe, registry, registry.ledger.storage
        self._state, self._number = registry.ledger.state, registry.ledger.length + 1
        # Read now, so that a faulty file is found before training and not after.
        named = recipe.retrain.reference
        self._reference = list(texts(named, recipe.prepare)) if named else []
        if named and not self._reference:
            raise TokenloomError(f"the reference, {named[0]}, holds no text.")

    def run(self) -> LedgerEntry | str:
        recipe, state = self._recipe, self._state
        dataset = self._interrupted()
        if resumes := dataset is not None:
            say(f"Going on with cycle {self._number}, which was interrupted.")
        elif recipe.inputs:
            if recipe.prepare.overwrite:
                raise TokenloomError("prepare.overwrite would discard the dataset in every cycle.")
            try:
                prepare(recipe.inputs, recipe.dataset, recipe.prepare)
            except Detached as outcome:
                return str(outcome)
            except Busy as busy:
                raise Busy(
                    busy.problem,
                    advice=f"{busy.advice}\nIf that is `tokenloom stream`, leave prepare.inputs "
                    "out of the recipe, or add --set prepare.inputs=null.".lstrip(),
                ) from None
            except NothingYet as nothing:  # an inbox may be empty
                say(nothing.problem)
            except OtherSettings as error:
                raise error.mismatch.error(in_recipe=True, has_overwrite=False) from None
            except TokenloomError as error:
                if error.option != "overwrite":  # a flag that `retrain` lacks
                    raise
                advice = "Undo that change to go on, or give the recipe another out."
                raise TokenloomError(error.problem, advice=advice) from None
        if dataset is None:
            if not state.version and not is_dataset(recipe.dataset):
                return f"{recipe.dataset} has no commit yet."
            dataset = Dataset.open(recipe.dataset)
        lineage.check_dataset(self._registry.ledger, dataset)
        self._check_current(dataset)

        held = numbers(lineage.with_merged(state.held, dataset))
        untried = numbers(dataset.ranges) - numbers(state.accepted) - held
        new, old = (
            dataset.only(ranges(part)) for part in (untried, numbers(state.accepted) - held)
        )
        if wait := self._reason_to_wait(new, old):
            note = f" Commits {spelled(state.held)} are held: see `tokenloom models`."
            return wait + note * bool(state.held)
        if not resumes:
            self._registry.remove(_CANDIDATE)
            self._storage.write(_PENDING, orjson.dumps(self._pending(dataset)))
        say(f"Cycle {self._number} trains on commits {spelled(new.ranges)} of {dataset.path}.")
        return self._decide(dataset, new, self._train_and_judge(new, old))

    def _check_current(self, dataset: Dataset) -> None:
        """Look at what `remove` and `rebuild` have meant for the model to go on from."""
        registry, current = self._registry, self._state.current
        if current is None or not dataset.revisions:
            return
        command = shlex.join(["tokenloom", "models", self._recipe.out, "--forget"])
        if not lineage.shares_tokens(registry.path(current), dataset):
            raise TokenloomError(
                f"{dataset.path} was rebuilt with another tokenizer than model {current}'s.",
                advice=f"Have retraining begin again with: {command}",
            )
        if lineage.removals_learned(registry.ledger.entries(), dataset)[current]:
            warn(f"model {current} has learned text that was removed. To drop it: {command}")

    def _current_for(self, dataset: Dataset) -> tuple[str | None, dict[str, str]]:
        """Return the current model and the best ones, as far as they can read these rows."""
        state, registry, seq_len = self._state, self._registry, dataset.manifest.seq_len
        current = None if state.current is None else registry.path(state.current)
        if current and dataset.revisions and lineage.context_of(current) < seq_len:
            export_with_context(current, longer := self._storage.path(_LENGTHENED), seq_len)
            return longer, {}
        return current, {
            text: registry.path(n) for text, n in state.best.items() if registry.has(n)
        }

    def _pending(self, dataset: Dataset) -> _Pending:
        retrain = self._recipe.retrain
        # An unset setting that release 0.1.0 lacked must not change the digest.
        values = self._recipe.train.result_values()
        given = {k: v for k, v in values.items() if v is not None or k not in _LATER_SETTINGS}
        parts = [given, retrain.replay, retrain.steps, retrain.learning_rate, dataset.fingerprint]
        return _Pending(self._number, dataset.version, xxh3_64_hexdigest(orjson.dumps(parts)))

    def _interrupted(self) -> Dataset | None:
        """Return the dataset as an interrupted cycle saw it, unless the recipe has changed."""
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            fields = orjson.loads(self._storage.read(_PENDING))
            check_format(self._storage.path(_PENDING), fields["format"], _Pending.format)
            if is_dataset(self._recipe.dataset):
                dataset = Dataset.open(self._recipe.dataset).only([[1, fields["version"]]])
                is_same = asdict(self._pending(dataset)) == fields
                return dataset if is_same and not dataset.revised_since(dataset.version) else None
        return None

    def _reason_to_wait(self, new: Dataset, old: Dataset) -> str | None:
        retrain, totals = self._recipe.retrain, new.totals("train")
        # The user has asked for released text to be tried, however little it is.
        least = 1 if self._state.released else retrain.min_tokens
        if totals["tokens"] < least:
            return f"Too little new text: {totals['tokens']:,} of {least:,} tokens (min_tokens)."
        rows = sum(p.dataset.totals("train")["rows"] for p in parts_of(self._recipe, new, old))
        if rows < (needed := batch_size(self._recipe.train, new.manifest.seq_len)):
            return f"Too little new text: {rows:,} of the {needed:,} rows of one batch."
        if self._validation(new, old) or self._reference:
            return None
        count = (old if old.ranges else new).totals("val")["tokens"]
        cause = f"{count:,} of {retrain.min_val_tokens:,} tokens (min_val_tokens)"
        if old.ranges:  # accepted text grows only by a promotion, so waiting would be for ever
            raise TokenloomError(
                f"the accepted commits hold too little validation text: {cause}.",
                advice="Lower retrain.min_val_tokens, or name a retrain.reference.",
                option="min_val_tokens",
            )
        return f"Too little validation text to judge a model: {cause}, and no reference."

    def _validation(self, new: Dataset, old: Dataset) -> Dataset | None:
        """Choose the text to judge by. Before the first promotion, only new text exists."""
        judged = old if old.ranges else new
        enough = judged.totals("val")["tokens"] >= self._recipe.retrain.min_val_tokens
        return judged if enough else None

    def _train_and_judge(self, new: Dataset, old: Dataset) -> gate.Verdict:
        recipe, state = self._recipe, self._state
        current, best = self._current_for(new)
        settings = settings_of(recipe, new, old, current, self._number)
        run = self._storage.path(_CANDIDATE)
        try:
            result = train(parts_of(recipe, new, old), run, settings)
        except Diverged as error:
            return gate.Verdict(reasons=[error.cause.removesuffix(".")])
        unchecked = new.only(ranges(numbers(new.ranges) - numbers(state.released)))
        verdict = gate.judge(
            run,
            current or settings.init,
            best,
            self._validation(new, old),
            unchecked if current else None,
            self._reference,
            recipe.retrain,
            new.manifest.vocab_size,
            recipe.prepare.chat,
        )
        verdict.figures |= {"steps": result.step, "training_loss": result.loss}
        return verdict

    def _decide(self, dataset: Dataset, new: Dataset, verdict: gate.Verdict) -> LedgerEntry:
        before, registry, number = self._state, self._registry, self._number
        state = replace(
            before, released=[], version=dataset.version, fingerprint=dataset.fingerprint
        )
        figures = verdict.figures | {
            "from_model": before.current,
            "new_tokens": new.totals("train")["tokens"],
        }
        if verdict.reasons:
            state = replace(state, held=ranges(numbers(before.held, new.ranges)))
            details = {"figures": figures, "reasons": verdict.reasons}
            return registry.record(REFUSED, new.ranges, state, **details)
        export(self._storage.path(_CANDIDATE), registry.path(number))
        known = {registry.path(n): n for n in (before.current, *before.best.values()) if n}
        state = replace(
            state,
            current=number,
            best={text: known.get(model, number) for text, model in verdict.best.items()},
            accepted=ranges(numbers(before.accepted, new.ranges)),
        )
        return registry.record(PROMOTED, new.ranges, state, figures=figures)


def parts_of(recipe: Recipe, new: Dataset, old: Dataset) -> list[MixturePart]:
    replay = _replay(recipe, new, old)
    return (
        [MixturePart(new, 1 - replay), MixturePart(old, replay)] if replay else [MixturePart(new)]
    )


def settings_of(
    recipe: Recipe, new: Dataset, old: Dataset, current: str | None, number: int
) -> TrainSettings:
    """The first cycle is the recipe's `train` section. Later ones go on from the current model."""
    # The gate judges a cycle's last step, and must not judge by text that has chosen that step.
    first = replace(recipe.train, overwrite=False, follow=False, keep_checkpoints=2, patience=None)
    if current is None:
        return first
    rows = batch_size(first, new.manifest.seq_len)
    new_rows_per_step = rows * (1 - _replay(recipe, new, old))
    steps = math.ceil(_PASSES * new.totals("train")["rows"] / new_rows_per_step)
    rate = recipe.retrain.learning_rate
    return replace(
        first,
        init=current,
        model=None,
        architecture=None,
        layers=None,
        heads=None,
        width=None,
        steps=recipe.retrain.steps or steps,
        # Steps that were counted for this batch must not get a larger one on more replicas.
        batch_size=first.batch_size if recipe.retrain.steps else rows,
        warmup_steps=None,
        # A rate for training from scratch is far too high to go on with.
        learning_rate=first.learning_rate if rate is None and first.init else rate,
        seed=(first.seed + number) % 2**31,  # or every cycle would replay the same old rows
    )


def _replay(recipe: Recipe, new: Dataset, old: Dataset) -> float:
    """Return the share of old rows: the recipe's, or less if the old text is scarce."""
    most = _MOST_REPLAYS * old.totals("train")["rows"]
    drawn = most + _PASSES * new.totals("train")["rows"]
    return float(min(recipe.retrain.replay, most / drawn))
