"""The default model: one step as a whole process, with a cold and a warm cache; and Muon's cost.

With --release, an earlier release takes the same step. The sides of each comparison take turns,
and a figure is the median of the rounds.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import corpus
from measuring import machine, measure, train_in_turns, verdict

import tokenloom
from tokenloom.trainer.devices.compile_cache import VARIABLE
from tokenloom.trainer.settings import BALANCED_MUON

ROUNDS, STEPS, TURN = 5, 100, 10
WARM_SHARE, MUON_SHARE = 0.5, 0.15


def command(folder: Path, python: str = sys.executable) -> list[str]:
    return [python, "-P", "-m", "tokenloom", "train", str(folder / "dataset"), "--log-every=1"]


def one_step(folder: Path, cache: str, python: str) -> float:
    """Return the seconds of the whole process."""
    os.environ[VARIABLE], out = str(folder / cache), folder / "run"
    seconds = measure([*command(folder, python), "--steps=1", f"--out={out}"]).seconds
    shutil.rmtree(out)
    return seconds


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
                times.append(one_step(folder, cache, sides[side]))
        median = {side: statistics.median(times) for side, times in seconds.items()}
        print("One step:", ", ".join(f"{side} {time:.1f} s" for side, time in median.items()))
        if before := median.get("release"):
            met = verdict(median["warm"] <= WARM_SHARE * before and median["cold"] <= before)
            print(f"Target: {WARM_SHARE:.0%} of the release's when warm, and no more cold: {met}.")

        quick = [*command(folder), f"--steps={STEPS}", "--eval-rows=1", "--sample-tokens=0"]
        runs = {name: [*quick, f"--optimizer={name}"] for name in (BALANCED_MUON, "adamw")}
        rounds = [train_in_turns(runs, TURN) for _ in range(ROUNDS)]
        shares = [one["adamw"].rate / one[BALANCED_MUON].rate - 1 for one in rounds]
        added = statistics.median(shares)
        met = verdict(added <= MUON_SHARE)
        print(f"Muon adds {added:.0%} to AdamW's step. Target {MUON_SHARE:.0%}: {met}.")
        print("  By round:", ", ".join(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
