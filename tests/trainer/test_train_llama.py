"""`train` and what follows it, with the Llama architecture."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from small_run import ended, launch, run, untimed, weights

import tokenloom
from tokenloom import TokenloomError
from tokenloom.trainer.runs.checkpoints import OPTIMIZER, newest_checkpoint
from tokenloom.trainer.runs.locate import locate

LLAMA = {"architecture": "llama", "steps": 12}
FROM_WEIGHTS = dict.fromkeys(("layers", "heads", "width"))


@pytest.fixture(scope="module")
def llama(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("llama")
    run(data, out, **LLAMA)
    return out


def test_a_new_llama_learns_with_muon_and_is_stored_as_one(llama):
    lines = untimed(llama)
    assert lines[-1]["val_loss"] < lines[0]["loss"] - 0.5
    config = locate(llama).config
    assert (config.model_type, config.intermediate_size, config.head_dim) == ("llama", 64, 8)
    state = load_file(newest_checkpoint(llama) / OPTIMIZER)
    assert {name for name in state if name.endswith(".square")} == {  # only AdamW keeps these
        f"{name}.weight.square"
        for name in (
            "embed_tokens",
            "norm",
            "layers.0.input_layernorm",
            "layers.0.post_attention_layernorm",
        )
    }


@pytest.mark.parametrize(
    ("architecture", "optimizer", "format"),
    [("gpt2", "muon", 2), ("llama", "adamw", 3), ("gpt2", None, 4)],
)
def test_a_run_takes_the_oldest_format_that_holds_it(
    data, tmp_path, architecture, optimizer, format
):
    run(data, tmp_path, architecture=architecture, optimizer=optimizer, steps=1, debug=True)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == format


def test_another_architecture_is_refused_and_naming_the_same_changes_nothing(
    data, llama, copy, tmp_path
):
    with pytest.raises(TokenloomError, match="--architecture was llama and is now unset"):
        run(data, llama, steps=12)
    with pytest.raises(TokenloomError, match="--architecture was gpt2 and is now llama"):
        run(data, copy, architecture="llama")
    with pytest.raises(TokenloomError, match="is a llama model"):
        run(data, tmp_path / "new", architecture="gpt2", init=llama, **FROM_WEIGHTS)
    with pytest.raises(TokenloomError, match="width to a multiple of 4"):
        run(data, tmp_path / "new", architecture="llama", width=18)
    assert not run(data, copy, architecture="gpt2").trained
    assert not run(data, llama, **LLAMA).trained


def test_a_stored_config_that_differs_from_its_checkpoint_s_is_damage(data, llama, tmp_path):
    path = shutil.copytree(llama, tmp_path / "run") / "run.json"
    path.write_text(path.read_text().replace('"rope_theta": 1', '"rope_theta": 3'))
    with pytest.raises(TokenloomError, match=r"run\.json is damaged"):
        run(data, path.parent, **LLAMA)


@pytest.mark.slow
def test_resume_is_exact_and_replicas_that_accumulate_and_recompute_agree(data, llama, tmp_path):
    for name in "same", "replicas":
        shutil.rmtree(newest_checkpoint(shutil.copytree(llama, tmp_path / name)))
    run(data, tmp_path / "same", **LLAMA)
    np.testing.assert_array_equal(weights(tmp_path / "same"), weights(llama))
    assert untimed(tmp_path / "same") == untimed(llama)

    options = {"devices": 2, "accumulate": 2, "recompute": True}
    assert "Resuming after step 7" in ended(launch(data, tmp_path / "replicas", **LLAMA, **options))
    np.testing.assert_allclose(weights(tmp_path / "replicas"), weights(llama), rtol=0, atol=1e-4)


@pytest.mark.slow
def test_fine_tuning_in_float16_goes_on_from_the_weights_and_is_scored(data, llama, tmp_path):
    result = run(data, tmp_path, init=llama, steps=12, precision="float16", **FROM_WEIGHTS)
    assert result.val_loss < untimed(llama)[-1]["val_loss"] - 0.3
    assert tokenloom.evaluate(tmp_path, data)["loss"] == pytest.approx(result.val_loss, rel=1e-3)
