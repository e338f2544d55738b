import json
import os
import shutil

import numpy as np
import pytest
from xxhash import xxh3_128_hexdigest

from tokenloom import TokenloomError
from tokenloom.pipeline import formats

AWKWARD = [
    "a",
    "  leading and trailing space \n\n",
    "GPT-2 ends a document with <|endoftext|> and goes on.",
    "हिन्दी, العَرَبِيَّة, 日本語 and 🙂",
    "carriage\r\nreturn, nul \0 and separator \u2028",
    "long " * 500,
]


@pytest.mark.parametrize("tokenizer", ["bytes", "train:400", "gpt2"])
def test_shards_decode_to_exactly_the_kept_documents(
    prepare, write_jsonl, prose, texts_of, tmp_path, tokenizer
):
    texts = AWKWARD + prose(200)
    source = write_jsonl(tmp_path / "a.jsonl", texts + texts[:50])
    dataset = prepare(source, tokenizer=tokenizer, val_fraction=0.1)
    assert texts_of(dataset) == sorted(texts)
    assert all(d["text"] == texts[d["line"] - 1] for d in dataset.documents())
    summary = dataset.summary()
    assert (summary["documents_read"], summary["dropped"]) == (256, {"duplicate": 50})
    dataset.verify()


def test_stock_tensorflow_reads_the_shards(prepare, write_jsonl, prose, tmp_path):
    import tensorflow as tf

    texts = prose(40, words=5)
    prepare(write_jsonl(tmp_path / "a.jsonl", texts))
    found = []
    for record in tf.data.TFRecordDataset([str(p) for p in tmp_path.glob("out/train/*")]):
        features = tf.train.Example.FromString(record.numpy()).features.feature
        tokens = np.frombuffer(features["tokens"].bytes_list.value[0], "<u2")
        lengths = features["segment_lengths"].int64_list.value
        assert len(tokens) == 64
        assert list(features["segment_previous"].int64_list.value) == [256] * len(lengths)
        for segment in np.split(tokens, np.cumsum(lengths))[:-1]:
            assert segment[-1] == 256
            found.append(bytes(segment[:-1].tolist()).decode())
    assert sorted(found) == sorted(texts)


@pytest.mark.parametrize("dedup", ["exact", "off"])
def test_one_worker_and_two_write_the_same_bytes(
    prepare, write_jsonl, prose, files_of, tmp_path, monkeypatch, dedup
):
    monkeypatch.setattr(formats, "PART_BYTES", 1 << 19)
    texts = prose(1500, words=250)
    source = write_jsonl(tmp_path / "a.jsonl", texts + texts[:100])
    options = {"augment": "typo", "seq_len": 512, "val_fraction": 0.05, "dedup": dedup}
    dataset = prepare(source, "one", workers=1, **options)
    prepare(source, "two", workers=2, **options)
    assert len(dataset.shards("train")) > 1
    assert dataset.summary()["documents_kept"] == (1500 if dedup == "exact" else 1600)
    assert files_of(tmp_path / "one") == files_of(tmp_path / "two")


def test_shards_do_not_depend_on_how_documents_are_spread_over_files(
    prepare, write_jsonl, prose, files_of, tmp_path
):
    texts = prose(300)
    prepare(write_jsonl(tmp_path / "all.jsonl", texts), "one")
    prepare([write_jsonl(tmp_path / f"{n}.jsonl", texts[n::3]) for n in range(3)], "three")
    assert files_of(tmp_path / "one", "train") == files_of(tmp_path / "three", "train")


def test_documents_are_shuffled_and_the_seed_reorders_rows(
    prepare, write_jsonl, files_of, tmp_path
):
    source = write_jsonl(tmp_path / "a.jsonl", [f"document {n:054}" for n in range(400)])
    first, _ = prepare(source, "a"), prepare(source, "b", seed=1)
    shard = first.storage.read(first.shards()[0].path)
    places = [shard.index(f"document {n:054}".encode("utf-16-le")) for n in range(400)]
    assert abs(np.corrcoef(places, range(400))[0, 1]) < 0.2
    assert files_of(tmp_path / "a", "train") != files_of(tmp_path / "b", "train")


@pytest.mark.parametrize("fraction", [None, 0.001, 0.99])
def test_two_documents_give_both_splits(prepare, write_jsonl, texts_of, tmp_path, fraction):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", ["one", "two"]), val_fraction=fraction)
    assert len(texts_of(dataset, "train")) == len(texts_of(dataset, "val")) == 1


def test_a_documents_split_follows_from_its_content(
    prepare, write_jsonl, prose, texts_of, tmp_path
):
    texts = prose(1000, words=4)
    whole = prepare(write_jsonl(tmp_path / "a.jsonl", texts), "a", val_fraction=0.2)
    half = prepare(write_jsonl(tmp_path / "b.jsonl", texts[:499:-1]), "b", val_fraction=0.2, seed=5)
    assert 150 < len(texts_of(whole, "val")) < 250
    assert set(texts_of(half, "val")) == set(texts_of(whole, "val")) & set(texts[500:])


def test_a_validation_input_wins_over_its_duplicates(prepare, write_jsonl, texts_of, tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", ["shared", "train"])
    val = write_jsonl(tmp_path / "z.jsonl", ["val", "shared"])
    dataset = prepare(train, val=val, val_fraction=None)
    assert (texts_of(dataset, "train"), texts_of(dataset, "val")) == (["train"], ["shared", "val"])


def test_a_generator_is_read_once_per_dataset(prepare, texts_of):
    calls = []

    def documents():
        calls.append(1)
        yield "first"
        yield {"text": "second"}

    prepare(documents)
    assert texts_of(prepare(documents)) == ["first", "second"]
    assert calls == [1]


def test_a_failing_generator_is_named_with_its_line(prepare, tmp_path):
    (tmp_path / "gen.py").write_text("def texts():\n    yield 'one'\n    yield 1 / 0\n")
    with pytest.raises(TokenloomError, match=r"(?s)at document 2: ZeroDiv.*gen.py, line 3"):
        prepare(f"{tmp_path}/gen.py:texts")
    assert not (tmp_path / "out").exists()


def test_the_same_command_again_changes_nothing(prepare, write_jsonl, prose, files_of, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", prose(20))
    prepare(source, tokenizer="train:300")
    before = files_of(tmp_path / "out")
    source.touch()
    prepare(source, tokenizer="train:300", workers=2)
    prepare(shutil.move(source, tmp_path / "moved.jsonl"), tokenizer="train:300")
    assert files_of(tmp_path / "out") == before


@pytest.mark.parametrize("final_newline", [True, False])
def test_the_same_command_adds_what_is_new(
    prepare, write_jsonl, files_of, rejects_of, tmp_path, final_newline
):
    (folder := tmp_path / "in").mkdir()
    first = '{"text": "one"}\n{"text": "two"}'
    (folder / "a.jsonl").write_text(first + "\n" * final_newline)
    prepare(folder)
    before = files_of(tmp_path / "out")
    (folder / "a.jsonl").write_text(first + '\n{"text": "three"}\n')
    write_jsonl(folder / "b.jsonl", ["four", "two"])
    dataset = prepare(folder)
    assert before.items() <= files_of(tmp_path / "out").items()
    lines = {d["text"]: d["line"] for d in dataset.documents()}
    assert lines == {"one": 1, "two": 2, "three": 3, "four": 1}
    assert dataset.summary()["documents_read"] == 5
    (reject,) = rejects_of(dataset)
    assert reject["duplicate_of"] == {"source": str(folder / "a.jsonl"), "line": 2}


def test_a_changed_file_adds_its_new_documents_and_retracts_nothing(
    prepare, write_jsonl, files_of, texts_of, tmp_path
):
    prepare(source := write_jsonl(tmp_path / "a.jsonl", ["one", "two", "three"]))
    before = files_of(tmp_path / "out")
    dataset = prepare(write_jsonl(source, ["one", "2", "three", "four"]))
    assert before.items() <= files_of(tmp_path / "out").items()
    assert texts_of(dataset.only([[2, 2]])) == ["2", "four"]
    assert texts_of(dataset) == ["2", "four", "one", "three", "two"]


def test_an_addition_keeps_the_tokenizer_and_the_validation_split(
    prepare, write_jsonl, prose, texts_of, files_of, tmp_path
):
    old, new = prose(200), prose(800, seed=1)
    options = {"tokenizer": "train:300", "val_fraction": None}
    first = prepare(write_jsonl(tmp_path / "a.jsonl", old), **options)
    before = files_of(tmp_path / "out")
    grown = prepare(write_jsonl(tmp_path / "b.jsonl", new + old), **options)
    assert before.items() <= files_of(tmp_path / "out").items()
    assert texts_of(grown) == sorted(old + new)
    assert set(texts_of(grown, "val")) & set(old) == set(texts_of(first, "val"))
    below = [t for t in new if xxh3_128_hexdigest(t.encode()) < first.manifest.val_threshold]
    assert texts_of(grown.only([[2, 2]]), "val") == sorted(below) != []


def test_finding_nothing_new_touches_no_file_and_loads_no_beam(prepare, write_jsonl, cli, tmp_path):
    prepare(source := write_jsonl(tmp_path / "a.jsonl", ["one"]))

    def times():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "out").glob("**/*")}

    before, options = times(), ["--tokenizer", "bytes", "--seq-len", "64", "--val-fraction", "0"]
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    imports = cli("prepare", source, "--out", tmp_path / "out", *options, env=environment).stderr
    assert "pyarrow" in imports and "apache_beam" not in imports
    assert times() == before


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "a.jsonl does not exist"),
        ("", [], "a.jsonl has no documents to keep: it is empty"),
        ('{"text": " "}\n', [], "every record was dropped (1 empty)"),
        ('{"id": 1, "body": "x"}\n', [], "fields are id and body.\n       Choose one with --text"),
        ('{"text": "x"}\n', ["--text-field", "txet"], 'a.jsonl has no field "txet"'),
        ('{"text": "x"}\n', ["--tokenizer", "train:9"], "as in train:8192"),
        ('{"text": "x"}\n', ["--augment", "tpyo"], "Did you mean typo?"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_nothing(cli, tmp_path, content, options, message):
    if content is not None:
        (tmp_path / "a.jsonl").write_text(content)
    arguments = ["prepare", "a.jsonl", "--out", "out", "--tokenizer", "bytes", *options]
    assert message in cli(*arguments, ok=False, cwd=tmp_path).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:], "fails its checksum"),
        (lambda data: data[:-7], "is cut short"),
        (lambda data: data[: 16 + int.from_bytes(data[:8], "little")], "is cut short"),
    ],
)
def test_verify_names_a_damaged_shard(prepare, write_jsonl, prose, tmp_path, damage, message):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", prose(20)))
    shard = tmp_path / "out" / dataset.shards()[0].path
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(TokenloomError, match=f"{shard.name}.* {message}"):
        dataset.verify()


def test_a_newer_format_is_refused(prepare, write_jsonl, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["one"])
    prepare(source)
    manifest = tmp_path / "out/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(TokenloomError, match="Upgrade tokenloom"):
        prepare(source)


def test_a_dataset_that_lost_its_manifest_is_left_alone(prepare, write_jsonl, files_of, tmp_path):
    prepare(source := write_jsonl(tmp_path / "a.jsonl", ["one"]))
    (tmp_path / "out/manifest.json").unlink()
    before = files_of(tmp_path / "out")
    with pytest.raises(TokenloomError, match=r"manifest\.json is missing"):
        prepare(source)
    assert files_of(tmp_path / "out") == before
