"""A watched folder, a flush at a time."""

import gzip
import json
import os
import sys

import pytest
from xxhash import xxh3_128_digest

from tokenloom.pipeline.formats.source import Source
from tokenloom.pipeline.inputs import digests
from tokenloom.pipeline.streaming.flush import NotYet
from tokenloom.pipeline.streaming.sources import files, scanner


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


@pytest.fixture(autouse=True)
def no_wait_for_quiet(monkeypatch):
    monkeypatch.setattr(files, "QUIET", 0)


def test_half_a_line_waits_for_the_rest_across_a_restart(inbox, watched):
    (inbox / "a.jsonl").write_bytes(lines("one") + lines("two")[:11])
    assert watched().flush() == ["one"]
    restarted = watched()
    assert restarted.flush() == ["one"]
    append(inbox / "a.jsonl", lines("two")[11:] + lines("unterminated").strip())
    assert restarted.flush() == ["one", "two", "unterminated"]
    append(inbox / "a.jsonl", b"\n" + lines("x"))
    assert restarted.flush() == ["one", "two", "unterminated", "x"]
    assert restarted.dropped == {}


def test_a_last_line_without_newline_is_taken_in_the_end(inbox, watched, monkeypatch):
    (inbox / "a.txt").write_text("one\ntwo")
    service = watched(document="line")
    assert service.flush() == ["one"]
    monkeypatch.setattr(files, "LAST_LINE", 0)
    assert service.flush() == ["one", "two"]
    monkeypatch.setattr(files, "LAST_LINE", 60)
    (inbox / "a.txt").rename(inbox / "b.txt")
    assert watched(document="line").flush() == ["one", "two"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who writes a file")
def test_a_file_waits_while_its_writer_has_it_open(inbox, watched):
    service = watched()
    with (inbox / "a.txt").open("w") as file:
        print("A first line.", file=file, flush=True)
        assert service.flush() == []
        print("A second.", file=file)
    assert service.flush() == ["A first line.\nA second.\n"]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl.gz", gzip.compress(lines("one", "two\nlines"))),
        ("a.json", json.dumps([{"text": "one"}, {"text": "two\nlines"}], indent=1).encode()),
        ("a.csv", b'text\none\n"two\nlines"\n'),
    ],
    ids=["archive", "array", "table"],
)
def test_a_writer_may_close_a_file_halfway_and_go_on(inbox, watched, name, data):
    service = watched()
    (inbox / name).write_bytes(data[:-7])
    assert service.flush() == []
    append(inbox / name, data[-7:])
    assert service.flush() == ["one", "two\nlines"]
    assert service.dropped == {}


def test_rows_appended_to_a_table_or_an_archive_land_once(inbox, watched):
    (inbox / "a.csv").write_text("id,text\n1,a\n")
    (inbox / "b.jsonl.gz").write_bytes(gzip.compress(lines("b")))
    service = watched()
    service.flush()
    append(inbox / "a.csv", b"2,c\n")
    append(inbox / "b.jsonl.gz", gzip.compress(lines("d")))
    assert service.flush() == ["a", "b", "c", "d"]
    places = {d["text"]: d["line"] for d in service.writer.head.documents()}
    assert places == {"a": 2, "c": 3, "b": 1, "d": 2}


def test_a_rotated_log_lands_once_with_the_lines_it_gained_last(inbox, watched):
    log, service = inbox / "app.jsonl", watched()
    log.write_bytes(lines("a"))
    (inbox / "latest.jsonl").symlink_to(log)
    service.flush()
    append(log, lines("b"))
    log.rename(inbox / ".hidden")  # so its successor is committed before it is seen again
    log.write_bytes(lines("c"))
    assert service.flush() == ["a", "c"]
    (inbox / ".hidden").rename(inbox / "app.1.jsonl")
    assert watched().flush() == ["a", "b", "c"]

    (inbox / "app.2.jsonl.gz").write_bytes(gzip.compress((inbox / "app.1.jsonl").read_bytes()))
    log.rename(inbox / "app.1.jsonl")
    log.write_bytes(lines("d"))
    assert watched().flush() == watched().flush() == ["a", "b", "c", "d"]


def test_a_large_log_is_not_hashed_from_its_start_again(inbox, watched, monkeypatch):
    monkeypatch.setattr(digests, "LARGE_LOG", 0)
    (inbox / "a.jsonl").write_bytes(lines("a"))
    service = watched()
    service.flush()
    state = digests._hashed[str(inbox / "a.jsonl")].state
    append(inbox / "a.jsonl", lines("b"))
    assert service.flush() == ["a", "b"]
    assert digests._hashed[str(inbox / "a.jsonl")].state is state
    monkeypatch.setattr(digests, "LARGE_LOG", 1000)  # as `prepare` hashes it
    append(inbox / "a.jsonl", lines("c"))
    assert watched().flush() == ["a", "b", "c"]


def test_files_may_change_between_listing_and_reading(inbox, watched):
    for name in ("deleted", "renamed", "shortened", "replaced", "kept"):
        (inbox / f"{name}.jsonl").write_bytes(lines(name, f"{name} 2"))

    def meanwhile():
        (inbox / "deleted.jsonl").unlink()
        (inbox / "renamed.jsonl").rename(inbox / "new.jsonl")
        (inbox / "shortened.jsonl").write_bytes(lines("short"))
        (inbox / "replaced.jsonl").write_bytes(lines("x" * 100))

    service = watched()
    assert service.flush(meanwhile) == ["kept", "kept 2"]
    assert service.flush() == ["kept", "kept 2", "renamed", "renamed 2", "short", "x" * 100]
    assert service.dropped == {}


def test_bad_files_and_records_are_rejected_once(inbox, watched, rejects_of, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE", 0)
    (inbox / "binary.txt").write_bytes(b"%PDF-1.7\n")
    (inbox / "cut.jsonl.gz").write_bytes(gzip.compress(lines("lost") * 99)[:-9])
    (inbox / "other.csv").write_text("a,b\n1,2\n")
    (inbox / "some.jsonl").write_bytes(b"{oops\n" * 3 + lines("good"))
    assert watched().flush() == ["good"]
    service = watched()
    service.flush()
    assert service.dropped == {"malformed": 3, "unreadable": 3}
    assert "cut short" in rejects_of(service.writer.head)[1]["detail"]
    (inbox / "other.csv").write_text("text\nmended\n")
    assert service.flush() == ["good", "mended"]


def test_only_a_file_that_ends_too_early_is_waited_for(inbox, watched):
    archive = gzip.compress(lines("late"))
    (inbox / "a.jsonl").write_bytes(lines("a"))
    (inbox / "b.jsonl.gz").write_bytes(archive[:-9])
    (inbox / "cut short.txt").write_bytes(b"%PDF-1.7\n")
    service = watched()
    assert (service.flush(), service.dropped) == (["a"], {"unreadable": 1})
    append(inbox / "b.jsonl.gz", archive[-9:])
    assert (service.flush(), service.dropped) == (["a", "late"], {"unreadable": 1})


def test_a_file_that_may_not_be_read_waits_and_holds_up_no_other(inbox, watched, monkeypatch):
    (inbox / "a.jsonl").write_bytes(lines("a"))
    (inbox / "locked.jsonl").write_bytes(lines("b"))
    service, opens = watched(), Source.open

    def refuse(source, until=0):
        if "locked" in source.path:
            raise PermissionError(13, "Permission denied", source.path)
        return opens(source, until)

    assert service.flush(lambda: monkeypatch.setattr(Source, "open", refuse)) == ["a"]
    assert service.watch.troubles == [f"{inbox}/locked.jsonl: Permission denied"]
    monkeypatch.setattr(Source, "open", opens)
    assert service.flush() == ["a", "b"]
    assert (service.dropped, service.watch.troubles) == ({}, [])


def test_a_wrong_text_field_rejects_nothing_and_freezes_nothing(inbox, watched):
    (inbox / "README.md").write_text("Hi")
    (inbox / "a.jsonl").write_text('{"body": "words"}\n')
    with pytest.raises(NotYet, match="--text-field body"):
        watched().flush()
    assert watched(text_field="body").flush() == ["Hi", "words"]


def test_a_vocabulary_waits_for_enough_distinct_text(inbox, watched, prose):
    (inbox / "a.jsonl").write_bytes(lines(*prose(3) * 200))
    service = watched(tokenizer="train:300")
    with pytest.raises(NotYet, match=r"too little text.*60\.0 kB"):
        service.flush()
    assert service.watch.due() == []
    (inbox / "b.jsonl").write_bytes(lines(*prose(400, seed=1)))
    assert len(service.flush()) == 1000
    assert service.writer.head.manifest.vocab_size == 300


def test_the_first_documents_do_not_bend_the_validation_split(inbox, watched):
    numbers = sorted(map(str, range(100)), key=lambda text: xxh3_128_digest(text.encode()))
    (inbox / "a.jsonl").write_bytes(lines(numbers[0]))
    service = watched(val_fraction=None)
    with pytest.raises(NotYet, match="validation split"):
        service.flush()
    append(inbox / "a.jsonl", lines(numbers[-1]))
    assert len(service.flush()) == 2
    assert int(service.writer.head.manifest.val_threshold, 16) == int(0.05 * 2**64)


def test_a_flush_is_due_by_size_before_its_time(inbox, watched):
    (inbox / "a.jsonl").write_bytes(lines("a"))
    watch = watched(flush_every=3600, flush_bytes=100).watch
    assert (watch.due(), watch.backlog) == ([], 14)
    append(inbox / "a.jsonl", lines("b" * 100))
    watch.look_again()
    assert len(watch.due()) == 1


def test_a_glob_names_any_file_but_a_temporary_one(inbox, watched):
    service = watched(inbox / "**" / "part-*")
    (inbox / "day").mkdir()
    for name in ("part-1", "part-2.tmp", "part-3.part", "other.txt"):
        (inbox / "day" / name).write_text(name)
    assert service.flush() == ["part-1"]


def test_an_idle_scan_reads_no_folder_and_still_sees_what_comes(inbox, monkeypatch):
    monkeypatch.setattr(scanner, "_COARSEST_CLOCK_NS", 0)
    (inbox / "deep").mkdir()
    (inbox / "deep" / "a.txt").write_text("a")
    folder = scanner.FolderScanner(str(inbox), "")
    first = folder.scan()
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert folder.scan() == first
        append(inbox / "deep" / "a.txt", b"b")
        assert folder.scan() != first
    changed = (inbox / "deep").stat().st_ctime_ns
    while (inbox / "deep").stat().st_ctime_ns == changed:
        (inbox / "deep" / "b.txt").unlink(missing_ok=True)
        (inbox / "deep" / "b.txt").write_text("b")
    assert len(folder.scan()) == 2


def test_a_bucket_is_watched_and_its_refusals_reject_nothing(gcs, inbox, watched):
    service = watched(f"{gcs.url}/in")
    assert service.flush() == []
    (inbox / "a.jsonl").write_bytes(lines("in a bucket"))
    gcs.upload(inbox, "in")
    gcs.fault = lambda method, name: 403 if method == "GET" else None
    assert service.flush() == []
    assert "permission denied" in service.watch.troubles[0]
    gcs.fault = lambda method, name: None
    assert service.flush() == ["in a bucket"]
    assert service.dropped == {}


def test_a_filter_that_raises_rejects_that_record_unless_the_cause_is_outside(
    inbox, tmp_path, watched
):
    (tmp_path / "f.py").write_text(
        f"def keep(text):\n    open({str(tmp_path / 'needed')!r}).close()\n    return int(text)\n"
    )
    (inbox / "a.jsonl").write_bytes(lines("x", "0", "1"))
    service = watched(filter=f"{tmp_path}/f.py:keep")
    assert service.flush() == []
    assert "FileNotFoundError" in service.watch.troubles[0]
    (tmp_path / "needed").touch()
    assert service.flush() == ["1"]
    assert service.dropped == {"filtered": 1, "malformed": 1}


def test_ngram_waits_for_text_and_then_keeps_its_model(inbox, watched, prose):
    service = watched(augment="ngram")
    (inbox / "a.jsonl").write_bytes(lines(*prose(5)))
    with pytest.raises(NotYet, match="too little text for --augment ngram"):
        service.flush()
    append(inbox / "a.jsonl", lines(*prose(60, seed=1)))
    before = service.flush()
    (inbox / "b.jsonl").write_bytes(lines("1234567890" * 9))
    copy, original = sorted(set(watched(augment="ngram").flush()) - set(before), key=str.isdigit)
    assert (len(before), original) == (130, "1234567890" * 9)
    assert not any(map(str.isdigit, copy))


def test_documents_lose_their_banner_once_it_has_recurred(inbox, watched, make):
    (inbox / "scan.pdf").write_bytes(make.pdf(None))
    (inbox / "bad.jsonl.gz").write_bytes(b"\x1f\x8b but no gzip at all")
    banner, words = "Welcome to the Harbour Gazette", ["alder", "birch", "cedar", "elder"]
    for word in words:
        (inbox / f"{word}.docx").write_bytes(
            make.docx(make.paragraph(banner) + make.paragraph(word))
        )
        texts = (restarted := watched(drop_repeated_lines=True)).flush()
    assert texts == [f"{banner}\n\nalder", f"{banner}\n\nbirch", "cedar", "elder"]
    assert restarted.dropped == {"scanned": 1, "unreadable": 1}
