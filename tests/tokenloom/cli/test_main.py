import json
import os
import subprocess
import sys

import pytest

import tokenloom
from tokenloom.cli.commands import COMMANDS, parser_for

TOKENLOOM = [sys.executable, "-m", "tokenloom"]


def imported_by(*words):
    command = [sys.executable, "-X", "importtime", "-m", "tokenloom", *map(str, words)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


@pytest.mark.parametrize("words", [["--help"], ["prepare", "--help"], ["train", "--help"]])
def test_help_imports_nothing_slow(words):
    modules = imported_by(*words)
    assert "tokenloom" in modules
    assert not modules & {"apache_beam", "tensorflow", "keras", "numpy", "pyarrow", "tokenizers"}


def test_inspect_imports_neither_beam_nor_tensorflow(prepared):
    modules = imported_by("inspect", prepared, "--verify")
    assert "pyarrow" in modules
    assert not modules & {"apache_beam", "tensorflow"}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_is_listed_and_has_help(command, name):
    assert f"\n  {name} " in command("--help").out
    assert parser_for(name).format_help().startswith(f"usage: tokenloom {name} ")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prepair a", "Did you mean prepare?"),
        ("prepare a --ot d", "there is no option --ot. Did you mean --out?"),
        ("prepare a --out d --seq_len=8", "Did you mean --seq-len?"),
        ("train d --out r --batch 8", "Did you mean --batch-size?"),
        ("train d --out r --step 8", "there is no option --step."),
        ("train d --out r -steps 8", "Did you mean --steps?"),
        ("train d --out r --lr 1", "Did you mean --learning-rate?"),
        ("train d --out r --epochs 3", "Did you mean --steps?"),
        ("train d --out r --batchsize 8", "Did you mean --batch-size?"),
        ("train d --output r", "Did you mean --out?"),
        ("train d -o r", "Did you mean --out?"),
        (
            "train d --out r --seq_len 8",
            "--seq-len is an option of prepare, stream, preview and rebuild.",
        ),
        ("run r.yaml --lr 1", "write --set train.learning_rate=... or"),
        ("generate m --prompt Once", "without a flag"),
        ("train d --out r --resume", "The same command again goes on"),
        ("r.yaml", "Did you mean tokenloom run r.yaml?"),
        ("run r.yaml train.steps=5", "write --set KEY=VALUE"),
        ("evaluate m a", "Did you mean eval?"),
        ("train d", "required: --out"),
    ],
)
def test_a_mistyped_command_line_is_refused_with_the_right_word(command, line, message):
    output = command(*line.split(), status=2)
    assert message in output.err
    assert output.out == ""


def test_a_bad_value_is_refused_by_its_flag(command):
    error = command("train", "d", "--out", "r", "--steps", "ten", status=1).err
    assert error == "error: --steps must be a whole number, not 'ten'.\n"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("train d --out r --optimizer adam", "adamw"),
        ("train d --out r --model smal", "small"),
        ("train d --out r --precision bf16", "bfloat16"),
        ("prepare a --out d --normalize nfkc", "NFKC"),
        ("prepare a --out d --tokenizer bpe:8192", "train:8192"),
        ("preview a --augment word-swap", "word_swap"),
        ("preview a --augment typo=0.1", "typo"),
        ("preview a --augment typo:probability=1", "p"),
        ("preview a --augment typo:layout=QWERTZ", "qwertz"),
    ],
)
def test_a_mistyped_value_is_refused_with_the_right_word(command, line, meant):
    assert f"Did you mean {meant}?" in command(*line.split(), status=1).err


@pytest.mark.parametrize(
    ("keyword", "hint"),
    [
        ("lr", "Did you mean learning_rate"),
        ("metric", "Did you mean metrics"),
        ("seq_len", "option of prepare"),
    ],
)
def test_a_mistyped_keyword_is_refused_with_the_right_word(keyword, hint):
    with pytest.raises(tokenloom.TokenloomError, match=hint):
        tokenloom.train("d", out="r", **{keyword: 1})


@pytest.mark.parametrize("name", ["distilgpt2", "someone/gpt2-small-dutch", "old-run"])
def test_weights_given_as_a_size_are_sent_to_init(command, name):
    assert "use --init" in command("train", "d", "--out", "r", "--model", name, status=1).err


def test_a_bad_value_from_python_is_refused_by_its_keyword():
    with pytest.raises(tokenloom.TokenloomError, match=r"^batch_size must be at least 1, not 0"):
        tokenloom.train("d", out="r", batch_size=0)


def test_inputs_may_follow_flags():
    arguments = parser_for("prepare").parse(["a", "--out", "d", "b", "--augment", "typo", "c"])
    assert (arguments.inputs, arguments.augment) == (["a", "b", "c"], ["typo"])


@pytest.mark.parametrize(
    "words", [["--seed", "1", "--", "m", "--x"], ["m", "--seed", "1", "--", "--x"]]
)
def test_a_prompt_may_begin_with_a_dash(words):
    arguments = parser_for("generate").parse(words)
    assert (arguments.model, arguments.prompt, arguments.seed) == ("m", "--x", "1")


def test_a_system_error_names_the_file(cli, tmp_path):
    (tmp_path / "file").touch()
    result = cli("run", tmp_path / "file/recipe.yaml", ok=False)
    assert result.stderr == f"error: {tmp_path}/file/recipe.yaml: Not a directory\n"


def test_a_closed_pipe_ends_quietly(prepared):
    words = [*TOKENLOOM, "inspect", prepared, "--documents"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "text" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_documents_are_utf_8_in_any_locale(cli, prepared, sentences):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    lines = cli("inspect", prepared, "--documents", env=ascii_only, encoding="utf-8").stdout
    assert sorted(json.loads(line)["text"] for line in lines.splitlines()) == sorted(sentences)
