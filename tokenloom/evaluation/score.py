"""Scoring a model on inputs as `prepare` takes them, or on a dataset's validation split."""

from collections.abc import Sequence
from typing import Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.inputs.tasks import texts
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.trainer.inference.score import Score, score_dataset, score_texts
from tokenloom.trainer.model.config import sizes_of
from tokenloom.trainer.runs.locate import locate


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


def suits(model: str, inputs: Sequence[Any], settings: ReadSettings) -> bool:
    """Tell without scoring whether a model can take the inputs. Any can take plain text."""
    files = locate(model)
    tokenizer = files.require_tokenizer()
    if (path := _dataset_among(inputs)) and (dataset := Dataset.open(path)).is_chat:
        has_same_ids = tokenizer.sha256 == dataset.manifest.tokenizer_sha256
        return has_same_ids and dataset.manifest.seq_len <= sizes_of(files.config).context
    return not settings.chat or tokenizer.chat is not None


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
