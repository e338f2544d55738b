"""Tokens per second of `generate` with gpt2, beside transformers' PyTorch GPT-2.

Both continue the same 16 tokens greedily by 64, in float32 and with their key-value caches, each in
a process of its own. A figure is the median call after a first one, reading the prompt included.
The sides take turns, and must write the same tokens.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from measuring import machine, record, verdict

import tokenloom
from tokenloom.pipeline.text.pretrained import load_tokenizer
from tokenloom.trainer.devices.startup import import_tensorflow

PROMPT = (
    "The loom stood in the middle of the room, and every morning the weaver would sit down at it"
)
PROMPT_TOKENS, NEW_TOKENS, CALLS, ROUNDS = 16, 64, 3, 2

Generate = Callable[[list[int]], list[int]]


def ours() -> Generate:
    import_tensorflow()
    model = tokenloom.GPT2.from_pretrained("gpt2")
    return lambda ids: [*map(int, model.generate(ids, max_new_tokens=NEW_TOKENS, temperature=0))]


def theirs() -> Generate:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.GPT2LMHeadModel.from_pretrained("gpt2")

    def generate(ids: list[int]) -> list[int]:
        with torch.inference_mode():
            whole = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)
        return list(whole[0].tolist())

    return generate


def timed(load: Callable[[], Generate], prompt: list[int]) -> tuple[list[int], list[float]]:
    generate, rates = load(), []
    ids = generate(prompt)
    for _ in range(CALLS):
        began = time.perf_counter()
        rates.append((len(generate(prompt)) - len(prompt)) / (time.perf_counter() - began))
    return ids, rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path, metavar="FILE", help="append the ratio to it")
    bars = parser.parse_args().record
    prompt = list(load_tokenizer("gpt2").encode(PROMPT))[:PROMPT_TOKENS]
    rates: dict[Callable[[], Generate], list[float]] = {ours: [], theirs: []}
    written = set()
    for side in [*rates] * ROUNDS:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            ids, more = process.submit(timed, side, prompt).result()
        rates[side] += more
        written.add(tuple(ids))
    if len(written) > 1:
        sys.exit("the two sides wrote different tokens.")
    mine, peer = map(statistics.median, rates.values())
    print(f"{machine()}\n\ngenerate: {mine:.1f} tokens/s. transformers: {peer:.1f} tokens/s.")
    print(f"tokenloom is {mine / peer:.2f}× as fast. Target 1×: {verdict(mine >= peer)}.")
    record(bars, "generate with gpt2", "PyTorch", mine / peer)


if __name__ == "__main__":
    main()
