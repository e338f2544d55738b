"""librdkafka's own Kafka broker, on loopback and in this process, for benchmarks and tests.

confluent-kafka does not wrap the calls that make a topic or take the broker down, so ctypes does.
A partition keeps only its last 5 MB.
"""

import ctypes
from collections.abc import Iterable
from typing import Any, Self

from confluent_kafka import Producer, cimpl

_PRODUCER, _BROKER = 0, 1


def _call(name: str, *arguments: Any, returns: Any = ctypes.c_int) -> Any:
    function = getattr(ctypes.CDLL(cimpl.__file__), f"rd_kafka_{name}")
    function.restype = returns
    return function(*arguments)


def _made(name: str, *arguments: Any) -> ctypes.c_void_p:
    return ctypes.c_void_p(_call(name, *arguments, returns=ctypes.c_void_p))


class MockKafka:
    """A broker with one topic, which `url` names."""

    def __init__(self, partitions: int) -> None:
        settings = _made("conf_new")
        _call("conf_set", settings, b"log_level", b"0", None, 0)
        self._owner = _made("new", _PRODUCER, settings, None, 0)
        self._cluster = _made("mock_cluster_new", self._owner, 1)
        _call("mock_group_initial_rebalance_delay_ms", self._cluster, 0)
        _call("mock_topic_create", self._cluster, b"texts", partitions, 1)
        address = _call("mock_cluster_bootstraps", self._cluster, returns=ctypes.c_char_p).decode()
        self.address, self.url = address, f"kafka://{address}/texts"
        self._partitions, self._sent = partitions, 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _call("mock_cluster_destroy", self._cluster)
        _call("destroy", self._owner)

    def publish(self, values: Iterable[bytes | None]) -> None:
        """Deal the messages to the partitions in turn."""
        producer = Producer({"bootstrap.servers": self.address, "log_level": 0})
        for value in values:
            producer.produce("texts", value, partition=self._sent % self._partitions)
            self._sent += 1
            if self._sent % 20_000 == 0:
                producer.flush()
        producer.flush()

    def set_up(self, is_up: bool) -> None:
        _call(f"mock_broker_set_{'up' if is_up else 'down'}", self._cluster, _BROKER)

    def fail_topic(self, code: int) -> None:
        """Answer every question about the topic with this error of Kafka's protocol."""
        _call("mock_topic_set_error", self._cluster, b"texts", code)
