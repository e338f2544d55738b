"""What a GGUF file holds, and how it is put in place. tests/parity runs llama.cpp on it."""

import errno
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from gguf import GGUFReader, GGUFWriter, TokenType
from tokenizers import AddedToken, Regex, models, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from tokenloom import TokenloomError
from tokenloom.pipeline.text.tokenizer import Tokenizer, byte_tokenizer
from tokenloom.pipeline.text.vocabulary import learn_bpe
from tokenloom.trainer.model.config import LlamaConfig
from tokenloom.trainer.model.huggingface import WEIGHTS, write_folder
from tokenloom.trainer.runs.export import export
from tokenloom.trainer.runs.gguf_tokenizer import add_tokenizer

BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
CONFIG = LlamaConfig(264, 16, 8, 6, 1, 2, 1, 4)
SHAPES = {
    "embed_tokens": (264, 8),
    "norm": (8,),
    "layers.0.input_layernorm": (8,),
    "layers.0.post_attention_layernorm": (8,),
    **{f"layers.0.self_attn.{name}_proj": (8, 8) for name in "qo"},
    **{f"layers.0.self_attn.{name}_proj": (4, 8) for name in "kv"},
    **{f"layers.0.mlp.{name}_proj": (6, 8) for name in ("gate", "up")},
    "layers.0.mlp.down_proj": (8, 6),
}


@pytest.fixture
def model(tmp_path):
    """A Llama in bfloat16, in whose weights each row holds its own number."""
    tensors = {
        f"model.{name}.weight": np.indices(shape)[0].astype(ml_dtypes.bfloat16)
        for name, shape in SHAPES.items()
    }
    tokenizer = byte_tokenizer().with_fim_tokens().with_chat_template()
    write_folder(tmp_path / "model", CONFIG, tensors, tokenizer)
    return tmp_path / "model"


def described(tokenizer):
    writer = GGUFWriter(None, "llama")
    add_tokenizer(writer, tokenizer, tokenizer.vocab_size)
    return {key.rpartition(".")[2]: field.value for key, field in writer.kv_data[0].items()}


def variant(added=(), **parts):
    made = tokenizers.Tokenizer.from_buffer(byte_tokenizer().json)
    made.add_tokens(list(added))
    for name, part in parts.items():
        setattr(made, name, part)
    return Tokenizer.of(made)


def bpe(**options):
    return models.BPE({"a": 0, "<|endoftext|>": 256}, [], **options)


def test_the_file_holds_the_sizes_the_tokenizer_and_the_weights(model, tmp_path):
    export(model, tmp_path / "new" / "model.gguf")
    file = GGUFReader(tmp_path / "new" / "model.gguf")
    fields = {key: field.contents() for key, field in file.fields.items()}
    assert fields["general.architecture"] == "llama"
    assert (fields["llama.attention.head_count"], fields["llama.attention.head_count_kv"]) == (2, 1)
    assert fields["tokenizer.ggml.tokens"][260:] == [
        *("<|im_start|>", "<|im_end|>"),
        *("[PAD262]", "[PAD263]"),
    ]
    kinds = [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * 6 + [TokenType.UNUSED] * 2
    assert fields["tokenizer.ggml.token_type"] == kinds
    names = ("bos", "eos", "eot", "fim_pre", "fim_suf", "fim_mid")
    ids = [fields[f"tokenizer.ggml.{name}_token_id"] for name in names]
    assert ids == [256, 256, 261, 257, 258, 259]
    assert fields["tokenizer.ggml.add_bos_token"] is False
    assert fields["tokenizer.chat_template"] == byte_tokenizer().with_chat_template().chat.source

    tensors = {tensor.name: tensor.data for tensor in file.tensors}
    assert len(tensors) == len(SHAPES) and "output.weight" not in tensors
    assert {tensor.dtype for tensor in tensors.values()} == {np.dtype(np.float32)}
    assert tensors["blk.0.attn_q.weight"][:, 0].tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert tensors["blk.0.attn_k.weight"][:, 0].tolist() == [0, 2, 1, 3]
    assert tensors["blk.0.attn_v.weight"][:, 0].tolist() == [0, 1, 2, 3]


def test_plain_text_follows_the_first_token():
    assert described(byte_tokenizer())["add_bos_token"] is True


def test_a_learned_tokenizer_is_one_that_llama_cpp_knows():
    assert described(learn_bpe([b"warp and weft"] * 9, 265))["pre"] == "qwen35"


@pytest.mark.parametrize(
    ("features", "reason"),
    [
        ({"model": models.WordLevel({"a": 0, "<|endoftext|>": 256}, "a")}, "model is WordLevel"),
        ({"pre_tokenizer": Metaspace()}, "works on characters"),
        ({"model": bpe(end_of_word_suffix="</w>")}, "marks parts of words with '</w>'"),
        ({"model": bpe(unk_token="a")}, "a stand-in for the bytes that it lacks"),
        ({"model": bpe(ignore_merges=True)}, "sets ignore_merges"),
        ({"added": [AddedToken("<mask>", lstrip=True)]}, "'<mask>' sets lstrip"),
        ({"normalizer": normalizers.Sequence([normalizers.NFKC()])}, "the normalizer NFKC"),
        ({"pre_tokenizer": ByteLevel(add_prefix_space=True)}, "a space before each text"),
        ({"pre_tokenizer": BYTES}, "does not split text into words"),
        ({"pre_tokenizer": Sequence([BYTES, Digits()])}, "a Digits step after ByteLevel"),
        ({"pre_tokenizer": Sequence([Digits(), BYTES])}, 'the step {"individual_digits":false'),
        (
            {"pre_tokenizer": Sequence([Split(Regex(r"\w+"), "isolated"), BYTES])},
            r"splits text by \w+, which is not",
        ),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(features, reason):
    with pytest.raises(TokenloomError, match=r"llama\.cpp would not give") as refusal:
        described(variant(**features))
    assert reason in str(refusal.value)


def test_a_tokenizer_that_normalizes_as_qwen_s_is_written_with_a_warning(capsys):
    assert described(variant(normalizer=normalizers.NFC()))["pre"] == "gpt-2"
    assert "Send it text in NFC" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("model.norm.weight", None, "lacks the weight norm.weight"),
        ("model.norm.weight", np.ones(7), r"in the shape \(7,\), and its config.json needs \(8,\)"),
        ("model.norm.bias", np.ones(8), "holds model.norm.bias, for which"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(model, tmp_path, name, tensor, problem):
    tensors = safetensors.numpy.load_file(model / WEIGHTS) | {name: tensor}
    safetensors.numpy.save_file(
        {n: t for n, t in tensors.items() if t is not None}, model / WEIGHTS
    )
    with pytest.raises(TokenloomError, match=problem):
        export(model, tmp_path / "model.gguf")
    assert list(tmp_path.iterdir()) == [model]


def test_a_model_without_a_tokenizer_is_refused(model, tmp_path):
    (model / "tokenizer.json").unlink()
    with pytest.raises(TokenloomError, match=r"has no tokenizer\.json"):
        export(model, tmp_path / "model.gguf")


@pytest.mark.parametrize("content", [b"", b"my notes"])
def test_a_file_that_is_no_gguf_is_not_replaced(model, tmp_path, content):
    (out := tmp_path / "model.gguf").write_bytes(content)
    with pytest.raises(TokenloomError, match="exists and is no GGUF file"):
        export(model, out)
    assert out.read_bytes() == content


def test_a_folder_is_not_replaced(model, tmp_path):
    (tmp_path / "model.gguf").mkdir()
    with pytest.raises(TokenloomError, match="is a folder"):
        export(model, tmp_path / "model.gguf")


def test_an_earlier_file_stays_until_the_new_one_is_whole(model, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (out := tmp_path / "model.gguf").write_bytes(b"GGUF, an earlier one")
    with monkeypatch.context() as patch, pytest.raises(TokenloomError, match="No space left"):
        patch.setattr(GGUFWriter, "write_tensor_data", fail)
        export(model, out)
    assert out.read_bytes() == b"GGUF, an earlier one"
    assert set(tmp_path.iterdir()) == {model, out}
    export(model, out)
    assert len(GGUFReader(out).tensors) == len(SHAPES)


def test_a_bucket_gets_the_same_file_and_keeps_any_other(model, tmp_path, gcs):
    export(model, tmp_path / "model.gguf")
    export(model, f"{gcs.url}/models/new.gguf")
    export(model, gcs.put("models/old.gguf", b"GGUF, an earlier one"))
    with pytest.raises(TokenloomError, match="exists and is no GGUF file"):
        export(model, gcs.put("models/mine.gguf", b"my notes"))
    whole = (tmp_path / "model.gguf").read_bytes()
    assert gcs.files("models") == {"mine.gguf": b"my notes", "new.gguf": whole, "old.gguf": whole}


@pytest.mark.slow
def test_the_command_reads_bfloat16_without_tensorflow(model, tmp_path):
    code = (
        "import sys; sys.modules.update(tensorflow=None, keras=None, torch=None); "
        "from tokenloom.cli.main import main; sys.exit(main(sys.argv[1:]))"
    )
    words = [sys.executable, "-c", code, "export", "model", "--out", "my model.gguf"]
    result = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("Next: llama-server --model 'my model.gguf'\n")
    assert len(GGUFReader(tmp_path / "my model.gguf").tensors) == len(SHAPES)
