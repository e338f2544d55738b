import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import tokenloom
from tokenloom.cli.diff import marked
from tokenloom.pipeline.dataset import Dataset

LANGUAGE_MODEL = Path(__file__).parents[2] / "pipeline/augment/language_model.py"


def test_it_shows_the_copy_that_prepare_makes(command, tmp_path):
    (path := tmp_path / "a.txt").write_text("the loom weaves a thread of wool")
    shown = command("preview", path, "--augment", "typo:rate=0.3", "--seed", 5).out
    options = {"augment": "typo:rate=0.3", "seed": 5, "val_fraction": 0, "seq_len": 64}
    tokenloom.prepare(path, out=tmp_path / "out", tokenizer="bytes", **options)
    (copy,) = (d["text"] for d in Dataset.open(tmp_path / "out").documents() if d["variant"])
    assert f"  after   {copy}\n" in re.sub(r"\{\+|\+\}", "", shown)


def test_it_cleans_as_prepare_does(command, tmp_path):
    (path := tmp_path / "a.txt").write_text("short\nwrite to ada@example.com today\n")
    options = [
        "--document",
        "line",
        "--mask",
        "email",
        "--min-chars",
        "9",
        "--augment",
        "typo:rate=0",
    ]
    shown = command("preview", path, *options)
    assert re.findall("before  (.*)", shown.out) == ["write to <EMAIL> today"]
    assert shown.err == "Cleaning dropped 1 as too short.\n"


def test_an_endless_generator_is_shown_without_beam_or_tensorflow(tmp_path):
    (tmp_path / "own.py").write_text("def texts():\n    while True:\n        yield 'ab\\x1b'\n")
    code = (
        "import sys; from tokenloom.cli.main import main;"
        "main(['preview', 'own.py:texts', '--augment', 'case:rate=1', '--count', '2']);"
        "assert not {'apache_beam', 'tensorflow'} & set(sys.modules)"
    )
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, timeout=30)
    assert shown.count(b"  after   {+AB+}\\x1b\n") == 2


def test_a_long_text_is_shortened_around_its_change():
    filler = "".join(f"word{number} " for number in range(5000))
    before, after = marked(f"{filler}old {filler}", f"{filler}new {filler}", colour=False)
    assert "[-old-]" in before and "{+new+}" in after and len(after) < 200


def test_it_asks_a_language_model_once_for_each_document_shown(command, tmp_path):
    (path := tmp_path / "a.txt").write_text("wool\nflax\nsilk\n")
    options = ["--document=line", "--count=2", "--augment=fim", "--tokenizer=bytes"]
    with runpy.run_path(str(LANGUAGE_MODEL))["serving"]() as model:
        shown = command("preview", path, *options, "--augment", f"{model.spec},concurrency=1")
    assert model.texts == ["wool", "flax"] and "holds no document out" in shown.err
    assert re.findall("after   (.*)", shown.out) == ["{+WOOL #1+}", "{+FLAX #2+}"]


def test_of_a_conversation_it_shows_the_user_s_turns(command, tmp_path):
    turns = {"system": "be brief", "user": "why", "assistant": "because"}
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    shown = command("preview", path, "--chat", "--augment", "case:rate=1").out
    assert shown == f"{path}, line 1, turn 2\n  before  [-why-]\n  after   {{+WHY+}}\n\n"
