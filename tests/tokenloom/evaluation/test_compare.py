import json
import shutil

import pytest

import tokenloom

OVERFITTING = """\
out: out
prepare: {inputs: [text.jsonl], val: [val.jsonl], tokenizer: bytes, seq_len: 32}
train:
  {layers: 1, heads: 2, width: 16, batch_size: 2, learning_rate: 0.03, steps: 100, eval_every: 1,
   patience: 2, sample_tokens: 0, debug: true}
generate: {prompts: [], max_new_tokens: 0}
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_patience_stops_a_run_and_its_best_checkpoint_is_exported(command, write_jsonl, tmp_path):
    def exported_step():
        model = (tmp_path / "out/model/model.safetensors").read_bytes()
        files = sorted(tmp_path.glob("out/run/checkpoints/*/model.safetensors"))
        return next(int(f.parent.name[5:]) for f in files if f.read_bytes() == model)

    write_jsonl(tmp_path / "text.jsonl", ["a" * length for length in range(20, 40)])
    write_jsonl(tmp_path / "val.jsonl", ["Nothing like the text."])
    (tmp_path / "r.yaml").write_text(OVERFITTING)
    printed = command("run", "r.yaml").out
    lines = list(map(json.loads, (tmp_path / "out/run/metrics.jsonl").read_text().splitlines()))
    best = min(lines, key=lambda line: line["val_loss"])
    assert lines[-1]["step"] == best["step"] + 2 < 100 and exported_step() == best["step"]
    assert "It stopped early, as train.patience says." in printed
    assert "Scored out/run/best on" in printed and f"{best['val_loss']:.4f} nats" in printed

    # A run that release 0.1.0 began goes on exporting its last checkpoint.
    record = json.loads((tmp_path / "out/run/run.json").read_text())
    (tmp_path / "out/run/run.json").write_text(json.dumps(record | {"format": 1}))
    assert f"has its {lines[-1]['step']} steps already" in command("run", "r.yaml").out
    assert exported_step() == lines[-1]["step"]


def test_patience_needs_a_validation_split(command, write_jsonl, tmp_path):
    text = write_jsonl(tmp_path / "a.jsonl", ["thread " * 50])
    tokenloom.prepare(text, "data", tokenizer="bytes", seq_len=8, val_fraction=0)
    refusal = command("train", "data", "--out", "run", "--patience", 1, status=1).err
    assert "--patience needs a validation split" in refusal


def test_models_are_scored_alike_and_only_differences_are_shown(command, finished, tmp_path):
    out, _ = finished
    other = shutil.copytree(out / "run", tmp_path / "<b>other")
    record = json.loads((other / "run.json").read_text())
    record["settings"]["seed"] = record["plan"]["seed"] = 9
    (other / "run.json").write_text(json.dumps(record))
    models = [str(out / "run"), "<b>other/best", str(out / "model")]

    found = json.loads(command("compare", *models, "--json").out)
    alone = tokenloom.evaluate(models[0], out / "dataset")
    assert [one["model"] for one in found["models"]] == models
    assert all(one.items() >= alone.items() for one in found["models"])
    assert [one["settings"] for one in found["models"]] == [
        {"train.seed": 0},
        {"train.seed": 9},
        {},
    ]
    page = (tmp_path / "compare.html").read_text()
    assert "<b>other" not in page and "&lt;b&gt;other/best" in page
    first_chart = page.partition("Validation bits per byte by step")[2].partition("</figure>")[0]
    assert first_chart.count("<polyline") == 2 and "colour-1" in first_chart


def test_text_of_your_own_is_scored_as_eval_does(command, finished, tmp_path):
    model = finished[0] / "model"
    (tmp_path / "a.txt").write_text("the loom weaves")
    score = json.loads(command("eval", model, "a.txt", "--json").out)
    assert tokenloom.evaluate(model, "a.txt") == score
    assert (
        tokenloom.evaluate(tokenloom.GPT2.from_pretrained(model), lambda: ["the loom weaves"])
        == score
    )
    assert f"{score['bits_per_byte']:.4f}" in command("compare", model, "--text", "a.txt").out
    assert "Name some with --text" in command("compare", model, status=1).err


@pytest.mark.parametrize("text", [["chats"], ["chats.jsonl", "--chat"]])
def test_a_model_is_refused_before_any_is_scored(command, finished, tmp_path, monkeypatch, text):
    pairs = [{"prompt": f"q{n}", "completion": f"a{n}"} for n in range(20)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    tokenloom.prepare("chats.jsonl", "chats", chat=True, tokenizer="bytes", seq_len=32)
    sizes = {"layers": 1, "heads": 1, "width": 8, "batch_size": 2, "sample_tokens": 0}
    tokenloom.train("chats", "run", steps=1, debug=True, **sizes)
    monkeypatch.setattr(
        "tokenloom.trainer.inference.score._loss_function", lambda _: pytest.fail("it is scored")
    )
    plain = finished[0] / "model"
    refusal = command("compare", "run", plain, "--text", *text, status=1).err
    assert f"{plain} has no chat template" in refusal
