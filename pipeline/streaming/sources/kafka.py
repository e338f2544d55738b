"""A Kafka topic as a broker. confluent-kafka is imported only when one is read.

The dataset says where each partition goes on. By default the consumer is alone in a new group, so
that it reads every partition and a restart does not wait for a killed member to time out. A group
that the user names is told the offsets too, since other members and monitors of lag go by those.
"""

import contextlib
import logging
import os
import re
import threading
import time
import uuid
from typing import Any

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.streaming.sources import offsets
from tokenloom.pipeline.streaming.sources.incoming import Broker, BrokerRefusal
from tokenloom.pipeline.streaming.sources.messages import Message, messages_of, waiting_batches

SCHEME = "kafka"
_URL = re.compile(r"kafka://(?P<servers>[\w.:,\[\]-]+)/(?P<topic>[\w.-]+)", re.ASCII)
_VARIABLES = "TOKENLOOM_KAFKA_"
_USUAL = {"client.id": "tokenloom", "auto.offset.reset": "earliest", "fetch.queue.backoff.ms": 100}
_FIXED = {
    "enable.auto.commit": False,
    "group.protocol": "classic",
    "partition.assignment.strategy": "range,roundrobin",
}
_PULL_BYTES, _PULL_MESSAGES, _PULL_SECONDS = 4_000_000, 20_000, 0.2
_ANSWER_SECONDS = 5.0
_DENIALS = ("AUTHENTICATION", "AUTHORIZATION", "SASL", "SSL")  # in the names of errors


def offsets_in(writer: Writer) -> dict[str, int]:
    """Return each partition's first offset that is neither committed nor in a raw batch."""
    found = offsets.recorded(head.positions) if (head := writer.head) else {}
    for batch in waiting_batches(writer.storage):
        with contextlib.suppress(FileNotFoundError):
            offsets.advance(found, (message.id for message in messages_of(batch)))
    return found


class Topic(Broker):
    def __init__(self, url: str, reached: dict[str, int]) -> None:
        if not (match := _URL.fullmatch(url)):
            raise TokenloomError(  # the URL is not quoted, since it may hold a password
                "a Kafka source is written kafka://HOST:PORT/TOPIC, with commas between brokers.",
                advice=f"Settings go in the environment, as {_VARIABLES}SASL_USERNAME does.",
            )
        self._url, self._topic, self._reached = url, match["topic"], reached
        self._cluster: str | None = None  # its id, once it has answered
        self._errors: list[Any] = []  # since it last answered
        self._pulled: list[Any] = []
        self._lock = threading.Lock()  # the consumer must not be closed during a pull
        given = _given_settings()
        self._has_group = "group.id" in given
        self._consumer = _consumer(
            _USUAL
            | {"group.id": f"tokenloom-{uuid.uuid4().hex}"}
            | given
            | _FIXED
            | {"bootstrap.servers": match["servers"], "error_cb": self._errors.append}
        )

    def pull(self) -> list[Message]:
        with self._lock:
            self._pulled, size = [], 0
            if self._cluster is None or self._errors:
                self._check()
            until = time.monotonic() + _PULL_SECONDS
            while size < _PULL_BYTES and len(self._pulled) < _PULL_MESSAGES:
                # Unlike `consume`, `poll` lets no rebalance come between messages that it returns.
                left = until - time.monotonic()
                if left <= 0 or (received := self._consumer.poll(left)) is None:
                    break
                if error := received.error():
                    if not self._pulled:
                        raise self._explained([error])
                    break
                self._pulled.append(received)
                size += len(received)
            if self._errors and not self._pulled:
                self._check()
            names = {number: self._name(number) for number in {m.partition() for m in self._pulled}}
            return [
                Message(
                    f"{names[one.partition()]}/{one.offset()}",
                    one.value() or b"",
                    max(one.timestamp()[1], 0),
                )
                for one in self._pulled
            ]

    def acknowledge(self) -> None:
        from confluent_kafka import KafkaException, TopicPartition

        ends = {one.partition(): one.offset() + 1 for one in self._pulled}
        self._reached |= {self._name(number): offset for number, offset in ends.items()}
        if self._has_group:
            with contextlib.suppress(KafkaException):  # the dataset's own offsets still hold
                read = [TopicPartition(self._topic, *end) for end in ends.items()]
                self._consumer.commit(offsets=read, asynchronous=True)

    def close(self, hand_back: bool) -> None:
        """Leave the group, but do not wait out the session of a broker that has gone."""

        def leave() -> None:
            with self._lock:
                self._consumer.close()

        (leaving := threading.Thread(target=leave, daemon=True)).start()
        leaving.join(_ANSWER_SECONDS)

    def _name(self, partition: int) -> str:
        return offsets.partition_name(self._cluster or "", self._topic, partition)

    def _check(self) -> None:
        """Raise unless a broker answers and knows the topic. After the first answer, subscribe."""
        from confluent_kafka import KafkaException

        try:
            found = self._consumer.list_topics(self._topic, _ANSWER_SECONDS)
        except KafkaException as error:
            if self._cluster is None:
                self._consumer.poll(0)  # this delivers the errors that say why
            del self._errors[1:-10]
            raise self._explained([*self._errors, *error.args]) from None
        if refusal := found.topics[self._topic].error:
            raise self._explained([refusal])
        self._errors.clear()
        is_first, self._cluster = self._cluster is None, found.cluster_id or ""
        if is_first:
            self._consumer.subscribe([self._topic], on_assign=self._begin, on_revoke=self._give_up)

    def _begin(self, consumer: Any, partitions: list[Any]) -> None:
        """Go on from the dataset's offsets, or from the group's where another member read on."""
        from confluent_kafka import KafkaException

        if self._has_group and partitions:
            with contextlib.suppress(KafkaException):
                partitions = consumer.committed(partitions, _ANSWER_SECONDS)
        for one in partitions:  # an offset that is not known is negative
            one.offset = max(one.offset, self._reached.get(self._name(one.partition), one.offset))
        consumer.assign(partitions)

    def _give_up(self, *_: Any) -> None:
        """Leave the messages of the pull that is under way to the partitions' next readers."""
        self._pulled.clear()

    def _explained(self, errors: list[Any]) -> TokenloomError:
        for error in errors:
            if any(word in error.name() for word in _DENIALS):
                return BrokerRefusal(
                    f"cannot read {self._url}: {error.str()}",
                    advice=f"Check {_VARIABLES}SECURITY_PROTOCOL and the settings that go with "
                    f"it, and that the account may read the topic and {_VARIABLES}GROUP_ID.",
                )
            if "UNKNOWN_TOPIC" in error.name():
                return BrokerRefusal(
                    f"cannot read {self._url}: there is no such topic.",
                    advice="Create it, or correct its name.",
                )
        return TokenloomError(f"cannot reach {self._url}: {errors[0].str()}")


def _given_settings() -> dict[str, str]:
    """Return librdkafka's settings from the environment, where SASL_PASSWORD is sasl.password."""
    return {
        name.removeprefix(_VARIABLES).lower().replace("_", "."): value
        for name, value in os.environ.items()
        if name.startswith(_VARIABLES) and value
    }


def _consumer(settings: dict[str, Any]) -> Any:
    try:
        from confluent_kafka import Consumer, KafkaException
    except ImportError:
        raise TokenloomError(
            "cannot read from Kafka: confluent-kafka is not installed.",
            advice="Install it with: pip install 'tokenloom[kafka]'",
        ) from None
    logger = logging.Logger(__name__, logging.WARNING)
    logger.addHandler(_Resets())
    try:
        return Consumer(settings | {"logger": logger})
    except KafkaException as error:
        raise TokenloomError(
            f"cannot use the Kafka settings: {error.args[0].str()}",
            advice=f"Correct the variables that begin with {_VARIABLES}. Each is a setting of "
            "librdkafka, in capitals and with _ for each dot.",
        ) from None


class _Resets(logging.Handler):
    """Of librdkafka's log, shows only that an offset is gone, as it is once its messages expire."""

    def emit(self, record: logging.LogRecord) -> None:
        if "offset reset" in (line := record.getMessage()):
            warn(f"Kafka no longer has the offset to go on from: {line.rpartition(']: ')[2]}")
