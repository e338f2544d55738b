"""Converting a Hugging Face folder to llama.cpp's GGUF file. Needs no TensorFlow.

`convert_hf_to_gguf.py`, in llama.cpp's source, converts an exported folder whose tokenizer it
knows. For GPT-2 and SmolLM2 it writes the same tensors as `export`. It does not know a `train:N` or
`bytes` tokenizer, and does not put end-of-text before a GPT-2's prompts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  # NumPy reads bfloat16 only after this import
import numpy as np
from gguf import GGUFWriter, LlamaFileType
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.trainer.model.config import NORM_EPSILON, GPT2Config, LlamaConfig
from tokenloom.trainer.model.huggingface import CONFIG, ModelFiles
from tokenloom.trainer.runs.gguf_tokenizer import add_tokenizer

# Older folders store the causal mask and the rotary frequencies, which are no weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")
_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class _Weight:
    """How one stored tensor goes into the file."""

    name: str  # llama.cpp's
    shape: tuple[int, ...]  # as stored
    transposed: bool = False
    rotary_heads: int = 0  # how many heads' rows are reordered

    def convert(self, tensor: NDArray[Any]) -> NDArray[Any]:
        if self.rotary_heads:
            # transformers rotates row i of a head with row i + half, and llama.cpp's Llama with
            # the next row.
            halves = tensor.reshape(self.rotary_heads, 2, -1, *self.shape[1:])
            return halves.swapaxes(1, 2).reshape(self.shape)
        return tensor.T if self.transposed else tensor


@dataclass
class _Layout:
    """A writer that holds a model's sizes, and the tensors that are to follow them."""

    writer: GGUFWriter
    weights: dict[str, _Weight] = field(default_factory=dict)  # by stored name, without a prefix
    computed: dict[str, NDArray[Any]] = field(default_factory=dict)


def write_gguf(model: ModelFiles, path: Path) -> None:
    """Write a model in float32, in place. It is for the caller to make that atomic."""
    config = model.config
    assert isinstance(config, GPT2Config | LlamaConfig)
    layout = _gpt2(config) if isinstance(config, GPT2Config) else _llama(config)
    writer = layout.writer
    writer.add_file_type(LlamaFileType.ALL_F32)
    add_tokenizer(writer, model.require_tokenizer(), config.vocab_size)
    # The header lists all tensors. Reading them twice keeps only one in memory at a time.
    for name, tensor in _tensors(model, layout):
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), 4 * tensor.size)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, tensor in _tensors(model, layout):
            writer.write_tensor_data(np.ascontiguousarray(tensor, np.float32))
    finally:
        writer.close()


def _tensors(model: ModelFiles, layout: _Layout) -> Iterator[tuple[str, NDArray[Any]]]:
    yield from layout.computed.items()
    missing = dict(layout.weights)
    # Where the file has no head, llama.cpp uses the embeddings.
    unused = _BUFFERS if _HEAD in missing else (*_BUFFERS, _HEAD)
    for path, name, tensor in model.tensors(unused):
        weight = missing.pop(name.removeprefix("transformer.").removeprefix("model."), None)
        if weight is None:
            raise TokenloomError(f"{path} holds {name}, for which its {CONFIG} has no place.")
        if tensor.shape != weight.shape:
            raise TokenloomError(
                f"{path} holds {name} in the shape {tensor.shape}, and its {CONFIG} needs "
                f"{weight.shape}."
            )
        yield weight.name, weight.convert(tensor)
    if missing:
        raise TokenloomError(f"{model.name} lacks the weight {next(iter(missing))}.")


def _gpt2(config: GPT2Config) -> _Layout:
    width, context = config.n_embd, config.n_positions
    writer = GGUFWriter(None, "gpt2")
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(4 * width)
    writer.add_block_count(config.n_layer)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(NORM_EPSILON)

    layers: dict[str, tuple[str, tuple[int, ...]]] = {"ln_f": ("output_norm", (width,))}
    for n in range(config.n_layer):
        layers |= {
            f"h.{n}.ln_1": (f"blk.{n}.attn_norm", (width,)),
            f"h.{n}.attn.c_attn": (f"blk.{n}.attn_qkv", (width, 3 * width)),
            f"h.{n}.attn.c_proj": (f"blk.{n}.attn_output", (width, width)),
            f"h.{n}.ln_2": (f"blk.{n}.ffn_norm", (width,)),
            f"h.{n}.mlp.c_fc": (f"blk.{n}.ffn_up", (width, 4 * width)),
            f"h.{n}.mlp.c_proj": (f"blk.{n}.ffn_down", (4 * width, width)),
        }
    weights = {
        "wte.weight": _Weight("token_embd.weight", (config.vocab_size, width)),
        "wpe.weight": _Weight("position_embd.weight", (context, width)),
    }
    for stored, (name, shape) in layers.items():
        weights[f"{stored}.weight"] = _Weight(f"{name}.weight", shape, transposed=True)
        weights[f"{stored}.bias"] = _Weight(f"{name}.bias", shape[-1:])
    return _Layout(writer, weights)


def _llama(config: LlamaConfig) -> _Layout:
    width, inner = config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    # llama.cpp's Qwen2 has neither scaling nor heads of another size. Its Llama takes biases too.
    as_qwen = config.model_type == "qwen2" and not config.rope_scaling
    as_qwen &= config.query_width == width
    writer = GGUFWriter(None, "qwen2" if as_qwen else "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    weights = {
        "embed_tokens.weight": _Weight("token_embd.weight", (config.vocab_size, width)),
        "norm.weight": _Weight("output_norm.weight", (width,)),
    }
    if not config.tie_word_embeddings:
        weights[_HEAD] = _Weight("output.weight", (config.vocab_size, width))
    block: dict[str, tuple[str, tuple[int, ...], bool]] = {  # a name, a shape, and whether a bias
        "input_layernorm": ("attn_norm", (width,), False),
        "self_attn.q_proj": ("attn_q", (config.query_width, width), config.has_qkv_bias),
        "self_attn.k_proj": ("attn_k", (config.key_width, width), config.has_qkv_bias),
        "self_attn.v_proj": ("attn_v", (config.key_width, width), config.has_qkv_bias),
        "self_attn.o_proj": ("attn_output", (width, config.query_width), config.attention_bias),
        "post_attention_layernorm": ("ffn_norm", (width,), False),
        "mlp.gate_proj": ("ffn_gate", (inner, width), config.mlp_bias),
        "mlp.up_proj": ("ffn_up", (inner, width), config.mlp_bias),
        "mlp.down_proj": ("ffn_down", (width, inner), config.mlp_bias),
    }
    rotary = {} if as_qwen else {"attn_q": heads, "attn_k": kv_heads}
    for n in range(config.num_hidden_layers):
        for stored, (name, shape, has_bias) in block.items():
            parts = {"weight": shape} | ({"bias": shape[:1]} if has_bias else {})
            for part, size in parts.items():
                weight = _Weight(f"blk.{n}.{name}.{part}", size, rotary_heads=rotary.get(name, 0))
                weights[f"layers.{n}.{stored}.{part}"] = weight
    return _Layout(writer, weights, _rope_divisors(config))


def _rope_divisors(config: LlamaConfig) -> dict[str, NDArray[Any]]:
    """Return Llama 3's scaling as llama.cpp takes it: a tensor with each frequency's divisor."""
    if (scaling := config.rope_scaling) is None:
        return {}
    frequencies = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    turns = scaling.original_max_position_embeddings * frequencies / (2 * np.pi)
    # A frequency that turns often within the original context is kept, and a slow one is divided.
    limits = scaling.low_freq_factor, scaling.high_freq_factor
    return {"rope_freqs.weight": 1 / np.interp(turns, limits, (1 / scaling.factor, 1))}
