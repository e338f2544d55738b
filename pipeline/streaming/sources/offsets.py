"""How far each partition of a Kafka topic has been read, as a commit records it.

A partition is one of the commit's inputs, whose number of lines is the offset to read next. The
offsets follow from the ids of the messages, so the commit's one write stores them with the text.
"""

from collections.abc import Iterable, Iterator, Mapping

from tokenloom.pipeline.formats.source import Part, Source
from tokenloom.pipeline.inputs.changes import Positions

_PREFIX = "kafka:"


class _Partition(Source):
    """An input without documents of its own, since those are in the batches of messages."""

    is_file = False


def partition_name(cluster: str, topic: str, number: int) -> str:
    """Name a partition. A message's id is this name, a slash, and the message's offset."""
    return f"{_PREFIX}{cluster}/{topic}/{number}"


def advance(offsets: dict[str, int], ids: Iterable[str]) -> None:
    """Move the offsets past the messages that have these ids."""
    for id in ids:
        if id.startswith(_PREFIX):
            partition, _, offset = id.rpartition("/")
            offsets[partition] = max(offsets.get(partition, 0), int(offset) + 1)


def parts_of(offsets: Mapping[str, int]) -> Iterator[Part]:
    """Yield the parts that make a commit record these offsets."""
    for name, offset in sorted(offsets.items()):
        yield Part(_Partition(name, name, 0, 0, digest="offset"), lines_before=offset)


def recorded(known: Positions) -> dict[str, int]:
    return {name: at.lines for name, at in known.items() if name.startswith(_PREFIX)}
