"""From the best trial on scarce text to a far longer run, which sampled text makes worth its time.

docs/scarce-data.md has the measurements behind these rules.

A winner without augmentation is not lengthened past four passes over the text. One that has sampled
text and repeats the real text is stretched to five times the tokens of the old recipe or the best
trial, but to no more than twice `--minutes` or 80 tokens for each weight. There, a failure of more
steps counts only if the best trial was as long as the old recipe. Any other winner gets twice the
steps, if a longer trial gained and the text is not repeated. Stretching changes two more things:

- The odds of a sampled row grow as the 0.75th power of the length, so that the real text is not
  learned by heart. Trials that are shorter than the recipe get less sampled text by the same rule.
- From 10,000 steps, a batch that the recipe names grows to at most 2,048 tokens in place of further
  steps.
"""

from tokenloom.tuning.candidates import Candidate
from tokenloom.tuning.search import Search, rounded
from tokenloom.tuning.trials import Trial

_MOST_STEPS = 5  # times those of the old recipe, or of the trial if that was longer
_MOST_TIME = 2  # times that of the search
_MOST_TOKENS = 80  # for each weight: further ones gained nothing
_ENOUGH_STEPS = 5000  # past a multiple of this, a larger batch does the same work sooner
_MOST_STEP_TOKENS = 2048


def stretch(best: Trial, search: Search) -> Candidate:
    candidate, trials = best.candidate, search.trials
    step_tokens = trials.plan.batch_size * trials.seq_len
    least = max(candidate.steps, search.start.steps)
    speed = candidate.steps / max(best.working_seconds, 1e-6)
    steps = min(_MOST_STEPS * least, _MOST_TIME * search.seconds * speed)
    if candidate.shape:
        steps = min(steps, _MOST_TOKENS * candidate.weights / step_tokens)
    candidate = candidate.stretched(max(rounded(steps), least))

    # A batch that the recipe leaves open depends on the devices, and stays open.
    times = min(candidate.steps // _ENOUGH_STEPS, _MOST_STEP_TOKENS // step_tokens)
    if trials.batch_size and times > 1:
        return candidate._replace(
            steps=candidate.steps // times, batch_size=trials.batch_size * times
        )
    return candidate
