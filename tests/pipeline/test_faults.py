import contextlib
import errno
import itertools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.stages import commit
from tokenloom.pipeline.storage.local import LocalStorage

# Logs every call, and while the file `hold` exists, waits in the second bucket that it meets.
SLOW = """
import os, time
def mark(text, rng):
    with open("calls", "a") as log:
        log.write(".")
    while os.path.exists("hold") and os.path.getsize("calls") > 330:
        open("waiting", "w").close()
        time.sleep(0.05)
    return text[:99]
"""


@contextlib.contextmanager
def held(words, folder):
    """A job that is waiting in SLOW. It heeds Ctrl-C even if the tests run in the background."""
    (folder / "hold").touch()
    with subprocess.Popen(
        [sys.executable, "-m", "tokenloom", *words],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            while not (folder / "waiting").exists():
                assert job.poll() is None
                time.sleep(0.05)
            yield job
        finally:
            job.kill()


@pytest.mark.parametrize("case", ["first", "added", "overwrite"])
@pytest.mark.slow
def test_a_full_disk_at_any_write_loses_nothing(
    prepare, write_jsonl, files_of, texts_of, tmp_path, monkeypatch, case
):
    old = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    new = write_jsonl(tmp_path / "b.jsonl", ["three", "three", ""])
    inputs = [old, new] if case == "added" else new

    def begin(out):
        if case != "first":
            prepare(old, out)

    begin("undisturbed")
    expected = texts_of(prepare(inputs, "undisturbed", overwrite=case == "overwrite"))
    staged = LocalStorage._staged
    for failing in itertools.count():
        out, writes = f"out{failing}", itertools.count()
        begin(out)

        def fill_up(self, name, data, writes=writes, failing=failing):
            if next(writes) >= failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return staged(self, name, data)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "_staged", fill_up)
            try:
                prepare(inputs, out, overwrite=case == "overwrite")
                break
            except OSError as error:
                assert error.errno == errno.ENOSPC
        assert is_dataset(tmp_path / out) == (case != "first")
        if case != "first":
            assert texts_of(Dataset.open(tmp_path / out)) == ["one", "two"]
        assert texts_of(prepare(inputs, out, overwrite=case == "overwrite")) == expected
        assert files_of(tmp_path / out) == files_of(tmp_path / "undisturbed")
    assert failing > 8


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_a_killed_job_goes_on_to_the_same_bytes(
    cli, write_jsonl, prose, files_of, tmp_path, number
):
    write_jsonl(tmp_path / "a.jsonl", prose(400, 1700))
    (tmp_path / "slow.py").write_text(SLOW)
    options = "--tokenizer bytes --val-fraction 0 --augment slow.py:mark"
    words = ["prepare", "a.jsonl", *options.split()]
    cli(*words, "--out", "undisturbed", "--workers", 1, cwd=tmp_path)
    (tmp_path / "calls").unlink()
    with held([*words, "--out", "out", "--workers", "1"], tmp_path) as job:
        assert (
            "another job is writing" in cli(*words, "--out", "out", ok=False, cwd=tmp_path).stderr
        )
        job.send_signal(number)
        assert "Traceback" not in job.communicate(timeout=60)[1]
    assert not is_dataset(tmp_path / "out")
    (tmp_path / "hold").unlink()
    (tmp_path / "calls").unlink()
    cli(*words, "--out", "out", "--workers", 1, cwd=tmp_path)
    assert 0 < (tmp_path / "calls").stat().st_size < 400
    assert files_of(tmp_path / "out") == files_of(tmp_path / "undisturbed")


@pytest.mark.slow
def test_workers_do_not_outlive_a_killed_job(write_jsonl, prose, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", prose(400, 1700))
    (tmp_path / "slow.py").write_text(SLOW)
    words = "prepare a.jsonl --out out --tokenizer bytes --workers 2 --augment slow.py:mark"
    with held(words.split(), tmp_path) as job:
        children = psutil.Process(job.pid).children(recursive=True)
    _, left = psutil.wait_procs(children, timeout=10)
    assert len(children) >= 2
    assert [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []


def test_ctrl_c_cannot_reach_a_worker_that_is_starting(write_jsonl, tmp_path):
    """Python imports sitecustomize before anything else, in a worker too."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal, sys\n"
        "if '--pipe' in sys.orig_argv:\n"
        "    open('pressed', 'w').close()\n"
        "    os.kill(os.getpid(), signal.SIGINT)\n"
    )
    write_jsonl(tmp_path / "a.jsonl", ["one"])
    words = "-m tokenloom prepare a.jsonl --out out --tokenizer bytes --workers 2"
    job = subprocess.run(
        [sys.executable, *words.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (tmp_path / "pressed").exists()
    assert job.returncode == 0 and "KeyboardInterrupt" not in job.stderr


def test_a_worker_that_dies_gets_a_message(prepare, write_jsonl, tmp_path):
    with pytest.raises(TokenloomError, match="a worker process died"):
        prepare(write_jsonl(tmp_path / "a.jsonl", ["one"]), filter=lambda _: os._exit(1), workers=2)


def test_a_job_that_loses_the_race_dedups_again(
    prepare, write_jsonl, texts_of, tmp_path, monkeypatch
):
    """As on a network drive, where the lock does not reach another machine."""
    first = write_jsonl(tmp_path / "a.jsonl", ["one"])
    prepare(first)
    prepare(first, "rival")
    rival = prepare(write_jsonl(tmp_path / "b.jsonl", ["shared", "theirs"]), "rival")
    judge = commit._judge

    def let_the_rival_in(job, tally):
        for name in [*rival.log.between(2, 2).files(), "commits/2.json"]:
            job.storage.write(name, rival.storage.read(name))
        judge(job, tally)

    monkeypatch.setattr(commit, "_judge", let_the_rival_in)
    dataset = prepare(write_jsonl(tmp_path / "c.jsonl", ["shared", "ours"]))
    assert (dataset.version, texts_of(dataset)) == (3, ["one", "ours", "shared", "theirs"])


def test_other_settings_are_refused_and_overwrite_spares_foreign_files(
    prepare, write_jsonl, files_of, tmp_path
):
    source = write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    prepare(source)
    foreign = {"notes.txt": b"mine", "train/1-mine.tfrecord": b"mine", "commits/notes": b"mine"}
    for name, content in foreign.items():
        (tmp_path / "out" / name).write_bytes(content)
    with pytest.raises(TokenloomError, match="--seq-len was 64 and is now 32"):
        prepare(source, seq_len=32)
    prepare(source, seq_len=32, overwrite=True)
    prepare(source, "fresh", seq_len=32)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh") | foreign


def test_a_failed_overwrite_keeps_the_old_dataset(prepare, write_jsonl, files_of, tmp_path):
    prepare(write_jsonl(tmp_path / "a.jsonl", ["one"]))
    before = files_of(tmp_path / "out")
    with pytest.raises(TokenloomError, match="ZeroDivisionError"):
        prepare(tmp_path / "a.jsonl", augment=lambda text, rng: 1 / 0, overwrite=True)
    assert files_of(tmp_path / "out") == before


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer.json"])
def test_a_foreign_file_is_never_overwritten(prepare, write_jsonl, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(TokenloomError, match="would be overwritten"):
        prepare(write_jsonl(tmp_path / "a.jsonl", ["one"]), overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "{}"


def test_a_drive_without_hard_links_works(prepare, write_jsonl, texts_of, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", ["one"]))
    assert texts_of(dataset) == ["one"]
    assert not dataset.storage.create({"commits/1.json": b"another job's"})
