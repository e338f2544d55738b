"""The time and memory of a whole process, and the record of how two of them compare."""

import contextlib
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int  # resident memory, summed over the process tree


def measure(command: Sequence[str | os.PathLike[str]]) -> Cost:
    """Run a command quietly. If it fails, exit with the end of its output."""
    words = [os.fspath(word) for word in command]
    samples, ended = [0], threading.Event()

    def watch(process: psutil.Process) -> None:
        while not ended.wait(_SAMPLE_SECONDS):
            samples.append(resident_bytes(process))

    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        with subprocess.Popen(words, stdout=log, stderr=log) as process:
            threading.Thread(target=watch, args=[psutil.Process(process.pid)], daemon=True).start()
        seconds = time.perf_counter() - began
        ended.set()
        if process.returncode:
            log.seek(0)
            sys.exit(f"{shlex.join(words)} failed:\n{log.read()[-4000:].decode(errors='replace')}")
    return Cost(seconds, max(samples))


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
