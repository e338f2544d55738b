"""The released SmolLM2-135M against transformers' PyTorch model. Downloads 270 MB once."""

import numpy as np
import pytest
import tensorflow as tf

import tokenloom
from tokenloom.trainer.model.objective import Objective

REASON = "compares with PyTorch and transformers, which the `parity` extra installs"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The loom was invented long before writing, and naïve weavers in 日本 knew that"


@pytest.fixture(scope="module")
def ours():
    return tokenloom.Llama.from_pretrained(NAME)


@pytest.fixture(scope="module")
def theirs():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME)


def test_logits_match_on_a_long_text(ours, theirs, tokenizer):
    ids = tokenizer(TEXT * 15, return_tensors="pt").input_ids[:, :256]
    with torch.no_grad():
        expected = theirs(ids).logits.numpy()
    np.testing.assert_allclose(ours(ids.numpy()), expected, rtol=0, atol=1e-3)


def test_the_loss_and_its_gradients_match(ours, tokenizer):
    """The reference is in float64, its loss too. In float32 its own error is over the limit."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float64)
    ids = np.array([tokenizer(TEXT).input_ids])
    batch = ids[:, :-1], ids[:, 1:], tf.ones(ids[:, 1:].shape)
    with tf.GradientTape() as tape:
        loss = Objective(ours.backbone).loss(batch)[0] / batch[1].size
    gradients = tape.gradient(loss, ours.backbone.named_weights())
    logits = theirs(torch.tensor(batch[0])).logits[0]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(batch[1][0]))
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in theirs.model.named_parameters():
        wanted = parameter.grad.numpy()
        limit = 1e-4 * np.abs(wanted).max()
        np.testing.assert_allclose(gradients[name], wanted, rtol=0, atol=limit, err_msg=name)


def test_greedy_text_is_identical(ours, theirs, tokenizer):
    inputs = tokenizer(tokenizer.eos_token + TEXT, return_tensors="pt")
    (ids,) = theirs.generate(**inputs, max_new_tokens=30, do_sample=False)
    assert len(ids) == inputs.input_ids.shape[1] + 30
    assert ours.generate(TEXT, max_new_tokens=30, temperature=0) == tokenizer.decode(ids[1:])
