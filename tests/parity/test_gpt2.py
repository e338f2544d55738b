"""The released GPT-2 against transformers' PyTorch model. Downloads 550 MB once."""

import numpy as np
import pytest

import tokenloom

REASON = "compares with PyTorch and transformers, which the `parity` extra installs"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

NAME = "openai-community/gpt2"
TEXT = "The loom was invented long before writing, and naïve weavers in 日本 knew that"


@pytest.fixture(scope="module")
def ours():
    return tokenloom.GPT2.from_pretrained(NAME)


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def test_logits_match(ours, theirs, tokenizer):
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = theirs(ids).logits.numpy()
    np.testing.assert_allclose(ours(ids.numpy()), expected, rtol=0, atol=1e-3)


def test_log_probabilities_match_on_a_long_repeating_text(ours, theirs, tokenizer):
    # Here float32 rounding shifts all logits of a position together: PyTorch's own are 5e-3 from
    # its float64 result, and ours 3e-3. The softmax removes that shift.
    ids = tokenizer(TEXT * 13, return_tensors="pt").input_ids[:, :256]
    with torch.no_grad():
        expected = theirs(ids).logits.log_softmax(-1)
    got = torch.tensor(ours(ids.numpy()).numpy()).log_softmax(-1)
    torch.testing.assert_close(got, expected, rtol=0, atol=1e-3)


def test_greedy_text_is_identical(ours, theirs, tokenizer):
    inputs = tokenizer(tokenizer.eos_token + TEXT, return_tensors="pt")
    (ids,) = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)
    assert len(ids) == inputs.input_ids.shape[1] + 30
    assert ours.generate(TEXT, max_new_tokens=30, temperature=0) == tokenizer.decode(ids[1:])
