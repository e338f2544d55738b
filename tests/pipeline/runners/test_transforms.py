"""`tokenloom.beam` in a pipeline of the user's, on Beam's local runner and on Dask."""

import logging
import os
import random
from collections import Counter

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import tokenloom
from tokenloom import TokenloomError
from tokenloom.beam import Augment, WriteDataset
from tokenloom.pipeline import graph, sink
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.formats.source import Part
from tokenloom.pipeline.inputs.listing import file_source
from tokenloom.pipeline.prepare import Writer
from tokenloom.pipeline.runners.beam import build
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.storage import open_storage

QUICK = {"tokenizer": "bytes", "seq_len": 64, "val_fraction": 0}
SHARDS = ("train", "val", "tokenizer", "manifest", "ngram")
MINE = """
import os

def shout(text, rng):
    from transforms_cries import ENDINGS

    if marks := os.environ.get("MARKS"):
        open(f"{marks}/{os.getpid()}", "w").close()
    return text + ENDINGS[rng.integers(3)]
"""


def local():
    return beam.Pipeline(FnApiRunner(), PipelineOptions([]))


def write(documents, out, **options):
    with local() as root:
        root | beam.Create(documents) | WriteDataset(out, **QUICK | options)
    return Dataset.open(out)


def counters_of(result):
    result.wait_until_finish()
    found = Counter()
    for counter in result.metrics().query()["counters"]:
        if counter.key.metric.namespace == "tokenloom":
            found[counter.key.metric.name] += counter.committed
    return dict(found)


def leftovers(out):
    return [path.name for path in out.glob(".*/*")]


def test_augment_gives_what_the_function_gives_and_keeps_timestamps(prose):
    texts, augmenters = [*prose(30), "", "same", "same"], ["typo:rate=0.2", "word_swap"]
    expected = tokenloom.augment(texts, augmenters, seed=3)
    assert expected != texts
    with local() as root:
        copies = (
            root
            | beam.Create(list(enumerate(texts)))
            | beam.MapTuple(lambda at, text: beam.window.TimestampedValue(text, at))
            | beam.WindowInto(beam.window.FixedWindows(10))
            | Augment(augmenters, seed=3)
            | beam.Map(lambda text, at=beam.DoFn.TimestampParam: (int(at), text))
        )
        assert_that(copies, equal_to(list(enumerate(expected))))


def test_the_shards_and_the_counters_are_those_of_prepare(prose, tmp_path, files_of):
    texts = prose(60)
    records = [{"body": text, "key": str(at)} for at, text in enumerate([*texts, *texts[:5], "a"])]
    options = {"tokenizer": "train:300", "augment": ["ngram:p=0.5", "typo"], "val_fraction": 0.2}
    options |= {"text_field": "body", "id_field": "key", "min_chars": 5, "seq_len": 64}
    result = tokenloom.prepare(records, tmp_path / "prepared", **options)
    root = local()
    path = root | beam.Create(records) | WriteDataset(tmp_path / "out", **options)
    assert_that(path, equal_to([str(tmp_path / "out")]))
    counters = counters_of(root.run())
    assert files_of(tmp_path / "out", *SHARDS) == files_of(tmp_path / "prepared", *SHARDS)
    assert not leftovers(tmp_path / "out")
    copies = Dataset.open(tmp_path / "out").commits[0].copies
    assert counters == {
        "documents_read": 66,
        "documents_kept": 60,
        "dropped_duplicate": 5,
        "dropped_too_short": 1,
        "tokens": sum(split["tokens"] for split in result.splits.values()),
        **{f"copies_{outcome}": count for outcome, count in copies.items() if count},
    }


def test_no_byte_depends_on_the_order_or_on_steps_that_run_twice(
    prose, tmp_path, files_of, monkeypatch
):
    """With near dedup, it is the order that decides which document stays."""

    def twice(step):
        return lambda *arguments: [step(*arguments), step(*arguments)][1]

    texts = prose(20, words=100)
    texts += [f"{text} more" for text in texts]
    options = {"dedup": "near", "drop_repeated_lines": True}
    assert write(texts, tmp_path / "first", **options).commits[0].dropped["near_duplicate"] == 20
    random.Random(0).shuffle(texts)
    for name in "_sorted_file", "_decide", "_run", "_retry", "_tidy":
        monkeypatch.setattr(sink, name, twice(getattr(sink, name)))
    write(texts, tmp_path / "second", **options)
    assert files_of(tmp_path / "first") == files_of(tmp_path / "second")


def test_the_same_documents_land_once_and_can_be_overwritten(tmp_path, texts_of):
    for documents in ["a", "b"], ["b", "a"], ["b", "c"]:
        dataset = write(documents, tmp_path, dedup="off", val=[{"text": "held out"}])
    assert (dataset.version, texts_of(dataset, "train")) == (2, ["a", "b", "b", "c"])
    assert texts_of(dataset, "val") == ["held out"]
    assert texts_of(write(["new"], tmp_path, overwrite=True)) == ["new"]
    assert len(list(tmp_path.glob("*/*.tfrecord"))) == 1


def test_a_bucket_is_written_and_left_clean(gcs, texts_of):
    assert texts_of(write(["a", "b"], "gs://bucket/data")) == ["a", "b"]
    assert not [name for name in gcs.files("data") if name.startswith(".")]


def test_a_job_of_prepare_counts_too(tmp_path, write_jsonl):
    def run(job, tasks):
        build(root := local(), job, tasks)
        counters.update(counters_of(root.run()))

    counters, source = {}, file_source(str(write_jsonl(tmp_path / "a.jsonl", ["ab", "ab", ""])))
    writer = Writer(open_storage(str(tmp_path / "out")), PrepareSettings(**QUICK), run)
    writer.add(lambda known: [Part(source)])
    drops = {"dropped_duplicate": 1, "dropped_empty": 1}
    assert counters == {"documents_read": 3, "documents_kept": 1, "tokens": 3, **drops}


@pytest.mark.parametrize("stage", [graph.write, graph.commit])
def test_a_job_that_another_writer_outruns_is_made_again(
    stage, tmp_path, texts_of, write_jsonl, monkeypatch
):
    """The other takes no lock, as a removal does not."""
    out, theirs = tmp_path / "out", write_jsonl(tmp_path / "theirs.jsonl", ["both"])
    tokenloom.prepare(texts=["first"], out=out, **QUICK)
    rivals = [Writer(open_storage(str(out)), PrepareSettings(**QUICK), graph.run_inline)]

    def outrun_then_run(job, function, elements, run=sink._outputs):
        while rivals and function is stage:
            rivals.pop().add(lambda known: [Part(file_source(str(theirs)))])
        return run(job, function, elements)

    monkeypatch.setattr(sink, "_outputs", outrun_then_run)
    dataset = write(["ours", "both"], out)
    assert (dataset.version, texts_of(dataset)) == (3, ["both", "first", "ours"])
    assert len(list(out.glob("train/*"))) == 3 and not leftovers(out)


def test_a_job_whose_files_were_swept_says_so_and_commits_nothing(tmp_path, monkeypatch):
    def sweep_then_decide(found, parcel, decide=sink._decide):
        parcel.storage.clear_work()
        return decide(found, parcel)

    monkeypatch.setattr(sink, "_decide", sweep_then_decide)
    with pytest.raises(Exception, match="has deleted this pipeline's scratch files"):
        write(["a"], tmp_path)
    assert not list(tmp_path.rglob("*.*"))


@pytest.mark.parametrize(
    ("documents", "options", "cause"),
    [
        ([], {}, "got no documents"),
        ([7], {}, "must be a string or a dict, not a int"),
        ([{"body": "a"}], {}, '"text"'),
        (["a"], {"augment": lambda text, rng: 1 / 0}, "ZeroDivisionError"),
    ],
)
def test_a_mistake_fails_the_pipeline_and_leaves_no_text(documents, options, cause, tmp_path):
    with pytest.raises(Exception, match=cause):
        write(documents, tmp_path, **options)
    left = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert all(path.suffix == ".parcel" for path in left)


def test_what_cannot_work_is_refused_before_the_pipeline_runs(tmp_path):
    tokenloom.prepare(texts=["a"], out=tmp_path, **QUICK)
    endless = beam.pvalue.PCollection(local(), is_bounded=False)
    for cause, attempt in {
        "Use tokenloom.beam.WriteDataset": lambda: Augment("ngram"),
        "fim changes tokens": lambda: Augment("fim"),
        "takes no runner": lambda: WriteDataset(tmp_path, runner="dask"),
        "Did you mean seq_len": lambda: WriteDataset(tmp_path, seqlen=8),
        "never ends": lambda: WriteDataset(tmp_path).expand(endless),
        "other settings": lambda: write(["b"], tmp_path, seq_len=8),
    }.items():
        with pytest.raises(TokenloomError, match=cause):
            attempt()
    with pytest.raises(Exception, match="takes strings, and got a dict"), local() as root:
        root | beam.Create([{"text": "a"}]) | Augment("typo")


@pytest.mark.slow
def test_on_dask_both_run_on_workers_that_lack_the_user_s_files(
    prose, tmp_path, files_of, monkeypatch
):
    import distributed
    from apache_beam.runners.dask.dask_runner import DaskRunner

    (user := tmp_path / "user").mkdir()
    (marks := tmp_path / "marks").mkdir()
    monkeypatch.syspath_prepend(tmp_path)  # so that what loading adds is undone
    (user / "mine.py").write_text(MINE)
    (user / "transforms_cries.py").write_text("ENDINGS = [' Oh!', ' Ah!', ' Eh?']\n")
    texts, shout = prose(100, words=3000), f"{user}/mine.py:shout"
    options = QUICK | {"augment": shout, "seq_len": 512, "val_fraction": 0.05}
    copies = tokenloom.augment(texts, [shout, "typo"])
    tokenloom.prepare(texts=copies, out=tmp_path / "prepared", workers=1, **options)
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
        env={"MARKS": str(marks)},
    ) as cluster:
        words = [f"--dask_client_address={cluster.scheduler_address}", "--dask_npartitions=2"]
        root = beam.Pipeline(DaskRunner(), PipelineOptions(words))
        copied = root | beam.Create(texts) | Augment([shout, "typo"])
        _ = copied | WriteDataset(tmp_path / "out", **options)
        user.rename(tmp_path / "gone")
        result = root.run()
        with result.client:
            result.wait_until_finish()
    assert len(Dataset.open(tmp_path / "out").shards("train")) > 1
    assert files_of(tmp_path / "out", *SHARDS) == files_of(tmp_path / "prepared", *SHARDS)
    assert len({int(path.name) for path in marks.iterdir()} - {os.getpid()}) == 2
