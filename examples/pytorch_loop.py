"""Train transformers' GPT-2 in PyTorch on a prepared dataset. TensorFlow is not imported.

python examples/pytorch_loop.py TEXT_FILE
"""

import sys
from typing import Any

import torch
import transformers

import tokenloom


def loss_of(model: Any, inputs: dict[str, Any], targets: Any, weights: Any) -> torch.Tensor:
    given = {name: torch.from_numpy(array).long() for name, array in inputs.items()}
    # A row holds several documents. A token sees only the earlier tokens of its own.
    segments = given.pop("segment_ids")
    sees = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
    logits = model(**given, attention_mask=torch.where(sees, 0.0, -torch.inf)).logits
    # The targets are aligned already. As `labels`, the model would shift them again.
    targets, weights = torch.from_numpy(targets).long(), torch.from_numpy(weights)
    nats = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (nats * weights).sum() / weights.sum().clamp(min=1)


def main(text: str, vocab_size: int = 2000, width: int = 128, epochs: int = 2) -> Any:
    tokenloom.prepare(
        text, out="dataset", document="paragraph", tokenizer=f"train:{vocab_size}", seq_len=128
    )
    config = transformers.GPT2Config(
        vocab_size=vocab_size, n_positions=128, n_embd=width, n_layer=2, n_head=4
    )
    model = transformers.GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)

    for epoch in range(epochs):
        for batch in tokenloom.read_batches("dataset", batch_size=16, seed=epoch):
            loss = loss_of(model, *batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        print(f"epoch {epoch + 1}: loss {loss.item():.2f}")
    return model


if __name__ == "__main__":
    main(sys.argv[1])
