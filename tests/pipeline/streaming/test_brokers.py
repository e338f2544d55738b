"""The service with a broker other than Pub/Sub: a list in memory."""

import errno
import time

import pytest

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.streaming import service
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources import incoming, messages
from tokenloom.pipeline.streaming.sources.incoming import Broker, BrokerRefusal
from tokenloom.pipeline.streaming.sources.messages import Message


class Topic(Broker):
    """It keeps its messages and no note of who has read them, so a restart gets all again."""

    def __init__(self, texts, errors=()):
        self.texts, self.errors = texts, list(errors)
        self.is_closed, self.pulled, self.acknowledged, self.holds = False, [], 0, 0

    def pull(self):
        if self.errors:
            raise self.errors.pop()
        self.last = range(len(self.texts))[self.acknowledged :][:2]
        self.pulled += self.last
        return [Message(str(offset), self.texts[offset].encode()) for offset in self.last]

    def acknowledge(self):
        self.acknowledged += len(self.last)

    def hold(self):
        self.holds += 1

    def close(self, hand_back):
        self.is_closed, self.handed_back = True, hand_back


@pytest.fixture
def stream(tmp_path, monkeypatch):
    """Stream until all is acknowledged. There is no dedup, which would hide a repeat."""
    monkeypatch.setattr("tokenloom.pipeline.streaming.sources.incoming._RETRY_SECONDS", 0)

    def run(topic, **options):
        def stopping():
            assert time.monotonic() < deadline, "it did not happen in time"
            return topic.acknowledged == len(topic.texts)

        monkeypatch.setattr(service, "broker_for", lambda *_: topic)
        usual = {"tokenizer": "bytes", "seq_len": 64, "val_fraction": 0, "dedup": "off"}
        deadline = time.monotonic() + 120
        service.stream(
            "memory://topic", str(tmp_path / "out"), StreamSettings(**usual | options), stopping
        )
        assert topic.is_closed
        return Dataset.open(tmp_path / "out")

    return run


def test_messages_that_are_delivered_again_are_committed_once(stream, texts_of):
    texts = ["a", "b", "b"]
    assert stream(Topic(texts), flush_every=0).version == 2
    dataset = stream(restarted := Topic([*texts, "c", '{"text": "d"}', "e"]))
    assert restarted.pulled == [0, 1, 2, 3, 4, 5]
    assert texts_of(dataset) == ["a", "b", "b", "c", "d", "e"]
    assert dataset.summary()["documents_read"] == 6
    assert dataset.storage.names("incoming") == []
    dataset.verify()


def test_an_idle_service_counts_the_commits_of_another_writer(writer, tmp_path):
    def stopping():
        if other.head:
            return True
        messages.flush_batches(other, [messages.write_batch(other.storage, [Message("1", b"a")])])
        return False

    other = writer()
    totals = service.stream(None, str(tmp_path / "out"), other.settings, stopping)
    assert (totals.commits, totals.kept) == (1, 1)


def test_an_outage_passes_and_a_refusal_at_the_start_ends_the_stream(stream, texts_of, capsys):
    assert texts_of(stream(Topic(["a"], [TokenloomError("the broker is down.")]))) == ["a"]
    log = capsys.readouterr().err
    assert "warning: the broker is down." in log and "healthy again" in log
    with pytest.raises(TokenloomError, match="no such topic"):
        stream(Topic(["a", "b"], [BrokerRefusal("there is no such topic.")]))


def test_with_a_full_disk_messages_are_held_and_no_more_are_pulled(stream, texts_of, monkeypatch):
    topic, write, pulled_meanwhile = Topic(["a", "b", "c"]), messages.write_batch, set()

    def write_after_three_holds(storage, batch):
        if topic.holds < 3:
            pulled_meanwhile.add(tuple(topic.pulled))
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(storage, batch)

    monkeypatch.setattr(incoming, "_HOLD_EVERY_SECONDS", 0.05)
    monkeypatch.setattr(incoming, "write_batch", write_after_three_holds)
    assert texts_of(stream(topic)) == ["a", "b", "c"]
    assert (pulled_meanwhile, topic.pulled) == ({(0, 1)}, [0, 1, 2])


def test_messages_are_held_while_nobody_polls_and_handed_back_at_a_stop(writer, until, monkeypatch):
    """The service does not poll during a flush, or while one keeps failing."""
    monkeypatch.setattr(incoming, "_HOLD_EVERY_SECONDS", 0.01)
    topic, one = Topic(["a"]), writer()
    pull, polled = topic.pull, []
    topic.pull = lambda: until(lambda: polled) and pull()
    source = incoming.ReceivedMessages(topic, one, one.settings)
    source.poll(0)
    polled.append(True)
    until(lambda: topic.holds > 1)
    source.close()
    assert (topic.handed_back, topic.acknowledged) == (True, 0)
