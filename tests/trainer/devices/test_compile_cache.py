import os

import numpy as np
import pytest
from small_run import ended, launch, weights

from tokenloom.trainer.devices import compile_cache

WHOLE = b"\x0a\x62" + bytes(0x62)  # a protocol buffer of 100 bytes


def test_damaged_entries_and_the_least_recently_used_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_BYTES", 250)
    (folder := tmp_path / "machine").mkdir()
    contents = {"old": WHOLE, "a": WHOLE, "b": WHOLE, "cut": WHOLE[:50], "none": b"", "0": bytes(9)}
    for name, data in contents.items():
        (path := folder / f"xla_compile_cache_{name}.pb").write_bytes(data)
        if name == "old":
            path.chmod(0o400)
            os.utime(path, (1, 1))
    (folder / "notes.txt").write_bytes(bytes(999))
    compile_cache.tidy(tmp_path)
    assert sorted(path.stem.rpartition("_")[2] for path in folder.iterdir()) == ["a", "b", "notes"]


@pytest.mark.parametrize("folder", ["", "/proc/no/such/place"])
def test_the_cache_can_be_turned_off_and_is_not_needed(folder, monkeypatch):
    monkeypatch.setenv(compile_cache.VARIABLE, folder)
    monkeypatch.setenv("TF_XLA_FLAGS", "")
    compile_cache.use_compile_cache()
    assert os.environ["TF_XLA_FLAGS"] == ""


@pytest.mark.slow
def test_a_second_run_takes_the_stored_programs_and_gets_the_same_weights(data, tmp_path):
    def train(name):
        environment = {compile_cache.VARIABLE: str(cache), "TF_XLA_FLAGS": ""}
        ended(launch(data, tmp_path / name, environment, steps=2))
        return {path: path.stat().st_mtime_ns for path in cache.rglob("*.pb")}

    cache = tmp_path / "a cache"
    stored = train("cold")
    os.truncate(damaged := min(stored, key=os.path.getsize), 1000)
    again = train("warm")
    assert [path for path in again if again[path] != stored[path]] == [damaged] != list(stored)
    np.testing.assert_array_equal(weights(tmp_path / "warm"), weights(tmp_path / "cold"))
