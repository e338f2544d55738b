"""A subscription in Google's emulator, as the service reads it."""

import errno
import socket

import pytest

from tokenloom.cli.main import main
from tokenloom.pipeline.streaming.sources import incoming
from tokenloom.pipeline.streaming.sources.pubsub import Subscription

pytestmark = pytest.mark.slow


@pytest.fixture
def receive(writer):
    sources = []

    def start(name):
        one = writer()
        sources.append(incoming.ReceivedMessages(Subscription(name), one, one.settings))
        return sources[-1]

    yield start
    for source in sources:
        source.close()


@pytest.mark.parametrize("disk", ["full", "free"])
def test_a_message_does_not_expire_but_is_held_or_acknowledged(
    pubsub, receive, until, monkeypatch, disk
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(incoming, "_HOLD_EVERY_SECONDS", 0.05)
    if disk == "full":
        monkeypatch.setattr(incoming, "write_batch", full)
    ours, neglected = (pubsub.subscribe(name, ack_deadline_seconds=2) for name in ("one", "two"))
    pubsub.publish(b"first")
    source = receive(ours)
    until(lambda: source.poll(0.05) or source.troubles or source.backlog)
    if disk == "full":
        pubsub.publish(b"second")
    assert b"first" in pubsub.take(neglected)
    until(lambda: (disk == "full" and source.poll(0.05)) or pubsub.take(neglected))
    assert pubsub.take(ours) == ([b"second"] if disk == "full" else [])


def test_messages_that_were_not_written_are_handed_back(pubsub):
    pubsub.publish(b"text")
    subscription = Subscription(pubsub.name)
    subscription.pull()
    subscription.hold()
    assert pubsub.take() == []
    subscription.close(hand_back=True)
    assert pubsub.take() == [b"text"]


def test_a_message_that_is_delivered_again_is_equal_to_itself(pubsub):
    pubsub.publish(b"text")
    subscription = Subscription(pubsub.name)
    [first] = subscription.pull()
    subscription.acknowledge()
    pubsub.rewind()
    assert subscription.pull() == [first] and first.published > 1.7e12
    subscription.close(hand_back=False)


def test_a_missing_subscription_is_refused(pubsub, tmp_path, capsys):
    words = [f"{pubsub.name}-mistyped", f"--out={tmp_path}/out", "--tokenizer=bytes"]
    assert main(["stream", *words]) == 1
    assert "Subscription does not exist" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_outage_is_a_trouble_and_no_refusal(receive, until, monkeypatch):
    with socket.socket() as silent:  # it has a port, and takes no connection
        silent.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PUBSUB_EMULATOR_HOST", f"127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
        source = receive("projects/p/subscriptions/texts")
        assert "cannot reach" in until(lambda: source.poll(0.05) or source.troubles)[0]
