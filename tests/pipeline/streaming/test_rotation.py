"""Logs that the real logrotate rotates, and files that are replaced by their like."""

import gzip
import json
import os
import shutil
import subprocess
from dataclasses import replace

import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline import formats
from tokenloom.pipeline.formats.source import Notes, Part, Source
from tokenloom.pipeline.inputs import changes, digests
from tokenloom.pipeline.inputs.listing import file_source
from tokenloom.pipeline.inputs.tasks import read_batches
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.streaming.sources import files


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


class Log:
    """A log, and the texts that have been written to it."""

    def __init__(self, path):
        self.path, self.texts = path, []

    def write(self, file=None):
        self.texts.append(f"line {len(self.texts):03}")
        if file:
            file.write(lines(self.texts[-1]))
        else:
            with self.path.open("ab") as file:
                file.write(lines(self.texts[-1]))

    def rotate(self, *directives):
        if not shutil.which("logrotate"):
            pytest.skip("needs logrotate on PATH")
        config, state = self.path.parents[1] / "rotate.conf", self.path.parents[1] / "rotate.state"
        config.write_text("\n".join([f'"{self.path}" {{', "rotate 20", *directives, "}\n"]))
        config.chmod(0o644)
        self.path.parent.chmod(0o755)
        subprocess.run(["logrotate", "--force", "--state", state, config], check=True)


@pytest.fixture
def log(inbox):
    return Log(inbox / "app.jsonl")


@pytest.fixture(autouse=True)
def no_wait_for_quiet(monkeypatch):
    monkeypatch.setattr(files, "QUIET", 0)


@pytest.mark.parametrize(
    "directives",
    [
        "create",
        "nocreate compress",
        "create compress delaycompress",
        "copytruncate",
        "copytruncate compress",
        "copy",
        "copy compress",
        "renamecopy",
    ],
)
@pytest.mark.slow
def test_each_line_lands_once_over_rotations_and_restarts(log, watched, directives):
    log.write()
    service = watched()
    for restarts in (False, True):
        log.write()
        assert service.flush() == log.texts
        log.write()
        log.rotate(*directives.split())
        log.write()
        if restarts:
            log.rotate(*directives.split())
            service = watched()
        assert service.flush() == log.texts
    assert watched().flush() == log.texts
    assert service.dropped == {}


@pytest.mark.parametrize(
    ("name", "item"), [("app.jsonl", ""), ("app.jsonl", "app.jsonl"), ("app.log", "*.log")]
)
@pytest.mark.parametrize("directives", ["dateext compress", "nocreate"])
def test_a_folder_a_file_and_a_glob_all_follow_their_log(inbox, watched, name, item, directives):
    log = Log(inbox / name)
    (inbox / f"{name}.bak.1").write_bytes(lines("no rotation of it"))
    log.write()
    service = watched(inbox / item)
    service.flush()
    log.write()
    log.rotate(*directives.split())
    assert service.flush() == log.texts
    assert service.watch.troubles == []
    log.write()
    assert service.flush() == log.texts


@pytest.mark.parametrize("gains", ["", "before", "after", "before after"])
@pytest.mark.parametrize("compresses", [False, True])
def test_a_flush_between_copy_and_truncation_doubles_nothing(log, watched, gains, compresses):
    log.write()
    service = watched()
    service.flush()
    if "before" in gains:
        log.write()
    log.rotate("copy")
    if "after" in gains:
        log.write()
    assert service.flush() == log.texts
    os.truncate(log.path, 0)
    if compresses:
        subprocess.run(["gzip", f"{log.path}.1"], check=True)
    log.write()
    assert service.flush() == watched().flush() == log.texts


@pytest.mark.parametrize("gains", [False, True])
def test_a_truncation_during_the_flush_loses_and_doubles_nothing(log, watched, gains):
    log.write()
    service = watched()
    service.flush()
    if gains:
        log.write()
    log.rotate("copy")
    assert service.flush(meanwhile=lambda: os.truncate(log.path, 0)) == log.texts
    assert watched().flush() == log.texts


def test_a_copy_that_the_scan_has_not_seen_or_saw_in_part_is_recognised(log, watched):
    copy, service = log.path.with_name("app.jsonl.1"), watched()
    for _ in range(3):
        log.write()
    copied = log.path.read_bytes()
    log.write()
    assert service.flush(meanwhile=lambda: copy.write_bytes(copied)) == log.texts
    copy.write_bytes(lines(log.texts[0]))

    def finish():
        copy.write_bytes(copied)
        os.truncate(log.path, 0)

    assert service.flush(meanwhile=finish) == watched().flush() == log.texts


def test_a_copy_waits_for_its_log_and_is_read_once_that_is_truncated(inbox, watched):
    log, service = inbox / "app.csv", watched()
    log.write_text("text\na\nb")  # a table that ends within a row waits
    (inbox / "app.csv.1").write_text("text\na\n")
    assert service.flush() == []
    os.truncate(log, 0)
    assert service.flush() == ["a"]


def test_a_rotation_and_its_archive_side_by_side_are_read_once(log, watched):
    log.write()
    service = watched()
    service.flush()
    log.write()
    log.rotate("create")
    subprocess.run(["gzip", "--keep", f"{log.path}.1"], check=True)
    assert service.flush() == log.texts
    os.unlink(f"{log.path}.1")
    assert watched().flush() == log.texts


@pytest.mark.parametrize("directives", ["copytruncate", "copytruncate compress"])
def test_a_writer_that_does_not_append_is_read_past_its_zeros(log, watched, directives):
    service = watched()
    with log.path.open("wb", buffering=0) as file:
        for _ in range(3):
            log.write(file)
            assert service.flush() == log.texts
            log.write(file)
            log.rotate(*directives.split())
        log.write(file)
        assert log.path.read_bytes().startswith(bytes(100))
        assert watched().flush() == log.texts
    assert service.dropped == {}


@pytest.mark.parametrize("hole", [4, 1000, 200_001])
@pytest.mark.parametrize("kind", ["sparse", "dense", "compressed"])
def test_text_after_zeros_is_read_once_in_parts_of_any_size(tmp_path, monkeypatch, hole, kind):
    monkeypatch.setattr(formats, "PART_BYTES", hole // 3 + 20)
    path, settings, notes = tmp_path / "a.jsonl", PrepareSettings(), Notes()
    with (gzip.open if kind == "compressed" else open)(path, "wb") as file:
        file.seek(hole) if kind == "sparse" else file.write(bytes(hole))
        file.write(lines(*"abcdef"))
    parts = formats.split(Part(file_source(str(path))), settings)
    batches = [batch for part in parts for batch in read_batches(part, settings, notes)]
    assert [text for batch in batches for text in batch.texts] == list("abcdef")
    assert (notes.lines, +notes.repairs) == (6, {"leading_zeros": 1})


def test_zeros_alone_are_not_text(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(100))
    with pytest.raises(TokenloomError, match="is not plain text"):
        list(read_batches(Part(file_source(f"{tmp_path}/a.txt")), PrepareSettings(), Notes()))


def test_tables_that_share_a_header_are_told_apart(inbox, watched):
    log, service = Log(inbox / "app.csv"), watched()
    log.path.write_text("text\na\n")
    service.flush()
    log.path.write_text("text\na\nb\n")
    log.rotate("create")
    log.path.write_text("text\nc\n")
    assert service.flush() == ["a", "b", "c"]
    log.path.write_text("text\nc\nd\n")
    log.rotate("create", "compress")
    assert watched().flush() == ["a", "b", "c", "d"]


@pytest.mark.parametrize("document", ["auto", "file"])
def test_prose_is_not_read_again_once_compressed(inbox, watched, document):
    log, service = Log(inbox / "notes.txt"), watched(document=document)
    log.path.write_text("One.\nTwo.\n")
    service.flush()
    log.rotate("compress")
    assert service.flush() == ["One.\nTwo.\n"]


@pytest.mark.parametrize("directives", ["create", "copytruncate compress"])
def test_prepare_reads_each_line_of_a_rotated_log_once(log, prepare, texts_of, directives):
    for gains in (False, True, False):
        log.write()
        assert texts_of(prepare(log.path.parent, dedup="off")) == log.texts
        if gains:
            log.write()
        log.rotate(*directives.split())
    assert texts_of(prepare(log.path.parent, dedup="off")) == log.texts


def test_a_rotation_of_which_no_record_was_kept_is_not_added_again(log, prepare, texts_of, capsys):
    log.write()
    prepare(log.path.parent, dedup="off")
    rotated = log.path.with_name("app.jsonl.1")
    rotated.write_bytes(lines("older"))
    os.utime(rotated, (0, 0))
    assert texts_of(prepare(log.path.parent, dedup="off")) == log.texts
    assert f"skipped {rotated}: its lines may have been read" in capsys.readouterr().err
    os.utime(rotated, (log.path.stat().st_mtime + 1,) * 2)
    assert texts_of(prepare(log.path.parent, dedup="off")) == [*log.texts, "older"]


def test_only_a_rotation_hides_a_known_suffix():
    rotated = ["a.jsonl.1", "a.jsonl.10.zst", "a.jsonl-2026030112.gz", "a.jsonl.2026-03-01_12-00"]
    assert {formats.format_by_name(name) for name in rotated} == {formats.JSONL}
    others = ["a.jsonl.001", "a.parquet.1", "a.jsonl.bak", "a.log.1", "a.jsonl.1/b"]
    assert {formats.format_by_name(name) for name in others} == {None}


def replace_by_its_like(path, data, how):
    before = path.stat()
    new = path if how == "in place" else path.with_name(".new")
    while True:  # within one tick of the clock, nothing can tell the two apart
        new.write_bytes(data)
        os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
        if new.stat().st_ctime_ns != before.st_ctime_ns:
            break
    new.replace(path)
    assert (path.stat().st_size, path.stat().st_mtime_ns) == (before.st_size, before.st_mtime_ns)


@pytest.mark.parametrize("how", ["in place", "renamed over"])
def test_a_stream_reads_a_file_of_equal_size_and_time(log, watched, monkeypatch, how):
    monkeypatch.setattr(digests, "LARGE_LOG", 0)
    texts = ["x" * 5000 + middle + "x" * 5000 for middle in "abc"]
    log.path.write_bytes(lines(texts[0]))
    service = watched()
    service.flush()
    replace_by_its_like(log.path, lines(texts[1]), how)
    assert service.flush() == texts[:2]
    replace_by_its_like(log.path, lines(texts[2]), how)
    assert watched().flush() == texts
    assert watched().watch.due() == []


@pytest.mark.parametrize("how", ["in place", "renamed over"])
def test_prepare_reads_a_file_of_equal_size_and_time(log, prepare, texts_of, how):
    log.path.write_bytes(lines("one"))
    prepare(log.path)
    replace_by_its_like(log.path, lines("two"), how)
    assert texts_of(prepare(log.path)) == ["one", "two"]


def test_finding_nothing_new_opens_no_input(inbox, prepare, texts_of, monkeypatch):
    (inbox / "a.jsonl").write_bytes(lines("a"))
    prepare(inbox, dedup="off")
    replace_by_its_like(inbox / "a.jsonl", lines("a"), "renamed over")
    (inbox / "b.jsonl").write_bytes(lines("b"))
    prepare(inbox, dedup="off")
    monkeypatch.delattr(Source, "open")
    dataset = prepare(inbox, dedup="off")
    assert (dataset.version, texts_of(dataset)) == (2, ["a", "b"])


def test_the_plain_time_that_an_earlier_release_stored_still_counts(log, prepare, monkeypatch):
    log.write()
    source = file_source(str(log.path))
    position = replace(prepare(log.path).positions[source.name], modified_ns=source.modified_ns)
    monkeypatch.delattr(Source, "open")
    assert changes.unread_files([source], {source.name: position}, PrepareSettings()) == []
