"""The size of a GPT-2, and its form in a Hugging Face config.json. Needs no TensorFlow."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import TokenloomError

NORM_EPSILON = 1e-5

# What transformers assumes where config.json is silent: GPT-2 small.
_SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}

# Options of transformers' GPT-2 that change the result, with the values that this model computes.
_FIXED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "add_cross_attention": (False,),
    "layer_norm_epsilon": (NORM_EPSILON,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "tie_word_embeddings": (True,),
}


@dataclass(frozen=True)
class GPT2Config:
    """Named as in transformers: `n_positions` is the context length and `n_embd` the width."""

    vocab_size: int
    n_positions: int
    n_embd: int
    n_layer: int
    n_head: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        for name in _SIZES:
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
                raise TokenloomError(f"{name} must be a whole number above 0, not {value!r}.")
            object.__setattr__(self, name, int(value))
        rate: Any = self.dropout
        if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
            raise TokenloomError(f"dropout must be at least 0 and below 1, not {rate!r}.")
        object.__setattr__(self, "dropout", float(rate))
        if self.n_embd % self.n_head:
            heads = max(count for count in range(1, self.n_head) if self.n_embd % count == 0)
            raise TokenloomError(
                f"a width (n_embd) of {self.n_embd} does not divide among {self.n_head} heads "
                f"(n_head).\nUse a width that is a multiple of {self.n_head}, or {heads} heads."
            )

    @property
    def parameters(self) -> int:
        """How many numbers an export holds."""
        width = self.n_embd
        block = 12 * width**2 + 13 * width
        return (self.vocab_size + self.n_positions + 2) * width + self.n_layer * block

    def _check_ids(self, ids: NDArray[np.integer]) -> None:
        outside = ids[(ids < 0) | (ids >= self.vocab_size)]
        if outside.size:
            raise TokenloomError(
                f"the token id {outside[0]} is outside the model's vocabulary, 0 to "
                f"{self.vocab_size - 1}.\nUse the model's tokenizer, or a larger vocab_size."
            )


def from_hugging_face(fields: Mapping[str, Any], source: str) -> GPT2Config:
    if (kind := fields.get("model_type")) != "gpt2":
        raise TokenloomError(f'{source} is not a GPT-2: its model_type is {kind!r}, not "gpt2".')
    sizes = {name: fields.get(name, default) for name, default in _SIZES.items()}
    try:
        config = GPT2Config(**sizes, dropout=fields.get("resid_pdrop", 0.1))
    except TokenloomError as error:
        raise TokenloomError(f"{source}: {error}") from None
    for name, allowed in {**_FIXED, "n_inner": (4 * config.n_embd, None)}.items():
        if fields.get(name, allowed[0]) not in allowed:
            raise TokenloomError(
                f"{source} sets {name} to {fields[name]!r}, and this GPT-2 implements "
                f"only {allowed[0]!r}."
            )
    return config


def to_hugging_face(config: GPT2Config) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        **{name: getattr(config, name) for name in _SIZES},
        **{name: allowed[0] for name, allowed in _FIXED.items()},
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), config.dropout),
    }
