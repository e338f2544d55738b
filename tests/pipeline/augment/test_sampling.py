import hashlib
import json
import random

import pytest

import tokenloom
from tokenloom import TokenloomError
from tokenloom.pipeline.augment import chain, sampling
from tokenloom.pipeline.dataset import Dataset


def copies_of(dataset):
    return [document for document in dataset.documents() if document["variant"]]


def runs_of(texts, length):
    return {text[at : at + length] for text in texts for at in range(len(text) - length + 1)}


@pytest.mark.parametrize(
    "words",
    [
        "the loom weaves a thread of wool and silk ",
        "станок ткёт нить из шерсти и шёлка ",
        "織機は 羊毛と 絹の 糸を 織る 。 🧶",
    ],
)
@pytest.mark.parametrize("count", [12, 40, 2000])
def test_a_copy_is_new_text_of_about_its_original_s_length(words, count):
    rng, joint = random.Random(0), " " * words.endswith(" ")
    texts = [joint.join(rng.choices(words.split(), k=count)) for _ in range(30)]
    copies = tokenloom.augment(texts, "ngram")
    assert all(0.7 < len(c) / len(t) < 1.3 for c, t in zip(copies, texts, strict=True))
    assert set("".join(copies)) <= set("".join(texts))
    assert not set(copies) & set(texts)
    written = [c[at : at + 3] for c in copies for at in range(len(c) - 2)]
    assert sum(map(runs_of(texts, 3).__contains__, written)) > 0.8 * len(written)


def test_without_a_discount_every_run_of_a_short_copy_is_from_the_text(prose):
    texts = prose(100, 8)
    copies = tokenloom.augment(texts, "ngram:order=3,discount=0")
    pieces = [piece for copy in copies for piece in copy.split(".")]
    assert runs_of((piece.strip() for piece in pieces), 3) <= runs_of(texts, 3)


def test_the_model_is_learned_from_training_text_once(prepare, write_jsonl, prose, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", prose(40))
    options = {"augment": "ngram", "copies": 2}
    options["val"] = write_jsonl(
        tmp_path / "val.jsonl", [text.upper() for text in prose(9, seed=1)]
    )
    prepare(first, **options)
    frozen = (tmp_path / "out/ngram.json").read_bytes()
    later = write_jsonl(tmp_path / "b.jsonl", [f"{n} 1234567890" * 9 for n in range(20)])
    dataset = prepare([first, later], **options)
    assert (tmp_path / "out/ngram.json").read_bytes() == frozen
    assert sorted(json.loads(frozen)["texts"]) == sorted(prose(40))
    copies = copies_of(dataset)
    assert len(copies) == 120 and {copy["split"] for copy in copies} == {"train"}
    assert not any(c.isupper() or c.isdigit() for copy in copies for c in copy["text"])
    assert dataset.manifest.format == 2
    dataset.verify()


def test_the_hashed_validation_split_teaches_nothing(
    prepare, write_jsonl, prose, texts_of, tmp_path
):
    dataset = prepare(
        write_jsonl(tmp_path / "a.jsonl", prose(40)), augment="ngram", val_fraction=0.5
    )
    learned = json.loads((tmp_path / "out/ngram.json").read_text())["texts"]
    assert sorted(learned) == sorted(set(prose(40)) - set(texts_of(dataset, "val")))


def test_the_sample_is_capped(prepare, write_jsonl, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 4000)
    prepare(write_jsonl(tmp_path / "a.jsonl", prose(300)), augment="ngram", workers=1)
    assert (
        4000 <= len("".join(json.loads((tmp_path / "out/ngram.json").read_text())["texts"])) < 4300
    )


def test_copies_depend_on_neither_the_batch_nor_the_caller(
    prepare, write_jsonl, prose, tmp_path, monkeypatch
):
    texts, augmenters = prose(30, 60), ["typo:rate=0.2", "ngram:p=0.5"]
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", texts), augment=augmenters, seed=7)
    stored = [copy["text"] for copy in sorted(copies_of(dataset), key=lambda copy: copy["line"])]
    monkeypatch.setattr(chain, "BATCH_BYTES", 1)
    monkeypatch.setattr(sampling, "_PASSAGES_AT_ONCE", 3)
    assert tokenloom.augment(texts[::-1], augmenters, seed=7)[::-1] == stored
    assert tokenloom.augment(texts, augmenters, seed=8) != stored


@pytest.mark.slow
def test_one_worker_and_two_sample_the_same(prepare, write_jsonl, prose, files_of, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", prose(3000))
    for workers in (1, 2):
        dataset = prepare(source, f"{workers}", augment="ngram", copies=4, workers=workers)
    assert len(dataset.shards()) > 1
    assert files_of(tmp_path / "1") == files_of(tmp_path / "2")


def test_a_changed_model_is_named_and_overwrite_removes_it(prepare, write_jsonl, prose, tmp_path):
    source, model = write_jsonl(tmp_path / "a.jsonl", prose(20)), tmp_path / "out/ngram.json"
    prepare(source, augment="ngram")
    model.write_text(model.read_text().replace("a", "b"))
    with pytest.raises(TokenloomError, match=r"ngram\.json does not have the checksum"):
        Dataset.open(tmp_path / "out").verify()
    assert prepare(source, overwrite=True).manifest.format == 1
    assert not model.exists() and "ngram" not in (tmp_path / "out/manifest.json").read_text()


def test_it_can_be_given_once():
    with pytest.raises(TokenloomError, match="ngram can be given once"):
        tokenloom.augment("text", ["ngram", "ngram:order=3"])


def test_a_seed_gives_the_text_that_stored_datasets_rely_on():
    """What is sampled is part of the dataset's format: see docs/architecture.md first."""
    texts = [
        "the loom weaves a thread of wool and silk. " * 9,
        "станок ткёт нить из шерсти и шёлка",
        "the weaver dyes red wool",
    ]
    copies = "\n".join(tokenloom.augment(texts, "ngram", seed=3))
    assert hashlib.sha256(copies.encode()).hexdigest()[:16] == "d6a6b6f7c7662feb"
