"""How much of the unbounded graph's work is serial, by CPU time, with one `typo` copy.

python benchmarks/stream_serial.py [CORPUS] [--passes N]

The real graph runs in this process on a `TestStream`, with each document as a message. Only the
time within our steps counts. Beam's own, which a cluster spreads too, would lower the share.
"""

import argparse
import contextlib
import functools
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import corpus
import orjson
from apache_beam.io.gcp.pubsub import PubsubMessage
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.testing.test_stream import TestStream
from measuring import machine, verdict

from tokenloom.pipeline import graph
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.runners.beam import beam, options_from
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.streaming import beam as streaming
from tokenloom.pipeline.streaming import rounds
from tokenloom.pipeline.streaming.flush import StreamPolicy
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.messages import Message, flush_batches, write_batch

SERIAL = ("Decide", "Plan", "Collect", "Commit")
TARGET = 0.2
HOUR = 3600
_FIRST = 100

seconds: defaultdict[str, float] = defaultdict(float)


@contextlib.contextmanager
def timing(step: str) -> Iterator[None]:
    began = time.process_time()
    try:
        yield
    finally:
        seconds[step] += time.process_time() - began


def time_steps() -> None:
    def wrap(owner: Any, name: str, step_of: Callable[..., str]) -> None:
        @functools.wraps(function := getattr(owner, name))
        def timed(*arguments: Any, **keywords: Any) -> Any:
            with timing(step_of(*arguments)):
                return function(*arguments, **keywords)

        setattr(owner, name, timed)

    # A flush that Decide or Commit runs by itself counts as Decide, and so as serial.
    wrap(streaming.Backlog, "flush", lambda *_: "Decide")
    wrap(rounds, "_run", lambda call, stage, parcel: stage.name)
    wrap(rounds.Collect, "_inputs", lambda *_: "Collect")
    wrap(rounds, "end", lambda *_: "Commit")


def receive(texts: list[str], passes: int, writer: Writer, settings: StreamSettings) -> None:
    """Write the raw batches as full windows would. This runner copies a window at each message."""
    window, size = list[Message](), 0
    for number in range(passes):
        for at, text in enumerate(corpus.one_pass(texts, number)):
            window.append(Message(f"{number}-{at}", orjson.dumps({"text": text})))
            size += len(window[-1].data)
            if size >= settings.flush_bytes // streaming.LANES or at == len(texts) - 1:
                with timing("Write batch"):
                    write_batch(writer.storage, window)
                window, size = [], 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument("--passes", type=int, default=3)
    arguments = parser.parse_args()
    logging.getLogger("apache_beam").setLevel(logging.ERROR)
    texts, settings = (
        corpus.texts_of(corpus.files_of(arguments.corpus)),
        StreamSettings(augment=("typo",)),
    )
    time_steps()
    with tempfile.TemporaryDirectory() as out:
        writer = Writer(open_storage(out), settings, graph.run_inline, StreamPolicy())
        # A first commit takes all that waits, and a running job's take --flush-bytes at a time.
        first = [Message(str(at), b"Message %d." % at) for at in range(_FIRST)]
        flush_batches(writer, [write_batch(writer.storage, first)])
        receive(texts, arguments.passes, writer, settings)
        events = (
            TestStream()
            .advance_processing_time(int(time.time()))
            .add_elements([PubsubMessage(b"This wakes the job.", {}, message_id="wake")])
            .advance_processing_time(HOUR)
            .advance_processing_time(1)
            .advance_watermark_to_infinity()
        )
        with beam.Pipeline(BundleBasedDirectRunner(), options_from([], streaming=True)) as root:
            streaming.commit_messages(root | events, writer, settings)
        head = Dataset.open(out)
        read = head.summary()["documents_read"] - _FIRST
        assert read == len(texts) * arguments.passes + 1
    print(f"{machine()}\n{read:,} messages in {head.version - 1} commits")
    total = sum(seconds.values())
    for step, taken in seconds.items():
        print(f"{step:12}{taken:6.2f} s {taken / total:6.1%}{' serial' * (step in SERIAL)}")
    share = sum(seconds[step] for step in SERIAL) / total
    print(f"serial share {share:.1%}, against {TARGET:.0%}: {verdict(share < TARGET)}")


if __name__ == "__main__":
    main()
