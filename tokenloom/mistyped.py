"""Which option a user meant, be it written as a flag, a recipe key or a keyword."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

from tokenloom.errors import squashed

RECIPE_SUFFIXES = (".yaml", ".yml")  # by which a recipe is told from text, or from a folder

# What other tools call ours. No spelling distance finds these.
_ELSEWHERE_CALLED = {
    "accumulate": "gradient_accumulation_steps grad_accum accumulation_steps",
    "batch_size": "bs per_device_train_batch_size",
    "checkpoint_every": "save_steps save_every save_interval",
    "clip_norm": "grad_clip max_grad_norm",
    "devices": "gpus num_gpus",
    "eval_every": "eval_steps eval_interval",
    "heads": "n_head num_heads",
    "init": "pretrained from_pretrained init_from finetune model_name_or_path",
    "inputs": "data files",
    "layers": "n_layer num_layers depth",
    "learning_rate": "lr",
    "log_every": "logging_steps log_interval",
    "max_new_tokens": "max_length max_tokens length tokens",
    "out": "o output output_dir out_dir",
    "overwrite": "force",
    "precision": "dtype fp16 bf16",
    "seq_len": "block_size context context_length max_length max_seq_length sequence_length",
    "steps": "epochs epoch num_epochs num_train_epochs max_steps max_iters iterations iters",
    "text_field": "column field text_column text_key",
    "tokenizer": "vocab vocab_size",
    "weight_decay": "wd",
    "width": "n_embd d_model hidden_size dim",
    "workers": "jobs num_proc num_workers",
}


def same(word: str, known: Collection[str]) -> str | None:
    """The known name that differs only in case and dashes, or that other tools call `word`."""
    by_letters = {squashed(name): name for name in known}
    ours = (n for n, theirs in _ELSEWHERE_CALLED.items() if _is_among(word, theirs.split()))
    return next(filter(None, (by_letters.get(squashed(name)) for name in (word, *ours))), None)


def meant(
    word: str, own: Collection[str], others: Mapping[str, Collection[str]]
) -> tuple[str | None, list[str]]:
    """The likeliest name and, unless it is among `own`, the keys of `others` that have it."""
    foreign = list(dict.fromkeys(name for names in others.values() for name in names))
    name = same(word, own) or same(word, foreign) or _close(word, own) or _close(word, foreign)
    if name is None or name in own:
        return name, []
    return name, [place for place, names in others.items() if name in names]


def _close(word: str, known: Collection[str]) -> str | None:
    by_letters, letters = {squashed(name): name for name in known}, squashed(word)
    longer = [name for name in by_letters if len(letters) > 2 and name.startswith(letters)]
    close = get_close_matches(letters, longer, 1, 0) or get_close_matches(
        letters, by_letters, 1, 0.72
    )
    return by_letters[close[0]] if close else None


def _is_among(word: str, names: list[str]) -> bool:
    return squashed(word) in map(squashed, names)
