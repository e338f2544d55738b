"""What must be set up before TensorFlow starts: its log, its devices' libraries, its allocator.

Training keeps freed memory for the next step, which saves about a third of a step's CPU time at
width 256. It does so for the whole process, through glibc's `mallopt` and, below 50 million
parameters, TensorFlow's BFC allocator.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Iterator
from importlib.util import find_spec

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.devices.compile_cache import use_compile_cache
from tokenloom.trainer.devices.memory import machine_memory
from tokenloom.trainer.devices.topology import has_nvidia_gpu, on_a_tpu_vm

_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
_STDERR = 2
# A program that copies its input, but for absl's lines of the level INFO and their heading.
_DROP_NOTES = r"""
import os, re, sys
for line in sys.stdin.buffer:
    if not re.match(rb"I\d{4} |WARNING: All log messages before absl", line):
        os.write(2, line)
"""

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8  # for glibc's mallopt
_MB = 1 << 20
# From this many parameters on, a pool's fragments cost gigabytes, and page faults matter less.
_LARGE_MODEL = 50_000_000
_TRIM_SECONDS = 0.25


def import_tensorflow(tpu: str | None = None) -> None:
    """Import TensorFlow without its notes on CPU features and absent GPU drivers.

    Call this before anything else imports it. `TF_CPP_MIN_LOG_LEVEL=0` brings the notes back.
    `tpu` is "local" or the name of the TPU that will be used. Variables that are set stay as set.
    """
    if "tensorflow" not in sys.modules and find_spec("tensorflow") is None:
        raise TokenloomError(
            "this needs TensorFlow, which is not installed here.",
            advice="The pipeline image has none: use the trainer image. "
            "Elsewhere, pip install tensorflow.",
        )
    require_keras_on_tensorflow()
    # With its cache, TensorFlow downloads 64 MB or more from gs:// for each small block of rows.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or it takes all of every GPU
    if "tensorflow" in sys.modules:
        return
    use_compile_cache()
    libtpu = find_spec("libtpu")
    if tpu == "local" and libtpu and libtpu.origin:
        # These two choose the PJRT runtime, which is the only one from TPU v5e on.
        library = os.path.join(os.path.dirname(libtpu.origin), "libtpu.so")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
    elif libtpu and (tpu or not on_a_tpu_vm()):
        # A slice's chips belong to its servers. And without chips, libtpu fails even CPU work.
        os.environ.setdefault("TPU_LOAD_LIBRARY", "0")
    shows_notes = os.environ.setdefault(_LEVEL, "3") == "0"
    try:
        with contextlib.nullcontext() if shows_notes else _without_notes(), _never_collected():
            importlib.import_module("tensorflow")
    except Exception as error:
        if tpu:  # with PJRT, the import itself looks for the chips
            raise tpu_failure(tpu, error) from error
        raise


def tpu_failure(name: str, error: Exception) -> TokenloomError:
    cause = str(getattr(error, "message", error)).strip()
    return TokenloomError(
        f'the TPU "{name}" did not start: {cause}',
        advice="It needs a TPU VM and the tpu extra, with tensorflow-tpu in place of tensorflow: "
        "see docs/devices.md.",
        option="tpu",
    )


def require_keras_on_tensorflow() -> None:
    """Refuse another backend of Keras, before Keras fails to import it or our layers fail on it."""
    if keras := sys.modules.get("keras"):
        backend = keras.backend.backend()
    else:  # the variable overrides ~/.keras/keras.json
        backend = os.environ["KERAS_BACKEND"] = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend != "tensorflow":
        raise TokenloomError(
            f"Keras's backend is {backend!r}, and tokenloom needs KERAS_BACKEND=tensorflow."
        )


@contextlib.contextmanager
def _without_notes() -> Iterator[None]:
    """Drop the notes that TensorFlow's libraries write as they load, before the log level is read.

    Every other line passes at once, through another process. So it is shown even if a library
    aborts this one.
    """
    sys.stderr.flush()
    # In a session of its own, the filter does not hear Ctrl-C.
    command = [sys.executable, "-I", "-S", "-c", _DROP_NOTES]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    assert process.stdin
    with process.stdin as pipe, open(os.dup(_STDERR), "wb") as stderr:
        os.dup2(pipe.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            pipe.close()
            # A process that another thread has started meanwhile would keep the pipe open.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)


@contextlib.contextmanager
def _never_collected() -> Iterator[None]:
    """Hide what exists by the end from the garbage collector.

    TensorFlow's modules all stay, and walking them again and again costs a start over a second.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def retain_freed_memory(parameters: int = 0) -> None:
    """Keep the memory that one step frees for the next step.

    By default a step's scratch space goes back to the system, and is faulted in again page by page.
    That takes a third of a step's time on a CPU, at width 256 and a vocabulary of 8,192.

    Call this before any op, because TensorFlow chooses its allocator when the first one runs.
    """
    if parameters < _LARGE_MODEL:
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
    # That allocator would otherwise stop at 64 GB.
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(machine_memory() // _MB))
    if platform.libc_ver()[0] == "glibc":  # XLA's kernels take their own scratch space from malloc
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, 32 * _MB)  # the most that it allows
        mallopt(_TOP_PAD, 64 * _MB)
        mallopt(_TRIM_THRESHOLD, 1024 * _MB)
        if parameters >= _LARGE_MODEL and not (has_nvidia_gpu() or on_a_tpu_vm()):
            # With a heap for each thread, the steps cannot reuse the gigabyte that compiling frees.
            mallopt(_ARENA_MAX, 1)


@contextlib.contextmanager
def returning_freed_memory(parameters: int) -> Iterator[None]:
    """Give the heap's free pages back to the system while a large model's step compiles and runs.

    The compiler frees about a gigabyte in small pieces, and the step's large buffers cannot use
    those. One call both compiles and runs, so a thread does this meanwhile.
    """
    ended = threading.Event()

    def trim() -> None:
        while not ended.wait(_TRIM_SECONDS):
            ctypes.CDLL(None).malloc_trim(0)

    if parameters >= _LARGE_MODEL and platform.libc_ver()[0] == "glibc":
        threading.Thread(target=trim, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
