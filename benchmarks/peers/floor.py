"""The least that preparing can cost: floor.py CORPUS TOKENIZER WORKERS.

It parses with orjson and encodes with gigatoken, a file per process at a time, and keeps nothing.
The tokenizer is loaded once, before the processes fork.
"""

import multiprocessing
import sys
from pathlib import Path

import gigatoken
import numpy  # noqa: F401 (or each process imports it for gigatoken's results)
import orjson


def count_tokens(path: Path) -> int:
    with path.open("rb", 1 << 20) as file:
        return sum(len(encode(orjson.loads(line)["text"])) for line in file)


if __name__ == "__main__":
    corpus, tokenizer, workers = sys.argv[1:]
    encode = gigatoken.Tokenizer.from_json(Path(tokenizer).read_bytes()).backend.encode
    with multiprocessing.get_context("fork").Pool(int(workers)) as pool:
        print(sum(pool.imap_unordered(count_tokens, sorted(Path(corpus).glob("*.jsonl")))))
