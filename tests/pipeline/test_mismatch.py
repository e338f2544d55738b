"""The advice for settings that are not the dataset's own works as it is printed."""

import re
import shlex
import shutil

import pytest

from tokenloom import TokenloomError
from tokenloom.cli.main import main
from tokenloom.pipeline.prepare import open_writer
from tokenloom.pipeline.streaming.flush import StreamPolicy
from tokenloom.pipeline.streaming.settings import StreamSettings


@pytest.fixture
def said(tmp_path, monkeypatch, capsys, write_jsonl, prose):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", prose(30, 3))

    def run(flags, status=0, out="out"):
        capsys.readouterr()
        assert main(["prepare", "a.jsonl", "--out", out, *shlex.split(flags)]) == status
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer train:300 --seq-len 32 --mask email --mask ip --drop-repeated-lines",
        "--tokenizer bytes --augment typo:rate=0.1 --augment fim --template 'a {text}'",
        "--tokenizer bytes --augment word_swap --copies 2",
    ],
)
def test_the_advised_flags_go_on_as_before(said, flags):
    said(flags)
    advised = re.search(r"To go on as before, use (.*)\.\n", said("--tokenizer train:400", 1))[1]
    said(advised)


def test_the_dataset_stands_in_for_a_tokenizer_whose_folder_is_not_stored(said, tmp_path):
    said("--tokenizer train:300", out="first")
    shutil.copy("first/tokenizer.json", "mine.json")
    said("--tokenizer mine.json")
    advice = said("--tokenizer bytes --seed 3 --augment typo", 1)
    assert f"use --tokenizer {tmp_path}/out, and leave out --augment and --seed.\n" in advice
    said(f"--tokenizer {tmp_path}/out")


def test_a_stream_is_not_told_to_overwrite(said):
    said("--tokenizer bytes --seq-len 32")
    with (
        open_writer("out", StreamSettings(tokenizer="bytes"), policy=StreamPolicy()) as writer,
        pytest.raises(TokenloomError, match="To go on as before, use --seq-len 32") as raised,
    ):
        writer.check()
    assert "--overwrite" not in raised.value.advice
