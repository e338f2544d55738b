"""`rewrite` against the real llama-server, which runs a small model that `export` wrote."""

import contextlib
import shutil
import socket
import subprocess
import time

import pytest
import requests

import tokenloom
from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.augment.endpoint import KEY
from tokenloom.trainer.runs.export import export

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server on PATH"),
]
SMOLLM, SECRET = "HuggingFaceTB/SmolLM2-135M-Instruct", "test-key"


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    model = tmp_path_factory.mktemp("llama") / "model.gguf"
    try:
        export(SMOLLM, model)
    except TokenloomError as error:
        pytest.skip(f"needs {SMOLLM}: {error.cause}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    words += ["--threads", "1", "--parallel", "2", "--ctx-size", "512", "--offline"]
    words += ["--api-key", SECRET, "--temp", "0"]
    log, url = model.with_suffix(".log"), f"http://127.0.0.1:{port}"
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=file, stderr=file) as server,
        requests.Session() as session,
    ):
        session.trust_env = False  # no proxy
        try:
            while True:
                assert server.poll() is None, log.read_text()
                with contextlib.suppress(requests.ConnectionError):
                    if session.get(f"{url}/health", timeout=120).ok:
                        break
                time.sleep(0.05)
            yield f"rewrite:url={url},model=smollm2"
        finally:
            server.kill()
            model.unlink()


def test_its_answers_become_copies_and_cut_off_ones_are_counted(
    spec, prepare, tmp_path, write_jsonl, monkeypatch
):
    monkeypatch.setenv(KEY, SECRET)
    (prompt := tmp_path / "prompt.txt").write_text("What is the capital of {text}?")
    text = write_jsonl(tmp_path / "text.jsonl", ["France", "Italy"])
    dataset = prepare(text, augment=f"{spec},prompt={prompt},max_tokens=200")
    copies = sorted(document["text"] for document in dataset.documents() if document["variant"])
    assert len(copies) == 2 and "Paris" in copies[0] and "Rome" in copies[1]
    dataset = prepare(text, augment=f"{spec},prompt={prompt},max_tokens=2", overwrite=True)
    assert dataset.commits[0].copies == {"discarded": 2, "cut_off_answers": 2}


def test_its_refusals_are_passed_on(spec, monkeypatch):
    monkeypatch.setenv(KEY, "another-key")
    with pytest.raises(TokenloomError, match=r"401 \(Invalid API Key\).\nCheck the key"):
        tokenloom.augment("wool", spec)
    monkeypatch.setenv(KEY, SECRET)
    with pytest.raises(TokenloomError, match=r"400 \(.*context size.*\) for text 1"):
        tokenloom.augment("1 2 3 " * 200, spec)
