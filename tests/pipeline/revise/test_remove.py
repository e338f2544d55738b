import io
import json
import runpy
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tokenloom
from tokenloom import TokenloomError
from tokenloom.cli.main import main
from tokenloom.pipeline.dataset import Dataset, commits, dedup_index
from tokenloom.pipeline.prepare import open_writer
from tokenloom.pipeline.revise import transaction
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.streaming.flush import StreamPolicy
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources import messages
from tokenloom.report.report import write_report

MARK = "ZQXJ"  # in the customer's text alone
OPTIONS = {"id_field": "id", "val_fraction": 0.2, "augment": "word_swap:rate=0.3", "copies": 2}


def lines(name, texts):
    return "".join(json.dumps({"id": f"{name}-{n}", "text": t}) + "\n" for n, t in enumerate(texts))


@pytest.fixture
def customers(prepare, prose, folder_of):
    """Three commits, of which the second is all Acme's. Short texts share rows, long ones span."""

    def make(**options):
        theirs = [f"{MARK} {text}" for text in prose(8, 2, 1) + prose(4, 30, 2)]
        files = {"first.jsonl": lines("first", prose(20, 3) + prose(5, 30, 3))}
        files |= {
            "acme/a.jsonl": lines("acme", theirs),
            "last.jsonl": lines("last", prose(9, 3, 4)),
        }
        for name, content in files.items():
            dataset = prepare(folder_of({name: content}), **OPTIONS | options)
        return dataset

    return make


def files_holding(folder, text=MARK):
    """Look for it as text, as byte tokens, and within Parquet's compression."""

    def holds(path):
        data = path.read_bytes()
        if data.startswith(b"PAR1"):
            data += repr(pq.read_table(path).to_pylist()).encode()
        return text.encode() in data or text.encode("utf-16-le") in data

    return [path for path in Path(folder).rglob("*") if path.is_file() and holds(path)]


def documents(dataset, unless="?"):
    return sorted(tuple(d.values()) for d in dataset.documents() if not d["id"].startswith(unless))


@pytest.mark.parametrize(
    "words",
    [("--id", "acme-*"), ("--source", "acme"), ("--commit", 2), ("--matching", f"^{MARK}")],
    ids=lambda words: words[0],
)
def test_the_text_is_in_no_file_and_all_else_is_as_it_was(customers, revise, words):
    before = customers()
    others, summary = documents(before, unless="acme"), before.summary()
    write_report(before.path)
    assert files_holding(before.path)

    after = revise("remove", *words)
    assert documents(after) == others
    write_report(after.path)  # it must not fetch the text from the input, which is still there
    assert files_holding(after.path) == files_holding(after.path, "acme-1") == []
    counts = [after.summary()[name] for name in ("documents_read", "documents_kept", "dropped")]
    assert counts == [summary["documents_read"], summary["documents_kept"] - 12, {"removed": 12}]
    assert [path.name for path in Path(after.path).glob(".*")] == []


def test_documents_that_shared_a_row_read_as_before(prepare, prose, revise):
    texts = prose(60, 2) + prose(9, 25, 1)
    prepare([{"id": f"{n % 3}-{n}", "text": text} for n, text in enumerate(texts)], id_field="id")
    dataset = revise("remove", "--id", "1-*")
    read = []
    for inputs, targets, weights in tokenloom.load_dataset(dataset.path):
        read += targets.numpy()[weights.numpy() > 0].tolist()
        assert (inputs["position_ids"].numpy()[:, 0] == 0).all()
    kept = [text for n, text in enumerate(texts) if n % 3 != 1]
    assert sorted(read) == sorted(id for text in kept for id in (*text.encode(), 256))
    assert sorted(d["text"] for d in dataset.documents()) == sorted(kept)


@pytest.mark.parametrize("dedup", ["exact", "near", "off"])
def test_the_same_text_stays_out_through_snapshots_and_merges(prepare, revise, monkeypatch, dedup):
    monkeypatch.setattr(commits, "SNAPSHOT_SIZES", [2])
    monkeypatch.setattr(dedup_index, "FAN_IN", 2)
    monkeypatch.setattr(dedup_index, "_GROWTH", 1)

    def add(name, *texts):
        rows = [{"id": name, "text": text} for text in texts]
        return prepare(rows, id_field="id", dedup=dedup, drop_repeated_lines=True)

    add("a", MARK, "one")
    add("b", MARK, "two")
    revise("remove", "--id", "a")
    add("c", "three")
    dataset = add("d", MARK, "four")
    dataset.verify()
    assert sorted(d["text"] for d in dataset.documents()) == ["four", "three", "two"]
    assert dataset.commits[-1].dropped == {"removed": 1}
    stamps = [
        pq.read_schema(p).metadata[b"format"] for p in sorted(Path(dataset.path).glob("snap*/*"))
    ]
    assert stamps == [b"1", b"2"]  # so an earlier release meets the commit, and refuses it


def test_all_sampled_text_is_made_again(customers, revise, prepare, prose, folder_of):
    options = {"augment": ["word_swap", "ngram:p=0.5,discount=0.1", "fim:p=0.3"], "copies": 6}
    folder_of({"acme/early.jsonl": lines("acme", [f"{MARK} {text}" for text in prose(9, 1, 7)])})
    before = customers(**options)  # the first commit teaches the model
    assert any(MARK in d["text"] for d in before.documents() if not d["id"].startswith("acme"))
    kinds = {(d["id"], d["variant"]) for d in before.documents() if not d["id"].startswith("acme")}
    after = revise("remove", "--id", "acme-*")
    assert {(d["id"], d["variant"]) for d in after.documents()} == kinds
    assert set(after.row_kinds()) == {0, 1, 2}
    assert after.revisions[-1].tainted == [[1, 3]]
    grown = prepare(folder_of({"new.jsonl": lines("new", prose(30, 9, 5))}), **OPTIONS | options)
    grown.verify()
    assert files_holding(grown.path) == []


def test_kept_rewrites_go_with_their_document(customers, revise):
    mock = runpy.run_path(str(Path(__file__).parents[1] / "augment/language_model.py"))
    with mock["serving"]() as model:
        path = Path(customers(augment=model.spec, copies=1).path)
    answers, theirs = list(path.glob("rewrites/*/*")), files_holding(path / "rewrites")
    revise("remove", "--id", "acme-*")
    assert set(path.glob("rewrites/*/*")) == set(answers) - set(theirs) != set(answers)


def test_conversations_keep_their_weights(prepare, revise):
    pairs = [{"prompt": f"q{n}", "completion": MARK if n % 2 else f"a{n}"} for n in range(8)]
    prepare(pairs, chat=True, seq_len=128)
    dataset = revise("remove", "--matching", f"^{MARK}$|\n{MARK}")
    [(_, targets, weights)] = tokenloom.load_dataset(dataset.path)
    replies = dataset.tokenizer.decode(targets.numpy()[weights.numpy() > 0]).split("<|im_end|>")
    assert sorted(replies) == ["", "a0", "a2", "a4", "a6"]


def test_a_stream_s_waiting_messages_and_rejects_lose_the_text(tmp_path, revise, texts_of):
    def send(*contents):
        batch = [messages.Message(f"m{hash(data)}", data.encode()) for data in contents]
        return messages.write_batch(writer.storage, batch)

    settings = StreamSettings(tokenizer="bytes", val_fraction=0, id_field="id")
    with open_writer(str(tmp_path / "out"), settings, policy=StreamPolicy()) as writer:
        sent = lines("acme", [MARK]), lines("b", ["one"]), f'{{"id": "acme-5", "text": "{MARK} cut'
        messages.flush_batches(writer, [send(*sent)])
        waiting = send(lines("acme", [f"new {MARK}"]), lines("c", [MARK]), lines("d", ["two"]))
        assert {path.parent.name for path in files_holding(tmp_path)} == {
            "train",
            "rejects",
            "incoming",
        }
        revise("remove", "--id", "acme-*")
        assert files_holding(tmp_path) == []
        messages.flush_batches(writer, [waiting, send(lines("e", [f"new {MARK}"]))])
        assert texts_of(writer.head) == ["one", "two"]
        assert writer.head.summary()["dropped"] == {"malformed": 1, "removed": 2}
    assert files_holding(tmp_path) == []


@pytest.fixture
def stream(tmp_path):
    """Open a stream's writer that masks, with one commit, and return what sends and flushes."""
    settings = StreamSettings(tokenizer="bytes", val_fraction=0, id_field="id", mask="email")
    with open_writer(str(tmp_path / "out"), settings, policy=StreamPolicy()) as writer:

        def send(*contents, flush=True):
            batch = [messages.Message(f"m{hash(data)}", data.encode()) for data in contents]
            messages.write_batch(writer.storage, batch)
            if flush:
                messages.flush_batches(writer, messages.waiting_batches(writer.storage))

        send(lines("first", ["one"]))
        yield send


def test_a_waiting_message_is_known_by_its_cleaned_text(tmp_path, stream, revise):
    old, new = f"{MARK} a@example.org", f"{MARK} new b@example.org"
    stream(lines("acme", [old]))
    stream(lines("c", [old]), lines("acme", [new]), lines("d", [new]), flush=False)
    revise("remove", "--id", "acme-*")
    assert files_holding(tmp_path) == []
    stream(lines("e", [new]))
    assert files_holding(tmp_path) == []


def test_a_waiting_message_stays_out_wherever_a_kill_falls(tmp_path, killed, revise, texts_of):
    def send(writer, name, texts):
        batch = [messages.Message(name, lines(name, texts).encode())]
        return messages.write_batch(writer.storage, batch)

    settings = StreamSettings(tokenizer="bytes", val_fraction=0, id_field="id")
    with open_writer(str(tmp_path / "out"), settings, policy=StreamPolicy()) as writer:
        messages.flush_batches(writer, [send(writer, "first", ["one"])])
        send(writer, "acme", [MARK])
    for copy in killed("remove", "--id", "acme-*", "--yes"):
        revise("remove", "--id", "acme-*", out=copy)
        assert files_holding(copy) == []
        with open_writer(str(copy), settings, policy=StreamPolicy()) as writer:
            messages.flush_batches(writer, [send(writer, "other", [MARK])])
            assert texts_of(writer.head) == ["one"]


@pytest.mark.parametrize("words", [("--id", "müller-*"), ("--matching", f"^{MARK}\\sMüller")])
@pytest.mark.parametrize("end", [None, -3], ids=["whole", "cut"])
def test_a_rejected_message_is_searched_without_its_escapes(tmp_path, stream, revise, words, end):
    stream(json.dumps({"id": "müller-1", "body": f"{MARK}\nMüller wrote"})[:end])
    assert files_holding(tmp_path)
    revise("remove", *words)
    assert files_holding(tmp_path) == []


def test_a_filter_s_name_is_no_quote(customers, revise, capsys):
    customers(filter=lambda text: len(text) < 100 or MARK not in text)
    assert revise("remove", "--source", "acme").summary()["dropped"]["filtered"]
    assert "reject" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "words", [("--id", "acme inc-*"), ("--matching", f"^{MARK}"), ("--commit", 2)]
)
@pytest.mark.parametrize("role, reason", [("augment", "augmenter_failed"), ("filter", "malformed")])
def test_a_message_that_user_code_failed_on_loses_its_text(tmp_path, revise, words, role, reason):
    def picky(text, rng=None):
        if text != "one":
            raise ValueError("it says\ntwo lines")
        return "two"

    settings = StreamSettings(tokenizer="bytes", val_fraction=0, id_field="id", **{role: picky})
    with open_writer(str(tmp_path / "out"), settings, policy=StreamPolicy()) as writer:
        for name, text in ("b", "one"), ("acme inc", MARK):
            message = messages.Message(name[0], lines(name, [text]).encode())
            messages.flush_batches(writer, [messages.write_batch(writer.storage, [message])])
    assert [path.parent.name for path in files_holding(tmp_path)] == ["rejects"]
    assert revise("remove", *words).summary()["dropped"] == {reason: 1}
    assert files_holding(tmp_path) == []


def test_a_commit_that_wins_the_race_is_searched_too(
    customers, revise, prepare, folder_of, monkeypatch
):
    customers()
    rivals, commit = ["late.jsonl"], transaction.Draft.commit

    def commit_late(draft):
        for name in rivals.copy():
            rivals.clear()
            prepare(
                folder_of({name: lines("acme", [f"{MARK} late"]) + lines("z", ["z"])}), **OPTIONS
            )
        return commit(draft)

    monkeypatch.setattr(transaction.Draft, "commit", commit_late)
    dataset = revise("remove", "--id", "acme-*")
    assert (dataset.version, dataset.summary()["dropped"]) == (5, {"removed": 13})
    assert files_holding(dataset.path) == []


def test_a_kill_at_any_point_leaves_a_whole_dataset_and_the_command_finishes(
    customers, killed, revise
):
    whole = documents(customers())
    copies = killed("remove", "--matching", f"^{MARK} [a-m]", "--yes")
    states = [documents(Dataset.open(copy)) for copy in copies]
    assert states == [whole] * states.count(whole) + [states[-1]] * states.count(states[-1])
    for copy in copies:
        Dataset.open(copy).verify()
        assert documents(revise("remove", "--matching", f"^{MARK} [a-m]", out=copy)) == states[-1]
        for gone in set(whole) - set(states[-1]):
            assert files_holding(copy, gone[0][:12]) == [] or gone[4] > 0


def test_it_works_in_a_bucket(customers, gcs, revise):
    before = customers()
    url = gcs.upload(Path(before.path), "data")
    assert documents(revise("remove", "--id", "acme-*", out=url)) == documents(before, "acme")
    files = gcs.files("data")
    assert [n for n, data in files.items() if MARK.encode("utf-16-le") in data or n[0] == "."] == []


def test_it_shows_and_asks(customers, refusal, monkeypatch, capsys):
    path = customers().path
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    said = refusal("remove", "--id", "acme-1", "--id", "acme-2")
    assert f"2 from {Path(path).with_name('in')}/acme/a.jsonl" in said
    assert f"id acme-1: {MARK}" in said
    assert "Add --yes" in refusal("remove", "--commit", 2)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    assert main(["remove", path, "--id", "acme-1"]) == main(["remove", path, "--id", "acme-1"]) == 0
    assert "matches, so nothing was removed" in capsys.readouterr().out
    assert Dataset.open(path).version == 4


def test_a_newer_report_stays_if_nothing_is_removed(customers, revise, tmp_path):
    customers()
    revise("remove", "--id", "acme-0")
    (report := tmp_path / "out/report.html").write_text("made since")
    revise("remove", "--id", "nobody")
    assert report.exists()
    (tmp_path / "out" / transaction.UNDER_WAY).mkdir()  # as a kill leaves it
    revise("remove", "--id", "nobody")
    assert not report.exists()


def test_mistakes_are_refused(customers, refusal):
    dataset = customers()
    assert "say what to remove" in refusal("remove", "--yes")
    assert "unterminated" in refusal("remove", "--matching", "(a")
    assert "matches every text" in refusal("remove", "--matching", "acme|")
    assert "has no commit 9" in refusal("remove", "--commit", 9)
    assert "all the training text" in refusal("remove", "--id", "*", "--yes")
    with open_storage(dataset.storage.path(transaction.UNDER_WAY)).lock():
        assert "another remove or rebuild" in refusal("remove", "--commit", 2, "--yes")


def test_a_run_stops_and_says_why_it_cannot_resume(customers, revise, tmp_path, monkeypatch):
    def remove_meanwhile(targets, logits):
        if (tmp_path / "run/checkpoints").exists() and not Dataset.open(path).revisions:
            revise("remove", "--commit", 2)
        return logits[..., 0]

    monkeypatch.setattr("tokenloom.trainer.loop.loop._REVISION_SECONDS", 0)
    path = customers().path
    options = {"layers": 1, "heads": 1, "width": 8, "batch_size": 2, "sample_tokens": 0}
    options |= {"debug": True, "log_every": 1, "checkpoint_every": 1, "metrics": [remove_meanwhile]}
    for _ in "while training", "on resuming":
        with pytest.raises(TokenloomError, match=r"commit 4 removed text from it.\n.*--init RUN"):
            tokenloom.train(path, tmp_path / "run", steps=9, **options)


def test_an_id_is_refused_where_nothing_can_have_one(customers, refusal, revise, capsys):
    customers(id_field=None)
    said = refusal("remove", "--id", "acme-*", "--yes")
    assert "without --id-field" in said and "--source" in said and "--matching" in said
    for _ in "at first", "when repeated":
        assert revise("remove", "--id", "acme-*", "--source", "acme").version == 4
        assert "No stored document has an id" in "".join(capsys.readouterr())


def test_a_selector_that_matches_nothing_is_named_beside_real_values(
    prepare, folder_of, prose, revise, capsys
):
    prepare(folder_of({"acme.jsonl": lines("acme\x1b", prose(20, 3))}), id_field="id")
    capsys.readouterr()
    assert revise("remove", "--id", "acme", "--source", "acme").version == 1
    said = capsys.readouterr().out
    assert "matches, so nothing was removed" in said and "/acme.jsonl" in said
    assert "--id acme selects no document. Ids look like acme\\x1b-" in said

    revise("remove", "--id", "acme?-1", "--id", "globex-*", "--matching", MARK)
    said = capsys.readouterr().err
    assert "warning: --id 'globex-*' selects no" in said and f"--matching {MARK} selects no" in said


def test_a_recipe_s_out_leads_to_its_dataset(prepare, prose, folder_of, tmp_path, capsys):
    path = Path(prepare(folder_of({"a.jsonl": lines("a", prose(9, 3))})).path)
    (out := tmp_path / "svc").mkdir()
    path.rename(out / "dataset")
    for command, *words in ["remove", "--id", "a-1"], ["rebuild"], ["inspect"]:
        assert main([command, str(out), *words]) == 1
        assert f"Did you mean {out}/dataset?" in capsys.readouterr().err
