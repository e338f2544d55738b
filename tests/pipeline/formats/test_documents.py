import gzip
import json
import shutil
from pathlib import Path

import pytest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline import extraction, formats
from tokenloom.pipeline.formats.pages import paragraphs, without_running_heads
from tokenloom.pipeline.settings import ReadSettings

WORDS = [
    "alder",
    "birch",
    "cedar",
    "elder",
    "hazel",
    "larch",
    "maple",
    "rowan",
    "willow",
    "yew",
    "aspen",
    "beech",
]


@pytest.fixture(scope="module")
def documents(make):
    """A file of each format, and its documents."""
    return {
        "a.html": (make.page("A page."), ["A page."]),
        "b.pdf": (
            make.pdf(["Grüße aus Köln."], ["Seite zwei."]),
            ["Grüße aus Köln.\n\nSeite zwei."],
        ),
        "c.docx": (make.docx(make.paragraph("a < b") + make.paragraph("Two.")), ["a < b\n\nTwo."]),
        "d.epub": (
            make.epub(["<h1>I</h1><p>First.</p>", "<p>Last.</p>"]),
            ["I\n\nFirst.", "Last."],
        ),
        "e.xlsx": (make.xlsx(One=[["text"], ["A row."], ["Another."]]), ["A row.", "Another."]),
        "f.warc": (make.record("response", "http://a/", make.page("Crawled.")), ["Crawled."]),
        "g.zip": (make.zipped({"x.txt": "Zipped."}), ["Zipped."]),
        "h.tar": (make.tarred({"x.txt": "Tarred."}), ["Tarred."]),
    }


def in_order(dataset):
    return [d["text"] for d in sorted(dataset.documents(), key=lambda d: (d["source"], d["line"]))]


@pytest.mark.parametrize("saved", ["plainly", "in capitals", "without a suffix", "gzipped"])
def test_every_kind_of_document_gives_its_text(documents, prepare, folder_of, saved):
    name_of = {"in capitals": str.upper, "without a suffix": lambda name: name[0]}.get(saved, str)
    files = {name_of(name): data for name, (data, _) in documents.items()}
    if saved == "gzipped":
        files = {f"{n}.gz": gzip.compress(data) for n, data in files.items() if n != "g.zip"}
        files["g.zip"] = documents["g.zip"][0]
    folder = folder_of(files)
    dataset = prepare(sorted(folder.iterdir()) if saved == "without a suffix" else folder)
    assert in_order(dataset) == [text for _, texts in documents.values() for text in texts]


def test_every_format_can_be_named():
    [option] = (option for option in ReadSettings.options() if option.name == "format")
    assert set(option.choices) == {"auto", "basic", *(format.name for format in formats.FORMATS)}


def test_a_file_without_text_is_a_counted_drop(make, prepare, folder_of, rejects_of, capsys):
    drm = '<encryption><CipherReference URI="book/part%200.xhtml"/></encryption>'
    office = b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le")
    files = {
        "broken-1.pdf": make.pdf(["Cut."])[:60],
        "broken-2.docx": make.docx("")[:-30],
        "broken-3.epub": make.zipped({"a": "b"}),
        "broken-4.xlsx": b"",
        "broken-5.html.gz": gzip.compress(make.page("Cut."))[:-9],
        "broken-6.warc": b"This is no crawl.\n",
        "encrypted-1.pdf": make.locked_pdf(),
        "encrypted-2.docx": office,
        "encrypted-3.epub": make.epub(["<p>x</p>"], {"META-INF/encryption.xml": drm}),
        "no_text-1.pdf": make.pdf([]),
        "over_limit-1.html.gz": gzip.compress(b" " * 21_000_000, 1),
        "scanned-1.pdf": make.pdf(None, None),
    }
    dataset = prepare(folder_of(files | {"half.pdf": make.pdf(None, ["Half of it is text."])}))
    found = {Path(reject["source"]).name: reject["reason"] for reject in rejects_of(dataset)}
    assert found == {name: name.partition("-")[0] for name in files}
    summary = dataset.summary()
    assert (summary["documents_read"], summary["repairs"]) == (13, {"scanned_pages": 1})
    assert "11 documents gave no text" in capsys.readouterr().err


def test_a_job_with_nothing_but_scans_says_so(make, prepare, folder_of):
    with pytest.raises(TokenloomError, match=r"(?s)1 scanned.*a\.pdf: its pages are pictures"):
        prepare(folder_of({"a.pdf": make.pdf(None)}))


def test_format_text_keeps_markup_and_still_reads_a_pdf(make, prepare, folder_of):
    page = make.page("A page.")
    folder = folder_of({"a.html": page, "b.pdf": make.pdf(["A PDF."])})
    assert in_order(prepare(folder, format="text")) == [page.decode(), "A PDF."]
    with pytest.raises(TokenloomError, match="--format was text and is now auto"):
        prepare(folder)


def test_format_overrules_a_suffix_but_not_a_generator(prepare, folder_of):
    folder = folder_of({"a.txt": "text,n\nA cell.,1\n"})
    dataset = prepare([folder, lambda: ["Generated, once."]], format="csv")
    assert sorted(in_order(dataset)) == ["A cell.", "Generated, once."]


def test_without_the_extra_documents_wait_for_it(make, prepare, folder_of, monkeypatch, capsys):
    folder = folder_of({"a.html": (page := make.page("A page.")), "b.txt": "Text."})
    with monkeypatch.context() as patch:
        patch.setattr(extraction, "is_installed", lambda: False)
        assert in_order(prepare(folder)) == ["Text."]
        assert "pip install 'tokenloom[documents]'" in capsys.readouterr().err
        assert in_order(prepare(f"{folder}/*.html", out="raw")) == [page.decode()]
        assert "pip install 'tokenloom[documents]'" in capsys.readouterr().err
        with pytest.raises(TokenloomError, match=r"--language needs.*\[documents\]"):
            prepare(folder, out="german", language="de")
    assert in_order(prepare(folder)) == ["A page.", "Text."]


def test_a_dataset_that_stored_no_format_goes_on_as_it_began(make, prepare, folder_of, tmp_path):
    folder = folder_of({"b.txt": "Text."})
    manifest = json.loads((path := Path(prepare(folder).path, "manifest.json")).read_text())
    for name in ("format", "language", "drop_repeated_lines"):
        del manifest["settings"][name]
    path.write_text(json.dumps(manifest))
    page = make.page("A page.")
    folder_of({"a.html": page, "c.zip": make.zipped({"x.txt": "Zipped."}), "d.txt": "More."})
    assert in_order(prepare(folder)) == ["Text.", "More."]
    shutil.copy(folder / "a.html", tmp_path / "named.html")
    assert in_order(prepare(tmp_path / "named.html"))[-1] == page.decode()
    with pytest.raises(TokenloomError, match="--format was basic and is now auto"):
        prepare(folder, format="auto")
    assert "Zipped." in in_order(prepare(folder, overwrite=True))


def test_a_changed_document_is_read_again(make, prepare, folder_of):
    prepare(folder_of({"a.warc": (first := make.record("conversion", "u", b"One.", "text/plain"))}))
    grown = first + make.record("conversion", "v", b"Two.", "text/plain")
    assert in_order(prepare(folder_of({"a.warc": grown}))) == ["One.", "Two."]


def test_document_cuts_extracted_text_too(make, prepare, folder_of):
    folder = folder_of({"a.html": make.page("One. " * 30, "Two. " * 30)})
    expected = [("One. " * 30).strip(), ("Two. " * 30).strip()]
    assert in_order(prepare(folder, document="paragraph")) == expected


def test_a_word_file_gives_tables_and_insertions_but_not_deletions(make, prepare, folder_of):
    cells = "".join(f"<w:tc>{make.paragraph(text)}</w:tc>" for text in ("Left", "Right"))
    body = (
        "<w:p><w:del><w:r><w:delText>Old</w:delText></w:r></w:del><w:ins><w:r><w:t>New</w:t>"
        f"<w:br/><w:t>line</w:t></w:r></w:ins></w:p><w:tbl><w:tr>{cells}</w:tr></w:tbl>"
    )
    assert in_order(prepare(folder_of({"a.docx": make.docx(body)}))) == [
        "New\nline\n\nLeft | Right"
    ]


def test_a_workbook_is_read_as_a_table(make, prepare, folder_of):
    rows = [["Reviews of 2025"], [], ["id", " Body "], [7, "Good.\nVery."], [], [8.5, 42]]
    book = make.xlsx(Notes=[["Read me"]], May=rows, June=[["body", "id"], ["Poor.", "x"]])
    dataset = prepare(folder_of({"a.xlsx": book}), text_field="body", id_field="id")
    found = {(Path(d["source"]).name, d["line"], d["id"], d["text"]) for d in dataset.documents()}
    assert found == {
        ("May", 4, "7", "Good.\nVery."),
        ("May", 6, "8.5", "42"),
        ("June", 2, "x", "Poor."),
    }
    assert dataset.summary()["repairs"] == {"skipped_members": 1, "title_lines": 1}


def test_a_workbook_without_the_column_names_those_that_it_has(make, prepare, folder_of):
    folder = folder_of({"a.xlsx": make.xlsx(One=[["id", "body"], [1, "Words."]])})
    with pytest.raises(TokenloomError, match=r"columns are id and body\. .*--text-field body"):
        prepare(folder)
    assert prepare(folder_of({"b.txt": "Text."})).summary()["dropped"] == {"broken": 1}


@pytest.mark.parametrize("packed", [lambda records: records, gzip.compress], ids=["plain", "gz"])
def test_a_crawl_gives_its_pages_by_url(make, prepare, folder_of, rejects_of, packed):
    records = [
        make.record("warcinfo", "", b"software: none", "application/warc-fields"),
        make.record(
            "response",
            "http://a/",
            make.page("Привет.", encoding="cp1251"),
            "text/html; charset=windows-1251",
        ),
        make.record("response", "http://b/", make.page("Not found."), status="404 Not Found"),
        make.record("response", "http://c/", b"\x89PNG", "image/png"),
        make.record("response", "http://d/", make.pdf(["A PDF."]), "application/pdf"),
        make.record("conversion", "http://e/", b"Wet text.", "text/plain"),
        make.record("response", "http://f/", make.page("Cut short."))[:-40],
    ]
    dataset = prepare(folder_of({"a.warc": b"".join(map(packed, records))}))
    assert {(d["line"], d["id"], d["text"]) for d in dataset.documents()} == {
        (2, "http://a/", "Привет."),
        (5, "http://d/", "A PDF."),
        (6, "http://e/", "Wet text."),
    }
    rejects = [(reject["line"], reject["reason"]) for reject in rejects_of(dataset)]
    assert rejects == [(3, "no_text"), (4, "no_text"), (7, "broken")]


def test_running_heads_go_only_when_asked(make, prepare, folder_of):
    pages = [
        ["Annual Report", f"On the {word}.", f"Page {n} of 4"]
        for n, word in enumerate(WORDS[:4], 1)
    ]
    folder = folder_of({"a.pdf": make.pdf(*pages)})
    assert in_order(prepare(folder))[0].count("Annual Report") == 4
    dataset = prepare(folder, out="clean", drop_repeated_lines=True)
    assert in_order(dataset) == ["\n\n".join(page[1] for page in pages)]
    assert dataset.summary()["repairs"] == {"repeated_lines": 8}


def test_a_speaker_or_a_brace_at_the_edge_of_a_page_is_no_running_head():
    pages = [["HAMLET", a, "HAMLET", b, "}"] for a, b in zip(WORDS[:6], WORDS[6:], strict=True)]
    assert without_running_heads(pages) == pages


def test_the_lines_of_a_paragraph_are_joined_across_pages():
    first = ["Tides", "The water rises twice a day along the whole of the"]
    second = ["coast, and it falls again within about six hours, or", "so they say.", "• Ebb"]
    expected = f"Tides\n{first[1]} {second[0]} so they say.\n\n• Ebb"
    assert paragraphs([first, second]) == expected
    assert paragraphs([["潮水每天沿着整个海岸上涨两", "次。"]]) == "潮水每天沿着整个海岸上涨两次。"


def test_a_number_in_a_running_head_keeps_step_with_the_pages():
    bodies = [[f"Revenue: {100 + 7 * n}", *(f"{w} {n}." for w in WORDS)] for n in range(5)]
    pages = [["ACME", "Secret", f"Draft | Page {n} | 2025", *b] for n, b in enumerate(bodies, 8)]
    assert without_running_heads(pages) == bodies


def test_a_word_that_is_broken_keeps_only_its_own_hyphen(make, prepare, folder_of):
    lines = ["A well-known and ordi-", "nary way is well-", "known as state-of-the-", "art."]
    [text] = in_order(prepare(folder_of({"a.pdf": make.pdf(lines)})))
    assert text == "A well-known and ordinary way is well-known as state-of-the-art."


def test_a_document_under_a_wrong_name_is_not_taken_for_markup(make, prepare, folder_of):
    files = {"a.html": make.pdf(["A PDF."]), "b.aspx": b"<!-- saved -->\n" + make.page("A page.")}
    folder = folder_of(files | {"c.zip": make.docx(make.paragraph("Up ↑ it went."))})
    assert in_order(prepare(sorted(folder.iterdir()))) == ["A PDF.", "A page.", "Up ↑ it went."]
