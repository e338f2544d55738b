"""Time `tokenloom prepare` beside its peers, each as a whole process on two cores.

All read the same JSON Lines, and those that tokenize use GPT-2's tokenizer. tokenloom alone does
all of dedup, split, shuffle and packing into rows of 1,024. The large input is ten passes over the
corpus, a file each, in a temporary folder that needs about 4 GB.

tokenloom and the floor take seconds, so their figure is the median of three runs. The others take
minutes, and run once.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import corpus
from measuring import Cost, machine, measure, record, verdict

from tokenloom.base.hub import hub_file
from tokenloom.pipeline.dataset import Dataset

PEERS = Path(__file__).parent / "peers"
WORKERS = "2"
FILL_TARGET = 0.995


class Job(NamedTuple):
    name: str
    command: Callable[[Path, Path], list[str | Path]]  # from a corpus and an output folder
    runs: int = 1
    target: float = 0  # how many times as fast tokenloom must be


def comparisons(peers_python: Path) -> dict[str, list[Job]]:
    """Each begins with tokenloom."""
    python, tokenizer = sys.executable, str(hub_file("gpt2", "tokenizer.json"))

    def ours(dedup: str) -> Job:
        words = [python, "-m", "tokenloom", "prepare", "--tokenizer", "gpt2", "--seq-len", "1024"]
        words += ["--dedup", dedup, "--workers", WORKERS]
        return Job("tokenloom", lambda text, out: [*words, text, "--out", out], runs=3)

    def datatrove(text: Path, out: Path) -> list[str | Path]:
        return [peers_python, PEERS / "datatrove_tokenize.py", text, tokenizer, out, WORKERS]

    def minhash(text: Path, out: Path) -> list[str | Path]:
        return [peers_python, PEERS / "datatrove_minhash.py", text, out, WORKERS]

    def beam(text: Path, out: Path) -> list[str | Path]:
        return [python, PEERS / "usual_beam_job.py", text, tokenizer, out]

    def floor(text: Path, out: Path) -> list[str | Path]:
        return [python, PEERS / "floor.py", text, tokenizer, WORKERS]

    return {
        "corpus": [
            ours("exact"),
            Job("datatrove", datatrove, target=6),
            Job("the usual Beam job", beam, target=8),
        ],
        "near": [ours("near"), Job("datatrove's MinHash", minhash, target=5)],
        # Repeated text suits our tokenizer's cache of words, and only the floor has that too.
        "large": [ours("exact"), Job("the floor", floor, runs=3, target=1 / 2.5)],
    }


def cost_of(job: Job, text: Path, head: Path, out: Path) -> Cost:
    """The run on `head` is not timed: a fresh install compiles its modules at their first use."""
    costs = []
    for source in (head, *[text] * job.runs):
        shutil.rmtree(out, ignore_errors=True)
        os.sync()  # or this job would wait for the disk to take what the last one wrote
        costs.append(measure(job.command(source, out)))
    return sorted(costs[1:], key=lambda cost: cost.seconds)[job.runs // 2]


def judged(ratio: float, target: float) -> str:
    if target < 1:
        return f"{1 / ratio:.2f}× as slow | at most {1 / target:g}×: {verdict(ratio >= target)}"
    return f"{ratio:.1f}× as fast | {target:g}×: {verdict(ratio >= target)}"


def compare(work: str, jobs: list[Job], text: Path, scratch: Path, bars: Path | None) -> None:
    def show(job: Job, cost: Cost, judgement: str) -> None:
        figures = f"{cost.seconds:.1f} | {cost.peak_bytes / 1e9:.2f} GB"
        print(f"| {work} | {job.name} | {figures} | {judgement} |", flush=True)

    head, out = scratch / "head", scratch / "out"
    ours = cost_of(jobs[0], text, head, out)
    fill = Dataset.open(out).totals("train")["fill"]
    show(jobs[0], ours, f"{fill:.2%} full | {FILL_TARGET:.1%}: {verdict(fill >= FILL_TARGET)}")
    for peer in jobs[1:]:
        cost = cost_of(peer, text, head, out)
        ratio = cost.seconds / ours.seconds
        show(peer, cost, judged(ratio, peer.target))
        record(bars, work, peer.name, ratio)


def size_in_words(size: int) -> str:
    """To one significant digit."""
    size = int(float(f"{size:.1g}"))
    return f"{size / 1e9:g} GB" if size >= 1e9 else f"{size / 1e6:g} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument(
        "--peers", type=Path, default=corpus.ROOT / ".venv-peers", help="datatrove's environment"
    )
    parser.add_argument("--only", choices=("corpus", "near", "large"), help="one comparison")
    parser.add_argument("--record", type=Path, metavar="FILE", help="append the ratios to it")
    arguments = parser.parse_args()
    peers_python = arguments.peers / "bin" / "python"
    if not peers_python.exists():
        parser.error(f"{peers_python} does not exist. `make bench` installs it.")
    # Or a checkout would be compiled anew in every process, as no installed package is.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    files = corpus.files_of(arguments.corpus)
    size = sum(path.stat().st_size for path in files)

    print(f"{size / 1e6:.1f} MB of JSON Lines; {machine()}\n")
    print("| work | job | seconds | peak memory | tokenloom is | target |")
    print("|---|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        corpus.write_head(files, 20, scratch / "head")
        for name, jobs in comparisons(peers_python).items():
            if arguments.only not in (None, name):
                continue
            text, passes = arguments.corpus, 1
            if name == "large":
                text, passes, texts = scratch / "large", corpus.PASSES, corpus.texts_of(files)
                text.mkdir()
                for number in range(passes):
                    corpus.write_jsonl(text / f"{number}.jsonl", corpus.one_pass(texts, number))
            work = "prepare --dedup near" if name == "near" else "prepare"
            work += f", {size_in_words(size * passes)}"
            compare(work, jobs, text, scratch, arguments.record)


if __name__ == "__main__":
    main()
