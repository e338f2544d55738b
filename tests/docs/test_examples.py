"""The examples run, and the guide leads to them."""

import json
import random
import re
import runpy
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from gguf import GGUFReader

from tokenloom import GPT2, GPT2Config
from tokenloom.cli.main import main
from tokenloom.recipe.load import load_recipe

ROOT = Path(__file__).resolve().parents[2]
NAMES = ["from_scratch", "fine_tune", "custom_loss", "from_generator", "classifier"]


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]


def last_line(run):
    return json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "text.txt"
    path.write_text("\n\n".join(f"Ткач номер {n} ткёт полотно." for n in range(200)), "utf-8")
    return path


@pytest.mark.slow
def test_from_scratch_learns_both_ways(text):
    sizes = {"vocab_size": 280, "seq_len": 32, "width": 16, "layers": 1}
    history = example("from_scratch")(text, **sizes, epochs=3, steps=20).history
    assert history["val_loss"][-1] < history["val_loss"][0] < np.log(280)
    assert last_line("run")["val_loss"] < np.log(280) - 0.3


def test_fine_tuning_lowers_the_loss_and_saves_the_new_weights():
    base = GPT2(GPT2Config(257, 64, 16, 1, 2))
    base.tokenizer = "bytes"
    base.save_pretrained("base")
    losses = example("fine_tune")("base", epochs=3).history["loss"]
    assert losses[2] < losses[1] < losses[0]
    assert not np.allclose(GPT2.from_pretrained("fine-tuned")([[1, 2]]), base([[1, 2]]))


@pytest.mark.slow
def test_a_custom_loss_prints_on_every_step_of_both_loops(text, capsys):
    history = example("custom_loss")(text, debug=True, width=16, layers=1, steps=3).history
    assert capsys.readouterr().out.count("worst token:") >= 6
    logged = last_line("focal-run")
    for confidence in history["confidence"][0], logged["confidence"], logged["val_confidence"]:
        assert 1 / 257 < confidence < 0.05


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_hundred_short_strings_train_both_ways():
    random.seed(0)
    for history in example("from_generator")(epochs=4):
        assert (np.diff(history.history["loss"]) < 0).tolist() == [True] * 3


@pytest.mark.slow
def test_the_classifier_is_right_on_held_out_texts():
    keras.utils.set_random_seed(0)
    accuracies = example("classifier")(epochs=20).history["val_accuracy"]
    assert len(accuracies) == 20
    assert accuracies[-1] > 0.95
    assert keras.models.load_model("classifier.keras", compile=False).num_labels == 3


@pytest.mark.slow
def test_the_chat_recipe_writes_a_gguf_with_the_template(capsys):
    new_model = [
        "prepare.tokenizer=train:400",
        "train.init=null",
        "train.width=16",
        "train.layers=1",
    ]
    changes = [*new_model, "train.steps=2", "out=out", "gguf=a.gguf", "generate.max_new_tokens=2"]
    assert main(["run", str(ROOT / "examples/chat.yaml"), *(f"--set={c}" for c in changes)]) == 0
    assert capsys.readouterr().out.endswith("Next: llama-server --model a.gguf\n")
    assert "<|im_start|>" in GGUFReader("a.gguf").fields["tokenizer.chat_template"].contents()


def test_the_guide_links_to_each_example_and_quotes_the_first():
    guide = (ROOT / "docs/guide.md").read_text(encoding="utf-8")
    for name in (*NAMES, "pytorch_loop"):
        assert f"(../examples/{name}.py)" in guide
    source = (ROOT / f"examples/{NAMES[0]}.py").read_text(encoding="utf-8")
    [block] = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert "".join(block.split()) in "".join(source.split())  # lines break by depth


def test_the_demo_trains_a_tokenizer_on_text_as_it_is():
    recipe = load_recipe(ROOT / "examples/quickstart.yaml")
    assert recipe.inputs == [f"{ROOT}/examples/python_docs.py:documents"]
    assert recipe.prepare.tokenizer.startswith("train:")
    assert not recipe.prepare.augment


def test_the_demo_s_text_is_read_without_importing_what_it_documents():
    script = (
        "import json, runpy, sys\n"
        "texts = list(runpy.run_path(sys.argv[1])['documents']())\n"
        "assert json.dumps.__doc__.partition('\\n')[0] in ''.join(texts)\n"
        "assert not {'antigravity', 'this', 'asyncio'} & set(sys.modules)\n"
        "print(sum(map(len, texts)))\n"
    )
    words = [sys.executable, "-c", script, ROOT / "examples/python_docs.py"]
    assert 1_500_000 < int(subprocess.check_output(words)) < 3_000_000
