"""Each architecture's config, and how it corresponds to transformers'. Needs no TensorFlow.

Each architecture names its sizes as transformers does. Code outside this folder reads them through
`sizes_of`, which gives them the same names for every architecture.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, InitVar, asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.settings import Shape, check_heads, whole_number

if TYPE_CHECKING:
    from numpy.typing import NDArray

NORM_EPSILON = 1e-5


class Config(Protocol):
    """What every architecture's config has. It is a frozen dataclass, which a run stores."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def vocab_size(self) -> int: ...

    @property
    def dropout(self) -> float: ...

    @property
    def parameters(self) -> int: ...

    def __hash__(self) -> int: ...


class Sizes(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int  # the most tokens that the model sees at once


@dataclass(frozen=True)
class Architecture:
    """How one kind of config corresponds to the fields of a config.json."""

    title: str  # the name in messages
    model_type: str  # the name in config.json
    transformers_class: str
    config: type[Any]
    size_fields: Mapping[str, str]  # the config's own name for each field of `Sizes`
    dropout_fields: tuple[str, ...]  # all are written, and the last is read
    # Other options that change the result, with the values that we compute. The first is written.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    unwritten: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # likewise, but rare
    # Sizes that follow from the config. A config.json may leave them out, and we do.
    derived: Mapping[str, Callable[[Any], int]] = field(default_factory=dict)
    # Fields of the config that a config.json need not state, or spells in its own way.
    special_fields: tuple[str, ...] = ()
    read_special: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda _: {}
    write_special: Callable[[Any], dict[str, Any]] = lambda _: {}

    @property
    def plain_fields(self) -> list[str]:
        """The fields that config.json has as they are, in the order in which it lists them."""
        others = ("dropout", *self.special_fields)
        return [one.name for one in fields(self.config) if one.name not in others]


@dataclass(frozen=True)
class GPT2Config:
    """The size of a model, named as in transformers. It is frozen."""

    vocab_size: int  # the number of token ids
    n_positions: int  # the context length
    n_embd: int  # the width, a multiple of `n_head`
    n_layer: int  # transformer blocks
    n_head: int  # attention heads
    dropout: float = 0.0  # the rate on embeddings, attention and each block's outputs
    _: KW_ONLY
    # These two are not fields, so that a run's plan and a .keras file do not hold them.
    bos_token_id: InitVar[int | None] = None  # for `save_pretrained`, if there is no tokenizer
    eos_token_id: InitVar[int | None] = None  # likewise, and it then ends `generate`

    def __post_init__(self, bos_token_id: int | None, eos_token_id: int | None) -> None:
        _convert(self, whole_number, *_GPT2.plain_fields)
        _check_common(self, bos_token_id, eos_token_id)
        check_heads(self.n_embd, self.n_head, "n_embd", "n_head")

    @property
    def parameters(self) -> int:
        """How many numbers a model of this size exports."""
        width = self.n_embd
        block = 12 * width**2 + 13 * width
        return (self.vocab_size + self.n_positions + 2) * width + self.n_layer * block


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's way to stretch rotary positions over a longer context than it was trained on."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def __post_init__(self) -> None:
        _convert(self, _positive, "factor", "low_freq_factor", "high_freq_factor")
        _convert(self, whole_number, "original_max_position_embeddings")
        if self.high_freq_factor <= self.low_freq_factor:
            raise TokenloomError("high_freq_factor must be above low_freq_factor.")


@dataclass(frozen=True)
class LlamaConfig:
    """The size and the variant of a model of the Llama family, named as in transformers."""

    vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float = NORM_EPSILON
    tie_word_embeddings: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    attention_bias: bool = False  # on queries, keys, values and attention's output
    mlp_bias: bool = False
    model_type: str = "llama"  # or "qwen2", which has biases on queries, keys and values alone
    dropout: float = 0.0  # as in GPT-2, although transformers applies it to attention alone
    _: KW_ONLY
    bos_token_id: InitVar[int | None] = None  # as in `GPT2Config`
    eos_token_id: InitVar[int | None] = None

    def __post_init__(self, bos_token_id: int | None, eos_token_id: int | None) -> None:
        for kind, check in (int, whole_number), (float, _positive), (bool, _boolean):
            names = [one.name for one in fields(self) if one.type is kind]
            _convert(self, check, *(name for name in names if name != "dropout"))
        _check_common(self, bos_token_id, eos_token_id)
        if self.rope_scaling is not None and not isinstance(self.rope_scaling, RopeScaling):
            object.__setattr__(self, "rope_scaling", RopeScaling(**self.rope_scaling))  # as stored
        if self.model_type not in ("llama", "qwen2"):
            raise TokenloomError(f"model_type must be llama or qwen2, not {self.model_type!r}.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise TokenloomError(
                f"num_attention_heads is {self.num_attention_heads}, which is no multiple of "
                f"num_key_value_heads, {self.num_key_value_heads}."
            )
        if self.head_dim % 2:
            raise TokenloomError(
                f"head_dim is {self.head_dim}, and rotary positions need an even number."
            )

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_dim

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_dim

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    @property
    def parameters(self) -> int:
        """How many numbers a model of this size exports."""
        width, inner = self.hidden_size, self.intermediate_size
        block = width * (2 * self.query_width + 2 * self.key_width + 3 * inner + 2)
        block += self.has_qkv_bias * (self.query_width + 2 * self.key_width)
        block += self.attention_bias * width + self.mlp_bias * (2 * inner + width)
        tables = 1 if self.tie_word_embeddings else 2
        return (tables * self.vocab_size + 1) * width + self.num_hidden_layers * block


def _convert(config: Any, check: Callable[[str, Any], Any], *names: str) -> None:
    for name in names:
        object.__setattr__(config, name, check(name, getattr(config, name)))


def _positive(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise TokenloomError(f"{name} must be a number above 0, not {value!r}.", option=name)
    return float(value)


def _boolean(name: str, value: Any) -> bool:
    if value not in (False, True):
        raise TokenloomError(f"{name} must be true or false, not {value!r}.", option=name)
    return bool(value)


def _check_common(config: Config, bos_token_id: int | None, eos_token_id: int | None) -> None:
    """Check and set the special ids and the dropout, which every config has."""
    for name, given in ("bos_token_id", bos_token_id), ("eos_token_id", eos_token_id):
        if given is None:
            continue
        if whole_number(name, given, 0) >= config.vocab_size:
            raise TokenloomError(
                f"{name} is {given}, outside the vocabulary of 0 to {config.vocab_size - 1}.",
                advice="Leave it out, or use a larger vocab_size.",
                option=name,
            )
        object.__setattr__(config, name, int(given))
    rate: Any = config.dropout
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise TokenloomError(
            f"dropout must be at least 0 and below 1, not {rate!r}.", option="dropout"
        )
    object.__setattr__(config, "dropout", float(rate))


def _read_llama(given: Mapping[str, Any]) -> dict[str, Any]:
    width, heads = (whole_number(n, given[n]) for n in ("hidden_size", "num_attention_heads"))
    if others := [kind for kind in given.get("layer_types") or () if kind != "full_attention"]:
        raise _not_implemented("layer_types", others[0], "'full_attention'")
    biases = ("attention_bias", "mlp_bias") if given["model_type"] == "llama" else ()
    return {
        "model_type": given["model_type"],
        "num_key_value_heads": given["num_key_value_heads"] or heads,
        "head_dim": given.get("head_dim") or width // heads,
        **{name: given.get(name, False) for name in biases},
        **_read_rope(given),
    }


def _read_rope(given: Mapping[str, Any]) -> dict[str, Any]:
    """Read transformers 4's rope_theta and rope_scaling, or 5's rope_parameters, as 5 does."""
    name = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    rope = given.get(name) or {}
    if not isinstance(rope, Mapping) or any(isinstance(one, Mapping) for one in rope.values()):
        raise _not_implemented(name, rope, "one set of parameters for all layers")
    if (share := rope.get("partial_rotary_factor")) not in (None, 1):
        raise _not_implemented("partial_rotary_factor", share, "1")
    kind, scaling = rope.get("rope_type", rope.get("type", "default")), None
    if kind == "llama3":
        original = "original_max_position_embeddings"
        values = {one.name: rope.get(one.name) for one in fields(RopeScaling)}
        values[original] = (
            given.get(original) or values[original] or given["max_position_embeddings"]
        )
        scaling = values
    elif kind != "default":
        raise _not_implemented(f"the rope_type of {name}", kind, "'default' and 'llama3'")
    theta = rope.get("rope_theta", given.get("rope_theta", LlamaConfig.rope_theta))
    return {"rope_theta": theta, "rope_scaling": scaling}


def _not_implemented(option: str, value: Any, implemented: str) -> TokenloomError:
    return TokenloomError(f"{option} is {value!r}, and this Llama implements only {implemented}.")


def _write_llama(config: LlamaConfig) -> dict[str, Any]:
    """Spell the rotary positions as transformers 4 does, which 5 and llama.cpp read too."""
    names = ["head_dim", "rope_theta"]
    names += ["attention_bias", "mlp_bias"] if config.model_type == "llama" else []
    scaling = config.rope_scaling and {"rope_type": "llama3", **asdict(config.rope_scaling)}
    return {name: getattr(config, name) for name in names} | {"rope_scaling": scaling}


_GPT2 = Architecture(
    title="GPT-2",
    model_type="gpt2",
    transformers_class="GPT2LMHeadModel",
    config=GPT2Config,
    size_fields={
        "layers": "n_layer",
        "heads": "n_head",
        "width": "n_embd",
        "context": "n_positions",
    },
    dropout_fields=("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    fixed={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "add_cross_attention": (False,),
        "layer_norm_epsilon": (NORM_EPSILON,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "scale_attn_weights": (True,),
        "tie_word_embeddings": (True,),
    },
    derived={"n_inner": lambda config: 4 * config.n_embd},
    write_special=lambda config: {"n_ctx": config.n_positions},  # for llama.cpp's converter
)

_LLAMA = Architecture(
    title="Llama",
    model_type="llama",
    transformers_class="LlamaForCausalLM",
    config=LlamaConfig,
    size_fields={
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "context": "max_position_embeddings",
    },
    dropout_fields=("attention_dropout",),
    fixed={"hidden_act": ("silu", "swish")},
    unwritten={"partial_rotary_factor": (1, None), "rope_interleaved": (False, None)},
    special_fields=(
        "head_dim",
        "rope_theta",
        "rope_scaling",
        "attention_bias",
        "mlp_bias",
        "model_type",
    ),
    read_special=_read_llama,
    write_special=_write_llama,
)

_QWEN2 = replace(
    _LLAMA,
    title="Qwen2",
    model_type="qwen2",
    transformers_class="Qwen2ForCausalLM",
    fixed={**_LLAMA.fixed, "use_sliding_window": (False,)},
)

ARCHITECTURES = {known.model_type: known for known in [_GPT2, _LLAMA, _QWEN2]}


def architecture_of(config: Config) -> Architecture:
    if isinstance(config, LlamaConfig):
        return ARCHITECTURES[config.model_type]
    return next(known for known in ARCHITECTURES.values() if isinstance(config, known.config))


def family_of(config: Config) -> str:
    """Return the value of --architecture that describes the config."""
    return "llama" if isinstance(config, LlamaConfig) else architecture_of(config).model_type


def sizes_of(config: Config) -> Sizes:
    fields = architecture_of(config).size_fields
    return Sizes(**{size: getattr(config, name) for size, name in fields.items()})


def special_ids_of(config: Config) -> dict[str, int | None]:
    """Return the ids that a user gave the config. They count only where there is no tokenizer."""
    return {name: getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")}


def check_ids(ids: "NDArray[Any]", config: Config) -> None:
    outside = ids[(ids < 0) | (ids >= config.vocab_size)]
    if outside.size:
        raise TokenloomError(
            f"the token id {outside[0]} is outside the model's vocabulary, 0 to "
            f"{config.vocab_size - 1}.",
            advice="Use the model's tokenizer, or a larger vocab_size.",
        )


def new_config(vocab_size: int, context: int, shape: Shape, architecture: str | None) -> Config:
    """Return the config of a model that starts from random weights."""
    layers, heads, width = shape
    if architecture != "llama":
        return GPT2Config(vocab_size, context, width, layers, heads)
    # Three matrices of 8/3 times the width hold as much as GPT-2's two of four times.
    inner = -(-width // 24) * 64
    return LlamaConfig(vocab_size, context, width, inner, layers, heads, heads, width // heads)


def stored_config(fields: Mapping[str, Any]) -> Config:
    """Return the config whose fields a run or a .keras file has stored."""
    return (LlamaConfig if "model_type" in fields else GPT2Config)(**fields)
