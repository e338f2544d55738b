"""`prepare` and `train` for Python callers: their commands' options, as keywords."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.trainer.settings import TrainSettings

if TYPE_CHECKING:
    from tokenloom.pipeline.preparing import PrepareResult
    from tokenloom.trainer.training import TrainResult

PathLike = str | os.PathLike[str]
Input = PathLike | Callable[[], Iterable[Any]]


def prepare(inputs: Input | Iterable[Input], out: PathLike, **options: Any) -> "PrepareResult":
    """Turn text into a dataset at `out`, as `tokenloom prepare` does.

    `inputs` is a file, a folder, a glob, a generator function, or a list of those.

        prepare("notes.jsonl", out="dataset", tokenizer="train:8192", seq_len=256)
    """
    settings = PrepareSettings.from_mapping(options)
    expected = "an input is a path or a generator function (the function itself, not called)"
    sources = [item if callable(item) else _path(item, expected) for item in _several(inputs)]

    from tokenloom.pipeline import preparing

    return preparing.prepare(sources, _path(out, "out is a path"), settings)


def train(data: PathLike | Iterable[PathLike], out: PathLike, **options: Any) -> "TrainResult":
    """Train a GPT-2 in the folder `out`, as `tokenloom train` does.

    `data` is a folder that `prepare` wrote. The same call again resumes the run.

        train("dataset", out="run", model="small", steps=2000)
    """
    settings = TrainSettings.from_mapping(options)
    datasets = [_path(item, "data is the path of a dataset") for item in _several(data)]

    from tokenloom.trainer import training

    return training.train(datasets, _path(out, "out is a path"), settings)


def _several(value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike) or not isinstance(value, Iterable):
        return [value]
    if isinstance(value, list | tuple):
        return list(value)
    # Path.glob() gives paths, in no fixed order. A called generator gives text, maybe for ever.
    paths = []
    for item in value:
        if not isinstance(item, os.PathLike):
            return [value]
        paths.append(item)
    return sorted(paths, key=os.fspath)


def _path(value: Any, expected: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TokenloomError(f"{expected}, not a {type(value).__name__}.")
    return os.fsdecode(value)
