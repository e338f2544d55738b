"""Several models on the same text, with the settings in which they differ and their curves."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.evaluation.score import described, score_inputs, suits
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.report.charts import Curves, colour_of, curves_of, overlaid
from tokenloom.report.page import write_page
from tokenloom.report.report import dataset_of, settings_of, shape_of
from tokenloom.trainer.inference.score import Score
from tokenloom.trainer.runs import checkpoints, metrics
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.runs.run import Run

Table = dict[str, list[str]]  # a row of cells, one for each model, by the row's label


@dataclass
class Entrant:
    """A model, and what is known of how it was made. Only a run has curves and a dataset."""

    name: str
    settings: dict[str, Any]
    curves: Curves = field(default_factory=dict)
    dataset: Dataset | None = None


@dataclass(frozen=True)
class Comparison:
    text: str  # in words
    entrants: list[Entrant]
    scores: list[Score]

    @property
    def differences(self) -> list[dict[str, Any]]:
        """Each model's values of the settings that are not the same wherever they are known."""
        known = [entrant.settings for entrant in self.entrants]
        keys = dict.fromkeys(key for settings in known for key in settings)
        differing = [key for key in keys if len({_shown(s[key]) for s in known if key in s}) > 1]
        return [{key: settings[key] for key in differing if key in settings} for settings in known]

    @property
    def score_table(self) -> Table:
        bits = [score.bits_per_byte for score in self.scores]
        return {
            "bits per byte": [f"{value:.4f}" for value in bits],
            "against the best": [
                "best" if value == min(bits) else f"{value / min(bits) - 1:+.1%}" for value in bits
            ],
            "loss": [f"{score.loss:.4f}" for score in self.scores],
            "perplexity": [f"{score.perplexity:,.2f}" for score in self.scores],
        }

    @property
    def difference_table(self) -> Table:
        columns = self.differences
        keys = dict.fromkeys(key for column in columns for key in column)
        return {key: [_shown(c[key]) if key in c else "?" for c in columns] for key in keys}

    def to_json(self) -> dict[str, Any]:
        models = [
            {"model": entrant.name, **dataclasses.asdict(score), "settings": settings}
            for entrant, score, settings in zip(
                self.entrants, self.scores, self.differences, strict=True
            )
        ]
        return {"text": self.text, "models": models}

    def write(self, path: Path) -> None:
        names = [entrant.name for entrant in self.entrants]
        write_page(
            path,
            "compare",
            " · ".join(names),
            names=names,
            colours=list(map(colour_of, range(len(names)))),
            text=self.text,
            scores=self.score_table,
            differences=self.difference_table,
            charts=overlaid({entrant.name: entrant.curves for entrant in self.entrants}),
        )


def compare(models: Sequence[str], inputs: Sequence[str], settings: ReadSettings) -> Comparison:
    """Score each model on the inputs, or without any on the first run's validation split."""
    entrants = list(map(_entrant, dict.fromkeys(models)))
    inputs = inputs or [_judging_dataset(entrants).path]
    text = described(inputs)
    # A model that will be refused goes first, so that nobody waits for the others in vain.
    names = sorted((e.name for e in entrants), key=lambda name: suits(name, inputs, settings))
    scores = {name: score_inputs(name, inputs, settings) for name in names}
    return Comparison(text, entrants, [scores[entrant.name] for entrant in entrants])


def _entrant(name: str) -> Entrant:
    files = locate(name)
    entrant = Entrant(name, {"parameters": files.config.parameters, **shape_of(files.config)})
    if files.folder is None or not checkpoints.is_run(folder := files.folder.parent.parent):
        return entrant
    if files.folder.parent.name != checkpoints.FOLDER:  # an export that happens to lie in a run
        return entrant
    run, shape = Run.read(folder), set(entrant.settings)
    entrant.curves = curves_of(metrics.read(folder))
    entrant.settings["checkpoint"] = int(files.folder.name.removeprefix("step-"))
    entrant.settings |= {f"train.{k}": v for k, v in settings_of(run).items() if k not in shape}
    with contextlib.suppress(TokenloomError, OSError):  # a run outlives its dataset
        entrant.dataset = dataset = dataset_of(run, 0, folder)
        entrant.settings["documents"] = dataset.summary()["documents_kept"]
        entrant.settings |= {f"prepare.{k}": v for k, v in dataset.manifest.settings.items()}
    return entrant


def _judging_dataset(entrants: Sequence[Entrant]) -> Dataset:
    def held_out(dataset: Dataset) -> tuple[int, int]:
        totals = dataset.totals("val")
        return totals["documents"], totals["text_bytes"]

    judge = next((e.dataset for e in entrants if e.dataset and e.dataset.shards("val")), None)
    if judge is None:
        raise TokenloomError(
            "there is no text to score: none of these is a run with a validation split.",
            advice="Name some with --text INPUT.",
            option="text",
        )
    for entrant in entrants:
        if entrant.dataset and held_out(entrant.dataset) != held_out(judge):
            warn(
                f"{entrant.name} held out other text than {judge.path} does, so it may have "
                "trained on what is scored here. To be sure, name new text with --text."
            )
    return judge


def _shown(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(map(str, value)) or None
    return "unset" if value is None else f"{value:,}" if type(value) is int else str(value)
