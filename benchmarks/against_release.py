"""This checkout beside an earlier release: the same shards and losses, and no less speed.

Name the Python of an environment that has the release installed. Both sides use only public names,
each in processes of its own, and take turns. A figure is the median of all rounds.
"""

import argparse
import hashlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import corpus
from measuring import machine, measure, verdict

NOISE = 0.05  # a difference this small is within what two runs of the same code show
READER = """
import itertools, statistics, sys, time, tokenloom
data = tokenloom.load_dataset(sys.argv[1], batch_size=32, token_noise=0.05)
batches, seconds = iter(data.repeat()), []
for _ in range(4):
    began = time.perf_counter()
    for _ in itertools.islice(batches, 1000):
        pass
    seconds.append(time.perf_counter() - began)
print(statistics.median(seconds[1:]))
"""


class Round(NamedTuple):
    seconds: float
    result: object = None  # what must be equal on both sides


def prepare(python: str, inputs: list[Path], out: Path, *options: str) -> Round:
    shutil.rmtree(out, ignore_errors=True)
    cost = measure([python, "-P", "-m", "tokenloom", "prepare", *inputs, f"--out={out}", *options])
    shards = sorted(out.glob("*/*.tfrecord"))
    return Round(cost.seconds, [hashlib.sha256(path.read_bytes()).digest() for path in shards])


def read(python: str, dataset: Path) -> Round:
    done = subprocess.run([python, "-P", "-c", READER, dataset], capture_output=True, check=True)
    return Round(float(done.stdout))


def train(python: str, dataset: Path, out: Path) -> Round:
    shutil.rmtree(out, ignore_errors=True)
    options = [f"--out={out}", "--steps=60", "--log-every=1", "--token-noise=0.05", "--dropout=0.1"]
    options += ["--optimizer=muon", "--precision=float32"]  # every release has these
    measure([python, "-P", "-m", "tokenloom", "train", dataset, *options])
    lines = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
    rate = statistics.median(line["tokens_per_second"] for line in lines[5:])
    return Round(1000 / rate, [(line["loss"], line.get("val_loss")) for line in lines])


def compare(title: str, work: Callable[[str], Round], release: str, rounds: int) -> None:
    sides: dict[str, list[Round]] = {release: [], sys.executable: []}
    for number in range(rounds):
        for python in list(sides)[:: -1 if number % 2 else 1]:
            sides[python].append(work(python))
    before, now = (statistics.median(one.seconds for one in side) for side in sides.values())
    first, *others = (one.result for side in sides.values() for one in side)
    same = "" if first is None else "the same" if others.count(first) == len(others) else "DIFFERS"
    met = verdict(now <= before * (1 + NOISE))
    print(f"| {title} | {before:.3g} s | {now:.3g} s | {now / before:.2f}: {met} | {same} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the release's Python, as in ../release/.venv/bin/python")
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    files = corpus.files_of(arguments.corpus)
    print(f"{machine()}\n\n| work | release | this checkout | ratio | result |")
    print("|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        dataset, small, out = (Path(folder, name) for name in ("dataset", "small", "out"))
        prepare(sys.executable, files, dataset)
        prepare(sys.executable, files[:1], small, "--tokenizer=train:4096", "--seq-len=128")
        more = "--dedup=near", "--augment=typo"
        works: dict[str, Callable[[str], Round]] = {
            "`prepare`": lambda python: prepare(python, files, out),
            "with near dedup and a `typo` copy": lambda python: prepare(python, files, out, *more),
            "reading 1,000 batches with noise": lambda python: read(python, dataset),
            "training the default model, per 1,000 tokens": lambda python: train(
                python, small, out
            ),
        }
        for title, work in works.items():
            compare(title, work, arguments.python, arguments.rounds)


if __name__ == "__main__":
    main()
