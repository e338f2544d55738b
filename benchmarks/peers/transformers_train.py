"""Train transformers' PyTorch GPT-2 on random tokens, and write each step's rate to OUT."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("vocabulary", "context", "width", "layers", "heads", "batch-size", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    config = GPT2Config(
        vocab_size=given.vocabulary,
        n_positions=given.context,
        n_embd=given.width,
        n_layer=given.layers,
        n_head=given.heads,
        use_cache=False,
        **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
        **dict.fromkeys(("bos_token_id", "eos_token_id"), given.vocabulary - 1),
    )
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    given.out.mkdir()
    with (given.out / "metrics.jsonl").open("w") as log:
        for ids in torch.randint(given.vocabulary, (given.steps, given.batch_size, given.context)):
            began = time.perf_counter()
            model(ids, labels=ids).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            rate = ids.numel() / (time.perf_counter() - began)
            print(json.dumps({"tokens_per_second": rate}), file=log)


if __name__ == "__main__":
    main()
