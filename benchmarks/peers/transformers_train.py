"""Train transformers' PyTorch model on random tokens, and write each step's rate to OUT."""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

SAME = {"use_cache": False, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("vocabulary", "context", "width", "layers", "heads", "batch-size", "steps"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--init", help="a hub model, in place of the sizes")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), required=True)
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    if given.init:
        same = SAME if given.init == "gpt2" else {"use_cache": False}
        model = AutoModelForCausalLM.from_pretrained(given.init, dtype=torch.float32, **same)
    else:
        sizes = {"n_embd": given.width, "n_layer": given.layers, "n_head": given.heads}
        ends = dict.fromkeys(("bos_token_id", "eos_token_id"), given.vocabulary - 1)
        model = GPT2LMHeadModel(
            GPT2Config(
                vocab_size=given.vocabulary, n_positions=given.context, **sizes, **ends, **SAME
            )
        )
    model.train()
    forward = torch.compile(model) if given.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    shape = (given.steps, given.batch_size, given.context)
    given.out.mkdir()
    with (given.out / "metrics.jsonl").open("w") as log:
        for ids in torch.randint(model.config.vocab_size, shape):
            began = time.perf_counter()
            with torch.autocast("cpu", torch.bfloat16, enabled=given.precision == "bfloat16"):
                loss = forward(ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            rate = ids.numel() / (time.perf_counter() - began)
            print(json.dumps({"tokens_per_second": rate}), file=log, flush=True)


if __name__ == "__main__":
    main()
