"""What `--language` loses and what it removes, on the translations of Debian's handbook.

    python benchmarks/language_quality.py /usr/share/doc/debian-handbook/html [--corpus FOLDER]

A paragraph that equals one of the English edition is English, and any other is in the language of
its translation. Some are English from an older edition, so a paragraph that shares most of its
pairs of words with the English page has no label. Code is given without fences or indentation.
The thresholds were chosen on every second page, and this measures the others.
"""

import argparse
import json
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import lxml.html
from measuring import machine, verdict

from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.cleaning.languages import keep_languages
from tokenloom.pipeline.formats.source import Notes
from tokenloom.pipeline.text.language import checked_codes, size_of

Page = list[tuple[str, str]]  # Labels and texts.


def blocks(path: Path) -> Page:
    found = lxml.html.parse(path).xpath('//div[@class="para"][not(.//div or .//pre)] | //pre')
    texts = [(element.tag, element.text_content()) for element in found]
    return [(tag, t.strip() if tag == "pre" else " ".join(t.split())) for tag, t in texts]


def labelled(path: Path) -> Page:
    english = {text for _, text in blocks(path.parents[1] / "en-US" / path.name)}
    pairs = {pair for text in english for pair in pairwise(text.split())}

    def label(text: str) -> str:
        if text in english:
            return "own" if path.parent.name == "en-US" else "English"
        shared = sum(pair in pairs for pair in pairwise(text.split()))
        return "" if 2 * shared > len(text.split()) else "own"

    return [("code" if tag == "pre" else label(text), text) for tag, text in blocks(path)]


def cleaned(texts: list[str], language: str) -> dict[int, str]:
    batch = DocumentBatch()
    for line, text in enumerate(texts):
        batch.add(text, line)
    keep_languages(batch, checked_codes([language]), Notes())
    return dict(zip(batch.lines, batch.texts, strict=True))


def shares_removed(pages: list[Page], language: str, separator: str) -> list[str]:
    """Code counts only on the pages that are kept, since an English page takes its code along."""
    kept = cleaned([separator.join(text for _, text in page) for page in pages], language)
    sizes, removed = Counter[str](), Counter[str]()
    for at, page in enumerate(pages):
        left = {line.strip() for line in kept.get(at, "").split("\n")}
        for label, text in page:
            for line in map(str.strip, text.split("\n") if label != "code" or left != {""} else []):
                sizes[label] += size_of(line)
                removed[label] += 0 if line in left else size_of(line)
    shares = [
        f"{removed[k] / sizes[k]:.2%}" if sizes[k] else "" for k in ("own", "English", "code")
    ]
    return [f"{sizes['own'] / 1000:.0f}", *shares]


def speed(texts: list[str], language: str) -> float:
    began = time.process_time()
    cleaned(texts, language)
    return sum(map(size_of, texts)) / 1e6 / (time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("handbook", type=Path)
    parser.add_argument("--corpus", type=Path, help="a folder of JSON Lines, to measure speed on")
    parser.add_argument("--one-per-line", action="store_true", help="leave out the blank lines")
    arguments = parser.parse_args()
    separator, row = "\n" if arguments.one_per_line else "\n\n", "{:8}" + "{:>16}" * 5
    print(machine())
    print(row.format("", "own kB", "own lost", "English removed", "code lost", "MB/CPU s"))
    for folder in sorted(arguments.handbook.iterdir()):
        pages = [labelled(path) for path in sorted(folder.glob("*.html"))[1::2]]
        shares = shares_removed(pages, folder.name, separator)
        rate = speed([separator.join(text for _, text in page) for page in pages], folder.name)
        print(row.format(folder.name, *shares, f"{rate:.2f}"), flush=True)
    if arguments.corpus:
        files = sorted(arguments.corpus.glob("*.jsonl"))
        lines = (line for file in files for line in file.read_bytes().splitlines())
        rate = speed([json.loads(line)["text"] for line in lines], "en")
        print(f"The corpus: {rate:.2f} MB per CPU second, where 1 is needed: {verdict(rate >= 1)}")


if __name__ == "__main__":
    main()
