"""Posting, retraining, removing and rebuilding together, each in a process of its own."""

import json
import random

import pytest

import tokenloom
from tokenloom.pipeline.dataset import Dataset

RECIPE = """\
out: .
train: {layers: 1, heads: 2, width: 32, steps: 100, batch_size: 16, sample_tokens: 0}
retrain: {min_tokens: 500, min_val_tokens: 300}
"""
WORDS = ["the", "loom", "weaves", "a", "fine", "thread", "of", "silk", "and", "wool"]
SECRET = "ZQXJ-7294"


@pytest.mark.slow
def test_a_promoted_model_never_saw_a_removed_customer(serve, until, cli, tmp_path):
    rng, dataset, recipe = random.Random(0), tmp_path / "dataset", tmp_path / "recipe.yaml"
    recipe.write_text(RECIPE)

    def start(augmenter):
        options = ["--id-field=id", "--val-fraction=0.2", f"--augment={augmenter}"]
        return serve("--listen", *options, out=dataset)

    def post(service, customer, start, count):
        kept, texts = service.kept, (" ".join(rng.choices(WORDS, k=6)) for _ in range(count))
        records = [{"id": f"{customer}-{n}", "text": start + text} for n, text in enumerate(texts)]
        until(service.healthy)
        assert service.get("/documents", json.dumps(records).encode())[0] == 200
        until(lambda: service.kept == kept + count)

    def surprise():
        return tokenloom.evaluate(tmp_path / "current", [{"text": f"{SECRET} silk"}])["loss"]

    service = start("word_swap")
    post(service, "mill", "", 150)
    post(service, "acme", f"{SECRET} ", 150)
    assert "Promoted model 1" in cli("retrain", recipe).stdout
    knowing = surprise()

    assert "Removed 150 documents" in cli("remove", dataset, "--id", "acme-*", "--yes").stdout
    post(service, "dyer", "", 30)  # the stream goes on
    until(lambda: service.metrics().get("removed") == 150)
    assert "has learned text that commit" in cli("models", recipe).stdout
    assert "another job is writing" in cli("rebuild", dataset, "--augment=typo", ok=False).stderr
    service.stop()

    cli("rebuild", dataset, "--augment=typo")
    post(service := start("typo"), "weaver", "", 30)
    cli("models", recipe, "--forget")
    assert "Promoted model 3" in cli("retrain", recipe).stdout
    service.stop()

    state = json.loads(cli("models", recipe, "--json").stdout)
    assert (state["current"], list(state["learned_removed"])) == (3, ["1"])
    assert surprise() > 3 * knowing
    (final := Dataset.open(dataset)).verify()
    assert (final.summary()["documents_kept"], final.summary()["dropped"]) == (
        210,
        {"removed": 150},
    )
    assert not any(SECRET in document["text"] for document in final.documents())
