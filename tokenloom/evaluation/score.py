"""Scoring a model on inputs as `prepare` takes them, or on a dataset's validation split."""

from collections.abc import Sequence
from typing import Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.inputs.tasks import texts
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.trainer.inference.score import Score, score_dataset, score_texts


def score_inputs(model: str, inputs: Sequence[Any], settings: ReadSettings) -> Score:
    if dataset := _dataset_among(inputs):
        if settings.chat and not Dataset.open(dataset).is_chat:
            raise TokenloomError(
                f"{dataset} holds plain text, so it has no replies to score.",
                advice="Leave out --chat, or score a file of conversations.",
                option="chat",
            )
        return score_dataset(model, dataset)
    return score_texts(model, texts(inputs, settings), settings.chat)


def described(inputs: Sequence[str]) -> str:
    dataset = _dataset_among(inputs)
    return f"the validation split of {dataset}" if dataset else listed(inputs)


def _dataset_among(inputs: Sequence[Any]) -> str | None:
    dataset = next((item for item in inputs if isinstance(item, str) and is_dataset(item)), None)
    if dataset and len(inputs) > 1:
        raise TokenloomError(
            f"{dataset} is a dataset.", advice="Score it alone, without other inputs."
        )
    return dataset
