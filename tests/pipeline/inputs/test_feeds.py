import gzip
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest

import tokenloom
from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset


@pytest.fixture
def piped(monkeypatch):
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.fixture
def site(monkeypatch):
    """A web server on loopback, which serves the dict `files`. /cut.txt breaks off."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            data = server.files.get(self.path)
            self.send_response(404 if data is None else 200)
            self.send_header("Content-Length", len(data or b"") + 9 * (self.path == "/cut.txt"))
            self.send_header("Content-Type", server.types.get(self.path, "application/x"))
            self.end_headers()
            self.wfile.write(data or b"")

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.types = {"/blob/a.md": "text/html; charset=utf-8", "/export": "text/csv"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_standard_input_is_known_by_its_content(make, prepare, piped, texts_of):
    records = b'{"text": "One."}\n{"text": "Two."}\n'
    for data, version in [
        (records, 1),
        (records, 1),
        (records + b'{"text": "Three."}\n', 2),
        (gzip.compress(b"Plain."), 3),
        (make.pdf(["A PDF."]), 4),
    ]:
        piped(data)
        assert (dataset := prepare("-", dedup="off")).version == version
    assert texts_of(dataset) == ["A PDF.", "One.", "Plain.", "Three.", "Two."]
    assert {d["source"] for d in dataset.documents()} == {"<stdin>"}
    assert not dataset.storage.exists(".tokenloom-work")


def test_a_table_can_be_piped_from_a_shell(cli, tmp_path, texts_of):
    words = ["prepare", "-", "--out", tmp_path / "out", "--tokenizer", "bytes", "--format", "csv"]
    cli(*words, input="id,text\n1,One.\n2,Two.\n")
    assert texts_of(Dataset.open(tmp_path / "out")) == ["One.", "Two."]
    assert "cannot be watched" in cli("stream", *words[1:], ok=False).stderr


def test_standard_input_is_not_taken_for_empty_the_second_time(prepare, piped):
    piped(b"Text.")
    with pytest.raises(TokenloomError, match="only once"):
        prepare(["-", "-"])


def test_a_url_is_read_and_its_changes_are_added(make, prepare, site, texts_of, files_of):
    site.files = {"/a.csv?key=sesame": b"text\nOne.\n", "/page.php": make.page("A page.")}
    urls = [f"{site.url.replace('//', '//me:sesame@')}{path}" for path in site.files]
    assert texts_of(prepare(urls)) == ["A page.", "One."]
    assert prepare(urls).version == 1
    site.files["/a.csv?key=sesame"] = b"text\nOwl.\n"
    assert texts_of(dataset := prepare(urls)) == ["A page.", "One.", "Owl."]
    assert not any(b"sesame" in data for data in files_of(dataset.path).values())


def test_the_server_may_tell_the_format(make, prepare, site, texts_of):
    site.files = {"/blob/a.md": make.page("A page."), "/export": b"n,text\n1,A cell.\n"}
    assert texts_of(prepare([site.url + path for path in site.files])) == ["A cell.", "A page."]


@pytest.mark.parametrize(
    ("path", "cause"), [("/absent", "answered 404"), ("/cut.txt", "Incomplete")]
)
def test_a_failed_download_commits_nothing(prepare, site, tmp_path, path, cause):
    site.files = {"/cut.txt": b"Half of"}
    with pytest.raises(TokenloomError, match=f"cannot download {site.url}{path}: .*{cause}"):
        prepare(site.url + path)
    assert not (tmp_path / "out/commits").exists()


def test_a_feed_reaches_a_dataset_in_a_bucket(gcs, texts_of):
    options = {"out": f"{gcs.url}/out", "tokenizer": "bytes", "drop_repeated_lines": True}
    for texts, added in [(["One.", "Two."], 2), (["One.", "Two."], 0), (["One.", "Owl."], 1)]:
        assert tokenloom.prepare(texts=texts, **options).documents_added == added
    assert texts_of(Dataset.open(options["out"])) == ["One.", "Owl.", "Two."]


@pytest.mark.slow
def test_the_hub_is_read_as_a_bucket(prepare):
    for _ in range(2):
        dataset = prepare("hf://openai-community/gpt2/*.md")
    [document] = dataset.documents()
    assert (dataset.version, document["source"]) == (1, "hf://openai-community/gpt2/README.md")
    assert "# GPT-2" in document["text"]
    assert prepare("hf://openai-community/gpt2@main/README.md", out="pinned").version == 1
    with pytest.raises(TokenloomError, match="does not exist"):
        prepare("hf://openai-community/gpt2/absent.txt")


def _frame(rows):
    return pytest.importorskip("pandas").DataFrame(rows).convert_dtypes()


def _dataset(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows).with_format("numpy")


@pytest.mark.parametrize("table", [list, pa.Table.from_pylist, _frame, _dataset])
def test_a_table_in_memory_is_added_as_it_changes(prepare, table):
    rows = [{"body": "Grüße.", "n": 1}, {"body": None, "n": 2}]
    options = {"text_field": "body", "id_field": "n", "encoding": "utf-16", "dedup": "off"}
    assert prepare(table(rows), **options).summary()["dropped"] == {"empty": 1}
    assert prepare(table(rows), **options).version == 1
    dataset = prepare([table([*rows, {"body": "New.", "n": 3}])], **options)
    found = {(d["source"], d["line"], d["id"], d["text"]) for d in dataset.documents()}
    assert found == {("<table>", 1, "1", "Grüße."), ("<table>", 3, "3", "New.")}


def test_texts_are_documents_and_never_paths(prepare, texts_of):
    dataset = prepare((), texts=["notes.txt", "Line\none."], val=[{"text": "Held out."}])
    assert (texts_of(dataset, "train"), texts_of(dataset, "val")) == (
        ["Line\none.", "notes.txt"],
        ["Held out."],
    )
    for texts in (iter(["A."]), pa.array(["A."]), "A."):
        assert texts_of(prepare((), texts=texts, overwrite=True)) == ["A."]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["A.", 7], "<texts>, item 2: .* not a int"),
        (7, "list of strings"),
        ({"a": "b"}, "not a table"),
    ],
)
def test_texts_of_another_type_are_refused(prepare, texts, message):
    with pytest.raises(TokenloomError, match=message):
        prepare((), texts=texts)
