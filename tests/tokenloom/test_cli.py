import json
import os
import signal
import subprocess
import sys

import pytest

from tokenloom.commands import COMMANDS, parser_for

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
    result = cli("run", tmp_path / "absent.yaml", ok=False)
    assert result.stderr == f"error: {tmp_path}/absent.yaml: No such file or directory\n"


def test_a_closed_pipe_ends_quietly(prepared):
    words = [*TOKENLOOM, "inspect", prepared, "--documents"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "text" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_ctrl_c_ends_without_a_traceback(tmp_path):
    os.mkfifo(tmp_path / "recipe.yaml")
    with (
        subprocess.Popen(
            [*TOKENLOOM, "run", tmp_path / "recipe.yaml"],
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process,
        open(tmp_path / "recipe.yaml", "w"),  # returns once the command is reading
    ):
        process.send_signal(signal.SIGINT)
        error = process.communicate(timeout=60)[1]
    assert error.startswith("Interrupted.")
    assert process.returncode == 130


def test_documents_are_utf_8_in_any_locale(cli, prepared, sentences):
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    lines = cli("inspect", prepared, "--documents", env=ascii_only, encoding="utf-8").stdout
    assert sorted(json.loads(line)["text"] for line in lines.splitlines()) == sorted(sentences)
