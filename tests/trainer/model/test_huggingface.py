import dataclasses
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tokenloom import GPT2, GPT2Config, TokenloomError
from tokenloom.trainer.runs.locate import locate

CONFIG = GPT2Config(vocab_size=257, n_positions=8, n_embd=8, n_layer=2, n_head=2, dropout=0.2)


@pytest.fixture(scope="module")
def model():
    model = GPT2(CONFIG, seed=5)
    model.tokenizer = "bytes"
    return model


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_a_saved_model_comes_back_the_same(model, folder):
    loaded, ids = GPT2.from_pretrained(folder), np.arange(8)[None]
    assert loaded.config == CONFIG
    assert loaded._tokenizer.sha256 == model._tokenizer.sha256
    np.testing.assert_array_equal(loaded(ids), model(ids))


def test_the_file_holds_the_stated_parameters_and_no_padding(folder):
    assert (
        sum(t.size for t in load_file(folder / "model.safetensors").values()) == CONFIG.parameters
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt_neo"}, "not a GPT-2"),
        ({"activation_function": "relu"}, "activation_function"),
        ({"n_layer": 3}, "lacks h.2"),
        ({"n_layer": 1}, "has no place"),
        ({"n_positions": 9}, r"wpe.weight with the shape \(8, 8\)"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TokenloomError, match=message):
        GPT2.from_pretrained(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_shortened_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(TokenloomError, match=name):
        GPT2.from_pretrained(folder)


def test_a_missing_model_is_reported_without_importing_tensorflow(tmp_path):
    script = """
import sys, pytest
from tokenloom import TokenloomError
from tokenloom.trainer.inference import generate, score
from tokenloom.trainer.runs import export
for function, *rest in [
    (generate.generate_text, "a", None), (score.score_texts, ["a"]), (export.export, "out")
]:
    with pytest.raises(TokenloomError, match="absent does not exist"):
        function("./absent", *rest)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def edit_config(folder, without=(), **changes):
    fields = json.loads((folder / "config.json").read_text()) | changes
    kept = {name: value for name, value in fields.items() if name not in without}
    (folder / "config.json").write_text(json.dumps(kept))


def test_transformers_supplies_what_a_config_leaves_out_or_spells_otherwise(folder):
    edit_config(folder, without=("resid_pdrop", "tie_word_embeddings", "n_embd"), hidden_size=8)
    assert locate(folder).config == dataclasses.replace(CONFIG, dropout=0.1)
    edit_config(folder, activation_function="relu")
    with pytest.raises(TokenloomError, match="activation_function"):
        locate(folder)


def test_only_a_foreign_config_needs_transformers_which_is_quiet_and_runs_no_code(folder):
    foreign = shutil.copytree(folder, folder.with_name("foreign"))
    edit_config(foreign, without=("scale_attn_weights",), auto_map={"AutoConfig": "own.Config"})
    (foreign / "own.py").write_text("raise SystemExit('the folder was trusted')")
    script = """
import sys
sys.modules["torch"] = None  # as if it were not installed
from tokenloom.trainer.runs.locate import locate
ours = locate("model")
assert ours.tokenizer and "transformers" not in sys.modules
assert locate("foreign").config == ours.config
assert "transformers" in sys.modules and "tensorflow" not in sys.modules
"""
    words = [sys.executable, "-c", script]
    done = subprocess.run(words, cwd=folder.parent, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
