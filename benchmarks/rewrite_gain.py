"""What `--augment rewrite` does to held-out loss, beside the same recipes without it.

The corpus is a folder with train.jsonl and test.jsonl, which gives the scores. The recipes are
examples/scarce.yaml for fewer steps, with and without its augmenters. All runs share one dataset
folder under --work, so each document is rewritten once.

SmolLM2-135M-Instruct takes 4.5 minutes of one core for 14 passages. Half of its answers are cut off
at 512 tokens, and it often comments on a text instead of paraphrasing it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from measuring import machine, measure

from tokenloom.recipe.load import load_recipe

TOKENLOOM = [sys.executable, "-m", "tokenloom"]
RECIPE = Path(__file__).parents[1] / "examples/scarce.yaml"


def methods(rewrite: str) -> dict[str, dict[str, object]]:
    """Return the changes to the recipe. Without its augmenters, it needs other regularisation."""
    plain = {"train.shares": "null", "train.dropout": 0.1, "train.weight_decay": 1.0}
    plain |= {"prepare.copies": 1, "prepare.augment": "null"}
    mixed = [f"{rewrite},p=0.25", *load_recipe(RECIPE).prepare.augment]
    return {
        "the originals": plain,
        "the originals and a rewrite of each": plain | {"prepare.augment": [rewrite]},
        "edited and sampled copies": {"prepare.copies": 60},
        "the same, a quarter rewritten first": {"prepare.copies": 60, "prepare.augment": mixed},
    }


def printed_by(*words: object) -> dict[str, object]:
    command = [*TOKENLOOM, *map(str, words), "--json"]
    return dict(json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--url", required=True, help="of a running server")
    parser.add_argument("--model", required=True)
    parser.add_argument("--documents", type=int, default=16, help="the first, of train.jsonl")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--work", type=Path, default=Path("out/rewrite-gain"))
    given = parser.parse_args()
    print(machine())
    rewrite = f"rewrite:url={given.url},model={given.model},versions=1,max_tokens=512"
    rewrite += ",concurrency=16,timeout=3600"  # a server on a CPU is slow, and gains by batches
    lines = (given.corpus / "train.jsonl").read_bytes().splitlines(keepends=True)
    given.work.mkdir(parents=True, exist_ok=True)
    (text := given.work / "text.jsonl").write_bytes(b"".join(lines[: given.documents]))
    shared = {"out": given.work, "prepare.inputs": text}
    for seed in range(given.seeds):
        for name, changes in methods(rewrite).items():
            values = shared | changes | {"train.steps": given.steps, "train.seed": seed}
            words = [f"--set={key}={value}" for key, value in values.items()]
            seconds = measure([*TOKENLOOM, "run", RECIPE, "--overwrite", *words]).seconds
            score = printed_by("eval", given.work / "model", given.corpus / "test.jsonl")
            copies = printed_by("inspect", given.work / "dataset")["copies"]
            print(
                f"{name}, seed {seed}: {score['bits_per_byte']:.4f} bits per byte, in "
                f"{seconds:.0f} s; copies {copies}",
                flush=True,
            )


if __name__ == "__main__":
    main()
