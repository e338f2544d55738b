"""Ctrl-C in the program: the first unwinds it, and a second ends it at once.

A KeyboardInterrupt is no use just anywhere. In an import, a library may swallow it, print it or
abort; in a finalizer, Python discards it; and in native code, which may compile for a minute, no
handler runs at all. So a thread hears the signals too, and sees them through. Ending at once is
safe because every output survives a kill.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import Any

STATUS = 128 + signal.SIGINT
_AGAIN = signal.SIGUSR2  # from the thread: try again to raise it
_TICK_SECONDS = 0.05
_PATIENCE_SECONDS = 0.7


class CtrlC:
    def __init__(self) -> None:
        self.message = "Interrupted."  # the last words, if it comes to them
        self.pressed = False
        self._owed = self._over = False

    def listen(self) -> None:
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return  # a shell's background job ignores it
        heard, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        self._stderr = os.dup(2)  # which is redirected while TensorFlow loads
        self._usual_hook, sys.unraisablehook = sys.unraisablehook, self._discarded
        signal.signal(_AGAIN, self._raise_if_safe)
        signal.signal(signal.SIGINT, self._press)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        threading.Thread(target=self._watch, args=(heard,), daemon=True).start()

    def finish(self) -> None:
        """The command has ended. What is left, the exit, must not be broken into."""
        self._over = True

    def _press(self, number: int, frame: FrameType | None) -> None:
        if not self.pressed:
            self.pressed = self._owed = True
            self._raise_if_safe(number, frame)

    def _raise_if_safe(self, _: int, frame: FrameType | None) -> None:
        if self._owed and not self._over and not _is_importing(frame):
            self._owed = False
            raise KeyboardInterrupt

    def _discarded(self, unraisable: Any) -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            self._owed = True
        elif not self.pressed:  # after it, finalizers meet objects that were half made
            self._usual_hook(unraisable)

    def _watch(self, heard: int) -> None:
        while signal.SIGINT not in os.read(heard, 1):
            pass
        os.set_blocking(heard, False)
        began, again, is_told = time.monotonic(), None, False
        while again is None or time.monotonic() < again + _PATIENCE_SECONDS:
            time.sleep(_TICK_SECONDS)
            with contextlib.suppress(BlockingIOError):
                if signal.SIGINT in os.read(heard, 4096):
                    again = again or time.monotonic()
            if self._owed:
                signal.pthread_kill(threading.main_thread().ident or 0, _AGAIN)
            if not (is_told or again) and time.monotonic() > began + _PATIENCE_SECONDS:
                self._say("Stopping. Ctrl-C again stops at once.")
                is_told = True
        self._say(self.message)
        os._exit(STATUS)

    def _say(self, message: str) -> None:
        if not self._over:
            with contextlib.suppress(OSError):
                erase = "\r\x1b[K" * os.isatty(self._stderr)
                os.write(self._stderr, f"{erase}{message}\n".encode())


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None
