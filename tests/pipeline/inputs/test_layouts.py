"""Folders as `datasets`, the hub, Spark and WikiExtractor leave them."""

import json

import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline.inputs.listing import Listing, list_inputs
from tokenloom.pipeline.inputs.tasks import texts
from tokenloom.pipeline.settings import PrepareSettings, ReadSettings
from tokenloom.pipeline.streaming.flush import validation_files

CARD = "---\ntags:\n- ferry\nlicense: mit\n---\n# Ferries\n"
SHARD = "00000-of-00001"


@pytest.fixture
def found(tmp_path):
    """Make files in tmp_path/in, and return the names that an input below it gives."""

    def run(names, item="", content="", **options):
        for name in names:
            (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        files = list_inputs([f"{tmp_path}/in/{item}"], **options).files
        return [source.path.removeprefix(f"{tmp_path}/in/") for source in files]

    return run


@pytest.mark.parametrize(
    "names",
    [
        [
            f"data/{split}-{SHARD}-{split[::-1]}9.parquet"
            for split in ("train", "validation", "test")
        ],
        [f"{split}/data-{SHARD}.arrow" for split in ("train", "validation", "test")],
        ["train.csv", "dev.csv", "test.csv"],
        ["wiki.train.txt", "wiki.valid.txt", "wiki.test.txt"],
        ["en/c4-train.1.json.gz", "en/c4-validation.1.json.gz", "en/c4-test.1.json.gz"],
        ["train/00.jsonl.zst", "val.jsonl.zst", "test.jsonl.zst"],
    ],
    ids=lambda names: names[0],
)
def test_each_split_serves_its_own_purpose(found, names):
    assert found([*names, "README.md"]) == found([], "**") == names[:1]
    assert found([], purpose="scoring") == names[1:2]
    assert set(found([], purpose="excluding")) >= set(names)
    assert found([], names[2]) == names[2:]


def test_a_glob_takes_a_held_out_split_only_if_it_names_that(found):
    train, test = f"train-{SHARD}.parquet", f"test-{SHARD}.parquet"
    assert found([train, test], "*.parquet") == [train]
    assert found([], "test-*") == found([], "*test*") == found([], purpose="scoring") == [test]


@pytest.mark.parametrize(
    "names", [[f"test-{SHARD}.parquet"], ["dataset_dict.json", "test/data.arrow"]]
)
def test_a_dataset_with_only_a_test_split_gives_no_training_text(found, names):
    with pytest.raises(TokenloomError, match="a test split"):
        found(names)


@pytest.mark.parametrize(
    "names",
    [
        ["README.md", "test-results.md", "training-notes.md"],
        ["README.md", "a.jsonl", "state.json", "test.jsonl"],
        ["contest.csv", "restrain.csv"],
        ["a/train.txt", "b/test.txt"],
    ],
)
def test_ordinary_names_are_no_splits(found, names):
    assert found(names) == names


def test_a_card_is_known_by_its_front_matter(found):
    assert found(["README.md", "a.txt"], content=CARD) == ["a.txt"]
    assert found([], "*.md") == found([], "README.md") == ["README.md"]
    assert found(["README.md"], content="---\ntitle: A\n---\nlicense: b") == ["README.md", "a.txt"]


def test_only_the_data_of_a_saved_dataset_or_a_spark_job_is_read(found):
    saved = ["a/data.arrow", "a/cache-9f.arrow", "a/dataset_info.json", "a/state.json"]
    spark = ["b/part-00000", "b/part-00001.gz", "b/_SUCCESS", "b/_temporary/0/part-00002.json"]
    wiki = ["c/AA/wiki_00", "c/AA/wiki_01.bz2"]
    assert found([*saved, *spark, *wiki]) == [saved[0], *spark[:2], *wiki]


def test_prepare_stream_and_eval_keep_the_splits_apart(prepare, texts_of, tmp_path, capsys):
    (folder := tmp_path / "in").mkdir()
    for split in ("train", "validation", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"text": f"{split} " * 20}))
    dataset = prepare(folder, val=[folder])
    assert texts_of(dataset, "train") == ["train " * 20]
    assert texts_of(dataset, "val") == list(texts([folder], ReadSettings())) == ["validation " * 20]
    assert "test.jsonl (a test split)" in capsys.readouterr().err
    (held_out,) = validation_files(PrepareSettings(val=(str(folder),)), "")
    assert held_out.name.endswith("validation.jsonl")
    (other := tmp_path / "other.jsonl").write_text(f'"kept"\n"{"test " * 15}"\n')
    assert texts_of(prepare(other, "excluded", exclude=[folder])) == ["kept"]


def test_what_is_skipped_names_its_folder_and_each_reason_once():
    skipped = dict.fromkeys(["/site/a.css", "/site/js/b.js"], "unknown format")
    listing = Listing(skipped=skipped | {"/site/run": "a run"})
    assert listing.describe_skipped() == (
        "a.css and js/b.js (unknown format); run (a run), all in /site"
    )
