import gzip
import json
import random
import zipfile

import pytest

from tokenloom.pipeline import formats
from tokenloom.pipeline.inputs import archives


def places(dataset, folder):
    found = dataset.documents()
    return {(d["source"].removeprefix(f"{folder}/"), d["line"]): d["text"] for d in found}


@pytest.fixture
def drops(rejects_of, tmp_path):
    return lambda dataset: {
        r["source"].removeprefix(f"{tmp_path}/in/"): r["reason"] for r in rejects_of(dataset)
    }


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.xz"])
@pytest.mark.parametrize("in_memory", [0, 1 << 20])
def test_members_are_read_as_a_folder_s_files(
    make, prepare, folder_of, monkeypatch, name, in_memory
):
    monkeypatch.setattr(archives, "_IN_MEMORY", in_memory)
    members = {
        "site/index.html": make.page("A page."),
        "./notes.txt": "Grüße.".encode("utf-16"),
        "../../up.md": "Above.",
        "data/train.jsonl.gz": gzip.compress(b'{"text": "One."}\n{"text": "Two."}\n'),
        "data/test.jsonl": '{"text": "Held out."}\n',
        "inner.zip": make.zipped({"deep.pdf": make.pdf(["Deep."])}),
        "logo.png": b"\x89PNG",
        "__MACOSX/._notes.txt": b"\0\5\26\7",
    }
    mode = {"gz": "w:gz", "xz": "w:xz"}.get(name[-2:], "w")
    folder = folder_of(
        {name: make.zipped(members) if name == "a.zip" else make.tarred(members, mode)}
    )
    dataset = prepare(folder)
    assert places(dataset, folder / name) == {
        ("site/index.html", 1): "A page.",
        ("notes.txt", 1): "Grüße.",
        ("up.md", 1): "Above.",
        ("data/train.jsonl.gz", 1): "One.",
        ("data/train.jsonl.gz", 2): "Two.",
        ("inner.zip/deep.pdf", 1): "Deep.",
    }
    assert dataset.summary()["repairs"]["skipped_members"] == 3
    assert [path.name for path in folder.iterdir()] == [name]
    assert prepare(folder).version == 1


def test_an_archive_gives_its_held_out_split_to_val(make, prepare, folder_of, texts_of):
    folder = folder_of({"a.zip": make.zipped({"train.txt": "Learn.", "test.txt": "Check."})})
    other = folder_of({"b.zip": (folder / "a.zip").read_bytes()}) / "b.zip"
    dataset = prepare(folder / "a.zip", val=str(other))
    assert (texts_of(dataset, "train"), texts_of(dataset, "val")) == (["Learn."], ["Check."])


def test_a_bad_member_costs_only_itself(make, prepare, folder_of, drops, texts_of):
    members = {"flipped.txt": "AAAA", "locked.txt": "Secret.", "table.csv": "a,b\n1,2\n"}
    members |= {"binary.txt": b"\1\2\3" * 99, "good.txt": "Good."}
    data = bytearray(make.zipped(members, zipfile.ZIP_STORED).replace(b"AAAA", b"AAAB"))
    data[data.rindex(b"locked.txt") - 38] |= 1  # the flag for encryption, in the directory
    dataset = prepare(folder_of({"a.zip": bytes(data)}))
    assert texts_of(dataset) == ["Good."]
    expected = {f"a.zip/{name}": "broken" for name in ("flipped.txt", "table.csv", "binary.txt")}
    assert drops(dataset) == expected | {"a.zip/locked.txt": "encrypted"}


@pytest.mark.parametrize("end", [1024, 1030, 1540])
def test_a_tar_file_that_is_cut_short_keeps_its_start_and_says_so(
    make, prepare, folder_of, drops, texts_of, end
):
    whole = make.tarred({"a.txt": "First.", "b.txt": "Second one."})
    dataset = prepare(folder_of({"a.tar": whole[:end]}))
    assert texts_of(dataset) == ["First."]
    assert drops(dataset)["a.tar"] == "broken"


def test_archives_past_a_limit_are_not_unpacked(make, prepare, folder_of, drops, monkeypatch):
    monkeypatch.setattr(archives, "_LARGE", 1_000_000)
    nested = make.zipped({"x.txt": "Too deep."})
    for _ in range(3):
        nested = make.zipped({"n.zip": nested})
    part = make.zipped({"x.png": bytes(600_000)})
    files = {
        "bomb.zip": make.zipped({"x.txt": b"a" * 2_000_000}),
        "bomb.tgz": make.tarred({"x.txt": b"a" * 2_000_000}, "w:gz"),
        "parts.zip": make.zipped({"1.zip": part, "2.zip": part}),
        "nested.zip": nested,
        "cut.zip": nested[:-10],
        "good.txt": "Good.",
    }
    assert drops(prepare(folder_of(files))) == {
        "bomb.zip": "over_limit",
        "bomb.tgz": "over_limit",
        "parts.zip/1.zip": "no_text",
        "parts.zip/2.zip": "over_limit",
        "nested.zip/n.zip/n.zip/n.zip": "over_limit",
        "cut.zip": "broken",
    }


def test_a_large_zip_file_is_shared_among_tasks(make, prepare, folder_of, monkeypatch, files_of):
    rng = random.Random(0)
    lines = (json.dumps({"text": rng.randbytes(200).hex()}) + "\n" for _ in range(40))
    members = {f"{n}.jsonl": line + line.replace(': "', ': "2') for n, line in enumerate(lines)}
    folder = folder_of({"a.zip": make.zipped(members)})
    whole = prepare(folder, out="whole")
    monkeypatch.setattr(formats, "PART_BYTES", 2000 * formats.DOCUMENT_COST)
    split = prepare(folder, out="split", workers=1)
    assert len(places(split, folder)) == 80
    assert files_of(split.path) == files_of(whole.path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_damage_under_any_compression_is_a_drop(make, prepare, folder_of, drops, method):
    data = bytearray(make.zipped({"a.txt": "Lost. " * 99, "b.txt": "Good."}, method))
    data[44:48] = b"\xff" * 4
    assert drops(prepare(folder_of({"a.zip": bytes(data)}))) == {"a.zip/a.txt": "broken"}
