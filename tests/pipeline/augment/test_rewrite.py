import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

import tokenloom
from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.augment import Augmentation, endpoint
from tokenloom.pipeline.augment.rewrite import piece_spans
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.inputs.listing import list_inputs
from tokenloom.pipeline.prepare import open_writer
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.streaming.flush import StreamPolicy, flush
from tokenloom.recipe.load import load_recipe
from tokenloom.recipe.paths import relative

MOCK = runpy.run_path(str(Path(__file__).with_name("language_model.py")))
completion, serving = MOCK["completion"], MOCK["serving"]
TEXTS = [f"the loom weaves thread {number}" for number in range(12)]
SECRET = "sk-test-0123456789"


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(endpoint, "_FIRST_PAUSE", 0.001)
    monkeypatch.delenv(endpoint.KEY, raising=False)
    with serving() as model:
        yield model


@pytest.fixture
def text(tmp_path, write_jsonl):
    return write_jsonl(tmp_path / "text.jsonl", TEXTS)


def copies_in(dataset):
    return sorted(document["text"] for document in dataset.documents() if document["variant"])


def test_each_copy_of_a_training_document_is_one_request(model, prepare, text, texts_of):
    dataset = prepare(text, augment=model.spec, copies=2, val_fraction=0.3)
    training = set(TEXTS) - set(texts_of(dataset, "val"))
    assert 0 < len(training) < len(TEXTS)
    assert Counter(model.texts) == dict.fromkeys(training, 2)
    assert copies_in(dataset) == sorted(f"{t.upper()} #{n}" for n, t in enumerate(model.texts, 1))
    assert len({body["seed"] for body in model.bodies}) == len(model.bodies)
    assert (set(model.paths), set(model.keys)) == ({"/v1/chat/completions"}, {None})


def test_an_answer_s_name_and_bytes_stay_as_they_are(
    model, prepare, tmp_path, files_of, write_jsonl
):
    """Were the request to change, users would pay again for all that they have kept."""
    prepare(write_jsonl(tmp_path / "a.jsonl", ["wool"]), augment=model.spec)
    document = xxh3_128_hexdigest(b"wool")
    assert files_of(tmp_path / "out", "rewrites") == {
        f"rewrites/{document[:2]}/{document}-79bfbe7b096b33eeb78e1b2ee8b70900.json": (
            b'{"format":1,"text":"WOOL #1","cut_off":false}\n'
        )
    }


def test_a_failed_job_keeps_its_answers_and_goes_on_at_another_address(
    model, prepare, text, tmp_path, files_of
):
    model.reply = lambda text, number: (402, {"error": {"message": "no credit"}}) * (number == 6)
    with pytest.raises(TokenloomError, match=r"402 \(no credit\) for .*text.jsonl, line \d+"):
        prepare(text, augment=[model.spec, "ngram:p=0.2"])
    paid = model.texts[:5] + model.texts[6:]
    with serving() as moved:
        prepare(text, augment=[moved.spec, "ngram:p=0.2"])
        assert sorted(paid + moved.texts) == sorted(TEXTS)
        before = files_of(tmp_path / "out")
        prepare(text, augment=[moved.spec, "ngram:p=0.2"], overwrite=True)
    assert files_of(tmp_path / "out") == before and len(paid + moved.texts) == len(TEXTS)


def test_a_bundle_that_runs_twice_at_once_pays_once_within_the_limit(model, tmp_path):
    three = threading.Barrier(3, timeout=10)
    model.reply = lambda text, number: three.wait() * ()
    augmentation = Augmentation.from_specs([f"{model.spec},concurrency=3"], 1, 0)
    augmentation = replace(augmentation, storage=open_storage(str(tmp_path)))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(augmentation.first_copies, [TEXTS, TEXTS])
    assert first == second != TEXTS
    assert (len(model.texts), model.most_at_once) == (len(TEXTS), 3)


def test_in_a_bucket_the_first_answer_to_be_stored_counts(model, gcs):
    storage = open_storage(f"{gcs.url}/data")
    augmentation = replace(Augmentation.from_specs([model.spec], 1, 0), storage=storage)
    assert augmentation.first_copies(["wool"]) == augmentation.first_copies(["wool"]) == ["WOOL #1"]
    ((name, data),) = gcs.files("data").items()
    storage.delete(name)
    model.reply = lambda text, number: storage.write(name, data)  # as another machine would
    assert augmentation.first_copies(["wool"]) == ["WOOL #1"] and len(model.texts) == 2


def test_a_turn_s_answer_is_kept_under_its_conversation_s_hash(model, tmp_path, files_of):
    augmentation = Augmentation.from_specs([model.spec], 1, 0)
    turns = DocumentBatch([b"why?"], {"source": ["a"], "hash": [b"\xab" * 16]})
    list(replace(augmentation, storage=open_storage(str(tmp_path))).text_copies(turns))
    (name,) = files_of(tmp_path)
    assert name.startswith(f"rewrites/ab/{'ab' * 16}-")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"format":2}', "Upgrade tokenloom"), (b'{"format":1,"te', "is damaged")],
)
def test_an_answer_that_cannot_be_read_is_refused(model, tmp_path, content, message):
    augmentation = Augmentation.from_specs([model.spec], 1, 0)
    augmentation = replace(augmentation, storage=open_storage(str(tmp_path)))
    augmentation.first_copies(["wool"])
    next(tmp_path.glob("rewrites/*/*")).write_bytes(content)
    with pytest.raises(TokenloomError, match=message):
        augmentation.first_copies(["wool"])


def test_empty_and_cut_off_answers_are_discarded_counted_and_paid_for_once(
    model, prepare, text, capsys
):
    replies = {
        TEXTS[0]: completion(" \n"),
        TEXTS[1]: completion(None),
        TEXTS[2]: completion("half a sen", "length"),
        TEXTS[3]: (400, {"error": {"code": "content_filter"}}),
        TEXTS[4]: completion("<think>Hm.</think>\nthought over"),
        TEXTS[5]: completion(TEXTS[5]),
    }
    model.reply = lambda text, number: replies.get(text)
    for _ in range(2):
        dataset = prepare(text, augment=model.spec, overwrite=True)
        counts = {"kept": 7, "unchanged": 1, "discarded": 4}
        assert dataset.commits[0].copies == counts | {"empty_answers": 2, "cut_off_answers": 2}
    assert "thought over" in copies_in(dataset) and len(model.texts) == len(TEXTS)
    assert "rewrite discarded 2 cut-off and 2 empty answers" in capsys.readouterr().err
    dataset.verify()


def test_a_long_document_goes_in_pieces_and_a_bad_answer_leaves_its_piece(model):
    first, second, third = (" ".join([word] * 200) for word in ("wool", "flax", "silk"))
    model.reply = lambda text, _: completion(text.upper(), "length" if text == second else "stop")
    copy = tokenloom.augment(f" {first}\n\n{second}\n \n{third}\n", model.spec)
    assert copy == f" {first.upper()}\n\n{second}\n \n{third.upper()}\n"
    assert sorted(model.texts) == [second, third, first]


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "b ", "\n", "語", "e\u0301", "。"]), st.integers(1, 900))
    )
)
def test_pieces_are_short_hold_all_of_the_text_and_split_no_grapheme(runs):
    text = "".join(part * count for part, count in runs)
    pieces = [text[start:end] for start, end in piece_spans(text)]
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(0 < len(p.encode()) <= 1500 and p == p.strip() and p[0] != "\u0301" for p in pieces)


def test_it_takes_its_place_in_the_chain_and_copies_share_versions(model, prepare, text):
    copies = tokenloom.augment(TEXTS, ["case:rate=1", f"{model.spec},p=0.5", "case:rate=1"])
    assert 0 < len(model.texts) < len(TEXTS)
    asked = {text: f"{text.lower()} #{number}" for number, text in enumerate(model.texts, 1)}
    assert copies == [asked.get(text.upper(), text) for text in TEXTS]
    model.texts.clear()
    made = copies_in(prepare(text, augment=f"{model.spec},versions=2", copies=6))
    assert len(model.texts) == 2 * len(TEXTS) and set(Counter(made).values()) == {3}


def test_a_prompt_lies_beside_its_recipe_and_is_a_setting(model, prepare, text, tmp_path):
    (prompt := tmp_path / "ask.txt").write_text("In French:\n\n{text}\n\n{Merci}\n")
    spec = f"{model.spec},prompt=ask.txt"
    (tmp_path / "r.yaml").write_text(
        f"out: o\nprepare: {{inputs: [text.jsonl], augment: ['{spec}']}}"
    )
    (anchored,) = load_recipe(tmp_path / "r.yaml").prepare.augment
    assert relative("prepare.augment", anchored, tmp_path) == spec
    prepare(text, augment=anchored)
    assert f"{TEXTS[0]}\n\n{{Merci}}" in model.texts
    prompt.write_text("In German:")
    with pytest.raises(TokenloomError, match="made with other settings: --augment was"):
        prepare(text, augment=anchored)
    tokenloom.augment("wool", anchored)
    assert model.bodies[-1]["messages"] == [{"role": "user", "content": "In German:\n\nwool"}]


def test_a_passing_fault_is_waited_out(model):
    faults = {1: (503, "loading"), 2: (429, "", ("Retry-After", "1"))}
    model.reply = lambda text, number: time.sleep(1) if number == 3 else faults.get(number)
    began = time.monotonic()
    assert tokenloom.augment("wool", f"{model.spec},timeout=0.3") == "WOOL #4"
    assert time.monotonic() - began > 1.3


@pytest.mark.parametrize(
    ("reply", "requests", "message"),
    [
        ((404, {"error": "no model tiny:1b"}), 1, r"404 \(no model tiny:1b\).\nCheck .* model"),
        ((401, {"error": {"message": f"bad {SECRET}"}}), 1, r"\(bad \[key\]\).\nCheck the key"),
        ((200, "<html>"), 1, "did not answer with a chat completion"),
        ((500, ""), 7, "answered 500 .* for text 1, in 7 attempts"),
    ],
)
def test_a_refusal_says_what_to_do(model, monkeypatch, reply, requests, message):
    monkeypatch.setenv(endpoint.KEY, SECRET)
    model.reply = lambda text, number: reply
    with pytest.raises(TokenloomError, match=message):
        tokenloom.augment("wool", model.spec)
    assert len(model.texts) == requests


def test_a_dead_endpoint_is_named_and_leaves_no_folder(model, prepare, text, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(TokenloomError, match=f"{url}/v1/chat/completions cannot be reached"):
            prepare(text, augment=f"rewrite:url={url},model=m")
    assert not (tmp_path / "out").exists()


def test_the_key_goes_to_the_endpoint_and_nowhere_else(
    model, prepare, text, tmp_path, files_of, monkeypatch, capsys
):
    monkeypatch.setenv(endpoint.KEY, f"{SECRET}\n")
    prepare(text, augment=model.spec)
    assert set(model.keys) == {f"Bearer {SECRET}"}
    assert SECRET not in str((files_of(tmp_path / "out"), capsys.readouterr()))
    with serving() as other:
        model.reply = lambda text, number: (307, "", ("Location", other.url))
        with pytest.raises(TokenloomError, match=f"redirects to {other.url}"):
            tokenloom.augment("wool", model.spec)
    assert other.texts == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("url=URL", "needs a url and a model"),
        ("url=ADDRESS,model=m", "url must be an address"),
        (f"url=http://me:{SECRET}@ADDRESS,model=m", "cannot hold a password"),
        ("url=URL,model=m,prompt=absent.txt", "cannot read the prompt absent.txt"),
    ],
)
def test_a_faulty_spec_is_refused(model, arguments, message):
    arguments = arguments.replace("URL", model.url).replace("ADDRESS", model.url[7:])
    with pytest.raises(TokenloomError, match=message) as refusal:
        tokenloom.augment("wool", f"rewrite:{arguments}")
    assert SECRET not in str(refusal.value)


def test_a_stream_s_flush_fails_while_the_endpoint_does_and_loses_nothing(model, text, tmp_path):
    out = str(tmp_path / "out")
    options = PrepareSettings(tokenizer="bytes", seq_len=64, val_fraction=0, augment=(model.spec,))
    files = list_inputs([str(text)], [], out).files
    with open_writer(out, options, policy=StreamPolicy()) as writer:
        model.reply = lambda text, number: (503, "") * (text == TEXTS[3])
        with pytest.raises(TokenloomError, match="503"):
            flush(writer, files)
        model.reply = lambda text, number: None
        assert flush(writer, files).number == 1
    assert len(copies_in(Dataset.open(out))) == len(TEXTS) == len(model.texts) - 7


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_job_pays_once_and_any_workers_write_the_same_bytes(
    model, tmp_path, write_jsonl, prose, files_of, cli, stop
):
    stuck, freed = threading.Event(), threading.Event()
    model.reply = lambda text, n: (stuck.set(), freed.wait(60))[:0] if n == 20 else None
    # So many copies make several buckets.
    text = write_jsonl(tmp_path / "text.jsonl", texts := prose(40, words=200))
    words = ["prepare", text, "--tokenizer=bytes", "--val-fraction=0", "--copies=100"]
    words += ["--augment", f"{model.spec},versions=1,concurrency=1", "--out"]
    command = [sys.executable, "-m", "tokenloom", *words, tmp_path / "a"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        assert stuck.wait(100)
        time.sleep(1)  # until the other worker waits for its turn, which the stop must not give it
        workers = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(stop)
        job.wait(20)
    psutil.wait_procs(workers, 20)  # or one could still take the answer, and keep it
    freed.set()
    cli(*words, tmp_path / "a", "--workers=2")
    assert Counter(model.texts) == Counter([*texts, model.texts[19]]) and model.most_at_once == 1
    shutil.copytree(tmp_path / "a/rewrites", tmp_path / "b/rewrites")
    cli(*words, tmp_path / "b", "--workers=1")
    assert len(files_of(tmp_path / "a", "train")) > 1 and len(model.texts) == 41
    assert files_of(tmp_path / "a") == files_of(tmp_path / "b")


@pytest.mark.slow
def test_a_dataset_in_a_bucket_keeps_its_answers_there(model, gcs, text):
    options = {"tokenizer": "bytes", "val_fraction": 0, "augment": model.spec, "overwrite": True}
    tokenloom.prepare(text, out=f"{gcs.url}/data", **options)
    before = gcs.files("data")
    tokenloom.prepare(text, out=f"{gcs.url}/data", **options)
    assert gcs.files("data") == before
    assert len(gcs.files("data/rewrites")) == len(model.texts) == len(TEXTS)
