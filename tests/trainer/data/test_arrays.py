"""`read_batches`, against `load_dataset`."""

import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import tokenloom
from tokenloom import TokenloomError, read_batches
from tokenloom.pipeline.dataset import Dataset
from tokenloom.trainer.data import arrays

QUICK = {"tokenizer": "bytes", "seq_len": 32, "val_fraction": 0.1}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """Two commits of several blocks. Some documents share a row, and some are cut."""
    out = tmp_path_factory.mktemp("arrays")
    for numbers in range(400), range(400, 500):
        tokenloom.prepare(texts=[f"{n} weft " * (n % 7 + 1) for n in numbers], out=out, **QUICK)
    return out


def rows_of(batches):
    """Each row with all of its values, without the rows of padding."""
    rows = []
    for inputs, targets, weights in batches:
        columns = [*(inputs[name] for name in sorted(inputs)), targets, weights]
        whole = np.concatenate([np.asarray(column, float) for column in columns], axis=1)
        rows += [row.tobytes() for row in whole if row.any()]
    return rows


def test_the_batches_are_those_of_load_dataset(path):
    theirs = tokenloom.load_dataset(path, split="val", batch_size=7).as_numpy_iterator()
    for ours, expected in zip(read_batches(path, split="val", batch_size=7), theirs, strict=True):
        assert ours[0].keys() == expected[0].keys()
        for name in expected[0]:
            np.testing.assert_array_equal(ours[0][name], expected[0][name], strict=True)
        for at in 1, 2:
            np.testing.assert_array_equal(ours[at], expected[at], strict=True)
    assert Counter(rows_of(read_batches(path))) == Counter(rows_of(tokenloom.load_dataset(path)))


def test_only_the_replies_of_conversations_have_weight(tmp_path):
    records = [{"prompt": f"What is {n}?", "completion": f"It is {n}."} for n in range(20)]
    tokenloom.prepare(records, tmp_path, chat=True, **QUICK | {"seq_len": 128})
    assert sorted(rows_of(read_batches(tmp_path))) == sorted(
        rows_of(tokenloom.load_dataset(tmp_path))
    )
    inputs, _, weights = next(read_batches(tmp_path))
    assert 0 < weights.sum() < np.count_nonzero(inputs["segment_ids"])


def test_the_order_follows_from_the_seed(path):
    first, again, other = (rows_of(read_batches(path, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other and sorted(first) == sorted(other)


@pytest.mark.parametrize(
    ("split", "world_size", "batch_size"), [("train", 3, 8), ("train", 7, 1), ("val", 100, 2)]
)
def test_ranks_get_equally_many_batches_and_together_each_row_once(
    path, split, world_size, batch_size, monkeypatch
):
    monkeypatch.setattr(arrays, "_WINDOW_ROWS", 150)
    given = {"split": split, "world_size": world_size, "batch_size": batch_size}
    ranks = [list(read_batches(path, rank=rank, **given)) for rank in range(world_size)]
    assert len({len(batches) for batches in ranks}) == 1
    assert {batch[1].shape for batches in ranks for batch in batches} == {(batch_size, 32)}
    together = [row for batches in ranks for row in rows_of(batches)]
    assert sorted(together) == sorted(rows_of(read_batches(path, split=split)))
    assert len(together) == Dataset.open(path).totals(split)["rows"]


def test_a_bucket_gives_the_same_batches_a_window_at_a_time(path, gcs, monkeypatch):
    monkeypatch.setattr(arrays, "_WINDOW_BYTES", 1)
    batches = read_batches(gcs.upload(path, "data"))
    first = next(batches)
    fetched = sum(size for name, size in gcs.sent.items() if "/train/" in name)
    assert fetched in Dataset.open(path).blocks("train").sizes
    assert rows_of([first, *batches]) == rows_of(read_batches(path))


def test_a_damaged_or_vanished_shard_is_named(path, tmp_path):
    copy = shutil.copytree(path, tmp_path / "copy")
    shard = next(copy.glob("train/*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    with pytest.raises(TokenloomError, match=f"{shard} is damaged"):
        list(read_batches(copy))
    batches = read_batches(copy)
    shard.unlink()
    with pytest.raises(TokenloomError, match=f"{shard} is gone"):
        list(batches)


@pytest.mark.parametrize(
    "given", [{"rank": 1}, {"rank": -1}, {"world_size": 0}, {"batch_size": 0}, {"split": "test"}]
)
def test_a_bad_argument_is_refused_at_the_call(path, given):
    with pytest.raises(TokenloomError, match=f"{next(iter(given))} must be"):
        read_batches(path, **given)


@pytest.mark.slow
def test_neither_tensorflow_nor_beam_is_imported(path):
    script = (
        "import sys, tokenloom\n"
        "assert list(tokenloom.read_batches(sys.argv[1]))\n"
        "print(sorted({'tensorflow', 'keras', 'apache_beam'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "[]\n"
