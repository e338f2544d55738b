"""A topic on librdkafka's own broker, as the service reads it."""

import runpy
import signal
from pathlib import Path

import pytest
from confluent_kafka import Consumer

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.streaming.sources import kafka, offsets
from tokenloom.pipeline.streaming.sources.incoming import BrokerRefusal, ReceivedMessages

MockKafka = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/mock_kafka.py"))["MockKafka"]
SECRET = "s3cret-of-the-test"
GROUP = {"group.id": "shared", "heartbeat.interval.ms": 100, "session.timeout.ms": 2000}


@pytest.fixture
def broker():
    with MockKafka(partitions=2) as mock:
        yield mock


@pytest.fixture
def read(broker, writer, until, texts_of):
    class Reading:
        def __init__(self):
            self.writer = writer()
            self.topic = kafka.Topic(broker.url, kafka.offsets_in(self.writer))
            self.source = ReceivedMessages(self.topic, self.writer, self.writer.settings)
            made.append(self)

        def until(self, condition):
            return until(lambda: self.source.poll(0.05) or condition())

        def texts(self, count):
            """All the texts in the dataset, once it has this many."""

            def committed():
                self.source.flush(self.writer, self.source.due())
                texts = texts_of(self.writer.head) if self.writer.head else []
                return len(texts) >= count and texts

            return self.until(committed)

        def close(self):
            made.remove(self)
            self.source.close()

    made = []
    yield Reading
    for reading in list(made):
        reading.close()


def texts(first, stop):
    return [f"text {number:03}" for number in range(first, stop)]


def publish(broker, first, stop):
    broker.publish(text.encode() for text in texts(first, stop))


@pytest.mark.slow
def test_a_restart_goes_on_from_the_offsets_in_the_commit_and_in_raw_batches(broker, read):
    publish(broker, 0, 5)
    first = read()
    assert first.texts(5) == texts(0, 5)
    assert sorted(offsets.recorded(first.writer.head.positions).values()) == [2, 3]
    publish(broker, 5, 6)
    first.until(lambda: first.source.backlog)
    first.close()
    publish(broker, 6, 8)
    second, pulled = read(), []
    while len(pulled) < 2:
        pulled += second.topic.pull()
    assert sorted(message.data.decode() for message in pulled) == texts(6, 8)
    second.close()
    assert read().texts(8) == texts(0, 8)


@pytest.mark.slow
def test_across_a_rebalance_each_message_has_one_reader(broker, read, monkeypatch):
    for name, value in GROUP.items():
        monkeypatch.setenv(f"TOKENLOOM_KAFKA_{name.upper().replace('.', '_')}", str(value))
    publish(broker, 0, 10)
    ours = read()
    assert ours.texts(10) == texts(0, 10)

    taken = []
    other = Consumer(GROUP | {"bootstrap.servers": broker.address, "auto.offset.reset": "earliest"})

    def take():
        taken.extend(message.value().decode() for message in other.consume(100, 0))
        return len(taken)

    try:
        other.subscribe(["texts"])
        ours.until(lambda: take() or other.assignment())
        publish(broker, 10, 20)
        ours.until(lambda: take() >= 5)
        assert sorted(ours.texts(15) + taken) == texts(0, 20)
        other.commit(asynchronous=False)
    finally:
        other.close()
    publish(broker, 20, 30)
    assert sorted(ours.texts(25) + taken) == texts(0, 30)


@pytest.mark.slow
def test_the_command_outlasts_a_kill_and_a_broker_that_goes_away(
    broker, serve, until, texts_of, monkeypatch
):
    monkeypatch.setenv("TOKENLOOM_KAFKA_SASL_PASSWORD", SECRET)
    monkeypatch.setenv("TOKENLOOM_KAFKA_RECONNECT_BACKOFF_MAX_MS", "200")
    prelude = f"import {kafka.__name__} as kafka; kafka._ANSWER_SECONDS = 1"
    publish(broker, 0, 100)
    first = serve(broker.url, "--flush-every=3600", prelude=prelude)
    until(lambda: first.metrics()["backlog_bytes"])
    first.stop(signal.SIGKILL)

    second = serve(broker.url, "--listen", prelude=prelude)
    until(lambda: second.kept == 100)
    broker.set_up(False)
    until(lambda: f"cannot reach {broker.url}" in second.get("/healthz")[1])
    assert second.get("/documents", b"posted meanwhile")[0] == 200
    until(lambda: second.kept == 101)
    broker.set_up(True)
    until(second.healthy)
    publish(broker, 100, 200)
    broker.publish([None])
    until(lambda: second.metrics()["documents_read_total"] >= 202)
    broker.set_up(False)
    second.stop()

    dataset = Dataset.open(second.out)
    assert texts_of(dataset) == ["posted meanwhile", *texts(0, 200)]
    assert dataset.summary()["dropped"] == {"empty": 1}
    dataset.verify()
    stored = b"".join(path.read_bytes() for path in second.out.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and SECRET not in first.log + second.log


@pytest.mark.slow
@pytest.mark.parametrize(("code", "message"), [(3, "no such topic"), (29, "authorization failed")])
def test_a_topic_that_cannot_be_read_is_refused(broker, read, code, message):
    broker.fail_topic(code)
    with pytest.raises(BrokerRefusal, match=message):
        read().until(lambda: False)


@pytest.mark.parametrize(
    ("url", "setting", "message"),
    [
        (f"kafka://me:{SECRET}@127.0.0.1:1/texts", "SASL_PASSWORD", "is written kafka://HOST"),
        ("kafka://127.0.0.1:1", "SASL_PASSWORD", "is written kafka://HOST"),
        ("kafka://127.0.0.1:1/texts", "SASL_PASWORD", "sasl.pasword"),
    ],
)
def test_a_wrong_url_or_setting_is_refused_without_its_secret(monkeypatch, url, setting, message):
    monkeypatch.setenv(f"TOKENLOOM_KAFKA_{setting}", SECRET)
    with pytest.raises(TokenloomError, match=message) as refusal:
        kafka.Topic(url, {})
    assert SECRET not in str(refusal.value)
