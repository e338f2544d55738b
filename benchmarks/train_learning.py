"""Learning per step, on nanoGPT's CPU recipe, with each optimizer at its default rate.

4 layers, 4 heads, width 128, context 64, batch 12 and 2,000 steps, on the characters of Tiny
Shakespeare with the last tenth held out. nanoGPT reports a validation loss of 1.88 for it.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import machine, measure, verdict

import tokenloom
from tokenloom.trainer.runs import metrics
from tokenloom.trainer.settings import BALANCED_MUON

NANOGPT, TARGET = 1.88, 1.56
RECIPE = ["--model=tiny", "--batch-size=12", "--steps=2000"]
WATCHING = ["--eval-every=100", "--eval-rows=0", "--sample-tokens=0"]


def make_dataset(text: bytes, folder: Path) -> Path:
    """The text is ASCII, so its bytes are its characters."""
    cut = int(0.9 * len(text))
    (folder / "train.txt").write_bytes(text[:cut])
    (folder / "val.txt").write_bytes(text[cut:])
    options = {"tokenizer": "bytes", "seq_len": 64, "document": "file", "val": folder / "val.txt"}
    tokenloom.prepare(folder / "train.txt", folder / "dataset", **options)
    return folder / "dataset"


def first_reached(lines: list[dict[str, float]], loss: float) -> str:
    """The step and the seconds, between the two evaluations on either side."""
    after = next((n for n, line in enumerate(lines) if line["val_loss"] <= loss), None)
    if after is None:
        return "never | never"
    pair = lines[after], lines[max(after - 1, 0)]
    step, seconds = (
        np.interp(loss, [line["val_loss"] for line in pair], [line[key] for line in pair])
        for key in ("step", "seconds")
    )
    return f"{step:,.0f} | {seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    text, losses = parser.parse_args().text.read_bytes(), {}
    with tempfile.TemporaryDirectory() as name:
        train = [sys.executable, "-m", "tokenloom", "train", str(make_dataset(text, Path(name)))]
        print(f"{machine()}; times are of training steps, without compiling or evaluating\n")
        print(f"| optimizer | last loss | steps to {NANOGPT} | time to {NANOGPT} | all steps |")
        print("|---|--:|--:|--:|--:|")
        for label in (BALANCED_MUON, "muon", "adamw"):
            out = Path(name) / label
            measure([*train, f"--out={out}", *RECIPE, *WATCHING, f"--optimizer={label}"])
            lines = [line for line in metrics.read(out) if "val_loss" in line]
            losses[label], seconds = lines[-1]["val_loss"], lines[-1]["seconds"]
            reached = first_reached(lines, NANOGPT)
            print(f"| {label} | {losses[label]:.3f} | {reached} | {seconds:.0f} s |", flush=True)
    met = losses[BALANCED_MUON] <= TARGET
    print(f"\nTarget {TARGET} with the defaults: {verdict(met)}.")


if __name__ == "__main__":
    main()
