"""The real llama.cpp on our GGUF files, against our tokenizers and transformers' models."""

import contextlib
import json
import random
import shutil
import socket
import subprocess
import time

import numpy as np
import orjson
import pytest
import requests
import tokenizers
from tokenizers.processors import TemplateProcessing

from tokenloom.pipeline.text.chat import Turn, encoder_of, end_ids
from tokenloom.pipeline.text.pretrained import load_tokenizer, tokenizer_config
from tokenloom.pipeline.text.tokenizer import ChatTemplate, Tokenizer
from tokenloom.pipeline.text.vocabulary import learn_bpe
from tokenloom.trainer.runs import gguf_tokenizer
from tokenloom.trainer.runs.export import export

if not shutil.which("llama-server"):
    pytest.skip("needs llama.cpp's llama-server on PATH", allow_module_level=True)
REASON = "compares with PyTorch and transformers, which the `parity` extra installs"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "It's 12,345 o'clock. WE'LL see (x)=3.14159!\r\n\n\t  two  spaces   \n",
    "Größere Bäume, naïve cafe\u0301s, Tiếng Việt",
    "Съешь ещё этих мягких французских булок. Ελληνικά",
    "हिन्दी में किताबें पढ़िए। தமிழ் মাতৃভাষা ภาษาไทยที่นี่ १२३",
    "العَرَبِيَّة لُغَةٌ جَمِيلَةٌ، ١٢٣ עִבְרִית",
    "日本語のテキスト、中文。한국어 ½ Ⅻ ²",
    "\U0001f469\u200d\U0001f52c ❤\ufe0f!\u0301 \u00a0\u3000x\u2028",
    "def f(x):\n    return x['a']  # <|endoftext|> <|im_end|> <|fim_prefix|>\n",
]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "हिन्दी, 12?"}]


def shuffled_texts(count, seed):
    """Pieces of TEXTS in a random order, so that each kind of character meets every other."""
    rng, whole = random.Random(seed), "".join(TEXTS)
    starts = [rng.choices(range(len(whole)), k=30) for _ in range(count)]
    return ["".join(whole[at : at + rng.randint(1, 4)] for at in text) for text in starts]


@contextlib.contextmanager
def serving(folder, out):
    """Export a model, and give a function that posts to a llama-server that runs it."""
    export(folder, out)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["llama-server", "--model", out, "--host", "127.0.0.1", "--port", str(port)]
    words += ["--threads", "1", "--parallel", "1", "--ctx-size", "256", "--offline", "--no-warmup"]
    words += ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
    log, url = out.with_suffix(".log"), f"http://127.0.0.1:{port}"
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=file, stderr=file) as server,
        requests.Session() as session,
    ):
        session.trust_env = False  # no proxy

        def post(path, **body):
            answer = session.post(url + path, json=body, timeout=120)
            assert answer.ok, answer.text
            return answer.json()

        try:
            while True:
                assert server.poll() is None, log.read_text()
                with contextlib.suppress(requests.ConnectionError):
                    if session.get(f"{url}/health", timeout=120).ok:
                        break
                time.sleep(0.05)
            yield post
        finally:
            server.kill()


def save(folder, tokenizer, kind="gpt2", dtype="float32", spare_ids=0, **options):
    """Save a small model whose every weight matters, and return it in float32."""
    sizes = {"hidden_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {} if kind == "gpt2" else {"intermediate_size": 80, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=tokenizer.vocab_size + spare_ids,
        max_position_embeddings=256,
        bos_token_id=tokenizer.first_id,
        eos_token_id=tokenizer.end_of_text_id,
        **sizes | options,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(tokenizer.json)
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config(tokenizer, 256)))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def greedy(model, ids, count, **options):
    made = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **options)
    return made[0, len(ids) :].tolist()


def learned(pattern=None, ignore_merges=False):
    """Without a pattern, what `train:N` learns. Its merges cross the words of any other pattern."""
    sample = [text.encode() for text in (*TEXTS * 20, *shuffled_texts(300, seed=0))]
    spec = orjson.loads(learn_bpe(sample, 3000).json)
    if pattern:
        spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
    spec["model"]["ignore_merges"] = ignore_merges
    return Tokenizer(orjson.dumps(spec))


def with_own_first_token():
    """As Llama 3 has, whose template writes that token too. One more added token is not special."""
    made = tokenizers.Tokenizer.from_buffer(
        learned(gguf_tokenizer._LLAMA3, ignore_merges=True).json
    )
    made.add_special_tokens(["<|begin_of_text|>"])
    made.add_tokens(["two  spaces"])
    first = ("<|begin_of_text|>", made.token_to_id("<|begin_of_text|>"))
    made.post_processor = TemplateProcessing("<|begin_of_text|> $A", special_tokens=[first])
    return Tokenizer(made.to_str())


def with_other_bos_token():
    source = "{% for m in messages %}{{ bos_token + m['content'] + eos_token }}{% endfor %}"
    chat = ChatTemplate(source, "<|fim_middle|>")
    return Tokenizer(load_tokenizer("bytes").with_fim_tokens().json, chat=chat)


TOKENIZERS = {
    "gpt2": lambda: load_tokenizer("gpt2"),
    "smollm": lambda: load_tokenizer(SMOLLM),
    "bytes": lambda: load_tokenizer("bytes"),
    "train:N": learned,
    "llama3": with_own_first_token,
    "dbrx": lambda: learned(gguf_tokenizer._LLAMA3),
    "qwen2": lambda: learned(gguf_tokenizer._QWEN2),
    "other bos_token": with_other_bos_token,
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_text_and_conversations_get_our_ids(name, tmp_path):
    tokenizer = TOKENIZERS[name]().with_fim_tokens().with_chat_template()
    save(tmp_path / "model", tokenizer, spare_ids=3)
    prompt = encoder_of(tokenizer).prompt([Turn(**message) for message in QUESTION])
    with serving(tmp_path / "model", tmp_path / "model.gguf") as post:
        for text in (*TEXTS, *shuffled_texts(100, seed=1)):
            ids = post("/tokenize", content=text, parse_special=False)["tokens"]
            assert ids == tokenizer.encode(text), text
            assert post("/detokenize", tokens=ids)["content"] == text
        specials = tokenizer.specials()
        assert post("/tokenize", content="".join(specials.values()))["tokens"] == list(specials)

        rendered = post("/apply-template", messages=QUESTION)["prompt"]
        assert post("/tokenize", content=rendered, add_special=True)["tokens"] == prompt

        # The model is made to write one token. It ends the reply if it is the end of a turn.
        for text, reason in ("!", "length"), (tokenizer.decode(end_ids(tokenizer)[:1]), "stop"):
            options = {"max_tokens": 3, "logit_bias": [[tokenizer.vocabulary[text], 1000]]}
            answer = post("/v1/chat/completions", messages=QUESTION, **options)
            assert answer["usage"]["prompt_tokens"] == len(prompt)
            assert answer["choices"][0]["finish_reason"] == reason
            assert answer["choices"][0]["message"]["content"] == ("!!!" if text == "!" else "")

        filled = post("/infill", input_prefix="one", input_suffix="two", **options)
        assert filled["prompt"].endswith("<|fim_prefix|>one<|fim_suffix|>two<|fim_middle|>")


LLAMA3_SCALING = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
MODELS = {
    "gpt2": {},
    "gpt2 in float16": {"dtype": "float16"},
    "llama, untied": {"kind": "llama"},
    "llama, tied, in bfloat16": {"kind": "llama", "tie_word_embeddings": True, "dtype": "bfloat16"},
    "llama 3": {"kind": "llama", "rope_parameters": LLAMA3_SCALING, "head_dim": 16},
    "llama with biases": {"kind": "llama", "attention_bias": True, "mlp_bias": True},
    "qwen2": {"kind": "qwen2", "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen2, scaled": {"kind": "qwen2", "rope_parameters": LLAMA3_SCALING},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_prompt_gets_transformers_greedy_tokens_and_their_probabilities(name, tmp_path):
    tokenizer = load_tokenizer("bytes")
    model = save(tmp_path / "model", tokenizer, **MODELS[name])
    ids = [tokenizer.first_id, *tokenizer.encode(TEXTS[0])]
    # llama-server reports no probability for a part of a character, so only ASCII is written.
    banned = list(range(128, 257))
    expected = greedy(model, ids, 24, suppress_tokens=banned)
    with torch.no_grad():
        logits = model(torch.tensor([ids + expected])).logits[0, len(ids) - 1 : -1]
    with serving(tmp_path / "model", tmp_path / "model.gguf") as post:
        options = {"temperature": 0, "n_probs": 1, "logit_bias": [[id, False] for id in banned]}
        answer = post("/completion", prompt=TEXTS[0], n_predict=24, **options)
    assert answer["content"] == tokenizer.decode(expected)
    tops = [step["top_logprobs"][0] for step in answer["completion_probabilities"]]
    best = logits.log_softmax(-1).max(-1)
    assert [top["id"] for top in tops] == best.indices.tolist()
    # llama.cpp looks GPT-2's GELU up in a table of float16.
    tolerance = 5e-3 if name.startswith("gpt2") else 1e-4
    np.testing.assert_allclose([top["logprob"] for top in tops], best.values, atol=tolerance)


def test_smollm_answers_as_in_transformers_and_stops(tmp_path):
    tokenizer = load_tokenizer(SMOLLM)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = encoder_of(tokenizer).prompt([Turn(**messages[0])])
    with serving(SMOLLM, tmp_path / "smollm.gguf") as post:
        [choice] = post("/v1/chat/completions", messages=messages, temperature=0)["choices"]
    (tmp_path / "smollm.gguf").unlink()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    *reply, end = greedy(model, prompt, 40)
    assert tokenizer.decode([end]) == "<|im_end|>"
    assert choice["message"]["content"] == tokenizer.decode(reply)
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
