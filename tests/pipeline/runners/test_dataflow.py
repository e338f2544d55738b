"""Beam's real DataflowRunner, with stand-ins on loopback for the service and for gs://."""

import json
import platform
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from importlib import import_module
from importlib.metadata import version

import orjson
import pytest

import tokenloom
from tokenloom.base.errors import Busy, TokenloomError
from tokenloom.pipeline.dataset import Dataset, commits, dedup_index
from tokenloom.pipeline.formats.source import Part, Source
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.runners.dataflow import state
from tokenloom.pipeline.runners.dataflow.wheel import write_wheel
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import WORK

pytestmark = pytest.mark.slow

IN, OUT = "gs://bucket/in", "gs://bucket/My_Data"
QUICK = {"tokenizer": "bytes", "seq_len": 64, "val_fraction": 0}


def put(name, *texts):
    open_storage(IN).write(name, b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts))


def recorded():
    return state.Submission.read(open_storage(OUT))


@pytest.fixture
def launch(dataflow):
    put("a.jsonl", "one", "two")

    def run(*words, inputs=IN, out=OUT, **options):
        options = {**QUICK, "runner": "dataflow", **options}
        return tokenloom.prepare(inputs, out, beam_options=[*dataflow.options, *words], **options)

    return run


@pytest.fixture
def leave_running(launch, dataflow):
    """A launcher that sends its job, and then loses sight of it."""

    def run(**options):
        dataflow.on_poll = lambda job: 403
        with pytest.raises(Busy, match="the same command rejoins it"):
            launch(**options)
        job, polls = dataflow.jobs[-1], []

        def work_at_third_poll(polled):
            polls.append(polled)
            if len(polls) >= 3 and polled["currentState"] == "JOB_STATE_RUNNING":
                dataflow.work_here(polled)

        dataflow.on_poll = work_at_third_poll
        return job

    return run


def test_local_paths_are_refused_before_any_request(launch, gcs, tmp_path):
    gcs.requests.clear()
    with pytest.raises(TokenloomError, match="Give --out as gs://"):
        launch(out=tmp_path / "out")
    with pytest.raises(TokenloomError, match=r"cannot read notes\.txt, which is on this machine"):
        launch(inputs=[IN, "notes.txt"])
    assert not gcs.requests and not (tmp_path / "out").exists()


def test_a_worker_needs_only_what_was_staged(
    launch, dataflow, gcs, tmp_path, prose, files_of, monkeypatch
):
    (user := tmp_path / "user").mkdir()
    (user / "marks").mkdir()
    (user / "marks" / "ends.py").write_text("END = '!'\n")
    (user / "words.tsv").write_text("one\tuno\n")
    (user / "held_out.txt").write_text(prose(3)[0])
    (user / "mine.py").write_text(
        "from marks.ends import END\n"
        "def shout(text, rng): return text + END\n"
        "def keep(text): return text != 'two'\n"
        "def texts(): yield 'from a generator'\n"
    )
    (user / "marks" / "__init__.py").write_text("")
    (user / "marks" / "rules.py").write_text("from .ends import END\ndef keep(text): return END\n")
    (user / "limits.py").write_text("def fits(text): return len(text) < 1000\n")
    (user / "script.py").write_text("import limits\nkeep = lambda text: limits.fits(text)\n")
    monkeypatch.syspath_prepend(user)
    put("b.jsonl", *prose(100), *(f"{text} x" for text in prose(10)))
    inputs = [IN, f"{user}/mine.py:texts"]
    options = {
        "augment": [f"{user}/mine.py:shout", f"substitute:table={user}/words.tsv,rate=1"],
        "filter": [f"{user}/mine.py:keep", "marks.rules:keep", import_module("script").keep],
        "exclude": user / "held_out.txt",
        "tokenizer": "train:300",
        "dedup": "near",
    }
    tokenloom.prepare(inputs, tmp_path / "local", **QUICK | options)
    workers = []

    def work(job):
        shutil.rmtree(user)
        workers.append(dataflow.work(job, tmp_path / "worker", user))
        job["currentState"] = "JOB_STATE_DONE"

    dataflow.on_poll = work
    try:
        launch(inputs=inputs, **options)
    finally:
        assert workers[0].returncode == 0, workers[0].stderr
    assert {"Read", "Match", "Write", "Commit"} <= set(workers[0].stdout.split())
    assert gcs.files("My_Data") == files_of(tmp_path / "local")


def test_the_wheel_pins_what_workers_need_and_no_tensorflow(tmp_path):
    with zipfile.ZipFile(write_wheel(str(tmp_path))) as wheel:
        fields = wheel.read(next(n for n in wheel.namelist() if n.endswith("METADATA"))).decode()
        assert "tokenloom/pipeline/stages/write.py" in wheel.namelist()
    for name in ("apache-beam", "tokenizers", "gigatoken", "gcsfs"):
        assert f"Requires-Dist: {name}==" in fields
    assert not any(name in fields for name in ("tensorflow", "keras", "torch", "pytest"))


def test_a_job_is_linked_and_its_mistake_comes_back(launch, dataflow, capsys):
    dataflow.on_poll = dataflow.work_here
    open_storage(IN).write("a.jsonl", b'{"body": "x"}\n')
    with pytest.raises(TokenloomError, match="--text-field body"):
        launch("--sdk_container_image=example/tokenloom:1", "--num_wrokers=2")
    log, (job,) = capsys.readouterr().err, dataflow.jobs
    assert "/dataflow/jobs/us-central1/job-1?project=my-project" in log
    assert "Did you mean --num_workers?" in log
    python, beam = platform.python_version().rpartition(".")[0], version("apache-beam")
    assert f"example/tokenloom:1 must have Python {python}, apache-beam {beam} and" in log
    assert job["name"].startswith("tokenloom-my-data-")
    assert list(dataflow.staged(job)) == ["pipeline.pb"]  # the image has the package
    assert recorded() is None


def test_a_failure_of_the_service_is_quoted(launch, dataflow):
    dataflow.errors = ["Workflow failed.", "Traceback:\n  somewhere\nQuota CPUS exceeded."]
    dataflow.errors += ["The work item was attempted on:\n  worker-1"]
    dataflow.on_poll = lambda job: job.update(currentState="JOB_STATE_FAILED")
    with pytest.raises(TokenloomError, match=r"the job failed: Quota CPUS exceeded \(https"):
        launch()
    dataflow.on_create = lambda job: 403
    with pytest.raises(TokenloomError, match=r"not started.*the stand-in refuses"):
        launch()
    assert recorded() is None


@pytest.mark.parametrize("id_is_lost", [False, True])
def test_the_same_command_rejoins_and_then_adds_what_is_new(
    launch, leave_running, dataflow, texts_of, id_is_lost
):
    first, running = leave_running(), []
    assert recorded().id == first["id"]
    if id_is_lost:  # as after a kill between sending the job and recording its id
        state.Submission(**vars(recorded()) | {"id": None}).write(open_storage(OUT))
    put("b.jsonl", "two", "three")
    dataflow.on_create = lambda job: running.append(first["currentState"])
    dataset = Dataset.open(launch().path)
    assert running == ["JOB_STATE_DONE"]
    assert [commit.documents_read for commit in dataset.commits] == [2, 2]
    assert texts_of(dataset) == ["one", "three", "two"]
    assert recorded() is None


def test_a_rejoined_overwrite_is_not_done_again(launch, leave_running, dataflow):
    leave_running(overwrite=True)
    assert launch(overwrite=True).documents_added == 2
    assert len(dataflow.jobs) == 1


@pytest.mark.parametrize("first_overwrites", [False, True])
def test_an_overwrite_with_other_inputs_is_done_after_rejoining(
    launch, leave_running, texts_of, first_overwrites
):
    leave_running(overwrite=first_overwrites)
    put("b.jsonl", "three")
    launch(inputs=f"{IN}/b.jsonl", overwrite=True)
    assert texts_of(Dataset.open(OUT)) == ["three"]


def test_s3_needs_an_image_with_credentials(launch, dataflow):
    with pytest.raises(TokenloomError, match="no AWS credentials"):
        launch(inputs="s3://corpus/web")
    assert not dataflow.jobs


def test_other_runners_keep_off_until_the_job_has_committed(leave_running, dataflow, gcs):
    job = leave_running()
    before = gcs.files("My_Data")
    with pytest.raises(Busy, match="Use --runner dataflow to rejoin it"):
        tokenloom.prepare(IN, OUT, **QUICK)
    assert gcs.files("My_Data") == before
    dataflow.work_here(job)
    assert tokenloom.prepare(IN, OUT, **QUICK).documents_added == 2


def test_a_job_that_the_service_has_forgotten_is_sent_again(launch, leave_running, dataflow):
    leave_running()
    dataflow.jobs[0] |= {"id": "gone", "currentState": "JOB_STATE_CANCELLED"}
    assert Dataset.open(launch().path).version == 1
    assert len(dataflow.jobs) == 2


@pytest.mark.parametrize("misses", [1, 15])
def test_a_job_that_answers_404_for_a_while_is_waited_for(launch, dataflow, misses):
    answers = [404] * misses
    dataflow.on_poll = lambda job: answers.pop() if answers else dataflow.work_here(job)
    assert launch().documents_added == 2
    assert len(dataflow.jobs) == 1


def test_a_404_does_not_end_the_job_of_an_earlier_command(launch, leave_running, dataflow):
    leave_running()
    answers, work = [404] * 15, dataflow.on_poll
    dataflow.on_poll = lambda job: answers.pop() if answers else work(job)
    assert launch().documents_added == 2
    assert len(dataflow.jobs) == 1


def test_a_new_job_that_is_found_nowhere_keeps_its_files(launch, dataflow, gcs):
    dataflow.on_poll = lambda job: job.update(name="not listed yet") or 404
    with pytest.raises(Busy, match="does not find its job"):
        launch()
    dataflow.work_here(dataflow.jobs[0])
    assert Dataset.open(OUT).version == 1


def test_a_template_launcher_does_not_wait(launch, dataflow, gcs, capsys):
    flex = ["--runner=DataflowRunner", "--template_location=gs://bucket/flex/job_object"]
    assert launch(*flex, "--job_name=monday", runner="local") is None
    assert "gs://bucket/flex/job_object" in capsys.readouterr().err
    assert not dataflow.jobs
    job = json.loads(gcs.files("flex")["job_object"])
    dataflow.jobs.append(job := job | {"id": "flex", "currentState": "JOB_STATE_RUNNING"})
    with pytest.raises(Busy, match="monday is writing"):
        launch(*flex, "--job_name=tuesday")
    dataflow.work_here(job)
    assert Dataset.open(OUT).commits[0].documents_kept == 2


def test_each_template_launch_tidies_up_after_the_last(launch, dataflow, gcs, monkeypatch):
    monkeypatch.setattr(commits, "SNAPSHOT_SIZES", (2,))
    monkeypatch.setattr(dedup_index, "FAN_IN", 2)
    monkeypatch.setattr(dedup_index, "_GROWTH", 1)
    for day in range(3):
        put(f"{day}.jsonl", f"day {day}")
        assert launch("--template_location=gs://bucket/flex/job", f"--job_name=day-{day}") is None
        job = json.loads(gcs.files("flex")["job"])
        dataflow.jobs.append(job := job | {"id": str(day), "currentState": "JOB_STATE_RUNNING"})
        dataflow.work_here(job)
    storage = open_storage(OUT)
    assert commits.list_snapshots(storage) == [(1, 2)] and dedup_index.listed(storage)
    assert not any(name.startswith(("1-", "2-")) for name in gcs.files(f"My_Data/{WORK}"))
    Dataset.open(OUT).verify()


def test_the_request_is_small_with_100000_files(dataflow):
    names = (f"{IN}/{number // 1000}/part-{number:06}.jsonl.gz" for number in range(100_000))
    parts = [Part(Source(name, name, 10_000, 1)) for name in names]
    settings = PrepareSettings(**QUICK, runner="dataflow", beam_options=dataflow.options)
    dataflow.on_poll = lambda job: 403
    with pytest.raises(Busy):
        Writer(open_storage(OUT), settings).add(lambda known: parts)
    assert dataflow.request_sizes[0] + len(dataflow.staged(dataflow.jobs[0])["pipeline.pb"]) < 2e5


def test_from_the_command_line_dry_then_interrupted_then_rejoined(cli, dataflow, gcs, tmp_path):
    put("a.jsonl", "one", "two")
    words = ["prepare", IN, "--out", OUT, "--tokenizer", "bytes", "--runner", "dataflow"]
    file = "--dataflow_job_file=job.json"
    assert (
        "did not send"
        in cli(*words, "--dry-run", "--", *dataflow.options, file, cwd=tmp_path).stdout
    )
    assert json.loads((tmp_path / "job.json").read_text())["type"] == "JOB_TYPE_BATCH"
    assert not dataflow.jobs and recorded() is None

    polled = threading.Event()
    dataflow.on_poll = lambda job: polled.set()
    command = [sys.executable, "-m", "tokenloom", *words, "--", *dataflow.options]
    with subprocess.Popen(command) as launcher:
        assert polled.wait(120)
        launcher.send_signal(signal.SIGINT)
    dataflow.work_here(dataflow.jobs[0])
    assert "2 kept" in cli(*words, "--", *dataflow.options).stdout
    assert len(dataflow.jobs) == 1
