"""The process that extracts text, and `call`, which has it run a function of this package.

Each thread that reads documents keeps one such process, and replaces it when it has died. Its
answers are JSON, so that a file which subverts a library cannot run code in the worker as well.
"""

import atexit
import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from typing import Any

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.extraction import BROKEN, INSTALL, OVER_LIMIT, TIMED_OUT, NoText

SECONDS, SECONDS_PER_MB, MOST_SECONDS = 30, 20, 600
_MOST_MEMORY = 4_000_000_000
_MISSING = "missing"  # in place of a reason: the fault is the installation's

_threads = threading.local()


def call(function: str, data: bytes, *arguments: Any) -> Any:
    """Return what a function such as "pdf.pages" makes of a file's bytes, or raise `NoText`."""
    seconds = min(SECONDS + SECONDS_PER_MB * len(data) // 1_000_000, MOST_SECONDS)
    for _ in range(2):  # the first death may have been somebody's kill, and no fault of the file
        extractor = vars(_threads).pop("extractor", None) or _Extractor()
        try:
            extractor.pipe.send((function, seconds, (data, *arguments)))
            reason, answer = json.loads(extractor.pipe.recv_bytes())
        except (EOFError, ConnectionError):
            if extractor.stop() == -signal.SIGALRM:
                raise NoText(TIMED_OUT, f"reading it took over {seconds} s") from None
            continue
        _threads.extractor = extractor
        if reason == _MISSING:
            raise TokenloomError(f"documents cannot be read: {answer}.", advice=f"Run: {INSTALL}")
        if reason:
            raise NoText(reason, answer)
        return answer
    raise NoText(BROKEN, "the library that reads it crashed, or ran out of memory")


class _Extractor:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for the job, and must not pass for a crash
            )
        atexit.register(self.stop)
        try:
            self.pipe.recv_bytes()
        except EOFError:
            cause = f"the process that reads documents did not start (status {self.stop()})."
            raise TokenloomError(cause) from None

    def stop(self) -> int:
        """End the process, and return its status."""
        atexit.unregister(self.stop)
        self.pipe.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(1)
        self._process.kill()
        return self._process.wait()


def _serve(pipe: Connection) -> None:
    """Answer requests until the worker has gone. The alarm ends a hang, even in compiled code."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # the limit is lower already, or macOS has none
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    pipe.send_bytes(b"ready")
    while True:
        function, seconds, arguments = pipe.recv()
        pipe.send_bytes(json.dumps(_answer(function, seconds, arguments)).encode())


def _answer(function: str, seconds: int, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    """Return a reason and a cause, or no reason and the function's result."""
    module, name = function.split(".")
    try:
        extract = getattr(import_module(f"{__package__}.{module}"), name)
        signal.alarm(seconds)
        return "", extract(*arguments)
    except NoText as failure:
        return failure.args[0], failure.args[1]
    except ImportError as error:
        return _MISSING, str(error)
    except MemoryError:
        return OVER_LIMIT, f"reading it takes over {_MOST_MEMORY:,} bytes of memory"
    except BaseException as error:  # a panic in Rust is no `Exception`
        return BROKEN, f"it is damaged ({type(error).__name__}: {str(error)[:200]})"
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    finally:
        os._exit(0)  # the worker waits for this, and unloading the libraries takes a while
