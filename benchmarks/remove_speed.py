"""The time of `remove` and `rebuild` beside that of `prepare`, on the corpus ten times over."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import corpus
import orjson
from measuring import machine, measure, verdict

TOKENLOOM = [sys.executable, "-m", "tokenloom"]
ONE_SECONDS = 5


def timed(what: str, *words: object, limit: float | None = None) -> float:
    cost = measure([*TOKENLOOM, *map(str, words)])
    target = f"{limit:.1f} s: {verdict(cost.seconds <= limit)}" if limit else ""
    print(
        f"| {what} | {cost.seconds:.1f} | {cost.peak_bytes / 1e9:.2f} GB | {target} |", flush=True
    )
    return cost.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", default=corpus.DEFAULT)
    texts = corpus.texts_of(corpus.files_of(parser.parse_args().corpus))
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "text.jsonl"), Path(folder, "dataset")
        whole = (text for number in range(corpus.PASSES) for text in corpus.one_pass(texts, number))
        with source.open("wb") as file:
            for id, text in enumerate(whole):
                file.write(orjson.dumps({"id": id, "text": text}) + b"\n")
        print(f"{machine()}; {source.stat().st_size / 1e9:.2f} GB")
        print("| command | seconds | memory | target |\n|---|--:|--:|---|")
        prepared = timed("`prepare`", "prepare", source, "--out", out, "--id-field=id")
        ids = random.Random(0).sample(range(corpus.PASSES * len(texts)), 101)
        one, *hundred = (f"--id={id}" for id in ids)
        timed("`remove`, one id", "remove", out, "--yes", one, limit=ONE_SECONDS)
        timed("`remove`, 100 ids", "remove", out, "--yes", *hundred, limit=prepared)
        timed("`remove --matching`, with no match", "remove", out, "--matching=ZQXJ")
        timed("`rebuild`", "rebuild", out, "--seq-len=512")


if __name__ == "__main__":
    main()
