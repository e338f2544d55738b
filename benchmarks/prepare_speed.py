"""Time `tokenloom prepare` beside datatrove and the usual Beam job, each as a whole process.

All three read the same JSON Lines and encode with GPT-2's tokenizer. tokenloom also dedups,
splits, shuffles and packs rows of 1,024; datatrove also shuffles.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import corpus
from measuring import Cost, machine, measure

from tokenloom.hub import hub_file
from tokenloom.pipeline.dataset import Dataset

PEERS = Path(__file__).parent / "peers"
FILL_TARGET = 0.995


@dataclass(frozen=True)
class Job:
    name: str
    command: Callable[[Path, Path], list[str | Path]]  # from a corpus and an output folder
    target: float | None = None  # how many times as fast tokenloom must be


def jobs(peers_python: Path) -> list[Job]:
    python, tokenizer = sys.executable, str(hub_file("gpt2", "tokenizer.json"))
    ours = [python, "-m", "tokenloom", "prepare", "--tokenizer", "gpt2", "--seq-len", "1024"]
    datatrove, beam = PEERS / "datatrove_tokenize.py", PEERS / "usual_beam_job.py"
    return [
        Job("tokenloom prepare", lambda text, out: [*ours, text, "--out", out]),
        Job(
            "datatrove 0.10.1, 2 workers",
            lambda text, out: [peers_python, datatrove, text, tokenizer, out, "2"],
            target=5,
        ),
        Job("the usual Beam job", lambda text, out: [python, beam, text, tokenizer, out], target=8),
    ]


def median_cost(job: Job, text: Path, out: Path, repeats: int) -> Cost:
    costs = []
    for _ in range(repeats):
        shutil.rmtree(out, ignore_errors=True)
        costs.append(measure(job.command(text, out)))
        print(f"{job.name}: {costs[-1].seconds:.1f} s", file=sys.stderr)
    return sorted(costs, key=lambda cost: cost.seconds)[repeats // 2]


def report(costs: dict[Job, Cost], size: int, dataset: Dataset, repeats: int) -> None:
    ours = next(iter(costs.values()))
    print(f"{size / 1e6:.1f} MB of JSON Lines; {machine()}; median of {repeats}\n")
    print(f"| {'job':<27} | seconds |  MB/s | peak memory | tokenloom is | target      |")
    print(f"|{'-' * 29}|--------:|------:|------------:|-------------:|-------------|")
    for job, cost in costs.items():
        ratio = cost.seconds / ours.seconds
        speedup = f"{ratio:.1f}×" if job.target else ""
        target = f"{job.target}×: {_verdict(ratio, job.target)}" if job.target else ""
        print(
            f"| {job.name:<27} | {cost.seconds:7.1f} | {size / 1e6 / cost.seconds:5.1f} "
            f"| {cost.peak_bytes / 1e9:8.2f} GB | {speedup:>12} | {target:<11} |"
        )
    fill = dataset.totals("train")["fill"]
    print(f"\nRows are {fill:.2%} full. Target {FILL_TARGET:.1%}: {_verdict(fill, FILL_TARGET)}.")


def _verdict(figure: float, target: float) -> str:
    return "met" if figure >= target else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument(
        "--peers", type=Path, default=corpus.ROOT / ".venv-peers", help="datatrove's environment"
    )
    parser.add_argument("--repeats", type=int, default=1, choices=(1, 3, 5), help="runs per job")
    arguments = parser.parse_args()
    peers_python = arguments.peers / "bin" / "python"
    if not peers_python.exists():
        parser.error(f"{peers_python} does not exist. `make bench` installs it.")
    files = corpus.files_of(arguments.corpus)

    with tempfile.TemporaryDirectory() as folder:
        scratch, costs = Path(folder), {}
        corpus.write_head(files, 20, scratch / "head")
        for number, job in enumerate(jobs(peers_python)):
            # Not timed: a fresh install compiles its modules at their first import.
            measure(job.command(scratch / "head", scratch / f"warm-up-{number}"))
            out = scratch / f"out-{number}"
            costs[job] = median_cost(job, arguments.corpus, out, arguments.repeats)
        size = sum(path.stat().st_size for path in files)
        report(costs, size, Dataset.open(scratch / "out-0"), arguments.repeats)


if __name__ == "__main__":
    main()
