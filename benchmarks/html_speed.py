"""Extract the pages of Debian's debian-handbook package beside datatrove, and judge the text.

Each side is a whole process with two workers. tokenloom also tokenizes, shuffles and packs.

A page's right text is all of its body but the banner, the logos and the two navigation bars, which
the handbook's markup names. Precision and recall count runs of four words, as Zyte's benchmark of
article extraction does, and are averaged over the pages. A page that gives nothing has no recall.
"""

import argparse
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean, harmonic_mean

import corpus
import lxml.html
from measuring import machine, measure, verdict

from tokenloom.pipeline.dataset import Dataset

TARGET, WORKERS = 1.5, "2"
PEER = Path(__file__).parent / "peers/datatrove_html.py"
FURNITURE = "./div[@id='banner'] | ./p[@id='title'] | ./ul[contains(@class, 'docnav')]"
BLOCKS = ("div", "p", "pre", "br", "li", "dt", "dd", "td", "th", *(f"h{n}" for n in range(1, 7)))

Runs = Counter[tuple[str, ...]]


def runs_of(text: str) -> Runs:
    words = re.findall(r"\w+", text)
    return Counter(zip(words, words[1:], words[2:], words[3:], strict=False))


def right_text(page: Path) -> str:
    body = lxml.html.fromstring(page.read_bytes()).body
    for element in body.xpath(FURNITURE):
        element.drop_tree()
    for element in body.iter(*BLOCKS):
        element.text, element.tail = f" {element.text or ''}", f" {element.tail or ''}"
    return str(body.text_content())


def scores(pages: list[Path], texts: dict[Path, str]) -> tuple[float, float, float]:
    precisions, recalls = [], []
    for page in pages:
        right, found = runs_of(right_text(page)), runs_of(texts.get(page, ""))
        shared = (right & found).total()
        precisions += [shared / found.total()] if found else []
        recalls += [shared / right.total()] if right else []
    both = fmean(precisions), fmean(recalls)
    return *both, harmonic_mean(both)


def ours(root: Path, out: Path) -> tuple[float, dict[Path, str]]:
    words = [sys.executable, "-m", "tokenloom", "prepare", f"{root}/**/*.html", f"--out={out}"]
    seconds = measure([*words, "--dedup=off", f"--workers={WORKERS}"]).seconds
    return seconds, {Path(d["source"]): d["text"] for d in Dataset.open(out).documents()}


def theirs(root: Path, out: Path, peers: Path, mode: str) -> tuple[float, dict[Path, str]]:
    seconds = measure([peers / "bin/python", PEER, root, out, WORKERS, mode]).seconds
    lines = (line for file in out.glob("*.jsonl") for line in file.read_bytes().splitlines())
    return seconds, {root / entry["id"]: entry["text"] for entry in map(json.loads, lines)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="as /usr/share/doc/debian-handbook/html")
    parser.add_argument(
        "--peers", type=Path, default=corpus.ROOT / ".venv-peers", help="datatrove's environment"
    )
    given = parser.parse_args()
    root = given.root.resolve()
    if not (pages := sorted(root.rglob("*.html"))):
        parser.error(f"{root} has no pages. Install or unpack Debian's debian-handbook.")
    with tempfile.TemporaryDirectory() as folder:
        results = {
            "tokenloom": ours(root, Path(folder, "ours")),
            "datatrove": theirs(root, Path(folder, "default"), given.peers, "default"),
            "datatrove, set for recall": theirs(root, Path(folder, "all"), given.peers, "recall"),
        }
    print(f"{len(pages):,} pages; {machine()}\n")
    print("| | pages/s | precision | recall | F1 |\n|---|--:|--:|--:|--:|")
    rates, f1 = {}, {}
    for name, (seconds, texts) in results.items():
        rates[name], (precision, recall, f1[name]) = len(pages) / seconds, scores(pages, texts)
        print(f"| {name} | {rates[name]:.0f} | {precision:.3f} | {recall:.3f} | {f1[name]:.3f} |")
    ratio = rates.pop("tokenloom") / max(rates.values())
    print(f"\n{ratio:.2f}× the quicker peer, against {TARGET}×: {verdict(ratio >= TARGET)}")
    print(f"no worse text: {verdict(f1['tokenloom'] == max(f1.values()))}")


if __name__ == "__main__":
    main()
