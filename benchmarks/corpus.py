"""The benchmarks' text: a folder of JSON Lines files with a "text" field."""

import gzip
import itertools
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import orjson

ROOT = Path(__file__).resolve().parents[1]
DEFAULT = ROOT / "out" / "corpus"
PASSES = 10  # over the corpus, in the large input
_MAKER = ROOT.parent / "shared" / "tools" / "make-corpus"


def files_of(folder: Path) -> list[Path]:
    """The corpus's files. For a folder that does not exist, the 100 MB corpus is made there."""
    if not folder.exists() and _MAKER.exists():
        subprocess.run([sys.executable, _MAKER, folder.resolve()], check=True, stdout=sys.stderr)
    files = sorted(folder.glob("*.jsonl"))
    if not files:
        sys.exit(
            f'{folder} holds no .jsonl file. Name a folder of JSON Lines with a "text" field:\n'
            "make bench CORPUS=FOLDER"
        )
    return files


def write_head(files: list[Path], lines: int, folder: Path) -> None:
    """A smaller corpus: the first lines of each file."""
    folder.mkdir(parents=True)
    for path in files:
        with path.open("rb") as file:
            (folder / path.name).write_bytes(b"".join(itertools.islice(file, lines)))


def texts_of(files: list[Path]) -> list[str]:
    return [orjson.loads(line)["text"] for path in files for line in path.read_bytes().splitlines()]


def one_pass(texts: list[str], number: int) -> Iterator[str]:
    """Documents that no other pass has."""
    return (f"{number} {text}" for text in texts)


def write_jsonl(path: Path, texts: Iterable[str]) -> None:
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        for text in texts:
            file.write(orjson.dumps({"text": text}, option=orjson.OPT_APPEND_NEWLINE))
