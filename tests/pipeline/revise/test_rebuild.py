import json
import shutil
from pathlib import Path

import pytest
import tokenizers

from tokenloom import TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.text.pretrained import load_tokenizer
from tokenloom.pipeline.text.tokenizer import ChatTemplate, Tokenizer

OPTIONS = {"id_field": "id", "val_fraction": 0.2}


@pytest.fixture
def grown(prepare, prose, folder_of):
    """A dataset of three commits."""

    def make(**options):
        for number in range(3):
            texts = [*prose(12, 4, number), *prose(2, 40, 9 + number), f"Größe {number}@a.org"]
            rows = [
                json.dumps({"id": f"{number}-{n}", "text": t}) + "\n" for n, t in enumerate(texts)
            ]
            inputs = folder_of({f"{number}.jsonl": "".join([*rows, rows[0]])})
            dataset = prepare(inputs, **OPTIONS | options)
        return dataset

    return make


def documents(dataset):
    return sorted(tuple(document.values()) for document in dataset.documents())


def originals(dataset):
    return [document for document in documents(dataset) if document[4] == 0]


def test_it_holds_what_prepare_makes_with_the_new_settings_and_grows_on(
    grown, revise, prepare, folder_of, tmp_path
):
    new = {"augment": "typo:rate=0.2", "seq_len": 100, "dedup": "near", "copies": 2}
    before, fresh = grown(augment="word_swap", copies=2), grown(out="fresh", **new)
    positions, inputs = dict(before.positions), tmp_path / "in"
    shutil.move(inputs, tmp_path / "away")
    after = revise("rebuild", "--augment", "typo:rate=0.2", "--seq-len", 100, "--dedup", "near")
    assert documents(after) == documents(fresh)
    assert (after.manifest, after.positions) == (fresh.manifest, positions)
    for name in "documents_read", "documents_kept", "dropped", "copies":
        assert after.summary()[name] == fresh.summary()[name]
    assert len(after.shards()) == len(list(Path(after.path).rglob("*.tfrecord"))) == 2

    shutil.move(tmp_path / "away", inputs)
    with pytest.raises(TokenloomError, match="--seq-len was 100 and is now 64"):
        prepare(inputs, **OPTIONS)
    folder_of(
        {"3.jsonl": (inputs / "0.jsonl").read_text().replace("0-", "3-") + '{"id":1,"text":"x"}'}
    )
    last = prepare(inputs, **OPTIONS | new).commits[-1]
    assert (last.documents_kept, last.dropped) == (1, {"duplicate": 16})


def test_cleaning_keeps_each_document_in_its_split_and_comes_before_learning(grown, revise):
    splits = {document[3]: document[5] for document in documents(grown())}
    words = ["--mask=email", "--max-chars=100", "--tokenizer=train:300", "--augment=ngram"]
    after = revise("rebuild", *words, "--copies=5", "--drop-repeated-lines")
    assert all(splits[document[3]] == document[5] for document in documents(after))
    assert after.summary()["dropped"] == {"duplicate": 5, "too_long": 6}
    assert "Größe <EMAIL>" in [document[0] for document in originals(after)]
    assert not any("@" in document[0] for document in documents(after))
    assert after.manifest.vocab_size == load_tokenizer(after.path).vocab_size == 300

    kept = originals(after)
    plain = revise("rebuild", "--unset", "augment", "--tokenizer=train:300")
    assert documents(plain) == kept
    assert plain.manifest.tokenizer_sha256 == after.manifest.tokenizer_sha256
    assert (plain.manifest.settings["mask"], plain.manifest.settings["copies"]) == (["email"], 0)
    assert list(Path(plain.path).rglob("*ngram*")) == []


def test_fim_can_come_and_go(grown, revise, prepare, folder_of):
    grown()
    assert revise("rebuild", "--augment=fim").manifest.vocab_size == 260
    revise("rebuild", "--unset=augment")
    assert prepare(folder_of({"3.jsonl": '{"id": 1, "text": "x"}'}), **OPTIONS).version == 6


def test_removed_text_stays_out_and_merged_commits_are_told(
    grown, revise, refusal, prepare, folder_of
):
    [text] = [document[0] for document in originals(grown()) if document[3] == "1-1"]
    revise("remove", "--id", "1-1")
    revise("rebuild")
    assert "merged commits 1-4" in refusal("remove", "--commit", 2, "--yes")
    assert revise("remove", "--source", "2.jsonl").revisions[-1].tainted == [[1, 4]]
    dataset = prepare(folder_of({"3.jsonl": json.dumps({"id": 1, "text": text})}), **OPTIONS)
    assert dataset.commits[-1].dropped == {"removed": 1}


OWN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<<default>>{% endif %}{% for m in messages %}"
    "{{ '<<' + m.content + '>>' if m.role == 'system' else m.role + ': ' + m.content + eos_token }}"
    "{% endfor %}"
)


@pytest.mark.parametrize("template", [None, ChatTemplate(OWN_TEMPLATE)], ids=["ChatML", "own"])
def test_conversations_come_back_with_their_turns(prepare, revise, template):
    def talk(*turns):
        return {"messages": [{"role": role, "content": said} for role, said in turns]}

    asked, reply = ("user", "a <|im_end|> <|endoftext|>\n"), ("assistant", " user: b")
    rows = [talk(asked, reply), talk(("system", "s"), asked, asked, reply, asked, reply)]
    options = {"chat": True, "tokenizer": Tokenizer(load_tokenizer("bytes").json, chat=template)}
    prepare(rows, **options)
    fresh = prepare(rows, "fresh", seq_len=300, augment="typo:rate=0.5", **options)
    after = revise("rebuild", "--seq-len=300", "--augment=typo:rate=0.5")
    assert documents(after) == documents(fresh)
    assert after.summary()["repairs"] == {}


def test_a_tokenizer_that_loses_text_is_refused(prepare, refusal):
    lossy = tokenizers.Tokenizer.from_buffer(load_tokenizer("bytes").json)
    lossy.normalizer = tokenizers.normalizers.Lowercase()
    prepare([{"text": "small"}, {"text": "Large"}], tokenizer=lossy)
    assert "line 2: the stored tokens do not give back" in refusal("rebuild", "--seq-len=8")


def test_mistakes_are_refused(grown, refusal, revise):
    dataset = grown(augment=lambda text, rng: text.upper())
    assert "Name every augmenter again" in refusal("rebuild", "--seq-len=8")
    assert "Did you mean augment?" in refusal("rebuild", "--unset=augmnet")
    assert "leave no text" in refusal("rebuild", "--unset=augment", "--min-chars=9999")
    assert "is an option of" in refusal("rebuild", "--val-fraction=0.5")
    with open_storage(dataset.path).lock():
        assert "another job is writing" in refusal("rebuild", "--unset=augment")


def test_a_kill_at_any_point_leaves_the_old_dataset_or_the_new(grown, killed, revise):
    kept = documents(grown())
    copies = killed("rebuild", "--tokenizer=train:300", "--seq-len=32")
    shapes = []
    for dataset in map(Dataset.open, copies):
        dataset.verify()
        assert documents(dataset) == kept
        shapes.append((dataset.manifest.seq_len, dataset.tokenizer.vocab_size))
    assert shapes == sorted(shapes, reverse=True)
    assert set(shapes) == {(64, 257), (32, 300)}
    revise("rebuild", out=copies[3])
    assert [path.name for path in copies[3].glob(".*")] == []


@pytest.mark.slow
def test_it_works_in_a_bucket(grown, gcs, revise):
    before = grown()
    after = revise("rebuild", "--seq-len=32", out=gcs.upload(Path(before.path), "data"))
    assert (documents(after), after.manifest.seq_len) == (documents(before), 32)
    assert [name for name in gcs.files("data") if name[0] == "." or "train/1-" in name] == []
