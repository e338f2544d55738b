"""How much replay reduces forgetting, in real cycles of `tokenloom retrain`.

A model learns Tiny Shakespeare, and then Python's help topics with each share of replay. Every
cycle makes the default two passes over the new text, so one with more replay takes more steps.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from tokenloom.retraining.ledger import Ledger, LedgerEntry

SHARES = (0.0, 0.1, 0.25, 0.5, 0.75)
NEW_BYTES = 150_000
RECIPE = """\
out: out
prepare: {inputs: [inbox], tokenizer: bytes, seq_len: 64, document: paragraph, val_fraction: 0.1}
train: {layers: 2, heads: 2, width: 64, steps: 1500, optimizer: muon,
        sample_tokens: 0, eval_every: 10000}
"""


def cycle(folder: Path, replay: float) -> LedgerEntry:
    words = ["retrain", str(folder / "recipe.yaml"), f"--set=retrain.replay={replay}"]
    ended = subprocess.run([sys.executable, "-m", "tokenloom", *words], capture_output=True)
    if ended.returncode not in (0, 3):
        sys.exit(ended.stderr.decode())
    return Ledger(str(folder / "out")).entries()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    text = parser.parse_args().text
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "inbox").mkdir()
        (folder / "recipe.yaml").write_text(RECIPE)
        shutil.copy(text, folder / "inbox/old.txt")
        cycle(folder, 0)
        shutil.copytree(folder / "out", folder / "first", symlinks=True)
        paragraphs = "\n\n".join(topics.values())[:NEW_BYTES].split("\n\n")
        lines = (json.dumps({"text": paragraph}) + "\n" for paragraph in paragraphs)
        (folder / "inbox/new.jsonl").write_text("".join(lines))

        print("| replay | steps | loss on old text | change | new text, bits per byte | gate |")
        print("|--:|--:|--:|--:|--:|---|")
        for share in SHARES:
            shutil.rmtree(folder / "out")
            shutil.copytree(folder / "first", folder / "out", symlinks=True)
            entry = cycle(folder, share)
            old, new = entry.figures["validation"], entry.figures["new"]
            print(
                f"| {share:g} | {entry.figures['steps']} | {old['loss']:.3f} | "
                f"{old['loss'] / old['baseline'] - 1:+.1%} | {new['bits_per_byte']:.2f} | "
                f"{entry.decision} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
