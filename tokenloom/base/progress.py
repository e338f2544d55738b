"""What the user sees on stderr while waiting: messages, warnings and progress bars."""

import re
import sys
import threading
import time
from functools import cache
from typing import Any, Self

_REDRAW_SECONDS = 0.2
_LOG_SECONDS = 10.0
_ERASE_LINE = "\r\x1b[K"
_UNSAFE = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_COUNTS = "{n_fmt}/{total_fmt}{unit} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"


def say(message: str) -> None:
    print(
        _ERASE_LINE * sys.stderr.isatty() + escaped(message, keep="\n\t"),
        file=sys.stderr,
        flush=True,
    )


def warn(message: str) -> None:
    say(f"warning: {message}")


def escaped(text: str, keep: str = "") -> str:
    """Spell out each character that could steer a terminal or end a line, but those in `keep`."""
    return _UNSAFE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return "1 byte" if round(count) == 1 else f"{count:.0f} bytes"


class Progress:
    """A tqdm bar. Where stderr is no terminal, it is a line every ten seconds and one at the end.

    `done` is the amount that was finished earlier, and does not count in the rate. `since` is when
    the work began, by `time.monotonic`, if that was before the bar.
    """

    def __init__(
        self, label: str, total: int, unit: str, done: int = 0, since: float | None = None
    ) -> None:
        terminal = sys.stderr.isatty()
        interval = _REDRAW_SECONDS if terminal else _LOG_SECONDS
        self._bar = _tqdm()(
            desc=label,
            total=total,
            initial=done,
            unit="B" if unit == "bytes" else f" {unit}",
            unit_scale=unit == "bytes",
            bar_format=("{l_bar}{bar}| " if terminal else "{desc}: ") + _COUNTS,
            file=sys.stderr if terminal else _Log(),
            dynamic_ncols=terminal,
            delay=interval,
            mininterval=interval,
            miniters=0,
            smoothing=0,
            leave=False,
        )
        if since is not None:
            self._bar.start_t -= time.monotonic() - since

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        last_line = str(self._bar)
        self._bar.close()
        if self._bar.n > self._bar.initial:
            say(last_line)

    def advance(self, amount: int = 1, note: str = "") -> None:
        if note:
            self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(amount)


class _Log:
    """A file for tqdm that turns each redrawing of a bar into a line of its own."""

    def write(self, text: str) -> None:
        if line := text.strip():
            say(line)


@cache
def _tqdm() -> Any:
    """Import tqdm on first use, without its monitor thread and its lock between processes."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

    Bar.set_lock(threading.RLock())
    return Bar
