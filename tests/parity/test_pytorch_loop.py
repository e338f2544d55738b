"""examples/pytorch_loop.py: transformers' model learns from `read_batches`."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tokenloom

REASON = "needs PyTorch, which the `parity` extra installs"
torch = pytest.importorskip("torch", reason=REASON)

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/pytorch_loop.py"


def test_the_model_learns_and_each_document_costs_what_it_does_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("\n\n".join(f"Weaver {n} weaves linen." for n in range(600)))
    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    model = example["main"]("text.txt", vocab_size=280, width=32, epochs=6).eval()

    inputs, targets, weights = next(tokenloom.read_batches("dataset", split="val"))
    assert inputs["segment_ids"].max() > 5 and not weights[-1].any()
    alone = []
    for ids, segments, following in zip(
        inputs["input_ids"], inputs["segment_ids"], targets, strict=True
    ):
        for own in (segments == number for number in range(1, segments.max() + 1)):
            logits = model(torch.tensor(ids[own][None]).long()).logits[0]
            alone += (-logits.log_softmax(-1)[range(own.sum()), following[own]]).tolist()
    packed = example["loss_of"](model, inputs, targets, weights).item()
    assert packed == pytest.approx(np.mean(alone), rel=1e-5)
    assert packed < np.log(280) - 1
