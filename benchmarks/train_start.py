"""The default model: one step as a whole process, with a cold and a warm cache; and Muon's cost.

With --release, an earlier release takes the same step. The sides of each comparison take turns,
and a figure is the median of the rounds.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import corpus
from measuring import machine, measure, verdict

import tokenloom
from tokenloom.trainer.devices.compile_cache import VARIABLE
from tokenloom.trainer.runs import metrics
from tokenloom.trainer.settings import BALANCED_MUON

ROUNDS, STEPS, UNTIMED_STEPS = 3, 60, 3
WARM_SHARE, MUON_SHARE = 0.5, 0.15


def train(
    folder: Path, cache: str, *options: str, python: str = sys.executable
) -> tuple[float, list[float]]:
    """Return the seconds of the whole process, and each step's tokens per second."""
    os.environ[VARIABLE], out = str(folder / cache), folder / "run"
    words = ["train", str(folder / "dataset"), f"--out={out}", "--log-every=1", *options]
    seconds = measure([python, "-P", "-m", "tokenloom", *words]).seconds
    lines = (out / metrics.FILE).read_text().splitlines()
    shutil.rmtree(out)
    return seconds, [json.loads(line)["tokens_per_second"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", default=corpus.DEFAULT)
    parser.add_argument("--release", metavar="PYTHON", help="of an environment that has 0.1.0")
    given = parser.parse_args()
    texts = corpus.texts_of(corpus.files_of(given.corpus))[:3000]
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenloom.prepare(texts=texts, out=folder / "dataset", tokenizer="train:2048", seq_len=128)
        sides = {"cold": sys.executable, "warm": sys.executable, "release": given.release}
        seconds: dict[str, list[float]] = {side: [] for side, python in sides.items() if python}
        for cache in map(str, range(ROUNDS)):
            for side, times in seconds.items():
                times.append(train(folder, cache, "--steps=1", python=sides[side])[0])
        median = {side: statistics.median(times) for side, times in seconds.items()}
        print("One step:", ", ".join(f"{side} {time:.1f} s" for side, time in median.items()))
        if before := median.get("release"):
            met = verdict(median["warm"] <= WARM_SHARE * before and median["cold"] <= before)
            print(f"Target: {WARM_SHARE:.0%} of the release's when warm, and no more cold: {met}.")

        rates: dict[str, list[float]] = {BALANCED_MUON: [], "adamw": []}
        quick = [f"--steps={STEPS}", "--eval-rows=1", "--sample-tokens=0"]
        for optimizer in [*rates] * ROUNDS:
            _, steps = train(folder, "steps", f"--optimizer={optimizer}", *quick)
            rates[optimizer] += steps[UNTIMED_STEPS:]
        added = statistics.median(rates["adamw"]) / statistics.median(rates[BALANCED_MUON]) - 1
        met = verdict(added <= MUON_SHARE)
        print(f"Muon adds {added:.0%} to AdamW's step. Target {MUON_SHARE:.0%}: {met}.")


if __name__ == "__main__":
    main()
