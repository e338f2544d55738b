"""compose.yaml as Compose reads it. Each service is a local process, in its image's environment."""

import contextlib
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from tokenloom.cli.arguments import settings_from
from tokenloom.cli.commands import parser_for
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.recipe.load import load_recipe
from tokenloom.trainer.settings import TrainSettings

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # the first downloads the libraries

ROOT = Path(__file__).resolve().parents[2]
TINY = "--model tiny --layers 1 --heads 1 --width 16 --batch-size 4 --log-every 1"
BYTES = "--tokenizer bytes --seq-len 32 --val-fraction 0.2"

# Holds a network that has only loopback. The request is SIOCSIFFLAGS, and 1 is IFF_UP.
NETWORK = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("up", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="session")
def config():
    """The output of `docker compose config`, which needs no engine, under these variables."""
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]):
            answer = subprocess.run([*command, "version"], capture_output=True)
            if answer.returncode == 0:
                break
    else:
        pytest.skip("needs `docker compose` or docker-compose; .ci/run gets it with micromamba")

    def read(profile="*", **variables):
        outer = {k: v for k, v in os.environ.items() if not k.startswith(("TOKENLOOM", "COMPOSE"))}
        own = {f"TOKENLOOM_{name}": str(value) for name, value in variables.items()}
        words = [*command, *(["--profile", profile] if profile else []), "config", "--format=json"]
        result = subprocess.run(
            words, cwd=ROOT / "docker", env=outer | own, capture_output=True, text=True
        )
        assert (result.returncode, result.stderr) == (0, "")
        return json.loads(result.stdout.replace("$$", "$"))["services"]

    return read


class Project:
    """Mounts become local paths, and every address a free port of 127.0.0.1."""

    def __init__(self, services, image, folder):
        self.services, self._image, self._folder = services, image, folder
        self.data, self.processes, self.prefix, self._ports = folder / "data", {}, [], {}
        self.data.mkdir(exist_ok=True)

    def port(self, name):
        if name not in self._ports:
            with socket.create_server(("127.0.0.1", 0)) as free:
                self._ports[name] = str(free.getsockname()[1])
        return self._ports[name]

    def start(self, name):
        service = self.services[name]
        entrypoint = service.get("entrypoint") or self._image_of(name).entrypoint
        with open(self._folder / f"{name}.log", "w") as log:
            self.processes[name] = self._open(name, [*entrypoint, *service["command"]], log)

    def wait(self, name, status=0):
        assert self.processes[name].wait(240) == status, self.log(name)
        assert "Traceback" not in self.log(name), self.log(name)

    def run(self, name):
        for needed in self.services[name].get("depends_on", ()):
            self.run(needed)
        self.start(name)
        self.wait(name)

    def stop(self, name, status):
        self.processes[name].terminate()
        self.wait(name, status)

    def is_healthy(self, name):
        kind, *words = self.services[name]["healthcheck"]["test"]
        words = ["sh", "-c", *words] if kind == "CMD-SHELL" else words
        return self._open(name, words, subprocess.DEVNULL).wait(60) == 0

    def until(self, name, holds):
        deadline = time.monotonic() + 240
        while not holds():
            assert self.processes[name].poll() is None, self.log(name)
            assert time.monotonic() < deadline, self.log(name)
            time.sleep(0.5)

    def get(self, name, route, body=None, **headers):
        url = f"http://127.0.0.1:{self.port(name)}{route}"
        with urllib.request.urlopen(
            urllib.request.Request(url, body, headers), timeout=30
        ) as answer:
            return answer.read().decode()

    def listeners(self, name):
        found = psutil.Process(self.processes[name].pid).net_connections()
        return {f"{c.laddr.ip}:{c.laddr.port}" for c in found if c.status == psutil.CONN_LISTEN}

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def _image_of(self, name):
        return self._image(self.services[name]["build"]["target"])

    def _open(self, name, words, log):
        service, image = self.services[name], self._image_of(name)
        places = {"/opt/tokenloom": image.path("/opt/tokenloom"), "0.0.0.0": "127.0.0.1"}
        for mount in service["volumes"]:
            places[mount["target"]] = mount["source"] if mount["type"] == "bind" else self.data
        places |= {str(port["target"]): self.port(name) for port in service.get("ports", ())}
        places |= {f"{host}:2222": f"127.0.0.1:{self.port(host)}" for host in self.services}
        pattern = re.compile(rf"(?<![\w/])(?:{'|'.join(map(re.escape, places))})(?!\w)")

        def local(text):
            if text.startswith("http://"):  # its route is no path of the container
                return re.sub(r"(?<=:)\d+", lambda port: places[port[0]], text)
            return pattern.sub(lambda match: str(places[match[0]]), text)

        variables = {key: local(value) for key, value in service["environment"].items()}
        return subprocess.Popen(
            [*self.prefix, *map(local, words)],
            cwd=local(image.workdir),
            env=image.environment | variables,
            stdout=log,
            stderr=log,
        )


@pytest.fixture
def project(config, image, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    made = []

    def make(**variables):
        made.append(Project(config(**variables), image, tmp_path))
        return made[-1]

    yield make
    for process in (process for each in made for process in each.processes.values()):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
        process.kill()
        process.wait()


@pytest.fixture
def text(tmp_path, write_jsonl):
    (folder := tmp_path / "my text").mkdir()
    write_jsonl(folder / "a.jsonl", [f"The {n} cats sat on {n * n} mats." for n in range(400)])
    return folder


@pytest.fixture
def closed_network():
    """Words that put a command where all interfaces are loopback: TensorFlow listens on all."""
    words = ["unshare", "--user", "--map-root-user", "--net", sys.executable, "-c", NETWORK]
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter")
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs the right to make a network namespace")
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


def steps(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["step"] for line in lines]


def test_profiles_add_to_prepare_train_and_tensorboard(config):
    always = {"prepare", "train", "tensorboard"}
    added = {name: set(config(name)) - always for name in ("gpu", "workers", "stream")}
    assert set(config(None)) == always
    assert added == {
        "gpu": {"train-gpu"},
        "workers": {"worker-0", "worker-1"},
        "stream": {"stream", "retrain"},
    }


def test_every_service_is_fit_to_be_left_running(config, stages):
    for name, service in config().items():
        assert service["build"]["target"] in stages
        assert service["init"] and service["stop_grace_period"] == "5m0s"
        assert {"max-size", "max-file"} <= set(service["logging"]["options"])
        assert "healthcheck" in service or name == "prepare"
        assert not any("overwrite" in word for word in service["command"])
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        for mount in service["volumes"]:  # the image's user owns /data, and nothing of the host's
            assert mount["target"] == "/data" or mount["read_only"]
            assert mount["type"] == "volume" or os.path.exists(mount["source"])


def test_the_defaults_are_those_of_the_example_recipes(config):
    def given(name, kind):
        command, *words = services[name]["command"]
        return settings_from(parser_for(command).parse(words), kind)

    services, demo = config(), load_recipe(ROOT / "examples/quickstart.yaml")
    assert given("prepare", PrepareSettings) == demo.prepare
    for name in ("train", "train-gpu", "worker-0", "worker-1"):
        assert given(name, TrainSettings) == demo.train
    assert given("stream", PrepareSettings) == load_recipe(ROOT / "examples/retrain.yaml").prepare


def test_the_pipeline_image_prepares_the_demo_and_says_that_it_cannot_train(project, image):
    up, pipeline = project(), image("pipeline")
    up.run("prepare")
    assert Dataset.open(str(up.data / "dataset")).summary()["documents_kept"] > 1000
    for absent in ("tensorflow", "keras"):
        assert "ModuleNotFound" in pipeline.run("python", "-c", f"import {absent}", ok=False).stderr
    refusal = pipeline.run(
        "tokenloom", "train", up.data / "dataset", "--out", up.data / "run", ok=False
    )
    assert "use the trainer image" in refusal.stderr and "Traceback" not in refusal.stderr


def test_the_pipeline_image_has_all_that_the_launcher_needs(image, gcs):
    service = runpy.run_path(str(ROOT / "tests/pipeline/runners/conftest.py"))["Dataflow"](gcs)
    source = gcs.put("raw/a.txt", b"Some text.")
    words = [f"--input={source}", "--out=gs://bucket/data", "--settings=--tokenizer bytes"]
    words += ["--runner=DataflowRunner", "--template_location=gs://bucket/launch/job_object"]
    with service:
        image("pipeline").run("python", ROOT / "docker/flex/launcher.py", *words, *service.options)
        service.shutdown()
    assert "job_object" in gcs.files("launch")


def test_a_mounted_folder_is_trained_on_and_shown_and_a_stop_saves(project, text):
    up = project(TEXT=text, PREPARE=BYTES, TRAIN=f"{TINY} --steps 1000000")
    up.start("tensorboard")
    up.until("tensorboard", lambda: up.is_healthy("tensorboard"))
    assert up.listeners("tensorboard") == {f"127.0.0.1:{up.port('tensorboard')}"}
    up.run("prepare")
    assert Dataset.open(str(up.data / "dataset")).summary()["documents_kept"] == 400

    assert not up.is_healthy("train")
    up.start("train")
    up.until("train", lambda: up.is_healthy("train"))
    up.until("train", lambda: (up.data / "runs/cpu/metrics.jsonl").stat().st_size)
    up.stop("train", status=143)
    last = steps(run := up.data / "runs/cpu")[-1]
    assert list(run.glob(f"**/step-{last:08}"))
    up.until("tensorboard", lambda: "cpu" in up.get("tensorboard", "/data/runs"))
    os.utime(run / "metrics.jsonl", (0, time.time() - 3600))
    assert not up.is_healthy("train")


def test_the_gpu_service_asks_for_cuda_and_its_command_runs(project, text):
    up = project(TEXT=text, PREPARE=BYTES, TRAIN=f"{TINY} --steps 2")
    service = up.services["train-gpu"]
    assert service["build"]["args"] == {"GPU": "true"}
    assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    up.run("train-gpu")
    assert steps(up.data / "runs/gpu") == [1, 2] and up.is_healthy("train-gpu")


def test_two_workers_train_one_run(project, text, closed_network):
    up, workers = project(TEXT=text, PREPARE=BYTES, TRAIN=f"{TINY} --steps 2"), (0, 1)
    up.run("prepare")
    up.prefix = closed_network
    for index in workers:
        up.start(f"worker-{index}")
    for index in workers:
        up.wait(f"worker-{index}")
        assert f"Worker {index} of 2" in up.log(f"worker-{index}")
        assert up.is_healthy(f"worker-{index}")
    assert steps(up.data / "runs/workers") == [1, 2]


def test_streamed_text_is_trained_on_by_the_schedule(project, text, tmp_path):
    (inbox := tmp_path / "inbox").mkdir()
    (recipe := tmp_path / "recipe.yaml").write_text(
        "prepare: {inputs: [absent]}\n"
        "train: {layers: 1, heads: 1, width: 16, steps: 20}\n"
        "retrain: {min_tokens: 100}\n"
    )
    options = f"{BYTES} --flush-every 0"
    assert "--listen" not in project().services["stream"]["command"]
    up = project(INBOX=inbox, STREAM=options, RECIPE=recipe, SCHEDULE="*/2 * * * * *", TOKEN="t")
    assert not up.is_healthy("stream")
    up.start("stream")
    up.until("stream", lambda: up.is_healthy("stream"))
    assert up.listeners("stream") == {f"127.0.0.1:{up.port('stream')}"}
    shutil.copy(text / "a.jsonl", inbox)
    up.until("stream", lambda: "documents_kept_total 400" in up.get("stream", "/metrics"))
    assert '"accepted": 1' in up.get("stream", "/documents", b"Posted.", Authorization="Bearer t")
    up.until("stream", lambda: "documents_kept_total 401" in up.get("stream", "/metrics"))

    up.start("retrain")
    up.until("retrain", lambda: re.search("Promoted|Refused|cycle failed", up.log("retrain")))
    up.stop("retrain", status=143)
    up.stop("stream", status=0)
    assert (up.data / "retrained/current/model.safetensors").exists(), up.log("retrain")
    assert up.is_healthy("retrain")
    recipe.write_text("train: {stepz: 1}\n")
    assert not up.is_healthy("retrain")
