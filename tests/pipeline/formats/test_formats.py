import bz2
import csv
import gzip
import io
import json
import lzma
import pickle

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline import formats
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.formats.compression import zstd
from tokenloom.pipeline.formats.source import CutShort
from tokenloom.pipeline.inputs.tasks import texts
from tokenloom.pipeline.settings import ReadSettings

TEXTS = ["The café opens; it has “quotes”.", 'two\nlines, "quoted"', "null", "007"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


def table(delimiter=",", header=("id", "text"), **keywords):
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", **keywords)
    writer.writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def written(write, records=RECORDS, **keywords):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(records), sink, **keywords)
    return sink.getvalue().to_pybytes()


def write_stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)


@pytest.fixture
def read(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(texts([str(tmp_path / name)], ReadSettings(**options)))

    return run


AS_SAVED = {
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-without-mark.jsonl": JSONL.encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "windows.jsonl": JSONL.replace("\n", "\r\n").encode("cp1252"),
    "old-mac.jsonl": JSONL.replace("\n", "\r"),
    "blank-rows.jsonl": "\n" + JSONL.replace("\n", "\n \n"),
    "capitals.jsonl": JSONL.replace('"text"', '"Text"'),
    "lines.json": JSONL,
    "no-suffix": JSONL,
    "strings.json": json.dumps(TEXTS),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "plain.csv": table(),
    "excel.csv": table(";", ("ID", "Text ")).replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": "Export of 2024, final\n\n" + table(";") + ";\n\n",
    "separator-line.csv": "sep=|\n" + table("|", quoting=csv.QUOTE_ALL),
    "unicode-text.tsv": table("\t").encode("utf-16"),
    "rows.parquet": written(pq.write_table, row_group_size=3),
    "file.arrow": written(pyarrow.feather.write_feather),
    "stream.arrow": written(write_stream),
    "misnamed.jsonl": gzip.compress(JSONL.encode()),
    **{
        f"members.csv.{suffix}": compress(table().encode()[:20]) + compress(table().encode()[20:])
        for suffix, compress in COMPRESSORS.items()
    },
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_a_file_as_people_save_it_gives_the_same_documents(read, name):
    assert read(name, AS_SAVED[name]) == TEXTS


def test_the_shared_cases_give_their_results(prepare, texts_of, shared):
    folder = shared("cases")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        options = {"document": expected["options"][1]} if "options" in expected else {}
        if "error" in expected:
            cause = "cut short" if "cut short" in expected["error"] else "--text-field"
            with pytest.raises(TokenloomError, match=f"(?s){name}.*{cause}"):
                prepare(folder / name, name)
            continue
        dataset = prepare(folder / name, name, **options)
        assert texts_of(dataset) == sorted(expected["texts"]), name
        assert sum(dataset.summary()["dropped"].values()) == expected.get("dropped", 0), name


def test_every_repair_is_counted(prepare, texts_of, tmp_path):
    (tmp_path / "a.txt").write_bytes("café\r\nnaïve\r\n".encode("cp1252"))
    (tmp_path / "b.txt").write_bytes("\ufeffgrün ändert".encode() + b" \xff")
    (tmp_path / "c.jsonl").write_bytes('{"text": "cut \\ud83d"}'.encode("utf-16"))
    (tmp_path / "d.csv").write_text("My title\nid,text\n1,cell\nid,text\n")
    dataset = prepare(tmp_path)
    assert texts_of(dataset) == ["café\nnaïve\n", "cell", "cut \ufffd", "grün ändert \ufffd"]
    assert dataset.summary()["repairs"] == {
        "byte_order_marks": 2,
        "invalid_utf8": 1,
        "line_ends": 2,
        "lone_surrogates": 1,
        "recoded_files": 1,
        "repeated_headers": 1,
        "title_lines": 1,
        "windows_1252": 2,
    }


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, как дела?\n", "cp1251"),
        ("今日は良い天気です。\n", "shift_jis"),
        ("była łąka\n", "cp1250"),
    ],
)
def test_another_encoding_is_never_guessed_from_a_few_words(read, text, encoding):
    with pytest.raises(TokenloomError, match=r"(?s)a\.txt, line 2: .*--encoding"):
        read("a.txt", f"Title\n{text}".encode(encoding))
    assert read("a.txt", text.encode(encoding), encoding=encoding) == [text]


@pytest.mark.parametrize("above", ["Report,,", "sep=,", "Report"])
def test_a_refusal_names_the_columns_and_not_the_title(read, above):
    with pytest.raises(TokenloomError, match="Its columns are id, title and body") as refusal:
        read("a.csv", f"{above}\nid,title,body\n1,One,Some text\n".encode())
    assert refusal.value.names == ["id", "title", "body"]


@pytest.mark.parametrize(
    ("option", "value"), [("text_field", "x"), ("template", "{x}"), ("id_field", "x")]
)
def test_a_refusal_carries_its_file_and_option_across_processes(read, tmp_path, option, value):
    with pytest.raises(TokenloomError) as raised:
        read("a.jsonl", JSONL, **{option: value})
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.source, error.option) == (str(tmp_path / "a.jsonl"), option)
    assert (error.names, str(error)) == (["id", "text"], str(raised.value))


def test_a_new_format_needs_only_a_reader_and_its_suffix(tmp_path, monkeypatch):
    def read_fortunes(stream):
        batch = DocumentBatch()
        for number, fortune in enumerate("".join(stream.text_blocks()).split("\n%\n"), 1):
            batch.add(fortune, number)
        yield batch

    monkeypatch.setitem(
        formats.SUFFIXES, ".fortune", formats.Format("fortune", (".fortune",), read_fortunes)
    )
    (tmp_path / "a.fortune.gz").write_bytes(gzip.compress("oné\r\n%\r\ntwo".encode("utf-16")))
    assert list(texts([tmp_path], ReadSettings())) == ["oné", "two"]


def test_an_array_may_hold_what_strict_json_forbids(read):
    content = '[{"text": "a\tb", "score": NaN},\n{"text": "cut \\ud83d\\u0041"},\n]'
    assert read("a.json", content) == ["a\tb", "cut \ufffdA"]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_truncated_or_damaged_archive_is_an_error(read, suffix):
    member = COMPRESSORS[suffix](JSONL.encode())
    for end in range(1, len(member), 7):
        for content in (member[:end], member + member[:end]):
            with pytest.raises(TokenloomError, match=r"a\.jsonl.* (cut short|damaged)"):
                read(f"a.jsonl.{suffix}", content)
    with pytest.raises(TokenloomError, match="damaged"):
        read(f"a.jsonl.{suffix}", member + b"garbage" + member)


@pytest.mark.parametrize("name", ["array.json", "rows.parquet", "file.arrow", "stream.arrow"])
@pytest.mark.parametrize("missing", [1, 8, 60])
def test_a_truncated_file_is_an_error(read, name, missing):
    with pytest.raises(CutShort, match=f"{name}.* cut short"):
        read(name, AS_SAVED[name][:-missing])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.arrow"])
def test_nested_fields_and_templates(read, name):
    records = [{"meta": {"body": "Hi", "n": 3}, "turns": [{"say": "Yo"}]}]
    writers = {"a.parquet": pq.write_table, "a.arrow": write_stream}
    content = written(writers[name], records) if name in writers else json.dumps(records)
    assert read(name, content, text_field="meta.body") == ["Hi"]
    assert read(name, content, template=r"{meta.body}\n{turns.0.say} {meta.n}") == ["Hi\nYo 3"]
    with pytest.raises(TokenloomError, match=r"(?s)meta\.body, meta\.n and turns.*meta\.body"):
        read(name, content)


def test_the_users_id_is_in_the_index(prepare, tmp_path):
    (tmp_path / "a.csv").write_text(table())
    found = prepare(tmp_path / "a.csv", id_field="id").documents()
    assert sorted((d["id"], d["line"]) for d in found) == [("0", 2), ("1", 3), ("2", 5), ("3", 6)]


def test_loose_tables(read):
    assert read("a.csv", 'text\nHello, world\n"a ""b"""\n') == ["Hello, world", 'a "b"']
    assert read("a.tsv", 'id\ttext\n1\t"Hi," she said\n2\tend\n') == ['"Hi," she said', "end"]
    assert read("a.csv", 'id, text\n1, "a, b"\n2, c\n') == ["a, b", "c"]
    assert read("a.csv", f"id,text\n1,{'x' * 300_000}\n") == ["x" * 300_000]
    with pytest.raises(TokenloomError, match="Its columns are id, kind and body"):
        read("a.csv", "id,kind,body\n1,text,hello\n")
    with pytest.raises(TokenloomError, match="several columns"):
        read("a.csv", "text,text\na,b\n")


def test_a_stray_quote_costs_one_row(prepare, texts_of, rejects_of, tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"open\n2,two\n3,"three"\n4,a,b\n5,"never\n6,six\n')
    dataset = prepare(tmp_path / "a.csv", max_reject_fraction=1)
    assert texts_of(dataset) == ["six", "three", "two"]
    assert [reject["line"] for reject in rejects_of(dataset)] == [2, 5, 6]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_record_over_the_limit_is_dropped_alone(
    prepare, texts_of, rejects_of, tmp_path, monkeypatch, name
):
    for module in (formats.lines, formats.csv, formats.columnar):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1 << 20)
    records = [{"text": text} for text in ("one", "x" * (3 << 20), "two")]
    contents = {
        "a.jsonl": "\n".join(map(json.dumps, records)).encode(),
        "a.csv": "\n".join(["text", *(record["text"] for record in records)]).encode(),
        "a.parquet": written(pq.write_table, records),
    }
    (tmp_path / name).write_bytes(contents[name])
    dataset = prepare(tmp_path / name, max_reject_fraction=0.5)
    assert texts_of(dataset) == ["one", "two"]
    (reject,) = rejects_of(dataset)
    assert (reject["reason"], reject["line"]) == ("too_large", 2 + (name == "a.csv"))


def test_an_array_with_too_large_or_deep_a_record_is_refused(read, monkeypatch):
    monkeypatch.setattr(formats.json, "MAX_RECORD_BYTES", 3 << 20)
    with pytest.raises(TokenloomError, match=r"line 2: .*over the limit"):
        read("a.json", '[\n"' + "x" * (9 << 20) + '"]')
    with pytest.raises(TokenloomError, match="nested too deeply"):
        read("a.json", "[" * 100_000)


def test_a_parquet_file_is_split_by_row_groups(prepare, prose, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "PART_BYTES", 4000)
    records = [{"text": text} for text in prose(200)]
    (tmp_path / "a.parquet").write_bytes(written(pq.write_table, records, row_group_size=10))
    found = {d["line"]: d["text"] for d in prepare(tmp_path / "a.parquet").documents()}
    assert found == {line: record["text"] for line, record in enumerate(records, 1)}


def test_a_binary_file_is_refused(read):
    with pytest.raises(TokenloomError, match="is not plain text"):
        read("a.txt", bytes(range(256)) * 4)
