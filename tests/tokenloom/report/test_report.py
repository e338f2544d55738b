import html
import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenloom
from tokenloom.report.charts import charts_of, curves_of

MARKUP = '</blockquote><script>document.body.remove()</script><img src="absent.png"> &amp;'


@pytest.fixture(scope="module")
def trained(tmp_path_factory, sentences, write_jsonl, prepared):
    """A run of 4 steps on a mixture, beside the first of its two datasets."""
    folder = tmp_path_factory.mktemp("report")
    text = write_jsonl(folder / "<i>text.jsonl", [*sentences[:200], *sentences[:5], ""])
    tokenloom.prepare(text, out=folder / "own", tokenizer="bytes", seq_len=128)
    # With `debug` nothing is compiled, which would take longer than these steps.
    small = {"layers": 1, "heads": 1, "width": 8, "batch_size": 2, "eval_rows": 2, "debug": True}
    tokenloom.train([f"{folder}/own:3", f"{prepared}:1"], out=folder / "run", steps=4, **small)
    return folder / "run"


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def report(command, run):
    """The page of the run, after these lines have replaced its metrics or samples."""

    def write(**files):
        for name, lines in files.items():
            (run / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        assert command("report", run).out.endswith(f" {run}/report.html\n")
        return (run / "report.html").read_text("utf-8")

    return write


def lines_of(page):
    """Per chart, its lines' points, in percent from the left and from the top."""
    charts = re.findall('aria-label="(.*?) by step"(.*?)</figure>', page, re.DOTALL)
    return {html.unescape(title): re.findall('line points="(.*?)"', svg) for title, svg in charts}


def test_run_writes_the_report_and_prints_its_path(finished, text_of):
    out, output = finished
    assert f"{out}/run/report.html" in output
    last = json.loads((out / "run/metrics.jsonl").read_text().splitlines()[-1])
    page = (out / "run/report.html").read_text("utf-8")
    assert "Steps 4 of 4 finished" in text_of(page)
    assert f"Last validation loss {last['val_loss']:.3f} at step 4" in text_of(page)
    assert list(lines_of(page)) == [
        "Loss",
        "Bits per byte",
        "Learning rate",
        "Gradient norm",
        "Tokens per second",
        "Time spent waiting for input",
    ]


def test_points_lie_where_their_values_say_and_nulls_are_left_out(report, text_of):
    page = report(
        metrics=[
            {"step": 1, "loss": 6, "val_loss": 4, "hits": 0.0},
            {"step": 2, "loss": None, "val_loss": 2, "val_hits": 0.5, "remark": "no number"},
            {"step": 4, "loss": 1, "val_loss": 3, "hits": 1.0, "val_hits": None},
        ]
    )
    assert lines_of(page) == {
        "Loss": ["25,0 100,100", "25,40 50,80 100,60"],
        "hits": ["25,100 100,0", "50,50"],
    }
    assert "Last validation loss 3.000 at step 4" in text_of(page)
    assert "Best validation loss 2.000 at step 2" in text_of(page)


def test_a_run_in_progress_is_shown_up_to_its_last_whole_line(report, run, text_of):
    assert "Steps 0 of 4" in text_of(report(metrics=[], samples=[]))
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 5.5}\n{"step": 2, "lo')
    page = report()
    assert "Steps 1 of 4 running" in text_of(page)
    assert "Last training loss 5.500 at step 1 Validation loss none" in text_of(page)
    assert page.count("<circle") == 1


def test_a_long_run_gives_a_small_page_that_keeps_a_spike(report, text_of):
    steps = range(1, 100_001)
    page = report(
        metrics=({"step": n, "loss": 10 if n == 50_001 else n % 7} for n in steps),
        samples=({"step": n, "text": f"sample {n} " * 300} for n in steps[999::1000]),
    )
    assert len(page) < 60_000
    outline = re.search('polygon points="(.*?)"', page)[1].split()
    assert [point for point in outline if point.endswith(",0")] == ["50.13,0"]
    assert re.findall(r"step ([\d,]+) sample", text_of(page))[::9] == ["1,000", "100,000"]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1, max_size=4))
def test_any_values_stay_inside_their_chart(values):
    lines = [{"step": n, "loss": v, "learning_rate": v} for n, v in enumerate(values)]
    for chart in charts_of(curves_of(lines)):
        [series] = chart.series
        places = [float(number) for number in re.split("[ ,]", chart.path(series.line))]
        assert len(places) == 2 * len(values)
        assert 0 <= min(places) <= max(places) <= 100


def test_every_document_of_a_mixture_is_accounted_for(report, trained, text_of):
    own, other = text_of(report()).split("25.0% of the mixture")
    source = trained.parent / "<i>text.jsonl"
    assert "Weight 3: 75.0% of the mixture. 206 documents read = 200 kept + 6 dropped" in own
    assert "kept 200 97.09% duplicate 5 2.43% empty 1 0.49%" in own
    assert own.count(f" repeats {source}:") == 3
    assert f"empty {source}:206" in own
    assert "1,503 documents read = 1,500 kept + 3 dropped" in other


def test_a_dataset_that_is_gone_is_named_and_one_beside_the_run_is_found(
    report, trained, tmp_path, text_of
):
    original = trained.parent / "own"
    original.rename(tmp_path / "elsewhere")
    try:
        gone = text_of(report())
        shutil.copytree(tmp_path / "elsewhere", tmp_path / "own")
        moved = text_of(report())
    finally:
        (tmp_path / "elsewhere").rename(original)
    assert f"is gone, so its counts cannot be shown: {original} does not exist." in gone
    assert "206 documents read" not in gone
    assert "1,503 documents read" in gone
    assert f"It has moved to {tmp_path}/own . 206 documents read" in moved


def test_users_text_stays_text(report, text_of):
    arabic = "مرحبا\u200f بالعالم"
    page = report(
        metrics=[{"step": 1, MARKUP: 1.0}],
        samples=[{"step": 1, "text": MARKUP}, {"step": 2, "text": f"\x00\x1b\u202e{arabic}"}],
    )
    assert not re.search("<(script|img|i)[ >]", page)
    assert list(lines_of(page)) == [MARKUP]
    assert f"step 1 {MARKUP} step 2 \\x00\\x1b\\u202e{arabic}" in text_of(page)


def test_a_run_s_page_links_to_its_datasets_pages_and_quotes_no_document(
    report, run, sentences, text_of
):
    page = report()
    assert re.findall('href="(.*?)"', page) == ["report-data-1.html", "report-data-2.html"]
    assert "There is little validation text." in text_of(page)
    own, other = (text_of((run / f"report-data-{n}.html").read_text("utf-8")) for n in (1, 2))
    assert "Documents 200 kept of 206 read" in own
    assert "Documents 1,500 kept of 1,503 read" in other
    assert sentences[0] in own
    assert sentences[0] not in page


def test_a_dataset_without_its_shards_is_still_counted(report, trained, tmp_path, text_of):
    (trained.parent / "own/train").rename(tmp_path / "train")
    try:
        page = report()
    finally:
        (tmp_path / "train").rename(trained.parent / "own/train")
    assert re.search(r"Its text cannot be shown: \S+ is missing.", text_of(page))
    assert "206 documents read" in page
    assert re.findall('href="(.*?)"', page) == ["report-data-2.html"]


def test_what_is_neither_a_run_nor_a_dataset_is_refused(command, run):
    assert "is neither a run nor a finished" in command("report", run / "checkpoints", status=1).err
    assert "is neither a run" in command("report", run / "run.json", status=1).err
    assert "absent does not exist" in command("report", run / "absent", status=1).err
    assert f"Did you mean {run}?" in command("report", run.parent, status=1).err
    assert "is a folder" in command("report", run, "--out", run, status=1).err


def test_the_report_of_a_url_goes_into_the_current_folder(
    command, run, gcs, tmp_path, monkeypatch, text_of
):
    gcs.upload(run, "run")
    monkeypatch.chdir(tmp_path)
    command("report", "gs://bucket/run")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert text_of(page).startswith("tokenloom run gs://bucket/run Parameters")


def test_a_report_does_not_name_the_folders_above_the_current_one(
    command, run, monkeypatch, text_of
):
    monkeypatch.chdir(run.parent)
    command("report", run)
    page = (run / "report.html").read_text("utf-8")
    assert text_of(page).startswith(f"tokenloom run {run.name} Parameters")


def test_a_report_imports_neither_beam_nor_tensorflow(run, tmp_path, text_of):
    out = tmp_path / "new/page.html"
    words = [sys.executable, "-X", "importtime", "-m", "tokenloom", "report", run, "--out", out]
    log = subprocess.run(words, capture_output=True, text=True, check=True).stderr
    assert not re.search(r"\| +(apache_beam|tensorflow|matplotlib)\n", log)
    assert "Steps 4 of 4" in text_of(out.read_text("utf-8"))


def test_a_browser_shows_markup_as_text_and_accepts_the_style_sheet(report, run, browse):
    report(samples=[{"step": 1, "text": MARKUP}])
    shown = browse(run / "report.html")
    assert f"<bdi>{html.escape(MARKUP, quote=False)}</bdi>" in shown.stdout
    assert "default-src 'none'" in shown.stdout
    assert not re.search("<(script|img)", shown.stdout)
    assert ":CONSOLE" not in shown.stderr  # where it reports a blocked style or a faulty SVG
