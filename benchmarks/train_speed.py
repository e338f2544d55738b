"""Tokens per second of `tokenloom train` beside transformers' PyTorch models.

Both train the same model without dropout, with AdamW and clipping, on every core and each in a
process of its own. tokenloom runs its real loop and reader, with token noise, on packed rows with
attention kept inside documents, and does not count padding. PyTorch gets full rows from memory, its
fused AdamW and its fused attention, and for the small model also torch.compile.

The sides take turns every few steps, so together they need 13 GB. A figure is the median step of
all rounds. Memory is the peak of the whole process: for tokenloom that includes a sample and a
checkpoint. bfloat16 is measured where the processor has it.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers
from measuring import Training, has_bfloat16, machine, record, train_in_turns, verdict

import tokenloom
from tokenloom.trainer.model.config import sizes_of
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.settings import PRESETS

PEER = Path(__file__).parent / "peers" / "transformers_train.py"
MOST_INPUT_WAIT = 0.01
OURS, PLAIN, COMPILED = "tokenloom", "PyTorch", "PyTorch, compiled"
COMPILED_TARGET = 1.2
# tokenloom's own install has no PyTorch. Here transformers would import it to read a config.json.
WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = None; import tokenloom.cli.main as m; m.launch()"
)


class Model(NamedTuple):
    name: str  # for --only: a preset, unless there is an `init`
    vocabulary: int
    batch: int
    steps: int  # of a process
    rounds: int  # processes per side and precision
    float32_target: float
    best_target: float = 1.3
    turn: int = 3  # steps before the other side's
    init: str | None = None
    context: int = 256
    most_bytes: float | None = None  # without it, a pretrained model's limit is PyTorch's memory
    options: tuple[str, ...] = ()  # of tokenloom's

    @property
    def flop_per_token(self) -> int:
        """Matrix products, forward and backward, with attention over half of a row on average."""
        if self.name in PRESETS:
            layers, _, width = PRESETS[self.name]
            return 6 * width * (layers * (12 * width + self.context) + self.vocabulary)
        config = locate(str(self.init)).config  # it is tied, so each weight is in one product
        sizes = sizes_of(config)
        return 6 * (config.parameters + sizes.layers * sizes.width * self.context)


MODELS = {
    "train the small model": Model(
        "small", 8192, 8, steps=40, rounds=2, float32_target=2, best_target=1.8, turn=5
    ),
    # 8 rows is tokenloom's default. With fewer, TensorFlow's own memory counts for more.
    "fine-tune gpt2": Model("gpt2", 50257, 8, steps=9, rounds=1, float32_target=1.3, init="gpt2"),
    "fine-tune SmolLM2-135M": Model(
        "smollm2",
        49152,
        4,  # tokenloom's default for this context
        steps=9,
        rounds=1,
        float32_target=1.3,
        init="HuggingFaceTB/SmolLM2-135M",
        context=512,
        most_bytes=6e9,
        options=("--recompute",),
    ),
}


class Figures(NamedTuple):
    rate: float
    peak_bytes: int
    input_wait: float
    rounds: list[float]  # the rate in each

    @classmethod
    def of(cls, rounds: list[Training]) -> "Figures":
        steps = [step for one in rounds for step in one.steps]
        whole = Training(steps, max(one.peak_bytes for one in rounds))
        wait = statistics.mean(step.get("input_wait", 0) for step in steps)
        return cls(whole.rate, whole.peak_bytes, wait, [one.rate for one in rounds])


def make_dataset(model: Model, folder: Path) -> Path:
    """Documents of random words. Speed does not depend on what they say."""
    words = [f"w{number}" for number in range(model.vocabulary - 1)]
    vocabulary = {word: number for number, word in enumerate(words)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made.add_special_tokens(["<|endoftext|>"])
    rng = np.random.default_rng(0)
    with (folder / "text.jsonl").open("w") as file:
        for length in rng.integers(10, 2 * model.context, 2000):
            text = " ".join(words[number] for number in rng.integers(len(words), size=length))
            print(json.dumps({"text": text}), file=file)
    tokenizer = model.init or made
    out = folder / "dataset"
    tokenloom.prepare(
        folder / "text.jsonl", out, tokenizer=tokenizer, seq_len=model.context, val_fraction=0
    )
    return out


def compare(model: Model, precision: str, dataset: Path) -> dict[str, Figures]:
    shape = {"init": model.init} if model.init else PRESETS[model.name]._asdict()
    same = {**shape, "batch-size": model.batch, "steps": model.steps, "precision": precision}
    ours = ["-c", WITHOUT_TORCH, "train", str(dataset), "--log-every=1", "--optimizer=adamw"]
    ours.append("--token-noise=0.05")
    theirs = [str(PEER), f"--vocabulary={model.vocabulary}", f"--context={model.context}"]
    commands = {OURS: [*ours, *model.options], PLAIN: theirs}
    if not model.init:  # a larger model takes minutes to compile
        commands[COMPILED] = [*theirs, "--compile"]
    options = [f"--{name}={value}" for name, value in same.items()]
    commands = {side: [sys.executable, *words, *options] for side, words in commands.items()}
    rounds = [train_in_turns(commands, model.turn) for _ in range(model.rounds)]
    return {side: Figures.of([one[side] for one in rounds]) for side in commands}


def peak_flop_per_second(size: int = 3072) -> float:
    """The best of several products of large float32 matrices by NumPy's BLAS, on every core."""
    matrix, result = np.ones((size, size), np.float32), np.empty((size, size), np.float32)
    other, seconds = matrix.copy(), []  # with one matrix on both sides, BLAS may do half the work
    for _ in range(10):
        began = time.perf_counter()
        np.matmul(matrix, other, out=result)
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


def judge(
    work: str, model: Model, results: dict[str, dict[str, Figures]], bars: Path | None
) -> None:
    best = {
        side: max((result[side] for result in results.values()), key=lambda one: one.rate)
        for side in results["float32"]
    }
    contests = [("float32", results["float32"], model.float32_target)]
    if len(results) > 1:
        contests.append(("best precision", best, model.best_target))
    for name, sides, target in contests:
        ours, theirs = sides[OURS], sides[PLAIN]
        ratio, memory = ours.rate / theirs.rate, ours.peak_bytes / theirs.peak_bytes
        print(
            f"{work}, {name}: {ratio:.2f}× as fast. Target {target}×: {verdict(ratio >= target)}."
        )
        if model.rounds > 1:
            pairs = zip(ours.rounds, theirs.rounds, strict=True)
            print("  By round:", ", ".join(f"{one / other:.2f}×" for one, other in pairs))
        if COMPILED in sides:
            lead = ours.rate / sides[COMPILED].rate
            record(bars, f"{work}, {name}", COMPILED, lead)
            met = verdict(lead >= COMPILED_TARGET)
            print(f"  {lead:.2f}× torch.compile. Target {COMPILED_TARGET}×: {met}.")
        if limit := model.most_bytes:
            print(
                f"  In {ours.peak_bytes / 1e9:.2f} GB. Target {limit / 1e9:g} GB: "
                f"{verdict(ours.peak_bytes < limit)}."
            )
        elif model.init:
            print(f"  In {memory:.2f}× the memory. Target 1×: {verdict(memory <= 1)}.")
        record(bars, f"{work}, {name}", PLAIN, ratio)
    wait = max(result["tokenloom"].input_wait for result in results.values())
    print(
        f"  Input wait {wait:.2%}. Target {MOST_INPUT_WAIT:.0%}: {verdict(wait < MOST_INPUT_WAIT)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[model.name for model in MODELS.values()])
    parser.add_argument("--batch-size", type=int, help="in place of each model's own")
    parser.add_argument("--record", type=Path, metavar="FILE", help="append the ratios to it")
    given = parser.parse_args()
    peak = peak_flop_per_second()
    print(f"{machine()}; float32 matrix products peak at {peak / 1e9:.0f} GFLOP/s")
    for work, model in MODELS.items():
        if given.only not in (None, model.name):
            continue
        print(f"\n| {work} | precision | tokens/s | GFLOP/s | of that peak | peak memory |")
        print("|---|---|--:|--:|--:|--:|")
        model, results = model._replace(batch=given.batch_size or model.batch), {}
        with tempfile.TemporaryDirectory() as folder:
            dataset = make_dataset(model, Path(folder))
            for precision in ("float32", "bfloat16") if has_bfloat16() else ("float32",):
                results[precision] = compare(model, precision, dataset)
                for side, figures in results[precision].items():
                    flop = figures.rate * model.flop_per_token
                    print(
                        f"| {side} | {precision} | {figures.rate:,.0f} | {flop / 1e9:.0f} | "
                        f"{flop / peak:.0%} | {figures.peak_bytes / 1e9:.2f} GB |",
                        flush=True,
                    )
        print()
        judge(work, model, results, given.record)


if __name__ == "__main__":
    main()
