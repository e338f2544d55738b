"""A run's plan: every number that decides its result, with the defaults filled in."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.progress import warn
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.text.tokenizer import CHAT_TOKENS, FIM_TOKENS, Tokenizer
from tokenloom.trainer.model.config import Config, family_of, new_config, sizes_of, stored_config
from tokenloom.trainer.model.huggingface import ModelFiles
from tokenloom.trainer.settings import BALANCED_MUON, TrainSettings


@dataclass(frozen=True)
class RunPlan:
    """A run stores its plan, so a later release's defaults do not change it on resume."""

    config: Config
    steps: int
    batch_size: int
    learning_rate: float
    warmup_steps: int
    weight_decay: float
    clip_norm: float
    seed: int
    token_noise: float
    optimizer: str
    shares: str | None = None  # a run of format 1 has none
    cpu_precision: str | None = None  # what --precision auto means on a CPU, if not float32

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(**{**fields, "config": stored_config(fields["config"])})


def make_plan(
    settings: TrainSettings, datasets: Sequence[Dataset], init: ModelFiles | None
) -> RunPlan:
    """Fill in the defaults, and refuse a dataset that cannot train this model."""
    lead = lead_dataset(datasets)
    manifest = lead.manifest
    if init is None:
        config = new_config(
            manifest.vocab_size, manifest.seq_len, settings.shape, settings.architecture
        )
    else:
        _check_architecture(settings, init.config)
        _check_fits_model(lead, init, str(settings.init))
        # The dataset may add the tokens of chat or fill-in-the-middle to the model's vocabulary.
        grown = max(init.config.vocab_size, manifest.vocab_size)
        config = dataclasses.replace(init.config, vocab_size=grown)
    _check_fills_a_batch(datasets, settings)

    # Weights that Adam has trained are tuned best by Adam.
    optimizer = settings.optimizer or ("adamw" if init else BALANCED_MUON)
    rate = default_rate(config, init is not None, optimizer)
    warmup = min(settings.steps // 10, 100)
    return RunPlan(
        config=dataclasses.replace(config, dropout=settings.dropout),
        steps=settings.steps,
        batch_size=batch_size(settings, manifest.seq_len),
        learning_rate=rate if settings.learning_rate is None else settings.learning_rate,
        warmup_steps=warmup if settings.warmup_steps is None else settings.warmup_steps,
        weight_decay=settings.weight_decay,
        clip_norm=settings.clip_norm,
        seed=settings.seed,
        token_noise=settings.token_noise,
        optimizer=optimizer,
        shares=settings.shares,
    )


def default_rate(config: Config, pretrained: bool, optimizer: str = "adamw") -> float:
    """Return the peak learning rate. Adam's best rate falls roughly as 1 / width.

    At the width of GPT-2 small this gives 5e-4, or 5e-5 for fine-tuning. Muon's updates are scaled
    to the size of Adam's, so the same rate serves both. Balanced Muon does best at four to six
    times that, and began to break down at twelve.
    """
    narrow = 3e-4 if pretrained else 12e-3 if optimizer == BALANCED_MUON else 3e-3
    return round(narrow * min(128 / sizes_of(config).width, 1), 8)


def batch_size(settings: TrainSettings, seq_len: int) -> int:
    """Return the rows of a step on one replica, which is the least that a dataset must hold."""
    return settings.batch_size or min(max(2048 // seq_len, 2), 16)


def for_replicas(plan: RunPlan, settings: TrainSettings, replicas: int, rows: int) -> RunPlan:
    """Give each replica of a new run the default batch, as far as the datasets' `rows` reach.

    This is apart from `make_plan`, because only TensorFlow can count the replicas.
    """
    if settings.batch_size:
        return plan
    wanted = plan.batch_size * replicas
    if rows < wanted and not settings.follow:  # a dataset that is followed will grow
        wanted = max(rows - rows % replicas or rows, plan.batch_size)
    return dataclasses.replace(plan, batch_size=wanted)


def lead_dataset(datasets: Sequence[Dataset]) -> Dataset:
    """Return the dataset whose tokenizer serves for all. They differ at most by added tokens."""
    return max(datasets, key=lambda dataset: (dataset.manifest.vocab_size, dataset.is_chat))


def text_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Return the part of a vocabulary that two tokenizers must share to count as the same."""
    added = {*FIM_TOKENS, *CHAT_TOKENS}
    return {token: id for token, id in tokenizer.vocabulary.items() if token not in added}


def _check_architecture(settings: TrainSettings, config: Config) -> None:
    if settings.architecture not in (None, family_of(config)):
        raise TokenloomError(
            f"--architecture is {settings.architecture}, and {settings.init} is a "
            f"{family_of(config)} model.",
            advice="Leave it out: --init brings its own.",
            option="architecture",
        )


def _check_fits_model(dataset: Dataset, init: ModelFiles, name: str) -> None:
    theirs, ours = init.tokenizer, dataset.tokenizer
    if theirs is None and ours.vocab_size > init.config.vocab_size:
        raise TokenloomError(
            f"{dataset.path} has a vocabulary of {ours.vocab_size:,} tokens, and {name} only "
            f"{init.config.vocab_size:,}.",
            advice="Prepare it with the tokenizer of that model.",
        )
    # Hashes would not do, because each tool saves the same tokenizer in a slightly different way.
    if theirs is not None and text_tokens(theirs) != text_tokens(ours):
        raise TokenloomError(
            f"{dataset.path} was made with another tokenizer than {name}'s, so its ids would mean "
            f"other text to that model.",
            advice=f"Prepare it with --tokenizer {init.name}.",
        )
    if theirs is not None and theirs.end_of_text_id != ours.end_of_text_id:
        warn(
            f"{dataset.path} ends documents with {ours.end_of_text!r}, and {name} with "
            f"{theirs.end_of_text!r}. The run takes the dataset's.\nTo keep the model's, prepare "
            f"the text anew with --tokenizer {init.name}."
        )
    context = sizes_of(init.config).context
    if dataset.manifest.seq_len > context:
        raise TokenloomError(
            f"{dataset.path} has rows of {dataset.manifest.seq_len:,} tokens, and {name} has a "
            f"context of {context:,}.",
            advice=f"Prepare it with --seq-len {context}.",
        )


def _check_fills_a_batch(datasets: Sequence[Dataset], settings: TrainSettings) -> None:
    totals = [dataset.totals("train") for dataset in datasets]
    rows, tokens = (sum(total[name] for total in totals) for name in ("rows", "tokens"))
    seq_len = lead_dataset(datasets).manifest.seq_len
    needed = batch_size(settings, seq_len)
    if rows >= needed:
        return
    # However the tokens are packed, they fill at least tokens / length rows.
    lengths = (2**power for power in range(seq_len.bit_length(), 0, -1))
    length = next((n for n in lengths if tokens // n >= batch_size(settings, n)), None)
    ways = [
        f"train with --batch-size {rows}" if rows else "",
        f"prepare it again with --seq-len {length} --overwrite" if length else "",
    ]
    name = listed(dict.fromkeys(dataset.path for dataset in datasets))
    raise TokenloomError(
        f"{name} is too small for one batch: its {tokens:,} training tokens fill "
        f"{rows:,} of the {needed:,} rows of {seq_len:,} that a step takes.",
        advice=", or ".join(["Add text", *filter(None, ways)]) + ".",
        option="batch_size",
    )
