"""The streaming graph: run on a TestStream, and translated by the real DataflowRunner."""

import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import apache_beam as beam
import pytest
from apache_beam.io.gcp.pubsub import PubsubMessage
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2 as model
from apache_beam.runners.direct.direct_runner import BundleBasedDirectRunner
from apache_beam.testing import test_stream
from google.api_core.exceptions import PermissionDenied

import tokenloom
from tokenloom.base.errors import Busy, Detached, TokenloomError
from tokenloom.pipeline import graph, streaming
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.runners.dataflow.state import Submission, settings_digest
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import WORK
from tokenloom.pipeline.streaming.beam import END_OF_TIME, commit_files, commit_messages, submit
from tokenloom.pipeline.streaming.flush import StreamPolicy
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.messages import (
    Message,
    flush_batches,
    waiting_batches,
    write_batch,
)

# Without dedup by content, only the ids stand between a redelivery and a repeat.
QUICK = {"tokenizer": "bytes", "seq_len": 64, "val_fraction": 0, "dedup": "off"}
SUBSCRIPTION, OUT = "projects/my-project/subscriptions/texts", "gs://bucket/data"
HOUR = 3600


def message(number, data=None):
    return PubsubMessage(data or f"text {number}".encode(), {}, message_id=f"id-{number}")


def texts(*numbers):
    return sorted(f"text {number}" for number in numbers)


def started():
    """Its clock begins at 0, and timers are set by the real one."""
    return (
        test_stream.TestStream().advance_processing_time(int(time.time())).advance_watermark_to(0)
    )


def flushed(stream):
    """The lanes' windows close, and then the committer's."""
    return stream.advance_processing_time(HOUR).advance_processing_time(1)


@pytest.fixture
def storage(tmp_path):
    return open_storage(str(tmp_path / "out"))


@pytest.fixture
def counters(monkeypatch):
    """What the job counts. This runner's own metrics keep only the first bundle of each step."""
    totals = Counter()

    def counter(namespace, name):
        return SimpleNamespace(inc=lambda count: totals.update({name: count}))

    monkeypatch.setattr(beam.metrics.Metrics, "counter", counter)
    return totals


@pytest.fixture
def run(storage):
    def run(stream, watched=None, **options):
        settings = StreamSettings(**QUICK | {"flush_every": 600} | options)
        writer = Writer(storage, settings, graph.run_inline, StreamPolicy())
        writer.check()
        with beam.Pipeline(BundleBasedDirectRunner(), PipelineOptions([], streaming=True)) as root:
            # A drain, in two steps: this runner's timers do not hold the watermark back.
            stream.advance_watermark_to(END_OF_TIME)
            events = root | stream.advance_watermark_to_infinity()
            if watched:
                commit_files(events, watched, writer, settings)
            else:
                commit_messages(events, writer, settings)
        return writer.head

    return run


def test_windows_close_by_time(run, texts_of):
    stream = started().add_elements([message(1)]).advance_processing_time(60)
    stream = flushed(stream.add_elements([message(2)])).add_elements([message(3)])
    dataset = run(stream)
    assert [commit.documents_kept for commit in dataset.commits] == [2, 1]
    assert texts_of(dataset) == texts(1, 2, 3)


def test_a_drain_commits_what_the_windows_hold(run, texts_of):
    dataset = run(started().add_elements([message(1)]).add_elements([message(2)]))
    assert (dataset.version, texts_of(dataset)) == (1, texts(1, 2))


def test_windows_close_by_size_while_no_time_passes(run):
    stream = started()
    for number in range(3):
        stream.add_elements([message(number, b"%d " % number * 1000)])
    assert [commit.documents_kept for commit in run(stream, flush_bytes=2000).commits] == [1, 1, 1]


def test_late_messages_land(run, texts_of):
    year, stamped = 365 * 24 * HOUR, beam.window.TimestampedValue
    stream = flushed(started().add_elements([stamped(message(1), 5)]).advance_watermark_to(year))
    assert texts_of(run(stream.add_elements([stamped(message(2), 5)]))) == texts(1, 2)


def test_a_redelivered_message_lands_once_even_in_the_next_job(run, texts_of, storage):
    stream = flushed(started().add_elements([message(1), message(2), message(1)]))
    run(stream.add_elements([message(2), message(3), message(4, b"text 3")]))
    dataset = run(started().add_elements([message(1), message(5)]))
    assert texts_of(dataset) == texts(1, 2, 3, 3, 5)
    assert not waiting_batches(storage)


def test_messages_without_ids_are_told_apart_by_their_time(run, texts_of):
    events = [beam.window.TimestampedValue(PubsubMessage(b"same", {}), at) for at in (1, 1, 2)]
    assert texts_of(run(started().add_elements(events))) == ["same", "same"]


def test_messages_with_one_id_are_told_apart_by_their_data_and_time(run, texts_of):
    events = [
        PubsubMessage(data, {}, message_id="1", publish_time=datetime(2030, 1, day, tzinfo=UTC))
        for data, day in [(b"a", 1), (b"a", 1), (b"b", 1), (b"a", 2)]
    ]
    assert texts_of(run(started().add_elements(events))) == ["a", "a", "b"]


def test_retried_bundles_that_regroup_lose_and_double_nothing(run, texts_of, monkeypatch):
    """Each step fails once after its write. The failed windows had grouped their messages anew."""
    failed = []

    def write_then_fail(storage, messages):
        if "write" not in failed:
            failed.append("write")
            write_batch(storage, [*messages[:1], Message("id-39", b"text 39")])
            raise OSError("the worker is gone")
        return write_batch(storage, messages)

    def commit_then_fail(job, tasks, commit=graph.commit):
        commit(job, tasks)
        if "commit" not in failed:
            failed.append("commit")
            raise RuntimeError("the worker is gone")

    monkeypatch.setattr(streaming.beam, "write_batch", write_then_fail)
    monkeypatch.setattr(graph, "commit", commit_then_fail)
    stream = flushed(started().add_elements(list(map(message, range(20)))))
    dataset = run(stream.add_elements(list(map(message, range(20, 40)))))
    assert failed == ["write", "commit"]
    assert texts_of(dataset) == texts(*range(40))


def test_the_spread_stages_write_the_local_service_s_bytes(
    run, counters, prose, storage, tmp_path, files_of, monkeypatch
):
    options = {"augment": ["typo"], "dedup": "near", "val_fraction": 0.1, "seq_len": 512}
    documents = prose(1000, words=250)
    flushes = [list(enumerate(documents)), [(1000, documents[0]), (1001, "text 1001")]]
    settings = StreamSettings(**QUICK | options)
    local = Writer(
        open_storage(str(tmp_path / "local")), settings, graph.run_inline, StreamPolicy()
    )
    for flush in flushes:
        messages = [Message(f"id-{number}", text.encode()) for number, text in flush]
        flush_batches(local, [write_batch(local.storage, messages)])

    monkeypatch.setattr(graph, "run_inline", None)  # no step runs a job by itself
    write_batch(storage, [Message(f"id-{n}", text.encode()) for n, text in flushes[0]])
    stream = flushed(started().add_elements([message(0, documents[0].encode())]))
    stream = flushed(stream.add_elements([message(n, text.encode()) for n, text in flushes[1]]))
    dataset = run(stream, **options)
    assert len(dataset.shards("train")) > 2
    parts = "train", "val", "index", "rejects", "commits", "delivered", "incoming"
    assert files_of(storage.root, *parts) == files_of(local.storage.root, *parts)
    assert [name.split("-")[1] for name in storage.names(WORK)] == ["work/tokenizer"]
    summary = dataset.summary()
    assert counters == {
        "documents_read": 1002,
        "documents_kept": 1001,
        "dropped_duplicate": 1,
        "tokens": sum(split["tokens"] for split in summary["splits"].values()),
        **{f"copies_{outcome}": count for outcome, count in summary["copies"].items()},
    }


def test_a_round_that_another_writer_outruns_is_made_again(
    run, counters, storage, texts_of, monkeypatch
):
    rivals = [Writer(storage, StreamSettings(**QUICK), graph.run_inline, StreamPolicy())]

    def outrun_then_end(writer, call, end=streaming.rounds.end):
        while rivals:
            flush_batches(rivals.pop(), [write_batch(storage, [Message("id-2", b"text 2")])])
        end(writer, call)

    monkeypatch.setattr(streaming.rounds, "end", outrun_then_end)
    dataset = run(flushed(started().add_elements([message(1), message(2)])))
    assert (dataset.version, texts_of(dataset)) == (2, texts(1, 2))
    assert len(storage.names("train")) == 2 and counters["documents_kept"] == 1


def test_a_drain_during_a_round_doubles_nothing(run, counters, storage, texts_of):
    """The drain closes the lane's window, whose batch begins a round by its size."""
    dataset = run(started().add_elements([message(1)]), flush_bytes=200)
    assert texts_of(dataset) == texts(1) and counters["documents_kept"] == 1
    assert not waiting_batches(storage) and len(storage.names(WORK)) == 1


def test_a_bad_object_holds_up_no_other(run, gcs, texts_of, rejects_of):
    gcs.put("in/a.jsonl", b'{"text": "text 1"}\n')
    gcs.put("in/b.jsonl.gz", b"\x1f\x8b\x08 this is no archive")
    dataset = run(flushed(started().add_elements([0])), "gs://bucket/in")
    assert texts_of(dataset) == texts(1)
    assert [reject["reason"] for reject in rejects_of(dataset)] == ["unreadable"]


def test_validation_files_go_in_once(run, texts_of, tmp_path, write_jsonl):
    val = str(write_jsonl(tmp_path / "val.jsonl", ["held out"]))
    for number in (1, 2):
        dataset = run(started().add_elements([message(number)]), val=val)
    assert (texts_of(dataset, "train"), texts_of(dataset, "val")) == (texts(1, 2), ["held out"])


def test_a_bad_message_is_rejected_and_the_rest_land(run, texts_of, rejects_of):
    dataset = run(started().add_elements([message(1), message(2, b"\xff\xfe"), message(3)]))
    assert texts_of(dataset) == texts(1, 3)
    assert [reject["reason"] for reject in rejects_of(dataset)] == ["malformed"]


def test_text_that_is_too_little_for_a_vocabulary_outlasts_a_drain(run, prose, texts_of):
    assert run(started().add_elements([message(0)]), tokenizer="train:260") is None
    more = [message(n + 1, text.encode()) for n, text in enumerate(prose(20, words=3000))]
    assert "text 0" in texts_of(run(started().add_elements(more), tokenizer="train:260"))


def test_watched_objects_land_once_as_they_come_and_grow(run, gcs, texts_of, monkeypatch):
    inbox, listed = open_storage("gs://bucket/in"), streaming.beam.list_inputs
    arrivals = [{}, {"a.jsonl": [1], "b.jsonl": [2]}, {}, {"a.jsonl": [1, 3], "c.bin": [4]}]

    def list_after_arrival(*arguments, **keywords):
        for name, numbers in (arrivals.pop(0) if arrivals else {}).items():
            inbox.write(name, b"".join(b'{"text": "text %d"}\n' % number for number in numbers))
        return listed(*arguments, **keywords)

    monkeypatch.setattr(streaming.beam, "list_inputs", list_after_arrival)
    stream = started()
    for tick in range(5):
        flushed(stream.add_elements([tick]))
    dataset = run(stream, "gs://bucket/in/*.jsonl", flush_bytes=10)
    assert [commit.documents_kept for commit in dataset.commits] == [1, 1, 1]
    assert texts_of(dataset) == texts(1, 2, 3)


def test_a_moved_object_and_a_temporary_one_add_nothing(run, gcs, texts_of):
    inbox, line = open_storage("gs://bucket/in"), b'{"text": "text 1"}\n'
    inbox.write("_temporary/0/a.jsonl", line)
    inbox.write("a.jsonl", line)
    run(flushed(started().add_elements([0])), "gs://bucket/in", dedup="off")
    inbox.delete("a.jsonl")
    inbox.write("moved.jsonl", line)
    dataset = run(flushed(started().add_elements([0])), "gs://bucket/in", dedup="off")
    assert texts_of(dataset) == texts(1)


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("inbox", {}, "must be on gs:// or s3://"),
        (SUBSCRIPTION, {"overwrite": True}, "cannot --overwrite"),
        (SUBSCRIPTION, {"runner": "dask"}, "Dask cannot"),
        (SUBSCRIPTION, {"beam_options": ["--update"]}, "cannot be updated in place"),
        ("gs://absent/in", {}, "there is no bucket absent"),
    ],
)
def test_what_a_cluster_cannot_stream_is_refused(dataflow, source, options, cause):
    words = [*dataflow.options, *options.get("beam_options", ())]
    options = {"runner": "dataflow"} | options | {"beam_options": words}
    with pytest.raises(TokenloomError, match=cause):
        submit(source, OUT, StreamSettings(**QUICK | options))
    assert not dataflow.jobs


@pytest.mark.parametrize("source", [SUBSCRIPTION, "gs://bucket/in/*.jsonl"])
def test_dataflow_gets_one_streaming_job_until_it_is_drained(dataflow, source):
    options = QUICK | {"runner": "dataflow", "beam_options": dataflow.options}
    for outcome in ("Sent the Dataflow job", "already running"):
        with pytest.raises(Detached, match=f"(?s){outcome}.*jobs drain job-1"):
            submit(source, OUT, StreamSettings(**options))
    with pytest.raises(Busy, match="streams into"):
        tokenloom.prepare(lambda: iter(["text"]), OUT, **options)
    (job,) = dataflow.jobs
    assert job["type"] in (2, "JOB_TYPE_STREAMING")

    parts = model.Pipeline.FromString(dataflow.staged(job)["pipeline.pb"]).components
    steps = {step.unique_name: step for step in parts.transforms.values()}
    for name, timers in {"Decide": 2, "Collect for Write": 0, "Commit": 0}.items():
        (keyed,) = (parts.pcollections[name] for name in steps[name].inputs.values())
        assert keyed.is_bounded == model.IsBounded.UNBOUNDED
        assert parts.coders[keyed.coder_id].spec.urn == "beam:coder:kv:v1"
        payload = model.ParDoPayload.FromString(steps[name].spec.payload)
        assert payload.state_specs and len(payload.timer_family_specs) == timers
    for name in "Read", "Write":  # no key holds these to one worker
        assert not model.ParDoPayload.FromString(steps[name].spec.payload).state_specs
        assert f"Spread for {name}" in steps

    states = iter(["DRAINING", "DRAINING", "DRAINED"])  # `gcloud` returns before the job has ended
    dataflow.on_poll = lambda job: job.update(currentState=f"JOB_STATE_{next(states)}")
    with pytest.raises(Detached, match="job-2"):
        submit(source, OUT, StreamSettings(**options))


@pytest.fixture
def send(dataflow):
    def send(*words, source=SUBSCRIPTION, **options):
        options |= {"runner": "dataflow", "beam_options": [*dataflow.options, *words]}
        submit(source, OUT, StreamSettings(**QUICK | options))

    return send


@pytest.mark.slow
def test_other_options_than_the_running_job_s_are_refused(send, dataflow, gcs):
    words = ["--max_num_workers=2", "--disk_size_gb=50"]
    with pytest.raises(Detached, match="Sent"):
        send(*words)
    before = gcs.files("data")
    with pytest.raises(Detached, match="already running"):
        send("--disk_size_gb", "50", "--max_num_workers=2", "--job_name=another", workers=3)
    changes = [
        {"flush_every": 5},
        {"flush_bytes": 9},
        {"seq_len": 32},
        {"source": "gs://bucket/in"},
    ]
    for more, options in [(["--max_num_workers=3"], {}), *(([], change) for change in changes)]:
        with pytest.raises(Busy, match=r"(?s)nothing was changed.*jobs drain job-1"):
            send(*words, *more, **options)
    assert (gcs.files("data"), len(dataflow.jobs)) == (before, 1)


@pytest.mark.slow
def test_a_job_that_was_recorded_with_its_result_s_settings_only_is_known(send, capsys):
    with pytest.raises(Detached, match="Sent"):
        send()
    storage, digest = open_storage(OUT), settings_digest(StreamSettings(**QUICK))
    replace(Submission.read(storage), settings=digest).write(storage)
    with pytest.raises(Detached, match="already running"):
        send()
    assert "is not noticed" in capsys.readouterr().err


@pytest.mark.slow
def test_the_job_that_replaced_the_recorded_one_keeps_its_files(send, dataflow, gcs):
    with pytest.raises(Detached, match="Sent"):
        send()
    before = gcs.files("data")
    dataflow.jobs.append(dataflow.jobs[0] | {"id": "replacement"})
    dataflow.jobs[0]["currentState"] = "JOB_STATE_UPDATED"
    with pytest.raises(Detached, match=r"(?s)already running.*drain replacement"):
        send()
    assert gcs.files("data") == before


@pytest.mark.slow
def test_a_subscription_is_checked_before_a_job_is_sent(send, dataflow, gcs, pubsub):
    with pytest.raises(TokenloomError, match="Subscription does not exist"):
        send(source=f"{pubsub.name}-mistyped")
    pushing = pubsub.subscribe(
        "pushing", push_config={"push_endpoint": f"http://127.0.0.1:{dataflow.server_port}"}
    )
    with pytest.raises(TokenloomError, match="Make a pull subscription"):
        send(source=pushing)
    assert not dataflow.jobs and not gcs.files("data")
    with pytest.raises(Detached, match="Sent"):
        send(source=pubsub.name)


@pytest.mark.slow
def test_a_launcher_that_may_not_see_the_subscription_only_warns(send, pubsub, monkeypatch, capsys):
    def denied(*_, **__):  # the emulator checks no rights
        raise PermissionDenied("User not authorized")

    monkeypatch.setattr(type(pubsub.subscriber), "get_subscription", denied)
    with pytest.raises(Detached, match="Sent"):
        send(source=pubsub.name)
    assert f"warning: cannot check that {pubsub.name} exists" in capsys.readouterr().err


@pytest.mark.slow
def test_a_streaming_worker_needs_only_what_was_staged(cli, dataflow, tmp_path):
    (user := tmp_path / "user").mkdir()
    (user / "mine.py").write_text("def keep(text): return True\n")
    words = ["--tokenizer", "bytes", "--filter", "mine.py:keep", "--runner", "dataflow"]
    sent = cli("stream", SUBSCRIPTION, "--out", OUT, *words, "--", *dataflow.options, cwd=user)
    assert "gcloud dataflow jobs drain job-1" in sent.stdout
    worker = dataflow.work(dataflow.jobs[0], tmp_path / "worker", user, action="load")
    assert (worker.returncode, set(worker.stdout.split())) == (0, {"Decide", "Commit"}), (
        worker.stderr
    )
