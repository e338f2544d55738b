"""The time and memory of a whole process, and the record of how two of them compare."""

import contextlib
import json
import os
import platform
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

Command = Sequence[str | os.PathLike[str]]

UNTIMED_STEPS = 2
_SAMPLE_SECONDS, _POLL_SECONDS = 0.1, 0.02


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int  # resident memory, summed over the process tree


@dataclass(frozen=True)
class Training:
    steps: list[dict[str, float]]  # the log's lines for those that were timed
    peak_bytes: int

    @property
    def rate(self) -> float:
        return statistics.median(step["tokens_per_second"] for step in self.steps)


def measure(command: Command) -> Cost:
    """Run a command quietly. If it fails, exit with the end of its output."""
    began = time.perf_counter()
    with _running(command) as (process, samples):
        process.wait()
    return Cost(time.perf_counter() - began, max(samples))


def train_in_turns(commands: Mapping[str, Command], turn: int) -> dict[str, Training]:
    """Run trainers that log each step to their --out, one at a time for `turn` steps each.

    The others are paused meanwhile, so a swing in the machine's speed meets all sides alike. The
    first steps are left out, and so is each that a pause fell into.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        logs = {side: Path(folder, str(n), "metrics.jsonl") for n, side in enumerate(commands)}
        sides: dict[str, tuple[subprocess.Popen[bytes], list[int]]] = {}
        goal = 0
        while not sides or any(process.poll() is None for process, _ in sides.values()):
            goal += turn
            for side, log in logs.items():
                if side not in sides:
                    command = [*commands[side], f"--out={log.parent}"]
                    sides[side] = stack.enter_context(_running(command))
                process = sides[side][0]
                process.send_signal(signal.SIGCONT)
                while process.poll() is None and len(_lines(log)) < goal:
                    time.sleep(_POLL_SECONDS)
                process.send_signal(signal.SIGSTOP)
        return {
            side: Training(
                [
                    json.loads(line)
                    for done, line in enumerate(_lines(logs[side]))
                    if done >= UNTIMED_STEPS and done % turn
                ],
                max(samples),
            )
            for side, (_, samples) in sides.items()
        }


def _lines(log: Path) -> list[bytes]:
    return log.read_bytes().splitlines() if log.exists() else []


@contextlib.contextmanager
def _running(command: Command) -> Iterator[tuple[subprocess.Popen[bytes], list[int]]]:
    """Give a started process, and a list that collects samples of its memory."""
    words = [os.fspath(word) for word in command]
    samples, ended = [0], threading.Event()

    def watch(process: psutil.Process) -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            samples.append(resident_bytes(process))

    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(words, stdout=log, stderr=log) as process:
            threading.Thread(target=watch, args=[psutil.Process(process.pid)], daemon=True).start()
            try:
                yield process, samples
            finally:
                ended.set()
                process.kill()  # a paused one would never end
        if process.returncode:
            log.seek(0)
            sys.exit(f"{shlex.join(words)} failed:\n{log.read()[-4000:].decode(errors='replace')}")


def record(path: Path | None, work: str, peer: str, ratio: float) -> None:
    """Add a bar for chart.py: tokenloom does this work `ratio` times as fast as the peer."""
    bar = {"work": work, "peer": peer, "ratio": ratio}
    if path is not None:
        with path.open("a") as file:
            print(json.dumps(bar), file=file)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def machine() -> str:
    processor = _about_the_processor("model name") or platform.machine()
    return (
        f"{psutil.cpu_count()} cores ({processor}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}"
    )


def has_bfloat16() -> bool:
    """Without such instructions, either side would only widen the numbers again, or crawl."""
    return "bf16" in _about_the_processor("flags") + _about_the_processor("Features")


def _about_the_processor(key: str) -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(key):
                return line.partition(":")[2].strip()
    return ""


def resident_bytes(root: psutil.Process) -> int:
    """Shared pages count once per process, so this errs high."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total
