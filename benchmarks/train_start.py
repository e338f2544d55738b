"""The default model: one step as a whole process, with a cold and a warm cache; and Muon's cost.

The two sides of each comparison take turns, and a figure is the median of the rounds.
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

ROUNDS, STEPS, UNTIMED_STEPS = 3, 40, 3
WARM_SHARE, MUON_SHARE = 0.5, 0.15


def train(folder: Path, cache: str, *options: str) -> tuple[float, list[float]]:
    """Return the seconds of the whole process, and each step's tokens per second."""
    os.environ[VARIABLE], out = str(folder / cache), folder / "run"
    words = ["train", str(folder / "dataset"), f"--out={out}", "--log-every=1", *options]
    seconds = measure([sys.executable, "-m", "tokenloom", *words]).seconds
    lines = (out / metrics.FILE).read_text().splitlines()
    shutil.rmtree(out)
    return seconds, [json.loads(line)["tokens_per_second"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", default=corpus.DEFAULT)
    texts = corpus.texts_of(corpus.files_of(parser.parse_args().corpus))[:3000]
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokenloom.prepare(texts=texts, out=folder / "dataset", tokenizer="train:2048", seq_len=128)
        pairs = [[train(folder, str(n), "--steps=1")[0] for _ in range(2)] for n in range(ROUNDS)]
        cold, warm = map(statistics.median, zip(*pairs, strict=True))
        met = verdict(warm <= WARM_SHARE * cold)
        print(f"One step: {cold:.1f} s cold, {warm:.1f} s warm. Target {WARM_SHARE:.0%}: {met}.")

        rates: dict[str, list[float]] = {"muon": [], "adamw": []}
        quick = [f"--steps={STEPS}", "--eval-rows=1", "--sample-tokens=0"]
        for optimizer in [*rates] * ROUNDS:
            _, steps = train(folder, "steps", f"--optimizer={optimizer}", *quick)
            rates[optimizer] += steps[UNTIMED_STEPS:]
        added = statistics.median(rates["adamw"]) / statistics.median(rates["muon"]) - 1
        met = verdict(added <= MUON_SHARE)
        print(f"Muon adds {added:.0%} to AdamW's step. Target {MUON_SHARE:.0%}: {met}.")


if __name__ == "__main__":
    main()
