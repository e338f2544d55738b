"""What --drop-repeated-lines and --language add to `prepare`, as whole processes on two cores."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import corpus
from measuring import machine, measure, verdict

WORKERS, ROUNDS = 2, 3
MOST_SLOWDOWN, LEAST_RATE = 2, 1e6


def seconds_of(text: Path, *options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "tokenloom", "prepare", str(text), f"--out={folder}/out"]
        return measure([*words, f"--workers={WORKERS}", *options]).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    text = parser.parse_args().corpus
    size = sum(len(one.encode()) for one in corpus.texts_of(corpus.files_of(text)))
    print(f"{size / 1e6:.1f} MB of text; {machine()}")
    rounds = [(seconds_of(text), seconds_of(text, "--drop-repeated-lines")) for _ in range(ROUNDS)]
    plain, lines = map(statistics.median, zip(*rounds, strict=True))
    met = verdict(lines <= MOST_SLOWDOWN * plain)
    print(
        f"plain: {plain:.1f} s\n--drop-repeated-lines: {lines:.1f} s, {lines / plain:.2f}×: {met}"
    )
    seconds = seconds_of(text, "--language=en")
    rate = size / (seconds - plain) / WORKERS
    print(
        f"--language: {seconds:.1f} s, {rate / 1e6:.2f} MB/s a core: {verdict(rate >= LEAST_RATE)}"
    )


if __name__ == "__main__":
    main()
