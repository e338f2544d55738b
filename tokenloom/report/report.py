"""Writing the report of a run or a dataset, and gathering what run.html shows."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import scheme
from tokenloom.report.charts import MOST_POINTS, charts_of, curves_of
from tokenloom.report.dataset import write_dataset_page
from tokenloom.report.drops import Drop, examples_of
from tokenloom.report.findings import Finding
from tokenloom.report.page import check_page_path, is_special, write_page
from tokenloom.trainer.model.config import Config, family_of, sizes_of
from tokenloom.trainer.runs import metrics
from tokenloom.trainer.runs.checkpoints import REPORT, RUN_FILE
from tokenloom.trainer.runs.mirror import fetched
from tokenloom.trainer.runs.run import Run

_MOST_SAMPLES = 10


@dataclass(frozen=True)
class _Account:
    """What became of the documents of one of the run's datasets."""

    summary: Mapping[str, Any] | None = None  # None if the dataset cannot be read
    examples: Sequence[Drop] = ()
    moved_to: str = ""
    findings: Sequence[Finding] = ()
    link: str = ""  # to the dataset's own page
    problem: str = ""


def write_report(name: str, out: str | None = None) -> Path:
    """By default the page goes into the run or dataset, or for a URL into the current folder."""
    path = Path(out or (REPORT if scheme(name) else os.path.join(name, REPORT)))
    check_page_path(out or str(path), REPORT)
    if open_storage(name).exists(RUN_FILE):
        _write_run_page(path, _title(name), fetched(name))
    elif is_dataset(name):
        write_dataset_page(path, _title(name), Dataset.open(name))
    else:
        raise _neither(name)
    return path


def _neither(name: str) -> TokenloomError:
    storage = open_storage(name)
    exists = os.path.isfile(name) or storage.exists("")
    cause = "is neither a run nor a finished dataset" if exists else "does not exist"
    advice = "Name a folder that `tokenloom train` or `tokenloom prepare` wrote."
    inside = [storage.path("run")] * storage.exists(f"run/{RUN_FILE}")
    inside += [storage.path("dataset")] * is_dataset(storage.path("dataset"))
    if inside:
        advice = f"Did you mean {' or '.join(inside)}?"
    return TokenloomError(f"{name} {cause}.", advice=advice)


def _title(name: str) -> str:
    """A report gets passed around, so it names no more of the user's folders than it must."""
    return name if scheme(name) else os.path.abspath(name).removeprefix(os.getcwd() + os.sep)


def _write_run_page(path: Path, title: str, folder: Path) -> None:
    run = Run.read(folder)
    curves = curves_of(metrics.read(folder, metrics.FILE))
    samples = metrics.read(folder, metrics.SAMPLES)
    count = len(run.datasets)
    ends = ["data.html"] if count == 1 else [f"data-{n + 1}.html" for n in range(count)]
    pages = [None if is_special(path) else path.with_name(f"{path.stem}-{end}") for end in ends]
    write_page(
        path,
        "run",
        title,
        run=run,
        shape=shape_of(run.plan.config),
        curves=curves,
        charts=charts_of(curves),
        is_thinned=len(curves.get("step", ())) > MOST_POINTS,
        samples=_spread(samples),
        sample_count=len(samples),
        accounts=[_account(run, index, folder, page) for index, page in enumerate(pages)],
        settings=settings_of(run),
    )


def shape_of(config: Config) -> dict[str, int]:
    return sizes_of(config)._asdict() | {"vocabulary": config.vocab_size}


def settings_of(run: Run) -> dict[str, Any]:
    """Return the settings as given, with the trainer's choices for those that were not."""
    chosen = {k: v for k, v in dataclasses.asdict(run.plan).items() if k != "config"}
    chosen["architecture"] = family_of(run.plan.config)
    given = {name: value for name, value in run.settings.items() if value is not None}
    return run.settings | chosen | given


def _spread(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Pick the first sample, the last, and others evenly between them."""
    places = {n * (len(samples) - 1) // (_MOST_SAMPLES - 1) for n in range(_MOST_SAMPLES)}
    return [sample for place, sample in enumerate(samples) if place in places]


def dataset_of(run: Run, index: int, folder: Path) -> Dataset:
    """Open one of the datasets of the run in `folder`, as the run saw it."""
    path = run.datasets[index].path
    try:
        return run.view(index, Dataset.open(path))
    except (TokenloomError, OSError):
        # A recipe's folder moves as a whole, with the dataset beside the run.
        beside = os.path.join(folder.resolve().parent, os.path.basename(path))
        with contextlib.suppress(TokenloomError, OSError):
            return run.view(index, Dataset.open(beside))
        raise


def _account(run: Run, index: int, folder: Path, page: Path | None) -> _Account:
    """Count one of the run's datasets, and write its own page.

    That page quotes the user's documents. It is a file apart, so that the run's can go without it.
    """
    account = _Account()
    try:
        dataset = dataset_of(run, index, folder)
        has_moved = dataset.path.rstrip("/") != run.datasets[index].path.rstrip("/")
        account = _Account(dataset.summary(), examples_of(dataset), dataset.path * has_moved)
        if page is None:
            return account
        findings = write_dataset_page(page, _title(dataset.path), dataset)
        return dataclasses.replace(account, findings=findings, link=quote(os.fsencode(page.name)))
    except (TokenloomError, OSError) as error:
        problem = error.problem if isinstance(error, TokenloomError) else str(error)
        return dataclasses.replace(account, problem=problem)
