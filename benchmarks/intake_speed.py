"""How many documents of 1 kB a second `tokenloom stream` commits from POSTs and from Kafka.

python benchmarks/intake_speed.py [CORPUS] [--documents N] [--per-request N] [--only post|kafka]

The service has its default settings but for --flush-every 2. The clients and the broker run in this
process, on the same cores. The time runs from when the service is ready to the last commit.
"""

import argparse
import contextlib
import http.client
import itertools
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corpus
import orjson
import psutil
from measuring import machine, resident_bytes
from mock_kafka import MockKafka
from stream_speed import records_in, report, service, wait_for

TARGET = 10_000
CLIENTS = 4
OPTIONS = ("--flush-every=2", "--port=0")


def records(folder: Path, count: int) -> Iterator[bytes]:
    """Distinct JSON objects, each with 1,000 bytes of the corpus."""
    text = " ".join(corpus.texts_of(corpus.files_of(folder))).encode()
    pieces = (text[at : at + 990].decode(errors="ignore") for at in range(0, len(text) - 990, 990))
    for number, piece in zip(range(count), itertools.cycle(pieces)):
        yield orjson.dumps({"text": f"{number:9} {piece}"})


def post(port: int, bodies: list[bytes], client: int) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for number in range(client, len(bodies), CLIENTS):
            headers = {"Content-Type": "application/x-ndjson", "Idempotency-Key": str(number)}
            while True:
                connection.request("POST", "/documents", bodies[number], headers)
                reply = connection.getresponse()
                reply.read()
                if reply.status != 503:
                    break
                time.sleep(int(reply.headers["Retry-After"]))


def cpu_seconds(root: psutil.Process) -> float:
    return sum(sum(one.cpu_times()[:2]) for one in (root, *root.children(recursive=True)))


def run(name: str, source: str, out: Path, count: int, send: Callable[[int], None]) -> None:
    memory, log = list[int](), out.with_suffix(".log")

    def is_done() -> bool:
        memory.append(resident_bytes(process))
        return records_in(out) >= count

    with service(source, out, *OPTIONS) as process:
        wait_for(lambda: "Watching" in log.read_text(), process, 0.02)
        began, before = time.perf_counter(), cpu_seconds(process)
        port = int(re.findall(r"http://127\.0\.0\.1:(\d+)", log.read_text())[0])
        threading.Thread(target=send, args=[port], daemon=True).start()
        wait_for(is_done, process, 0.25)
        rate, cpu = count / (time.perf_counter() - began), cpu_seconds(process) - before
    report(
        f"{name}: {rate:,.0f} documents a second, with {cpu / count * 1e6:.0f} µs of the service's "
        f"CPU each (target {TARGET:,})",
        rate >= TARGET,
    )
    third = -(-len(memory) // 3)
    early, late = (max(memory[at : at + third], default=0) / 1e6 for at in (third, 2 * third))
    report(
        f"  at most {early:.0f} MB in the second third, and {late:.0f} MB in the last "
        "(target: within 10%)",
        late <= 1.1 * early,
    )


def by_post(folder: Path, count: int, per_request: int, out: Path) -> None:
    lines = records(folder, count)
    bodies = list(iter(lambda: b"\n".join(itertools.islice(lines, per_request)), b""))

    def send(port: int) -> None:
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda client: post(port, bodies, client), range(CLIENTS)))

    run(f"POST, {CLIENTS} clients with {per_request:,} a request", "--listen", out, count, send)


def from_kafka(folder: Path, count: int, out: Path) -> None:
    with MockKafka(partitions=count // 3000 + 1) as kafka:
        kafka.publish(records(folder, count))
        run("Kafka, a backlog", kafka.url, out, count, lambda port: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", type=Path, default=corpus.DEFAULT)
    parser.add_argument("--documents", type=int, default=400_000)
    parser.add_argument("--per-request", type=int, default=100)
    parser.add_argument("--only", choices=["post", "kafka"])
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as work:
        if arguments.only != "kafka":
            by_post(
                arguments.corpus, arguments.documents, arguments.per_request, Path(work, "post")
            )
        if arguments.only != "post":
            from_kafka(arguments.corpus, arguments.documents, Path(work, "kafka"))


if __name__ == "__main__":
    main()
