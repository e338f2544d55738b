"""Tokens per second of the trainer's reader alone: rows of 1,024, in batches of 32.

It reads, shuffles, parses and adds token noise as for a run. Padding is not counted. A figure is
the median of five rounds, after a first one.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import corpus
from measuring import machine, verdict

import tokenloom
from tokenloom.pipeline.dataset import Dataset
from tokenloom.trainer.devices.startup import import_tensorflow, retain_freed_memory

ROW, BATCH, STEPS, TARGET = 1024, 32, 1000, 40e6


def rate(dataset: Dataset, token_noise: float) -> float:
    retain_freed_memory()  # as `train` does
    import_tensorflow()
    from tokenloom.trainer.data.reader import training_batches

    batches = iter(training_batches(dataset, BATCH, seed=0, token_noise=token_noise))
    seconds = []
    for _ in range(6):
        began = time.perf_counter()
        for _ in itertools.islice(batches, STEPS):
            pass
        seconds.append(time.perf_counter() - began)
    return STEPS * BATCH * ROW * dataset.totals("train")["fill"] / statistics.median(seconds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    files = corpus.files_of(parser.parse_args().corpus)
    with tempfile.TemporaryDirectory() as folder:
        tokenloom.prepare(files, folder, seq_len=ROW)
        noisy = rate(Dataset.open(folder), 0.05)
    print(f"{machine()}\n\nThe reader, with token noise: {noisy / 1e6:.1f} M tokens/s.", end=" ")
    print(f"Target {TARGET / 1e6:.0f} M: {verdict(noisy >= TARGET)}.")


if __name__ == "__main__":
    main()
