"""Small random models of each variant of the Llama family, against transformers' PyTorch ones."""

import json

import numpy as np
import pytest
import tensorflow as tf

from tokenloom import Llama
from tokenloom.trainer.model.objective import Objective

REASON = "compares with PyTorch and transformers, which the `parity` extra installs"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

IDS = np.random.default_rng(0).integers(0, 300, (2, 257))
SIZES = {
    "vocab_size": 300,
    "max_position_embeddings": 256,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "bos_token_id": None,
    "eos_token_id": None,
}
# With heads of 16, this leaves two frequencies as they are, blends one, and slows five.
LLAMA_3 = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 96,
}
VARIANTS = {
    "untied, with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": (
        "llama",
        {
            "num_key_value_heads": 2,
            "head_dim": 16,
            "rope_parameters": LLAMA_3,
            "tie_word_embeddings": True,
            "rms_norm_eps": 0.01,
        },
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
}


@pytest.fixture(scope="module", params=VARIANTS)
def theirs(request):
    kind, fields = VARIANTS[request.param]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # biases of 0 and gains of 1 would hide mistakes
        parameter.data += 0.2 * torch.randn(parameter.shape)
    return model


@pytest.fixture(scope="module")
def ours(theirs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("theirs")
    theirs.save_pretrained(folder)
    return Llama.from_pretrained(folder)


def logits_of(model, ids):
    return model(torch.tensor(ids)).logits.detach().numpy()


def test_logits_match(ours, theirs):
    expected = logits_of(theirs, IDS[:, :-1])
    np.testing.assert_allclose(ours(IDS[:, :-1]), expected, rtol=0, atol=1e-4)
    assert ours.config.parameters == theirs.num_parameters()


def test_the_compiled_loss_and_gradients_of_packed_rows_are_those_of_each_document(ours, theirs):
    inputs, targets, cut = IDS[:, :-1], IDS[:, 1:], 100
    segments = np.broadcast_to(1 + (np.arange(256) >= cut), inputs.shape)

    @tf.function(jit_compile=True)
    def step(inputs, targets):
        with tf.GradientTape() as tape:
            loss, _ = Objective(ours.backbone).loss((inputs, targets, tf.ones(targets.shape)))
        return loss, tape.gradient(loss, ours.backbone.named_weights())

    loss, gradients = step({"input_ids": inputs, "segment_ids": segments}, targets)
    parts = [theirs(torch.tensor(part)).logits for part in np.split(inputs, [cut], 1)]
    logits = torch.cat(parts, 1).transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-5)
    parameters = {name.removeprefix("model."): one for name, one in theirs.named_parameters()}
    assert gradients.keys() == parameters.keys()
    for name, parameter in parameters.items():
        wanted = parameter.grad.numpy()
        got, limit = gradients[name][: len(wanted)], 1e-4 * np.abs(wanted).max()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=name)


def test_greedy_ids_are_identical(ours, theirs):
    (expected,) = theirs.generate(torch.tensor(IDS[:1, :40]), max_new_tokens=30, do_sample=False)
    assert ours.generate(IDS[0, :40], max_new_tokens=30, temperature=0) == expected.tolist()


def test_an_export_is_the_same_model_to_both(ours, theirs, tmp_path):
    ours.save_pretrained(tmp_path)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert type(again) is type(theirs) and not any(report.values())
    np.testing.assert_allclose(logits_of(again, IDS[:, 1:]), logits_of(theirs, IDS[:, 1:]), 0, 1e-5)
    # transformers 4 would ignore rope_parameters, and so compute another model.
    assert "rope_parameters" not in json.loads((tmp_path / "config.json").read_text())
    assert Llama.from_pretrained(tmp_path).config == ours.config == Llama(theirs.config).config
