import socket
import threading

import pytest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.extraction import process

FAULTY_LIBRARY = """
import ctypes, os, pathlib, time

def PdfDocument(data):
    if data == b"hang":
        time.sleep(1000)
    if data == b"greedy":
        bytearray(5_000_000_000)
    if data == b"killed" and not (mark := pathlib.Path(__file__).with_name("once")).exists():
        mark.touch()
        os.kill(os.getpid(), 9)
    if data == b"crash":
        ctypes.string_at(0)
    raise KeyError("still alive")

PdfPage = PdfiumError = OSError
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Puts this code in the place of PDFium, in a process that only this test uses."""

    def install(code):
        (package := tmp_path / "site/pypdfium2").mkdir(parents=True)
        (package / "__init__.py").write_text(code)
        (package / "raw.py").write_text("FPDF_ERR_PASSWORD = FPDF_ERR_SECURITY = 0")
        monkeypatch.syspath_prepend(package.parent)

    monkeypatch.setattr(process, "_threads", threading.local())
    monkeypatch.setattr(process, "SECONDS", 2)
    return install


def test_a_library_that_hangs_or_crashes_costs_one_file(library, prepare, folder_of, rejects_of):
    library(FAULTY_LIBRARY)
    files = {f"{name}.pdf": name for name in ("crash", "greedy", "hang", "killed")}
    dataset = prepare(folder_of(files | {"z.txt": "The job goes on."}))
    assert [d["text"] for d in dataset.documents()] == ["The job goes on."]
    assert [(r["reason"], r["detail"]) for r in rejects_of(dataset)] == [
        ("broken", "the library that reads it crashed, or ran out of memory"),
        ("over_limit", "reading it takes over 4,000,000,000 bytes of memory"),
        ("timed_out", "reading it took over 2 s"),
        ("broken", "it is damaged (KeyError: 'still alive')"),
    ]


def test_a_library_that_does_not_load_is_not_blamed_on_the_file(library, prepare, folder_of):
    library("import absent_part")
    with pytest.raises(TokenloomError, match=r"(?s)absent_part.*tokenloom\[documents\]"):
        prepare(folder_of({"a.pdf": "%PDF-", "b.txt": "Text."}))


def test_extraction_follows_no_link_and_no_entity(make, prepare, folder_of, tmp_path, texts_of):
    (secret := tmp_path / "secret").write_text("Swordfish")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/x"
        doctype = f'<!DOCTYPE a SYSTEM "{url}" [<!ENTITY e SYSTEM "{secret.as_uri()}">]>'
        links = f'<link rel="stylesheet" href="{url}"><meta http-equiv="refresh" content="0;{url}">'
        container = f'{doctype}<container>&e;<rootfile full-path="book/a.opf"/></container>'
        files = {
            "a.html": make.page(f'A page.<img src="{url}"><iframe src="{url}">', head=links),
            "b.epub": make.epub(
                [f"<p>A book.</p>{doctype}&e;"], {"META-INF/container.xml": container}
            ),
        }
        texts = texts_of(prepare(folder_of(files)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert [text[:7] for text in texts] == ["A book.", "A page."]
    assert "Swordfish" not in "".join(texts)
