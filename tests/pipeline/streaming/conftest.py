import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.pipeline.dataset import Dataset, is_dataset
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.streaming.flush import StreamPolicy
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.files import WatchedFiles


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


@pytest.fixture
def until():
    return wait_for


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def writer(tmp_path):
    """A new one each time, as after a restart. Without dedup, which would hide a repeat."""

    def make(**options):
        usual = {"tokenizer": "bytes", "seq_len": 64, "val_fraction": 0, "dedup": "off"}
        settings = StreamSettings(**usual | {"flush_every": 0} | options)
        return Writer(open_storage(str(tmp_path / "out")), settings, policy=StreamPolicy())

    return make


@pytest.fixture
def watched(inbox, writer, texts_of):
    class Watched:
        def __init__(self, item=inbox, **options):
            self.writer = writer(**options)
            known = self.writer.head.positions if self.writer.head else {}
            self.watch = WatchedFiles(
                str(item), self.writer.storage.root, self.writer.settings, known
            )

        def flush(self, meanwhile=lambda: None):
            """All the texts in the dataset after it."""
            for file in self.watch._waiting.values():
                file.look_at = 0
            self.watch.look_again()
            due = self.watch.due()
            meanwhile()
            self.watch.flush(self.writer, due)
            return texts_of(self.writer.head) if self.writer.head else []

        @property
        def dropped(self):
            return self.writer.head.summary()["dropped"]

    return Watched


class Service:
    """`tokenloom stream` in a process of its own."""

    def __init__(self, source, out, log, arguments, prelude):
        self.out, self._log = out, log
        program = f"{prelude}\nfrom tokenloom.cli.main import launch\nlaunch()"
        usual = ["--tokenizer=bytes", "--seq-len=64", "--dedup=off", "--flush-every=0.2"]
        words = ["stream", source, "--out", out, "--port=0", *usual, *arguments]
        with log.open("w") as file:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program, *map(str, words)], stdout=file, stderr=file
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def kept(self):
        assert self.process.poll() is None, self.log
        return Dataset.open(self.out).summary()["documents_kept"] if is_dataset(self.out) else 0

    def get(self, route, body=None):
        def url():
            assert self.process.poll() is None, self.log
            return re.search(r"http://127\.0\.0\.1:\d+", self.log)

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(wait_for(url)[0] + route, body, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return {s.labels.get("reason", s.name.removeprefix("tokenloom_")): s.value for s in samples}

    def healthy(self):
        return self.get("/healthz")[0] == 200

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        status = self.process.wait(60)
        assert status == (-how if how == signal.SIGKILL else 0), self.log
        assert "Traceback" not in self.log


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(source, *arguments, out=tmp_path / "out", prelude=""):
        started.append(Service(source, out, tmp_path / f"{len(started)}.log", arguments, prelude))
        return started[-1]

    yield start
    for service in started:
        service.process.kill()
        service.process.wait()
