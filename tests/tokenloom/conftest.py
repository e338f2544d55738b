import random

import pytest

import tokenloom
from tokenloom.cli import main


@pytest.fixture(scope="session")
def sentences():
    rng = random.Random(0)
    words = ["the", "loom", "weaves", "a", "naïve", "thread", "of", "日本語", "and", "wool"]
    return [f"{number} {' '.join(rng.choices(words, k=12))}." for number in range(1500)]


@pytest.fixture(scope="session")
def prepared(tmp_path_factory, sentences, write_jsonl):
    """A dataset of the sentences, in which three of them were repeated."""
    folder = tmp_path_factory.mktemp("prepared")
    text = write_jsonl(folder / "text.jsonl", sentences + sentences[:3])
    tokenloom.prepare(text, out=folder / "dataset", tokenizer="bytes", seq_len=128)
    return folder / "dataset"


@pytest.fixture
def command(capsys):
    """Run the command line in this process, which saves importing Beam and TensorFlow again."""

    def run(*words, status=0):
        capsys.readouterr()
        ended = main([str(word) for word in words])
        output = capsys.readouterr()
        assert ended == status, output.err
        return output

    return run
