import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline.cleaning.masking import mask_ip
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.formats.source import Notes, Part
from tokenloom.pipeline.inputs.listing import list_inputs
from tokenloom.pipeline.inputs.tasks import documents, read_batches, texts
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.usercode.fingerprint import fingerprint
from tokenloom.pipeline.usercode.load import find_code


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write


@pytest.fixture
def read(save):
    return lambda name, data, **options: list(texts([save(name, data)], ReadSettings(**options)))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Привет, как дела?", "cp1251"), ("café", "latin-1"), ("今天的天气非常好。", "gb18030")],
)
def test_naming_an_encoding_does_not_garble_the_utf8_files(read, text, encoding):
    assert read("old.txt", text.encode(encoding), encoding=encoding) == [text]
    assert read("new.txt", text, encoding=encoding) == [text]


def test_a_short_text_that_is_utf8_by_chance_keeps_its_encoding(read):
    assert read("a.txt", "模".encode("gb18030"), encoding="gb18030") == ["模"]


def test_one_bad_byte_in_windows_1252_costs_that_byte_alone(save):
    path = save("a.txt", b"caf\xe9\n" * 200 + b"d\xe9j\xe0 \x81\n")
    (source,), notes = list_inputs([path]).files, Notes()
    batches = read_batches(Part(source), ReadSettings(), notes)
    assert [text for batch in batches for text in batch.texts] == ["café\n" * 200 + "déjà \ufffd\n"]
    assert +notes.repairs == {"windows_1252": 201, "invalid_utf8": 1}


def test_quotes_in_an_unquoted_tsv_do_not_join_rows(read):
    rows = ['"Come in.', "Sit down.", 'Have some tea."']
    table = "id\ttext\n" + "".join(f"{n}\t{row}\n" for n, row in enumerate(rows))
    assert read("a.tsv", table) == rows
    assert read("b.tsv", 'id\ttext\n1\t"two\nlines"\n') == ["two\nlines"]


def test_a_table_may_end_rows_with_cr_and_lines_within_a_cell_with_lf(read):
    assert read("a.csv", 'id,text\r1,a\r2,"two\nlines"\r') == ["a", "two\nlines"]
    assert read("b.csv", 'id,text\n1,"a\rb"\n') == ["a\rb"]


def test_a_header_may_span_lines(save):
    path = save("a.csv", 'Survey\nid,"Your age\n(years)",text\n1,30,hello\n')
    assert [(d.text, d.line) for d in documents([path], ReadSettings())] == [("hello", 4)]


def test_a_line_inside_a_cell_is_not_the_header(read):
    with pytest.raises(TokenloomError, match="Its columns are id and body"):
        read("a.csv", 'id,body\n1,"We have\nsound, text, and video"\n')


def test_json_without_a_suffix_is_not_read_as_prose(read):
    records = [{"text": "word " * 20_000}, {"text": "short"}]
    expected = [record["text"] for record in records]
    assert read("lines", "\n".join(map(json.dumps, records))) == expected
    assert read("array", json.dumps(records, indent=1)) == expected
    assert read("small", json.dumps(records[1:])) == ["short"]
    assert read("prose", "[1] A footnote.\n") == ["[1] A footnote.\n"]


def test_records_wrapped_in_an_object_get_advice_that_works(read):
    content = json.dumps({"version": 1, "data": [{"text": "a"}, {"text": "b"}]})
    with pytest.raises(TokenloomError, match=r'inside "data"') as raised:
        read("a.jsonl", content)
    assert "--text-field" not in str(raised.value)


def test_a_glob_with_a_stem_names_files_without_a_suffix(save, tmp_path):
    part, notes = save("part-00000", "one"), save("notes.txt", "two")
    assert [s.path for s in list_inputs([f"{tmp_path}/part-*"]).files] == [part]
    assert [s.path for s in list_inputs([f"{tmp_path}/*"]).files] == [notes]


def test_a_glob_reads_a_folder_that_lies_below_the_output(save, tmp_path):
    path = save("raw/a.txt", "one")
    assert [s.path for s in list_inputs([f"{tmp_path}/raw/*.txt"], out=str(tmp_path)).files] == [
        path
    ]


def test_generators_of_one_name_can_be_run_again(prepare, save):
    inputs = [save(f"{n}/read.py", f"def docs():\n    yield '{n}'\n") + ":docs" for n in "ab"]
    prepare(inputs)
    assert prepare(inputs).version == 1
    save("a/read.py", "def docs():\n    yield 'edited'\n")
    with pytest.raises(TokenloomError, match=r"a/read\.py:docs has changed"):
        prepare(inputs)


def test_times_and_bytes_are_read_at_any_depth(tmp_path):
    times = pa.array([1], pa.timestamp("ns"))
    turns = pa.ListArray.from_arrays(
        [0, 1], pa.StructArray.from_arrays([[b"hi"], times], ["say", "at"])
    )
    path = str(tmp_path / "a.parquet")
    pq.write_table(pa.table({"turns": turns, "at": times, "uuid": [b"\xff\x01"]}), path)
    (source,) = list_inputs([path]).files
    for field, id in {"at": "1970-01-01 00:00:00.000000001", "uuid": "ff01"}.items():
        settings = ReadSettings(text_field="turns.0.say", id_field=field)
        (batch,) = read_batches(Part(source), settings, Notes())
        assert (batch.texts, batch.ids) == (["hi"], [id])


def test_two_parquet_columns_of_one_name_are_refused(tmp_path):
    pq.write_table(pa.table([["a"], ["b"]], names=["text", "text"]), tmp_path / "a.parquet")
    with pytest.raises(TokenloomError, match="several columns"):
        list(texts([tmp_path / "a.parquet"], ReadSettings()))


def test_the_suggested_field_reaches_into_a_list(read):
    with pytest.raises(TokenloomError, match=r"--text-field pages\.0\.content"):
        read("a.jsonl", '{"pages": [{"content": "Hi", "kind": "note"}]}\n' * 2)


def test_an_address_after_a_time_or_dots_is_masked():
    assert mask_ip("10:15:10.0.0.1 ...10.0.0.4 1.2.3.4.5") == "10:15:<IP> ...<IP> 1.2.3.4.5"


def test_a_file_is_not_called_a_missing_dataset(save):
    with pytest.raises(TokenloomError, match="is a file"):
        Dataset.open(save("a.jsonl", ""))


def test_an_evaluation_set_needs_no_id(prepare, prose, save, texts_of):
    held, kept = prose(2)
    corpus = save("a.jsonl", "\n".join(json.dumps({"id": 1, "body": t}) for t in (held, kept)))
    options = {"text_field": "body", "id_field": "id"}
    exclude = save("test.jsonl", json.dumps({"body": held}))
    assert texts_of(prepare(corpus, exclude=[exclude], **options)) == [kept]
    with pytest.raises(TokenloomError, match=r"(?s)question.*--exclude.*FILE\.py:NAME") as raised:
        prepare(corpus, "other", exclude=[save("q.jsonl", '{"question": "Why?"}')], **options)
    assert "--text-field question" not in str(raised.value)


@pytest.mark.parametrize("edited", ["rules/__init__.py", "rules/limits.py"])
def test_an_edit_inside_an_imported_package_is_noticed(save, edited):
    reference = save("keep.py", "from rules.length import keep\n") + ":keep"
    save("rules/length.py", "from .limits import MOST\n")
    save(edited, "MOST = 1\n")
    before = find_code(reference).digest
    save(edited, "MOST = 2\n")
    assert find_code(reference).digest != before


def test_an_edit_at_the_end_of_a_long_pattern_is_noticed():
    def keeper(last):
        pattern = re.compile("word|" * 100 + last)
        return lambda text: not pattern.search(text)

    assert fingerprint(keeper("a")) == fingerprint(keeper("a")) != fingerprint(keeper("b"))
