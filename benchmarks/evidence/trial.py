"""What one training run is given and what it finds, and where both are kept."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenloom

SEQ_LEN = 64


@dataclass(frozen=True)
class Trial:
    """Each field is the option of that name, of `prepare` or of `train`."""

    tokenizer: str = "train:512"
    augment: tuple[str, ...] = ()
    copies: int = 0
    layers: int = 2
    heads: int = 2
    width: int = 64
    steps: int = 1000
    batch_size: int = 8
    learning_rate: float = 0.003
    dropout: float = 0.0
    weight_decay: float = 0.1
    token_noise: float = 0.0
    seed: int = 0

    def but(self, **changes: Any) -> "Trial":
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Outcome:
    curve: list[tuple[int, float]]  # steps, and bits per byte on `choice` after them
    best_step: int
    bits: dict[str, float]  # per byte of each held-out part, at the best step


class Store:
    """A folder of texts, datasets and outcomes. Nothing in it is computed twice."""

    def __init__(self, root: Path, parts: dict[str, list[str]]) -> None:
        self.folder = root / _digest(parts)
        self.held_out = [name for name in parts if name != "train"]
        (self.folder / "outcomes").mkdir(parents=True, exist_ok=True)
        for name, documents in parts.items():
            if not self._text(name).exists():
                lines = (json.dumps({"text": document}) + "\n" for document in documents)
                self._text(name).write_text("".join(lines))

    def dataset(self, trial: Trial, held_out: str = "choice") -> Path:
        """The trial's training rows, with `held_out` as the validation split."""
        recipe = [trial.tokenizer, trial.augment, trial.copies, held_out]
        return self.folder / "datasets" / _digest(recipe)

    def prepare(self, trial: Trial) -> None:
        plain = trial.but(augment=(), copies=0)
        for made, held_out in [(trial, "choice"), *((plain, name) for name in self.held_out)]:
            if not (self.dataset(made, held_out) / "commits/1.json").exists():
                tokenloom.prepare(
                    self._text("train"),
                    out=self.dataset(made, held_out),
                    val=[str(self._text(held_out))],
                    tokenizer=made.tokenizer,
                    seq_len=SEQ_LEN,
                    augment=made.augment,
                    copies=made.copies,
                    workers=1,
                )

    def has(self, trial: Trial) -> bool:
        return self._outcome(trial).exists()

    def read(self, trial: Trial) -> Outcome:
        return Outcome(**json.loads(self._outcome(trial).read_text())["outcome"])

    def write(self, trial: Trial, outcome: Outcome) -> None:
        record = {"trial": dataclasses.asdict(trial), "outcome": dataclasses.asdict(outcome)}
        partial = self._outcome(trial).with_suffix(".partial")
        partial.write_text(json.dumps(record))
        partial.replace(self._outcome(trial))

    def _text(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def _outcome(self, trial: Trial) -> Path:
        return self.folder / "outcomes" / f"{_digest(dataclasses.asdict(trial))}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
