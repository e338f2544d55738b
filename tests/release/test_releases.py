"""What each release stored, this version opens and goes on with, in another place.

Mend the code if one of these fails. The folders and their recorded values never change.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import zipfile
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from tokenloom import TokenloomError
from tokenloom.cli.main import main
from tokenloom.pipeline.dataset import Dataset, commits, dedup_index
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.streaming.sources import messages

HERE = Path(__file__).resolve().parent
RELEASES = sorted(path.parent for path in HERE.glob("*/recorded.json"))
made = SimpleNamespace(**runpy.run_path(str(HERE / "make.py")))
command = made.command


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def recorded(release, tmp_path, monkeypatch):
    """Work in a copy with new times, in which a folder has taken the place of the link."""
    copy = shutil.copytree(release, tmp_path / "moved", copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)
    return json.loads(Path("recorded.json").read_text())


def summary():
    return json.loads(command("inspect", "out/dataset", "--json"))


def models(*words):
    return json.loads(command("models", "recipe.yaml", "--json", *words))


def close_to(loss):
    """Processors round float32 differently."""
    return pytest.approx(loss, rel=1e-5)


def test_this_release_has_its_folder():
    assert HERE / version("tokenloom") in RELEASES, "run tests/release/make.py"


def test_no_file_names_a_machine(release):
    for path in filter(Path.is_file, release.rglob("*")):
        data = path.read_bytes()
        if path.suffix == ".parquet":
            data += repr(pq.read_table(path).to_pylist()).encode()
        elif path.suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                data += b"".join(map(archive.read, archive.namelist()))
        assert not re.search(rb"/(home|root|tmp|usr|var|work|Users)/", data), path


def test_git_keeps_every_file(release):
    if not (HERE.parents[1] / ".git").exists():
        pytest.skip("needs a clone")
    names = "\n".join(str(path) for path in release.rglob("*"))
    words = ["git", "-C", HERE, "check-ignore", "--no-index", "--stdin"]
    ignored = subprocess.run(words, input=names, capture_output=True, text=True)
    assert (ignored.stdout, ignored.stderr) == ("", "")


def test_the_dataset_verifies_and_holds_the_recorded_documents(recorded):
    command("inspect", "out/dataset", "--verify")
    assert summary().items() >= recorded["summary"].items()
    lines = Path("documents.jsonl").read_text().splitlines()
    for document, line in zip(made.documents_of("out/dataset"), lines, strict=True):
        assert document.items() >= json.loads(line).items()


def test_the_reader_gives_the_recorded_rows(recorded):
    for split, rows in recorded["rows"].items():
        assert made.rows_of("out/dataset", split) == rows


def test_inputs_that_only_moved_are_not_read_again(recorded):
    command("retrain", "recipe.yaml", made.ONLY_PREPARE)
    assert summary()["commits"] == recorded["summary"]["commits"]


@pytest.mark.parametrize("derived", [[], ["snapshots", "dedup"]], ids=["whole", "without-derived"])
def test_an_addition_is_deduplicated_against_the_dataset(recorded, derived):
    for name in derived:
        shutil.rmtree(f"out/dataset/{name}")
    newest = json.loads(max(Path("text").iterdir()).read_text().splitlines()[0])["text"]
    long, before = recorded["long_document"], recorded["summary"]
    made.arrive("new", [long, newest, f"{long} No.", "Draft: later.", "A shuttle flies."])
    command("retrain", "recipe.yaml", made.ONLY_PREPARE)

    after = summary()
    dropped = {reason: n - before["dropped"][reason] for reason, n in after["dropped"].items()}
    assert dropped == {
        "duplicate": 2,
        "near_duplicate": 1,
        "filtered": 1,
        "empty": 0,
        "malformed": 0,
    }
    assert after["documents_kept"] == before["documents_kept"] + 1
    assert "A shuttle flies." in [one["text"] for one in made.documents_of("out/dataset")]
    command("inspect", "out/dataset", "--verify")


def test_a_dataset_with_sampled_text_grows_and_a_run_with_shares_goes_on(recorded):
    if "sampled" not in recorded:
        pytest.skip("this release had no ngram")
    dataset, run = "sampled/dataset", "sampled/run"
    assert made.rows_of(dataset, "train") == recorded["sampled"]["rows"]
    assert made.loss_of(run) == close_to(recorded["sampled"]["loss"])
    command("train", dataset, "--out", run, *made.SHARING, "--steps=6", "--sample-tokens=0")
    assert {"4", "6"} <= made.losses_of(run).keys()
    command("prepare", "text/4.jsonl", "--out", dataset, "--tokenizer=bytes", *made.SAMPLING)
    assert made.rows_of(dataset, "train")["count"] > recorded["sampled"]["rows"]["count"]
    command("inspect", dataset, "--verify")


def test_conversations_their_kept_rewrites_and_a_llama_go_on(recorded):
    if "chat" not in recorded:
        pytest.skip("this release had no --chat")
    dataset, run, chat = "chat/dataset", "chat/run", recorded["chat"]
    assert made.rows_of(dataset, "train") == chat["rows"]
    assert made.chat_loss_of(run) == close_to(chat["loss"])
    assert made.last_logits_of("chat/llama.keras") == pytest.approx(chat["logits"], abs=1e-5)
    command("train", dataset, "--out", run, *made.LLAMA, "--steps=6")
    assert {"4", "6"} <= made.losses_of(run).keys()
    command("inspect", dataset, "--verify")

    shutil.move(dataset, "old")
    shutil.copytree("old/rewrites", f"{dataset}/rewrites")
    made.add_chats(range(3))
    assert made.rows_of(dataset, "train") == chat["rows"]


def test_a_revised_dataset_grows_and_keeps_removed_text_out(recorded):
    if "revised" not in recorded:
        pytest.skip("this release had no remove or rebuild")
    assert made.rows_of("revised", "train") == recorded["revised"]
    assert made.add_revised([4, 1, 0]).dropped == {"duplicate": 1, "removed": 2}
    command("inspect", "revised", "--verify")
    assert "to the start" in command("models", "forgotten")


def test_an_earlier_release_s_project_can_be_revised(recorded):
    command("remove", "out/dataset", "--id", "1-*0", "--yes")
    command("rebuild", "out/dataset", "--augment", "case")
    command("inspect", "out/dataset", "--verify")
    assert summary()["documents_kept"] == recorded["summary"]["documents_kept"] - 3
    assert models()["learned_removed"] == {"1": [5], "2": [5]}
    command("retrain", "recipe.yaml", made.ONLY_PREPARE, "--set=prepare.augment=case")


def test_the_lines_that_a_release_counted_still_count(recorded):
    if not Path("signed").exists():
        pytest.skip("this release had no --drop-repeated-lines")
    made.add_signed([2])
    documents = map(json.loads, command("inspect", "signed", "--documents").splitlines())
    assert sorted("Sent from" in one["text"] for one in documents) == [False, True, True]
    command("inspect", "signed", "--verify")


def test_a_dataset_from_before_documents_goes_on_skipping_them(recorded):
    stored = json.loads(Path("out/dataset/manifest.json").read_text())["settings"]
    Path("text/page.html").write_text("<html><body><p>A shuttle flies.</p></body></html>")
    command("retrain", "recipe.yaml", made.ONLY_PREPARE)
    texts = [one["text"] for one in Dataset.open("out/dataset").documents()]
    assert ("A shuttle flies." in texts) == ("format" in stored)


def test_a_stream_s_waiting_messages_and_delivered_ids_are_read(recorded):
    [batch] = messages.waiting_batches(storage := open_storage(os.path.abspath("stream")))
    assert messages.messages_of(batch) == [("waiting", b"The loom is still.", 0)]
    known = messages.Delivered(storage, [messages.source_name("ab")], 2)
    delivered = [messages.Message(id, b"It turns.") for id in ("new", "committed")]
    assert known.among(delivered).tolist() == [False, True]


def test_a_stream_s_state_of_a_later_format_is_refused(recorded):
    [raw], [ids] = Path().glob("stream/incoming/*"), Path().glob("stream/delivered/*")
    pq.write_table(pq.read_table(raw).replace_schema_metadata({"format": "99"}), raw)
    ids.write_bytes(bytes([99]) + ids.read_bytes()[1:])
    [batch] = messages.waiting_batches(storage := open_storage(os.path.abspath("stream")))
    with pytest.raises(TokenloomError, match="Upgrade tokenloom"):
        messages.messages_of(batch)
    known = messages.Delivered(storage, [messages.source_name("ab")], 2)
    with pytest.raises(TokenloomError, match="Upgrade tokenloom"):
        known.among([messages.Message("a", b"")])


def test_the_checkpoint_its_export_and_the_models_give_the_recorded_losses(recorded):
    for name, loss in recorded["losses"].items():
        assert made.loss_of(f"out/{name}") == close_to(loss)
    command("export", "out/run", "--out", "out/model")  # over the release's own export
    assert made.loss_of("out/model") == close_to(recorded["losses"]["run"])


def test_the_run_s_report_finds_the_dataset(recorded, monkeypatch):
    monkeypatch.chdir("out")  # from here, the stored path leads nowhere
    command("report", "run")
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "It has moved to" in page
    assert "21 documents read = 21 kept" in page


def test_the_derived_files_are_used(recorded):
    """A reader does without them in silence, so no other test would tell."""
    storage = open_storage(os.path.abspath("out/dataset"))
    history, unsound = commits.load_log(storage, None)
    assert (commits.list_snapshots(storage), unsound) == ([(1, 3)], [])
    for kind in ("hashes", "bands"):
        assert dedup_index.files(storage, history, kind)[0].path.startswith(
            f"{dedup_index.FOLDER}/"
        )


@pytest.mark.parametrize("file", ["model.keras", "classifier.keras"])
def test_a_keras_file_gives_the_recorded_logits_unless_its_format_is_later(recorded, file):
    assert made.last_logits_of(file) == pytest.approx(recorded["logits"][file], abs=1e-5)
    with zipfile.ZipFile(file) as old, zipfile.ZipFile("new.keras", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb'"format": \d+', b'"format": 99', old.read(name)))
    with pytest.raises(TokenloomError, match="Upgrade tokenloom"):
        made.last_logits_of("new.keras")


def test_the_recipe_resumes_the_run_and_ends_as_the_release_did(recorded):
    assert max(map(int, made.losses_of("out/run"))) == recorded["stopped_at"]
    first = Path("out/run/metrics.jsonl").read_text()
    command("run", "recipe.yaml")
    assert Path("out/run/metrics.jsonl").read_text().startswith(first)
    # Rounding grows with each step. Without the optimizer's state, these differ by 4e-2.
    assert made.losses_of("out/run") == pytest.approx(recorded["training_losses"], rel=5e-4)
    assert made.loss_of("out/model") == pytest.approx(recorded["losses"]["model"], rel=5e-4)


def test_the_ledger_lists_and_rolls_back(recorded):
    state = models()
    assert [entry["decision"] for entry in state["ledger"]] == ["promoted", "promoted", "refused"]
    assert (state["current"], state["accepted"], state["held"]) == (2, [[1, 2]], [[3, 3]])
    assert "because " in command("models", "out")
    state = models("--rollback")
    assert (state["current"], state["accepted"], state["held"]) == (1, [[1, 1]], [[2, 3]])
    assert made.loss_of("out/current") == close_to(recorded["first_model_loss"])


@pytest.mark.slow
def test_another_cycle_goes_on_from_the_current_model(recorded):
    command("retrain", "recipe.yaml")
    state = models()
    assert (state["current"], state["accepted"]) == (4, [[1, 2], [4, 4]])
    assert state["ledger"][-1]["figures"]["from_model"] == 2
    assert Path("out/current").readlink().name == "000004"


def test_a_copy_that_lost_the_link_still_has_its_current_model(recorded):
    shutil.rmtree("out/current")
    assert made.loss_of("out/current") == close_to(recorded["losses"]["current"])


def test_a_cycle_that_a_later_release_began_is_left_to_it(recorded, capsys):
    Path("out/retrain/cycle.json").write_text('{"format": 99}')
    assert main(["retrain", "recipe.yaml"]) == 1
    assert "cycle.json has format 99" in capsys.readouterr().err
    assert Path("out/retrain/cycle.json").exists()


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("recipe.yaml", "run recipe.yaml"),
        ("out/dataset/manifest.json", "inspect out/dataset"),
        ("out/dataset/manifest.json", "run recipe.yaml"),
        ("out/dataset/commits/4.json", "run recipe.yaml"),
        ("out/dataset/commits/3.json", "inspect out/dataset"),
        ("out/run/run.json", "run recipe.yaml"),
        ("out/run/run.json", "report out/run"),
        ("out/run/checkpoints/*/checkpoint.json", "run recipe.yaml"),
        ("out/run/checkpoints/*/checkpoint.json", "export out/run --out new"),
        ("out/retrain/ledger/000003.json", "retrain recipe.yaml"),
        ("out/retrain/ledger/000003.json", "models out --rollback"),
        ("out/current.json", "export out/current --out new"),
        ("out/current.json", "retrain recipe.yaml"),
        ("out/current.json", "models out --rollback"),
    ],
)
def test_a_later_format_is_refused_and_left_as_it_is(recorded, capsys, file, words):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    shutil.rmtree("out/current")
    [path] = Path().glob(file)
    path.write_text(re.sub(r'(format"?: ?)\d+', r"\g<1>99", path.read_text()))
    before = contents()
    assert main(words.split()) == 1
    assert "upgrade tokenloom" in capsys.readouterr().err.lower()
    assert contents() == before
