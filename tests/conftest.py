import asyncio
import json
import logging
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import urllib.parse
import uuid
import warnings
from collections import Counter
from functools import partial
from http import HTTPStatus
from http.server import HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from gcp_storage_emulator import server as emulator
from gcp_storage_emulator.handlers.buckets import create_bucket
from hypothesis import settings

from tokenloom.pipeline.storage import bucket
from tokenloom.pipeline.storage.gcs import EMULATOR, GcsStorage

# Cloud clients would otherwise probe a metadata address.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# A shell starts a background job with SIGINT ignored, which the tests' processes would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """A path under the folder of real text beside the checkout. Skips where it is absent."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def cli():
    """Run the command line in a new process. It must end as `ok` says, and without a traceback."""

    def run(*arguments, ok=True, **keywords):
        command = [sys.executable, "-m", "tokenloom", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
        assert (result.returncode == 0) == ok, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def write_jsonl():
    def write(path, texts):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path

    return write


class Gcs:
    """gcp-storage-emulator with one bucket, and what it lacks: preconditions, pages and faults.

    `fault(method, name)` may return a status to fail a request with, or "lost" to carry it out and
    lose the answer. `requests` holds the method and object of each, with LIST for a listing and
    PUT for a chunk of an upload. `sent` counts the bytes downloaded of each object.
    """

    url = "gs://bucket"

    def __init__(self):
        self.store = emulator.Storage(use_memory_fs=True)
        create_bucket("bucket", self.store)
        self.requests, self.sent = [], Counter()
        self.page_size = 1000
        self.fault = lambda method, name: None

    def files(self, folder):
        """The contents of the objects under a folder, by relative name."""
        names = [name for name in self.objects() if name.startswith(f"{folder}/")]
        return {n[len(folder) + 1 :]: self.store.get_file("bucket", n) for n in sorted(names)}

    def objects(self):
        return dict(self.store.objects.get("bucket", {}))

    def put(self, name, data):
        GcsStorage(self.url).write(name, data)
        return f"{self.url}/{name}"

    def delete(self, name):
        GcsStorage(self.url).delete(name)

    def upload(self, local, folder):
        """Copy a local folder into the bucket, and return its URL."""
        target = GcsStorage(f"{self.url}/{folder}")
        for path in filter(Path.is_file, local.rglob("*")):
            target.write(path.relative_to(local).as_posix(), path.read_bytes())
        return target.path("")

    def serve(self, handle, request, response, store):
        query = {key: values[0] for key, values in request.query.items()}
        method, name, data = request.method, request.params.get("object_id"), request.data
        if handle is emulator.objects.ls:
            method, name = "LIST", query.get("prefix", "")
        elif "upload_id" in query:
            method, name = "PUT", store.get_resumable_file_obj(query["upload_id"])["name"]
        elif method == "POST":
            name = data.get("meta", data)["name"]
        if name is None:  # the client asks about the bucket itself, at a time of its own
            return handle(request, response, store)
        self.requests.append((method, name))

        fault = self.fault(method, name)
        generation = self.objects().get(name, {}).get("generation", "0")
        if fault is None or fault == "lost":
            if generation == "0" and method in ("GET", "DELETE"):
                status = 404
            elif query.get("ifGenerationMatch", generation) != generation:
                status = 412
            else:
                handle(request, response, store)
                if method == "LIST" and response.status == 200:
                    response.json(self._page(json.loads(response._content), query))
                elif method == "GET" and query.get("alt") == "media":
                    self.sent[name] += len(response._content)
                status = None
            fault = 503 if fault else status
        if fault:
            response.status = HTTPStatus(fault)
            response.json({"error": {"code": fault, "message": response.status.phrase}})

    def _page(self, listing, query):
        items = {item["name"]: item for item in listing["items"]}
        left = sorted(n for n in (*items, *listing["prefixes"]) if n > query.get("pageToken", ""))
        page = left[: min(self.page_size, int(query.get("maxResults", self.page_size)))]
        return {
            "kind": listing["kind"],
            "items": [items[name] for name in page if name in items],
            "prefixes": [name for name in page if name not in items],
            **({"nextPageToken": page[-1]} if len(page) < len(left) else {}),
        }


@pytest.fixture
def gcs(monkeypatch):
    """An empty gs://bucket on loopback, for this process and those it starts."""
    service = Gcs()
    routes = [
        (path, {method: partial(service.serve, handle) for method, handle in handlers.items()})
        for path, handlers in emulator.HANDLERS
    ]
    # It takes one request at a time, which makes a precondition and its write atomic.
    server = HTTPServer(("127.0.0.1", 0), partial(emulator.RequestHandler, service.store))
    server.socket.listen(64)
    monkeypatch.setattr(emulator, "HANDLERS", routes)
    monkeypatch.setenv(EMULATOR, f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    monkeypatch.setattr(bucket, "PAUSE_SECONDS", 0.01)
    # gcsfs has no setting for its pauses between attempts, which come to half a minute.
    hasty = SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0.01))
    monkeypatch.setattr("gcsfs.retry.asyncio", hasty)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield service
    server.shutdown()
    server.server_close()


class S3:
    """moto's server with one bucket. `page_size`, `fault`, `requests` and `sent` are as in `Gcs`,
    but a fault may be "cut", for an answer that breaks off."""

    url = "s3://bucket"

    def __init__(self, application):
        self._application = application
        self.requests, self.sent = [], Counter()
        self.page_size = 1000
        self.fault = lambda method, name: None
        self.client = None

    def put(self, name, data):
        self.client.put_object(Bucket="bucket", Key=name, Body=data)
        return f"{self.url}/{name}"

    def delete(self, name):
        self.client.delete_object(Bucket="bucket", Key=name)

    def __call__(self, environ, respond):
        query = dict(urllib.parse.parse_qsl(environ["QUERY_STRING"]))
        method, name = environ["REQUEST_METHOD"], environ["PATH_INFO"][1:].partition("/")[2]
        if "list-type" in query:
            method, name = "LIST", query.get("prefix", "")
            environ["QUERY_STRING"] += f"&max-keys={self.page_size}"
        self.requests.append((method, name))
        fault = self.fault(method, name)
        if isinstance(fault, int):
            phrase = HTTPStatus(fault).phrase
            respond(f"{fault} {phrase}", [])
            return [f"<Error><Code>{fault}</Code><Message>{phrase}</Message></Error>".encode()]
        body = b"".join(self._application(environ, respond))
        if method == "GET":
            self.sent[name] += len(body)
        return [body[: len(body) // 2] if fault == "cut" else body]


@pytest.fixture
def s3(monkeypatch):
    """An empty s3://bucket on loopback, for this process and those it starts."""
    import boto3
    from moto.s3.models import s3_backends
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    service = S3(create_backend_app("s3"))
    server = make_server("127.0.0.1", 0, service)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bucket, "PAUSE_SECONDS", 0.01)
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    service.client = boto3.Session().client("s3")
    service.client.create_bucket(Bucket="bucket")
    yield service
    server.shutdown()
    server.server_close()
    s3_backends.reset()


@pytest.fixture(scope="session")
def pubsub_emulator():
    """The address of Google's emulator. It is started without gcloud, which calls on Google."""
    sdk = Path(shutil.which("gcloud") or os.devnull).resolve().parents[1]
    jars = sorted(sdk.glob("platform/pubsub-emulator/lib/*.jar"))
    if not jars or not shutil.which("java"):
        pytest.skip("needs Java, and gcloud on PATH with its component pubsub-emulator")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    words = ["java", *quick_start, "-jar", jars[-1], "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            assert any(b"Server started" in line for line in process.stdout)
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()


class PubSub:
    """A new topic in the emulator. `name` is a subscription to it, which `rewind` can replay."""

    def __init__(self):
        from google.cloud import pubsub_v1

        self.publisher, self.subscriber = pubsub_v1.PublisherClient(), pubsub_v1.SubscriberClient()
        self._project = f"projects/test-{uuid.uuid4().hex[:8]}"
        self.topic = self.publisher.create_topic(name=f"{self._project}/topics/texts").name
        self.name = self.subscribe("texts", retain_acked_messages=True)

    def subscribe(self, name, **options):
        request = {"name": f"{self._project}/subscriptions/{name}", "topic": self.topic}
        return self.subscriber.create_subscription(request | options).name

    def publish(self, *contents):
        for future in [self.publisher.publish(self.topic, data) for data in contents]:
            future.result()

    def take(self, name=None):
        """Pull what no other reader holds or has acknowledged, and return its data."""
        request = {"subscription": name or self.name, "max_messages": 1000}
        with warnings.catch_warnings(action="ignore"):  # it is deprecated, and has no successor
            answer = self.subscriber.pull(request | {"return_immediately": True})
        return [received.message.data for received in answer.received_messages]

    def rewind(self):
        self.subscriber.seek({"subscription": self.name, "time": {"seconds": 1}})


@pytest.fixture
def pubsub(pubsub_emulator, monkeypatch):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub_emulator)
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    service = PubSub()
    yield service
    service.subscriber.close()
    service.publisher.transport.close()


@pytest.fixture(scope="session")
def make():
    """Functions that return the bytes of small documents and archives."""
    path = Path(__file__).with_name("documents.py")
    return SimpleNamespace(**runpy.run_path(str(path)))
