"""A stand-in for Dataflow on loopback: the API's job routes, and a worker for what was staged."""

import json
import socket
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlparse

import pytest

# It finds tokenloom in the staged wheel only, and may import no TensorFlow and open no file of the
# checkout or the launcher. A streaming job's functions are unpickled, and a batch job's are run.
WORKER = """
import sys
wheel, libraries, graph, action, *forbidden = sys.argv[1:]
sys.path += [wheel, libraries]
sys.modules.update(tensorflow=None, keras=None)

def watch(event, arguments):
    if event == "open" and isinstance(path := arguments[0], str):
        assert path.startswith(libraries) or not path.startswith(tuple(forbidden)), path
sys.addaudithook(watch)

from apache_beam.internal import pickler
from apache_beam.portability.api import beam_runner_api_pb2 as model
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms import environments

pipeline = model.Pipeline.FromString(open(graph, "rb").read())
for step in pipeline.components.transforms.values():
    if step.spec.urn == "beam:transform:pardo:v1":
        function = model.ParDoPayload.FromString(step.spec.payload).do_fn
        if function.urn == "beam:dofn:pickled_python_info:v1":
            loaded = pickler.loads(function.payload)[0]
            for parcel in [v for v in vars(loaded).values() if type(v).__name__ == "Parcel"]:
                with parcel.opened():
                    print(step.unique_name)
if action == "run":
    here = environments.EmbeddedPythonEnvironment.default().to_runner_api(None)
    for environment in pipeline.components.environments.values():
        environment.CopyFrom(here)
    from apache_beam.options.pipeline_options import PipelineOptions
    FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([]))
"""


class Dataflow(ThreadingHTTPServer):
    """`jobs` holds each request's job. `on_poll(job)` may change one before its state is told, and
    `on_create(job)` too; either may return a status to fail the request with."""

    def __init__(self, gcs):
        super().__init__(("127.0.0.1", 0), _Routes)
        self.gcs, self.jobs, self.request_sizes, self.errors = gcs, [], [], []
        self.on_poll = self.on_create = lambda job: None
        # Only by this name does Beam take an endpoint for a local one, and skip its own look-ups.
        self.options = [
            f"--dataflow_endpoint=http://localhost:{self.server_port}",
            "--no_auth",
            "--project=my-project",
            "--region=us-central1",
            "--temp_location=gs://bucket/temp",
            "--experiments=disable_logging_submission_environment",
        ]
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def staged(self, job):
        """The files that were staged for a job, by name."""
        folder = job["environment"]["sdkPipelineOptions"]["options"]["staging_location"]
        return self.gcs.files(folder.removeprefix("gs://bucket/"))

    def work(self, job, folder, *forbidden, action="run"):
        """Be the job's worker, in a new process and an empty folder."""
        folder.mkdir()
        for name, data in self.staged(job).items():
            (folder / name).write_bytes(data)
        zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "installed")
        libraries = next(path for path in sys.path if path.endswith("site-packages"))
        checkout = Path(__file__).parents[3]
        words = [folder / "installed", libraries, "pipeline.pb", action, checkout, *forbidden]
        command = [sys.executable, "-I", "-S", "-c", WORKER, *words]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)

    def work_here(self, job):
        """Run the staged graph in this process, which is quicker, and end the job accordingly."""
        from apache_beam.options.pipeline_options import PipelineOptions
        from apache_beam.portability.api import beam_runner_api_pb2 as model
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner
        from apache_beam.transforms.environments import EmbeddedPythonEnvironment

        pipeline = model.Pipeline.FromString(self.staged(job)["pipeline.pb"])
        for environment in pipeline.components.environments.values():
            environment.CopyFrom(EmbeddedPythonEnvironment.default().to_runner_api(None))
        try:
            FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([]))
            job["currentState"] = "JOB_STATE_DONE"
        except Exception:
            job["currentState"] = "JOB_STATE_FAILED"


class _Routes(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        service, job = self.server, json.loads(body)
        for other in self._active():
            if other["name"] == job["name"]:
                return self._answer(other)
        job |= {"id": f"job-{len(service.jobs) + 1}", "currentState": "JOB_STATE_RUNNING"}
        service.jobs.append(job)
        service.request_sizes.append(len(body))
        self._answer(job, service.on_create(job))

    def do_GET(self):
        match urlparse(self.path).path.split("/")[6:]:
            case ["jobs"]:
                self._answer({"jobs": self._active()})
            case ["jobs", _, "messages"]:
                self._answer({"jobMessages": [{"messageText": e} for e in self.server.errors]})
            case ["jobs", id]:
                job = next((job for job in self.server.jobs if job["id"] == id), None)
                self._answer(job, self.server.on_poll(job) if job else 404)

    def _active(self):
        states = [f"JOB_STATE_{state}" for state in ("QUEUED", "PENDING", "RUNNING", "DRAINING")]
        return [job for job in self.server.jobs if job["currentState"] in states]

    def _answer(self, content, status=None):
        error = {"error": {"code": status, "message": "the stand-in refuses"}}
        body = json.dumps(error if status else content).encode()
        self.send_response(status or 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def dataflow(gcs, monkeypatch):
    from tokenloom.pipeline.runners.dataflow import client, submit

    def loopback_only(host, *rest, look_up=socket.getaddrinfo, **keywords):
        assert host in ("localhost", "127.0.0.1"), f"{host} is not on this machine"
        return look_up("127.0.0.1", *rest, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setenv("no_proxy", "localhost", prepend=",")
    monkeypatch.setattr(submit, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(client, "RETRY_SECONDS", 2)
    service = Dataflow(gcs)
    yield service
    service.shutdown()
    service.server_close()
