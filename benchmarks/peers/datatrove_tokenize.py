"""datatrove's tokenizer with its defaults: datatrove_tokenize.py CORPUS TOKENIZER OUT WORKERS."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer


def main(corpus: str, tokenizer: str, out: str, workers: str) -> None:
    steps = [
        JsonlReader(corpus, glob_pattern="*.jsonl", recursive=False),
        DocumentTokenizer(out, tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>"),
    ]
    count = int(workers)
    LocalPipelineExecutor(steps, tasks=count, workers=count, logging_dir=f"{out}/logs").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
