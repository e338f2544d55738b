"""Keeps what XLA compiles for a CPU, so that the next run of the same shape starts sooner."""

import contextlib
import os
import platform
import shutil
import stat
from importlib.metadata import distributions
from pathlib import Path

from xxhash import xxh3_64_hexdigest

VARIABLE = "TOKENLOOM_CACHE"  # another folder, or empty for no cache
MOST_BYTES = 1_000_000_000


def use_compile_cache() -> None:
    """Call this before TensorFlow is imported. Without a folder to write, there is no cache."""
    flags = os.environ.get("TF_XLA_FLAGS", "")
    if "tf_xla_persistent_cache" in flags or os.environ.get(VARIABLE) == "":
        return
    with contextlib.suppress(OSError, RuntimeError):  # the second means that there is no home
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        root = Path(os.environ.get(VARIABLE) or Path(home, "tokenloom")).absolute() / "xla"
        root.mkdir(0o700, parents=True, exist_ok=True)  # it holds programs
        (folder := root / _machine()).mkdir(exist_ok=True)
        tidy(root)
        # XLA fails a step whose program it cannot store.
        has_room = os.access(folder, os.W_OK) and shutil.disk_usage(folder).free > MOST_BYTES
        if has_room and root.stat().st_uid == os.getuid() and not {'"', "\\"} & set(str(folder)):
            os.environ["TF_XLA_FLAGS"] = (
                f'{flags} --tf_xla_persistent_cache_directory="{folder}" '
                "--tf_xla_persistent_cache_device_types=CPU"
            )


def processor_features() -> list[str]:
    """Return the names of the instruction sets, as far as Linux tells them."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "").split()
    return []


def tidy(root: Path) -> None:
    """Delete what a power cut has damaged, and the least recently used beyond the limit."""
    entries = []
    for path in root.glob("*/xla_compile_cache*"):
        with contextlib.suppress(FileNotFoundError):  # another run is doing the same
            if path.suffix == ".pb" and path.stat().st_mode & stat.S_IWUSR:
                _seal(path)
            entries.append((path.stat(), path))
    room = MOST_BYTES
    for about, path in sorted(entries, key=lambda entry: -entry[0].st_atime):
        if (room := room - about.st_size) < 0:
            path.unlink(missing_ok=True)


def _seal(path: Path) -> None:
    """XLA does not sync an entry, and crashes on a damaged one. One that is read-only is whole."""
    from google.protobuf import empty_pb2, message

    with path.open("rb") as file, contextlib.suppress(message.DecodeError):
        os.fsync(file.fileno())
        if empty_pb2.Empty().ParseFromString(file.read()):
            return path.chmod(stat.S_IRUSR)
    path.unlink()


def _machine() -> str:
    """A program suits one processor, number of cores and compiler, which XLA's key leaves out."""
    builds = (distributions(name=f"tensorflow{kind}") for kind in ("", "-cpu", "-tpu"))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = [os.environ.get(name) for name in ("XLA_FLAGS", "TF_XLA_FLAGS")]
    versions = [one.version for some in builds for one in some]
    parts = versions, platform.machine(), processor_features(), cores, settings
    return xxh3_64_hexdigest(repr(parts).encode())
