"""`tokenloom stream`: a backlog against batch, a thousand flushes, latency, and idling.

python benchmarks/stream_speed.py [CORPUS] [--flushes N] [--idle-files N]
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import corpus
import psutil
from measuring import machine, measure, verdict

from tokenloom.pipeline.dataset import Dataset, is_dataset

TOKENLOOM = [sys.executable, "-m", "tokenloom"]
FLUSH_EVERY = 1


@contextlib.contextmanager
def service(source: Path | str, out: Path, *options: str) -> Iterator[psutil.Process]:
    command = [*TOKENLOOM, "stream", str(source), "--out", str(out), *options]
    with out.with_suffix(".log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.terminate()
        if process.wait():
            sys.exit(f"the service failed:\n{out.with_suffix('.log').read_text()[-4000:]}")


def wait_for(condition: Callable[[], bool], process: psutil.Process, pause: float = 0.002) -> None:
    while not condition() and process.status() != psutil.STATUS_ZOMBIE:
        time.sleep(pause)


def records_in(out: Path) -> int:
    return Dataset.open(out).summary()["documents_read"] if is_dataset(out) else 0


def report(text: str, met: bool) -> None:
    print(f"{text}: {verdict(met)}", flush=True)


def drain(folder: Path, work: Path) -> None:
    """From the start of the process to the commit of the last record, for both."""
    size = sum(path.stat().st_size for path in corpus.files_of(folder))
    batch, streamed = [], []
    for turn in range(2):
        out = work / f"batch{turn}"
        batch.append(measure([*TOKENLOOM, "prepare", folder, "--out", out]).seconds)
        records, out, began = records_in(out), work / f"drained{turn}", time.perf_counter()
        with service(folder, out, f"--flush-every={FLUSH_EVERY}") as process:
            wait_for(lambda: records_in(out) >= records, process, 0.05)  # noqa: B023
            streamed.append(time.perf_counter() - began)
    share = min(batch) / min(streamed)
    report(
        f"A backlog of {size / 1e6:.0f} MB: prepare {min(batch):.1f} s, stream "
        f"{min(streamed):.1f} s, {share:.0%} of batch speed (target 70%)",
        share >= 0.7,
    )


def texts_for(number: int) -> str:
    rng = random.Random(number)
    texts = (" ".join(f"w{rng.randrange(9999)}" for _ in range(100)) for _ in range(20))
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def endure(flushes: int, work: Path) -> None:
    """Each file is renamed into place, and deleted once it is committed.

    So this shows what the dataset's growth costs. A full folder is scanned more slowly and less
    often, which `idle_and_latency` shows.
    """
    inbox, out = work / "many", work / "flushed"
    inbox.mkdir()
    seconds, memory = [], []
    with service(inbox, out, "--flush-every=0") as process:
        for number in range(1, flushes + 1):
            (inbox / "next.tmp").write_text(texts_for(number))
            (inbox / "next.tmp").rename(inbox / f"{number}.jsonl")
            before = sum(process.cpu_times()[:2]), time.perf_counter()
            wait_for((out / "commits" / f"{number}.json").exists, process)
            seconds.append(
                (sum(process.cpu_times()[:2]) - before[0], time.perf_counter() - before[1])
            )
            memory.append(process.memory_info().rss / 1e6)
            (inbox / f"{number}.jsonl").unlink()
    tenth = flushes // 10
    early, late = slice(tenth, 2 * tenth), slice(-tenth, None)  # the first tenth warms up
    cpu = [statistics.mean(s[0] for s in seconds[span]) * 1000 for span in (early, late)]
    wall = [statistics.mean(s[1] for s in seconds[span]) * 1000 for span in (early, late)]
    held = [statistics.median(memory[span]) for span in (early, late)]
    print(f"{flushes:,} flushes of 20 documents, the second tenth against the last:")
    report(
        f"  {wall[0]:.0f} and {wall[1]:.0f} ms from file to commit, with {cpu[0]:.0f} and "
        f"{cpu[1]:.0f} ms of CPU (target: within 20%)",
        wall[1] <= 1.2 * wall[0],
    )
    report(f"  {held[0]:.0f} and {held[1]:.0f} MB (target: within 10%)", held[1] <= 1.1 * held[0])


def idle_and_latency(files: int, work: Path) -> None:
    inbox, out = work / "old", work / "idle"
    inbox.mkdir()
    for number in range(files):
        (inbox / f"{number}.txt").write_text(f"An old document, number {number}.")
    measure([*TOKENLOOM, "prepare", inbox, "--out", out])
    delays: dict[str, list[float]] = {".jsonl": [], ".txt": []}
    with service(inbox, out, f"--flush-every={FLUSH_EVERY}") as process:
        wait_for(lambda: "Watching" in out.with_suffix(".log").read_text(), process, 0.05)
        time.sleep(2)
        before = sum(process.cpu_times()[:2])
        time.sleep(6)
        load = (sum(process.cpu_times()[:2]) - before) / 6
        for number, suffix in enumerate([*delays] * 2, 2):
            (inbox / f"new{number}{suffix}").write_text(texts_for(number))
            began = time.perf_counter()
            wait_for((out / "commits" / f"{number}.json").exists, process)
            delays[suffix].append(time.perf_counter() - began)
    print(f"With {files:,} files already read, and --flush-every {FLUSH_EVERY}:")
    report(f"  idle at {load:.1%} of a core (target 10%)", load <= 0.1)
    for suffix, taken in delays.items():
        report(
            f"  a {suffix} file is committed in {max(taken):.1f} s (target {FLUSH_EVERY + 5} s)",
            max(taken) <= FLUSH_EVERY + 5,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument("--flushes", type=int, default=1000)
    parser.add_argument("--idle-files", type=int, default=30_000)
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        drain(arguments.corpus, Path(work))
        endure(max(arguments.flushes, 10), Path(work))
        idle_and_latency(arguments.idle_files, Path(work))


if __name__ == "__main__":
    main()
