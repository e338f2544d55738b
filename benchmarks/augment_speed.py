"""Time typo and word_swap beside nlpaug, one core each, and `prepare` with and without a copy."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path

import corpus
import numpy as np
from measuring import machine, measure

from tokenloom.pipeline.augment.base import Editor
from tokenloom.pipeline.augment.specs import parse


def broken_pairs(texts: list[str], copies: list[str]) -> float:
    """The share of neighbouring words that are so no longer: it shows that both edit as much."""
    old, new = (Counter(pairwise(re.findall(r"\w+", " ".join(t)))) for t in (texts, copies))
    return (old - new).total() / old.total()


def compare(texts: list[str], peers_python: Path) -> None:
    script = Path(__file__).parent / "peers" / "nlpaug_speed.py"
    theirs = subprocess.check_output([peers_python, script], input=json.dumps(texts).encode())
    megabytes, rng = len("".join(texts).encode()) / 1e6, np.random.default_rng(0)
    for name, (their_seconds, their_copies) in json.loads(theirs).items():
        step = parse(name)
        assert isinstance(step, Editor)
        copies = [step(text, rng) for text in texts]  # not timed: it builds the tables
        began = time.process_time()
        for text in texts * 10:
            step(text, rng)
        seconds = (time.process_time() - began) / 10
        print(
            f"{name}: {megabytes / seconds:.1f} MB/s, nlpaug {megabytes / their_seconds:.2f}: "
            f"{their_seconds / seconds:.0f}× (target 20×). Word pairs broken: "
            f"{broken_pairs(texts, copies):.1%}, nlpaug {broken_pairs(texts, their_copies):.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument("--peers", type=Path, default=corpus.ROOT / ".venv-peers")
    arguments = parser.parse_args()
    if not (peers_python := arguments.peers / "bin" / "python").exists():
        parser.error(f"{peers_python} does not exist. `make bench` installs it.")
    print(machine())
    with corpus.files_of(arguments.corpus)[0].open("rb") as file:
        compare([json.loads(line)["text"] for line in islice(file, 300)], peers_python)
    with tempfile.TemporaryDirectory() as folder:
        prepare = [sys.executable, "-m", "tokenloom", "prepare", arguments.corpus, "--out"]
        plain = measure([*prepare, f"{folder}/plain"]).seconds
        typo = measure([*prepare, f"{folder}/typo", "--augment", "typo"]).seconds
    print(f"prepare: {plain:.1f} s, with typo {typo:.1f} s: {typo / plain:.1f}× (at most 3×)")


if __name__ == "__main__":
    main()
