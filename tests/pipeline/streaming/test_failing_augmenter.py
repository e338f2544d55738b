import json

import pytest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.streaming.flush import NotYet
from tokenloom.pipeline.streaming.sources.messages import Message, flush_batches, write_batch

AUGMENTER = """
def shout(text, rng):
    if text == "bad" or (text == "flaky" and rng.random() < 0.5):
        raise ValueError("not this one")
    if text == "disk":
        raise OSError("the disk is gone")
    return 7 if text == "number" else text.upper()
"""


@pytest.fixture
def options(tmp_path):
    (tmp_path / "mine.py").write_text(AUGMENTER)
    return {"augment": [f"{tmp_path}/mine.py:shout"], "copies": 8}


def send(writer, *texts):
    flush_batches(writer, [write_batch(writer.storage, [Message(t, t.encode()) for t in texts])])


def test_a_message_is_set_aside_with_its_text_and_without_its_copies(writer, options, rejects_of):
    send(one := writer(**options), "good", "bad", "flaky", "SAME")
    send(one, "number")
    summary = one.head.summary()
    assert (summary["documents_read"], summary["documents_kept"]) == (5, 2)
    assert summary["dropped"] == {"augmenter_failed": 3}
    assert one.head.commits.total("copies") == {"kept": 8, "unchanged": 8}
    assert sum(shard.documents for commit in one.head.commits for shard in commit.shards) == 10
    details = dict(reversed(reject["detail"].split("\n")) for reject in rejects_of(one.head))
    assert details.keys() == {f"message {text}: {text}" for text in ("bad", "flaky", "number")}
    assert details["message bad: bad"].endswith("shout raised ValueError: not this one")
    one.head.verify()


def test_a_conversation_in_a_file_is_named_by_its_line(watched, inbox, options, rejects_of):
    lines = (json.dumps({"prompt": asked, "completion": "Yes"}) + "\n" for asked in ("a", "bad"))
    (inbox / "a.jsonl").write_text("".join(lines))
    (stream := watched(chat=True, **options)).flush()
    [reject] = rejects_of(stream.writer.head)
    assert (reject["line"], reject["reason"]) == (2, "augmenter_failed")
    assert "bad" not in reject["detail"].rpartition("raised")[2]
    stream.writer.head.verify()


def test_nothing_is_set_aside_for_the_machines_fault_or_before_a_first_commit(writer, options):
    with pytest.raises(NotYet, match="your augmenter raises on each"):
        send(one := writer(**options), "bad")
    with pytest.raises(TokenloomError, match="the disk is gone"):
        send(one, "good", "disk")
    assert one.head is None and len(one.storage.names("incoming")) == 2


def test_prepare_stops_with_the_error(prepare, inbox, write_jsonl, options):
    with pytest.raises(TokenloomError, match=r"a\.jsonl, line 2: ValueError: not this one"):
        prepare([write_jsonl(inbox / "a.jsonl", ["good", "bad"])], val_fraction=0, **options)
