import json
import random
from pathlib import Path

import pytest

import tokenloom
from tokenloom.pipeline.dataset import Dataset


@pytest.fixture
def prepare(tmp_path):
    """`tokenloom.prepare` with quick defaults, into tmp_path/out. Returns the dataset."""

    def run(inputs, out="out", **options):
        options = {"tokenizer": "bytes", "seq_len": 64, "val_fraction": 0, **options}
        tokenloom.prepare(inputs, out=tmp_path / out, **options)
        return Dataset.open(tmp_path / out)

    return run


@pytest.fixture(scope="session")
def prose():
    """Distinct documents of made-up words, the same for the same arguments."""

    def make(count, words=30, seed=0):
        rng = random.Random(seed)
        letters = "abcdefghijklmnopqrstuvwxyz"
        lexicon = ["".join(rng.choices(letters, k=rng.randint(2, 8))) for _ in range(5000)]
        return [" ".join(rng.choices(lexicon, k=words)) + "." for _ in range(count)]

    return make


@pytest.fixture(scope="session")
def texts_of():
    return lambda dataset, split=None: sorted(d["text"] for d in dataset.documents(split))


@pytest.fixture(scope="session")
def files_of():
    """Every file's bytes, by its name within the folder, or within some of its folders."""

    def read(folder, *within):
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        named = {str(path.relative_to(folder)): path for path in paths}
        return {n: path.read_bytes() for n, path in named.items() if n.startswith(within or "")}

    return read


@pytest.fixture(scope="session")
def rejects_of():
    def read(dataset):
        names = [name for commit in dataset.commits for name in commit.rejects]
        lines = [line for name in names for line in dataset.storage.read(name).splitlines()]
        return sorted(map(json.loads, lines), key=lambda r: (r["source"], r["line"]))

    return read


@pytest.fixture
def folder_of(tmp_path):
    """Write files, given by name, into tmp_path/in, and return that folder."""

    def write(files):
        for name, content in files.items():
            (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "in"

    return write
