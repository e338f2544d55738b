"""A terminal's Ctrl-C, at the moments when a plain KeyboardInterrupt is lost or never comes."""

import os
import subprocess
import sys

import pytest

from tokenloom.cli import commands

PRESS = "import hashlib, os, signal, time\ndef press(): os.killpg(0, signal.SIGINT)\n"
LIBRARY = PRESS + "try:\n    press(); time.sleep(0.1)\nexcept BaseException:\n    pass\n"
MOMENTS = {
    "plain code": "press()",
    "an import that swallows it": "import library",
    "a finalizer": "type('T', (), {'__del__': lambda self: (press(), time.sleep(1))})()",
    "code that makes another error of it": "try: press(); time.sleep(1)\n"
    "    except BaseException: raise RuntimeError",
    "native code": "import threading; threading.Timer(0.2, press).start()\n"
    "    hashlib.pbkdf2_hmac('sha512', b'', b'', 2**31 - 1)",
    "code that swallows the first": "try: press(); time.sleep(1)\n"
    "    except BaseException: press()",
}


def said(folder, *words):
    result = subprocess.run(
        [sys.executable, "-m", "tokenloom", *words],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
        start_new_session=True,
    )
    assert result.returncode == 130, result.stderr
    return result.stderr.splitlines()


def interrupted(folder, *words):
    return [line for line in said(folder, *words) if not line.startswith("Stopping.")]


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_ends_a_command_quietly_in(tmp_path, moment):
    (tmp_path / "library.py").write_text(LIBRARY)
    code = f"{PRESS}def texts():\n    {MOMENTS[moment]}\n    time.sleep(600)\n"
    (tmp_path / "own.py").write_text(code)
    assert interrupted(tmp_path, "init", "own.py:texts") == ["Interrupted."]
    assert "recipe.yaml" not in os.listdir(tmp_path)


@pytest.mark.parametrize("afresh", ["--overwrite", "--set=train.overwrite=true"])
def test_a_command_that_would_start_afresh_is_not_called_resumable(afresh):
    assert commands.interrupted(["run", "recipe.yaml", afresh]).endswith(f"without {afresh}.")


@pytest.mark.parametrize(("command", "value"), [("run", "false"), ("retrain", "true")])
def test_an_overwrite_that_has_no_effect_is_not_warned_of(command, value):
    words = [command, "recipe.yaml", "--set", f"train.overwrite={value}"]
    assert "The same command goes on" in commands.interrupted(words)


def test_a_command_that_resumes_says_so(tmp_path):
    (tmp_path / "own.py").write_text(f"{PRESS}def texts():\n    press(); time.sleep(600)\n")
    words = ["prepare", "own.py:texts", "--out", "d", "--tokenizer", "bytes"]
    (last_words,) = interrupted(tmp_path, *words)
    assert last_words == "Interrupted. The same command goes on from what was saved."


def test_a_loop_that_stops_itself_is_left_to_say_how_to_go_on(tmp_path):
    (tmp_path / "own.py").write_text(
        f"{PRESS}from tokenloom.base.signals import Interruption\n"
        "def texts():\n"
        "    with Interruption() as interruption:\n"
        "        press(); time.sleep(0.1); interruption.stop()\n"
    )
    words = ["prepare", "own.py:texts", "--out", "d", "--tokenizer", "bytes"]
    assert interrupted(tmp_path, *words) == ["Interrupted."]


def test_a_schedule_and_its_cycle_answer_once(tmp_path):
    (tmp_path / "own.py").write_text(
        f"{PRESS}def texts():\n"
        "    try: os.kill(os.getppid(), signal.SIGINT); time.sleep(30)\n"
        "    finally: time.sleep(1.5)\n"
    )
    recipe = "out: out\nprepare: {inputs: ['own.py:texts'], tokenizer: bytes}\n"
    (tmp_path / "recipe.yaml").write_text(recipe)
    lines = said(tmp_path, "retrain", "recipe.yaml", "--schedule", "* * * * * *")
    assert [line.partition(".")[0] for line in lines[1:]] == ["Stopping", "Interrupted"]
