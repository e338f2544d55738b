"""What mistyped copies of the questions do for a model's answers to mistyped questions.

The facts are the first lines of Python's docstrings. Each is asked in eight ways, of which two are
held out. Two new models train for the same steps, on the other six with and without `typo` copies.
The test's typos come from this script and not from `typo`: one slip in every third word.
"""

import argparse
import importlib
import inspect
import random
import statistics
import string
import tempfile
from pathlib import Path
from typing import Any

from measuring import machine

import tokenloom

MODULES = ("builtins", "os", "shutil", "operator", "statistics", "itertools", "inspect", "random")
WORDINGS = (
    "What does {} do?",
    "Explain {} to me.",
    "Tell me about {}, please.",
    "How would you describe {}?",
    "I forgot what {} is for.",
    "Give a summary of {}.",
    "Why would someone call {}?",
    "Describe the function {}.",
)
FACTS, HELD_OUT, SLIP_RATE = 120, 2, 1 / 3
METHODS = {"as typed": {}, "with `typo` copies": {"augment": "typo:rate=0.1", "copies": 8}}

Pair = dict[str, str]


def facts() -> dict[str, str]:
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name, function in inspect.getmembers(module, inspect.isroutine):
            line = (inspect.getdoc(function) or "").partition("\n")[0]
            if len(name) > 5 and name[0] != "_" and line.endswith(".") and len(line) < 70:
                found[name] = line
    return dict(random.Random(0).sample(sorted(found.items()), FACTS))


def conversations() -> tuple[list[Pair], list[Pair]]:
    """Return those to train on, and those held out."""
    rng, train, test = random.Random(0), list[Pair](), list[Pair]()
    for name, line in facts().items():
        for at, wording in enumerate(rng.sample(WORDINGS, len(WORDINGS))):
            pair = {"prompt": wording.format(name), "completion": line}
            (test if at < HELD_OUT else train).append(pair)
    return train, test


def mistyped(pair: Pair, rng: random.Random) -> Pair:
    def slip(word: str) -> str:
        if len(word) < 3 or rng.random() > SLIP_RATE:
            return word
        at, other = rng.randrange(len(word) - 1), rng.choice(string.ascii_lowercase)
        one, two = word[at], word[at + 1]
        slipped = rng.choice([two, two + one, other + two, one + other + two])
        return word[:at] + slipped + word[at + 2 :]

    while (prompt := " ".join(map(slip, pair["prompt"].split()))) == pair["prompt"]:
        pass
    return pair | {"prompt": prompt}


def scores(run: Path, pairs: list[Pair]) -> tuple[float, float]:
    """Return the share of exactly right replies, and the replies' loss."""
    model = tokenloom.GPT2.from_pretrained(run)
    right = statistics.fmean(
        model.generate(pair["prompt"], chat=True, temperature=0, max_new_tokens=40)
        == pair["completion"]
        for pair in pairs
    )
    return right, tokenloom.evaluate(run, pairs, chat=True)["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    (train, test), rng = conversations(), random.Random(0)
    questions = {"clean": test, "mistyped": [mistyped(pair, rng) for pair in test]}
    rows = {"chat": True, "tokenizer": "train:512", "seq_len": 64, "val_fraction": 0}
    model: dict[str, Any] = {
        "layers": 2,
        "heads": 4,
        "width": 64,
        "batch_size": 16,
        "optimizer": "muon",
        "sample_tokens": 0,
    }
    results: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for seed in range(given.seeds):
        for method, options in METHODS.items():
            with tempfile.TemporaryDirectory() as folder:
                dataset, run = Path(folder, "dataset"), Path(folder, "run")
                tokenloom.prepare(train, dataset, seed=seed, **rows, **options)
                tokenloom.train(dataset, run, seed=seed, steps=given.steps, **model)
                for kind, pairs in questions.items():
                    results.setdefault((method, kind), []).append(scores(run, pairs))
    print(f"{machine()}; {len(train)} conversations, {len(test)} held out")
    print("| training | questions | right | of each seed | loss of the replies |")
    print("|---|---|--:|--:|--:|")
    for (method, kind), runs in results.items():
        right, loss = map(statistics.fmean, zip(*runs, strict=True))
        each = ", ".join(f"{share:.0%}" for share, _ in runs)
        print(f"| {method} | {kind} | {right:.0%} | {each} | {loss:.3f} |")


if __name__ == "__main__":
    main()
