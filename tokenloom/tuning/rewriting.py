"""How trials use `--augment rewrite` without paying a language model again for each of them.

Where `rewrite` is the only augmenter, the baseline is the trial without it. The training text is
rewritten once, before the trials and outside `--minutes`. For that, `rewrite` moves to the front of
the augmenters, and unless it has `versions` it gets `copies` × `p` of them, rounded up. Answers
that the recipe's dataset has are reused. If the new recipe keeps `rewrite`, its dataset's folder
gets all of the answers, and otherwise they are deleted with the trials.
"""

import math
from collections.abc import Sequence

from tokenloom.pipeline.augment.rewrite import Rewrite
from tokenloom.pipeline.augment.specs import parse
from tokenloom.recipe.load import Recipe


def is_rewrite(spec: str) -> bool:
    return spec.partition(":")[0] == Rewrite.name


def rewrites_of(recipe: Recipe) -> dict[str, Rewrite]:
    """Return the recipe's rewriting steps by their specs, each with a number of `versions`.

    Trials make up to a thousand copies, which then share as many answers as the recipe pays for.
    """
    copies, steps = recipe.prepare.copies or 0, {}
    for spec in filter(is_rewrite, recipe.prepare.augment if copies else ()):
        if (step := _parsed(spec)).versions is None:
            spec = f"{spec.rstrip(',')},versions={max(math.ceil(copies * step.p), 1)}"
        steps[spec] = _parsed(spec)
    return steps


def for_every_copy(specs: Sequence[str]) -> list[str]:
    """Drop `p` from each spec, so that the first copies ask for all that any trial will."""
    split = (spec.partition(":")[2].split(",") for spec in specs)
    kept = ([a for a in arguments if a.partition("=")[0].strip() != "p"] for arguments in split)
    return [f"{Rewrite.name}:{','.join(arguments)}" for arguments in kept]


def _parsed(spec: str) -> Rewrite:
    step = parse(spec)
    assert isinstance(step, Rewrite)
    return step
