"""RUN/metrics.jsonl: one object per logged step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

FILE = "metrics.jsonl"


@dataclass
class Tally:
    """Sums over some steps."""

    loss: float = 0.0
    tokens: float = 0.0
    timed_tokens: float = 0.0
    seconds: float = 0.0
    compile_seconds: float = 0.0

    def add(self, loss: float, tokens: float, seconds: float, compiled: bool) -> None:
        """`compiled` says that this step's time includes compiling."""
        self.loss += loss
        self.tokens += tokens
        if compiled:
            self.compile_seconds += seconds
        else:
            self.timed_tokens += tokens
            self.seconds += seconds

    @property
    def mean_loss(self) -> float:
        return self.loss / self.tokens

    @property
    def tokens_per_second(self) -> float:
        """Without the step that compiled, unless there is no other."""
        if self.timed_tokens:
            return self.timed_tokens / self.seconds
        return self.tokens / self.compile_seconds


def append(run: Path, line: dict[str, Any]) -> None:
    with (run / FILE).open("ab") as file:
        file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))


def discard_after(run: Path, step: int) -> None:
    """Cut off the lines of steps that will be taken again, and a line that was half written."""
    with (run / FILE).open("a+b") as file:
        file.seek(0)
        size = 0
        for line in file:
            if not _is_of_step_up_to(line, step):
                break
            size += len(line)
        file.truncate(size)


def _is_of_step_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(orjson.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False
