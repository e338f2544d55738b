"""Inputs on gs:// and s3://, against emulators on loopback."""

import bz2
import dataclasses
import gzip
import io
import json
import lzma
import random
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import formats
from tokenloom.pipeline.formats.compression import zstd
from tokenloom.pipeline.formats.source import Notes, Part
from tokenloom.pipeline.inputs.digests import begins_with, digest_of
from tokenloom.pipeline.inputs.listing import NothingYet, file_source, list_inputs
from tokenloom.pipeline.inputs.tasks import documents, read_batches
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.storage import bucket, objects
from tokenloom.pipeline.storage.base import SourceChanged, StoreError, StoreOutage
from tokenloom.pipeline.storage.bucket import ObjectInfo


@pytest.fixture(params=["gcs", "s3"])
def store(request):
    objects._kept.clear()
    objects._read_through.clear()
    return request.getfixturevalue(request.param)


@pytest.fixture
def all_are_large(monkeypatch):
    """Sizes scaled down, so that 200 kB behaves as hundreds of MB do."""
    sizes = {"SMALL": 1000, "_HEAD": 500, "_LEAST_REQUEST": 100, "_MOST_AHEAD": 60_000}
    for name, size in sizes.items():
        monkeypatch.setattr(objects, name, size)


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts, **columns):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts, **columns}), sink, row_group_size=100)
    return sink.getvalue()


def arrow(texts, opener):
    sink, table = io.BytesIO(), pa.table({"text": texts})
    with opener(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def texts_in(source):
    return [t for batch in read_batches(Part(source), ReadSettings(), Notes()) for t in batch.texts]


def test_a_bucket_is_searched_by_the_rules_of_a_disk(store, tmp_path):
    names = (
        "a.txt a/b.jsonl.gz a/deep/c.md a/deep/.d.txt a-1.txt code.py part-0 é+%20#.txt odd[1].txt "
        ".git/x.txt __MACOSX/y.txt set/manifest.json set/commits/1.json busy/.tokenloom-work/x.txt "
        "run/run.json run/metrics.jsonl model/config.json model/model.safetensors out/x.txt"
    )
    for name in [*(f"in/{name}" for name in names.split()), "inner/x.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
        store.put(name, b"text")
    store.page_size = 7

    def found(root, item):
        try:
            listing = list_inputs([f"{root}/{item}"], out=f"{root}/in/out")
        except TokenloomError as error:
            return type(error), str(error).replace(root, "")
        return repr(([source.name for source in listing.files], listing.skipped)).replace(root, "")

    items = (
        "in in/ in/* in/** in/**/*.md in/*/*.gz in/*/ in/part-? in/code.py in/odd[1].txt i*/*.txt"
    )
    for item in [
        *items.split(),
        "in/**/*.json",
        "in/set",
        "in/run",
        "in/*.csv",
        "in/a/deep/.*.txt",
    ]:
        assert found(store.url, item) == found(str(tmp_path), item), item
    assert "'/in/run': 'a run'" in found(store.url, "in")


def test_markers_and_odd_keys_lose_no_object(s3):
    for name in ("in/", "in/t.parquet"):
        s3.put(name, b"")
    keys = ["in//a.txt", "in/b.txt/c.txt", "in/b.txt", "in/t.parquet/0.txt", "x.txt"]
    urls = [s3.put(key, b"text") for key in keys]
    listing = list_inputs([s3.url])
    assert [source.name for source in listing.files] == urls
    assert listing.skipped == {}


@pytest.mark.parametrize("large", [False, True])
def test_every_format_reads_as_from_a_disk(store, tmp_path, prose, large, request):
    if large:
        request.getfixturevalue("all_are_large")
    texts = [f"{text} café" for text in prose(150, 5)]
    lines = "\n\n".join(texts)
    contents = {
        "a.jsonl": jsonl(texts),
        "a.jsonl.gz": gzip.compress(jsonl(texts)),
        "a.jsonl.zst": zstd.compress(jsonl(texts)),
        "a.txt.bz2": bz2.compress(lines.encode("utf-16")),
        "a.txt.xz": lzma.compress(lines.encode("cp1252")),
        "a.json": json.dumps([{"text": text} for text in texts]).encode(),
        "a.csv": f"text\n{lines}".encode(),
        "a.parquet": parquet(texts),
        "a.arrow": arrow(texts, pa.ipc.new_stream),
        "a.feather": arrow(texts, pa.ipc.new_file),
        "empty.txt": b"",
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
        store.put(f"in/{name}", data)
    settings = ReadSettings(document="line")
    here, there = (
        [(d.text, d.line) for d in documents([root], settings)]
        for root in (tmp_path, f"{store.url}/in")
    )
    assert there == here and [text for text, _ in there] == texts * 10


def test_only_what_is_new_is_downloaded_and_only_once(store, prepare, texts_of):
    contents = {f"in/{n}.jsonl": jsonl([f"text {n}"]) for n in range(5)}
    for name, data in contents.items():
        store.put(name, data)
    store.page_size, store.requests = 2, []
    prepare(f"{store.url}/in")
    assert sorted(store.requests) == [*(("GET", n) for n in contents), *[("LIST", "in/")] * 3]

    store.put("in/4.jsonl", contents["in/4.jsonl"])
    objects._kept.clear()
    store.requests.clear()
    assert prepare(f"{store.url}/in").version == 1
    assert store.requests == [("LIST", "in/")] * 3

    store.put("in/0.jsonl", jsonl(["text 0", "appended"]))
    store.put("in/1.jsonl", jsonl(["TEXT 1"]))  # of the same size, and maybe in the same second
    store.put("in/moved.jsonl", contents["in/3.jsonl"])
    store.delete("in/3.jsonl")
    dataset = prepare(f"{store.url}/in")
    assert dataset.commits[-1].documents_read == 2
    assert texts_of(dataset) == ["TEXT 1", "appended", *(f"text {n}" for n in range(5))]

    objects._kept.clear()
    store.requests.clear()
    assert prepare(f"{store.url}/in").version == 2
    assert {method for method, _ in store.requests} == {"LIST"}


def test_a_same_sized_replacement_within_one_second_has_another_time():
    first, second = (ObjectInfo.of(5, 1000.0, tag, "") for tag in ('"a"', '"b"'))
    assert 0 < abs(first.modified_ns - second.modified_ns) < 1_000_000


def test_a_large_object_is_split_by_ranges(store, prose, monkeypatch):
    monkeypatch.setattr(formats, "PART_BYTES", 1 << 20)
    monkeypatch.setattr(objects, "SMALL", 1 << 20)
    texts = [f"{n} {text}" for n in range(20) for text in prose(100, 300)]
    data = jsonl(texts)
    (parts,) = formats.split_all([Part(file_source(store.put("a.jsonl", data)))], ReadSettings())
    batches = (b for part in parts for b in read_batches(part, ReadSettings(), Notes()))
    assert [text for batch in batches for text in batch.texts] == texts
    assert len(parts) == 4
    assert len(data) <= store.sent["a.jsonl"] <= len(data) + len(parts) * 66_000
    assert store.requests.count(("GET", "a.jsonl")) <= len(parts) + 2


def test_of_parquet_only_the_wanted_column_is_downloaded(store, prose, all_are_large):
    texts, rng = prose(200, 5), random.Random(0)
    data = parquet(texts, image=[rng.randbytes(5000) for _ in texts])
    source = file_source(store.put("a.parquet", data))
    assert texts_in(source) == texts
    assert begins_with(source, source.size, [digest_of(source)])
    assert store.sent["a.parquet"] < len(data) / 10


def test_a_large_object_is_known_after_it_has_grown(store, prose, all_are_large):
    data = jsonl(prose(20))
    first = file_source(store.put("a.jsonl", data))
    digest = digest_of(first)
    assert bool(store.sent) == store.url.startswith("s3")
    assert digest_of(dataclasses.replace(first, size=len(data) - 1)) != digest
    for start, known in ((data, True), (data.upper(), False)):
        grown = file_source(store.put("a.jsonl", start + jsonl(["more"])))
        assert begins_with(grown, len(data), [digest]) == known


def test_a_large_archive_is_downloaded_once(store, prose, all_are_large):
    data = gzip.compress(jsonl(texts := prose(3000)))
    source = file_source(store.put("a.jsonl.gz", data))
    assert texts_in(source) == texts
    digest = digest_of(source)
    assert len(data) <= store.sent["a.jsonl.gz"] < 1.3 * len(data)
    assert begins_with(file_source(store.put("a.jsonl.gz", data * 2)), len(data), [digest])


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_object_that_changes_is_never_mixed(store, prose, all_are_large, change):
    texts = prose(1000)
    for name, data in {
        "a.jsonl": jsonl(texts),
        "a.jsonl.gz": gzip.compress(jsonl(texts)),
        "a.parquet": parquet(texts),
    }.items():
        source = file_source(store.put(name, data))
        batches = read_batches(Part(source), ReadSettings(), Notes())  # this reads its start
        if name == "a.parquet":
            next(batches)
        store.put(name, data[::-1]) if change == "replaced" else store.delete(name)
        with pytest.raises(SourceChanged, match=f"{store.url}/{name} was {change} while"):
            list(batches)


def test_validation_and_exclusion_come_from_a_bucket(store, prepare, prose, texts_of):
    kept, held_out, banned = prose(3)
    dataset = prepare(
        store.put("a.jsonl", jsonl([kept, held_out, banned])),
        val=[store.put("val.txt", held_out.encode())],
        exclude=[store.put("test.txt", banned.encode())],
    )
    assert (texts_of(dataset, "train"), texts_of(dataset, "val")) == ([kept], [held_out])


def test_failed_requests_are_sent_again(store, monkeypatch):
    store.put("in/a.txt", b"some text")
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    broken = "cut" if store.url.startswith("s3") else "lost"
    faults = {"LIST": [503], "GET": [500, broken]}
    store.fault = lambda method, _: faults[method].pop() if faults[method] else None
    assert [d.text for d in documents([f"{store.url}/in"], ReadSettings())] == ["some text"]
    assert faults == {"LIST": [], "GET": []}


@pytest.mark.parametrize(
    ("status", "kind", "cause"),
    [
        (401, StoreError, r"there are no valid \w+ credentials"),
        (403, StoreError, "permission denied.*\nThe account needs"),
        (503, StoreOutage, "it kept failing"),
    ],
)
def test_a_refusal_is_not_blamed_on_the_file(
    store, prose, all_are_large, monkeypatch, status, kind, cause
):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 0.05)
    monkeypatch.setattr("tokenloom.pipeline.storage.s3.ATTEMPTS", 1)
    source = file_source(store.put("in/a.parquet", parquet(prose(50))))
    source.open().read(1)
    store.fault = lambda *_: status
    for attempt in (lambda: list_inputs([f"{store.url}/in"]), lambda: texts_in(source)):
        with pytest.raises(kind, match=rf"cannot \w+ {store.url}/in\S*: {cause}") as caught:
            attempt()
        assert caught.type is kind


def test_an_empty_place_is_told_from_a_mistake(store, tmp_path):
    store.put("in/picture.png", b"png")
    for item in (f"{store.url}/none", f"{store.url}/in", f"{store.url}/*.txt", tmp_path):
        with pytest.raises(NothingYet):
            list_inputs([item])
    for item, message in {
        f"{store.url[:5]}absent/a.txt": "there is no bucket absent",
        f"{store.url[:5]}*/a.txt": "does not name a bucket",
        "ftp://127.0.0.1/a.txt": "not gs://, s3://, hf:// or https://",
        f"{tmp_path}/absent": "does not exist",
        f"{tmp_path}/absent/*.txt": "there is no folder",
    }.items():
        with pytest.raises(TokenloomError, match=message) as caught:
            list_inputs([item])
        assert caught.type is not NothingYet


def test_s3_without_credentials_or_s3fs_says_what_to_do(s3, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(StoreError, match=r"no valid AWS credentials.*\nRun `aws configure`"):
        list_inputs([s3.url])
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")  # so that the client is made anew
    with pytest.raises(StoreError, match=r"pip install 'tokenloom\[aws\]'"):
        list_inputs([s3.url])
