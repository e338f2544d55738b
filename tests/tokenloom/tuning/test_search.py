"""The search, on trials whose scores and times a formula gives."""

import math
from types import SimpleNamespace

import pytest

from tokenloom import TokenloomError
from tokenloom.recipe.suggest.mix import Mix
from tokenloom.trainer.settings import Shape
from tokenloom.tuning.candidates import AUGMENTED_MOVES, Candidate
from tokenloom.tuning.findings import Findings
from tokenloom.tuning.search import Search
from tokenloom.tuning.trials import Trial

START = Candidate(Mix(("typo",), 0.4, 0.2), 3000, 0.0, 0.25, 0.003, 512, Shape(2, 2, 64))


class Formula:
    """Weight decay is best at 0.5, a doubling of the text gains 5%, and more steps always help."""

    most_steps, training_bytes, seq_len = 10**6, 1000, 32
    plan, batch_size = SimpleNamespace(batch_size=16), 16

    def epochs(self, candidate, text_bytes):
        return candidate.steps / text_bytes

    def __init__(self, augmentation_gains):
        self.gain, self.taken = augmentation_gains, []

    def take(self, candidate, label, seed=0, text="train"):
        self.taken.append(candidate)
        bits = 2 + 0.05 * abs(math.log2(candidate.weight_decay / 0.5)) + 20 / candidate.steps
        bits *= (1 - self.gain * bool(candidate.mix.edited)) * (1 + 0.002 * seed)
        seconds = candidate.work / START.work * 45
        return Trial(candidate, bits / (0.95 if text == "half" else 1), seconds + 3, seconds)


class Repeating(Formula):
    """Sampled text slows learning, and after 5,000 steps of real rows those are memorised."""

    training_bytes = 50

    def bits(self, candidate):
        share, steps = candidate.mix.sampled, candidate.steps * (candidate.batch_size or 16) / 16
        return 2 + 20 / steps**0.5 + 0.1 * share + max(steps * (1 - share) - 5000, 0) / 20_000

    def take(self, candidate, label, seed=0, text="train"):
        seconds = candidate.work / START.work * 200
        bits = self.bits(candidate) + 0.1 * (not candidate.mix.edited)
        return Trial(candidate, bits, seconds + 3, seconds)


def searched(gain, seconds=900, augment=True):
    search = Search(trials := Formula(gain), START, seconds, augment)
    search.run()
    return Findings(search, 2.2, 5000), trials


@pytest.mark.parametrize("seconds", [120, 900, 3600])
def test_the_time_is_used_and_not_overrun(seconds):
    findings, _ = searched(0.05, seconds)
    assert 0.6 * seconds < findings.search.spent <= seconds


def test_both_arms_find_the_best_setting_and_the_gain_is_priced_in_text():
    findings, _ = searched(0.0975)
    assert findings.plain.candidate.weight_decay == findings.chosen.weight_decay == 0.5
    assert findings.winner is findings.augmented and findings.noise == pytest.approx(0.002)
    assert findings.worth == pytest.approx(4, rel=0.15)
    assert findings.chosen.dropout == 0  # a change that gains nothing is not kept


def test_the_baseline_is_picked_if_it_wins():
    findings, _ = searched(-0.03)
    assert findings.chosen.mix == Mix() and findings.worth is None
    assert "5,900 steps, and the best without it 10,000" in " ".join(findings.sentences)
    assert "over the tuned baseline's" in " ".join(searched(-0.03, 3600)[0].sentences)


def repeated(seconds, seq_len=32):
    trials = Repeating(0)
    trials.seq_len = seq_len
    search = Search(trials, START, seconds, augment=True)
    search.run()
    return Findings(search, 2.2, 5000), trials


def test_a_recipe_that_repeats_its_text_is_not_stripped_of_what_only_pays_late():
    findings, _ = repeated(900)
    (stripped,) = [s for s in findings.arms["With augmentation"] if s.label == "0% of rows sampled"]
    assert stripped.gain > findings.noise + 0.001 and not stripped.is_kept
    assert "more --minutes" in " ".join(findings.sentences) and findings.search.spent <= 900


def test_such_a_recipe_is_stretched_with_more_sampled_text():
    findings, trials = repeated(900)
    chosen = findings.chosen
    assert chosen.batch_size == 48
    assert chosen.steps * 3 == 5 * START.steps
    assert chosen.mix.sampled > 2 * START.mix.sampled
    assert chosen.mix.edited == pytest.approx((1 - chosen.mix.sampled) / 2)
    assert trials.bits(chosen) < min(
        trials.bits(START), trials.bits(chosen._replace(mix=START.mix))
    )
    assert "in about 16 min 40 s. No trial tried" in " ".join(findings.sentences)


def test_the_stretch_takes_at_most_twice_the_time_of_the_search():
    chosen = repeated(300)[0].chosen
    assert 550 < chosen.steps / START.steps * 200 <= 600 and chosen.batch_size is None


def test_the_stretch_ends_where_the_model_has_had_tokens_enough():
    chosen = repeated(900, seq_len=128)[0].chosen
    assert 75 < chosen.steps * 16 * 128 / chosen.weights <= 80


def test_a_batch_that_depends_on_the_devices_is_left_open(monkeypatch):
    monkeypatch.setattr(Repeating, "batch_size", None)
    chosen = repeated(900)[0].chosen
    assert (chosen.batch_size, chosen.steps) == (None, 5 * START.steps)


@pytest.mark.parametrize(("loss", "is_augmented"), [(0.03, True), (0.1, False)])
def test_the_baseline_must_win_clearly_in_trials_too_short_to_overfit(loss, is_augmented):
    trials = Formula(-loss)
    trials.training_bytes = 50
    search = Search(trials, START._replace(weight_decay=1.0), 0, augment=True)
    assert bool(Findings(search, 2.2, 5000).chosen.mix.edited) == is_augmented


def test_failed_trials_neither_overrun_the_time_nor_garble_the_findings():
    class Failing(Formula):
        def take(self, candidate, *arguments):
            trial = super().take(candidate, *arguments)
            return trial._replace(bits=math.inf, working_seconds=0) if fails(candidate) else trial

    def fails(candidate):
        return candidate.mix.edited or candidate.learning_rate > 1

    search = Search(Failing(0), START, 300, augment=True)
    search.run()
    assert search.spent <= 300 and "inf" not in " ".join(Findings(search, 2.2, 5000).sentences)
    with pytest.raises(TokenloomError, match="first trial diverged"):
        Search(Failing(0), START._replace(learning_rate=2), 300, augment=True)


def test_no_move_drops_fim_and_a_baseline_that_does_is_named():
    start = START._replace(mix=Mix(("fim", "typo"), 0.2, 0.6))
    changes = [change for move in AUGMENTED_MOVES for change in move(start)]
    assert all(change.candidate.mix.teaches_infilling for change in changes)
    search = Search(Formula(-0.5), start, 0, augment=True)
    assert "lost fim" in " ".join(Findings(search, 2.2, 5000).sentences)


def test_trials_as_long_as_such_a_recipe_are_believed():
    findings, _ = repeated(9000)
    assert findings.search.augmented.doubt == 0
    assert "more --minutes" not in " ".join(findings.sentences)


@pytest.mark.parametrize("mix", [Mix(("typo",), 0.4, 0.6), Mix(("typo",), 0.4), Mix((), 0, 1)])
def test_a_mix_that_is_shrunk_and_stretched_again_is_the_same(mix):
    assert mix.stretched(0.2).stretched(5).train_choices() == mix.train_choices()


def test_a_baseline_that_can_memorise_its_text_does_not_leap_past_its_best_length():
    class Memorising(Repeating):
        def bits(self, candidate):
            return 2 + 0.1 * abs(math.log2(candidate.steps / 1480))

    search = Search(Memorising(0), START, 900, augment=False)
    search.plain.moves = search.plain.moves[1:]  # without the move that changes the steps
    search.run()
    assert search.plain.best.candidate.steps == 1480


def test_no_augment_tries_none():
    findings, trials = searched(0.05, augment=False)
    assert findings.augmented is None and {one.mix for one in trials.taken} == {Mix()}


def test_without_time_there_is_still_one_trial_of_each_arm():
    findings, trials = searched(0.05, seconds=0)
    assert len(trials.taken) == 3 and findings.chosen.steps == START.steps
    assert "no time to measure the noise" in " ".join(findings.sentences)


def test_trials_of_unequal_length_support_no_claim():
    search = Search(Repeating(0), START, 120, augment=True)  # as if the time had run out here
    findings = Findings(search, 2.2, 5000)
    assert findings.augmented.candidate.steps > 2 * findings.plain.candidate.steps
    said = " ".join(findings.sentences)
    assert said.startswith("There was too little time to tune anything")
    assert "do not show whether augmentation helps" in said
    assert "baseline's" not in said and "had to gain" not in said


def test_the_share_of_sampled_text_is_compared_with_the_user_s_recipe():
    assert "sampled where yours had 20%" in " ".join(repeated(900)[0].sentences)
    findings = Findings(Search(Repeating(0), START, 0, augment=True), 2.2, 5000)
    assert findings.chosen.mix != findings.winner.candidate.mix
    assert "sampled" not in " ".join(findings.sentences)
