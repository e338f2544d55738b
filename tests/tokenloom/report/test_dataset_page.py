import html
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokenloom
from tokenloom.pipeline import extraction
from tokenloom.pipeline.dataset import Dataset
from tokenloom.report import sample
from tokenloom.report.copies import marked
from tokenloom.report.sample import Reader
from tokenloom.report.survey import Survey

RELEASES = Path(__file__).parents[2] / "release"
MARKUP = '</bdi></blockquote><script>document.body.remove()</script><img src="absent.png"> &amp;'
BANNER = "Subscribe to our newsletter for more stories like this one"
GERMAN = "Der Weber sitzt seit dem frühen Morgen am Webstuhl und zählt dabei leise {} Fäden."
ENGLISH = "The weaver has been sitting at the loom since the morning, counting {} threads."

needs_extra = pytest.mark.skipif(not extraction.is_installed(), reason="needs the extra documents")


@pytest.fixture
def prepare(tmp_path, write_jsonl):
    """Prepare a list of texts, or a path, as tmp_path/dataset."""

    def make(texts, **settings):
        source = write_jsonl(tmp_path / "text.jsonl", texts) if isinstance(texts, list) else texts
        settings = {"tokenizer": "bytes", "seq_len": 64} | settings
        tokenloom.prepare(source, out=tmp_path / "dataset", **settings)
        return tmp_path / "dataset"

    return make


@pytest.fixture
def page(command):
    def write(dataset):
        assert command("report", dataset).out.endswith(f" {dataset}/report.html\n")
        return (dataset / "report.html").read_text("utf-8")

    return write


@pytest.fixture
def said(page, text_of):
    return lambda dataset: text_of(page(dataset))


def test_sizes_are_exact_and_leave_out_copies(prepare, said, write_jsonl, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_jsonl(folder / "a.jsonl", [f"{n:03} " + "wool " * 9 + "." for n in range(60)])
    (folder / "b.txt").write_text("loom " * 200)
    text = said(prepare(folder, augment=["typo:rate=0.3"], copies=2))
    assert "Documents 61 kept of 61 read Text 4.0 kB without augmented copies" in text
    assert f"In {folder}/ documents text share a.jsonl 60 3.0 kB 75.0% b.txt 1 1.0 kB 25.0%" in text
    assert "By format documents text share jsonl 60 3.0 kB 75.0% text 1 1.0 kB 25.0%" in text
    assert "From 50 bytes to 1.0 kB, with a median of 50 bytes. 2% of the documents take" in text
    assert "from 30 bytes 60 3.0 kB 75.0% from 100 bytes 0 0 bytes 0.0%" in text
    assert "1.00 bytes per token" in text
    assert "sample" not in text


def test_many_sources_are_summed_by_folder(prepare, said, tmp_path):
    for number in range(15):
        path = tmp_path / "in" / ("new" if number < 5 else "old") / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{number:010}")
    text = said(prepare(tmp_path / "in"))
    assert "old/ 10 sources 10 100 bytes 66.7% new/ 5 sources 5 50 bytes 33.3%" in text


def test_the_sample_of_a_small_dataset_is_its_documents(prepare, sentences):
    dataset = Dataset.open(prepare([*sentences[:400], " ".join(sentences)], augment=["typo"]))
    survey = Survey.of(Reader(dataset))
    originals = [(d["line"], d["text"]) for d in dataset.documents() if not d["variant"]]
    assert [(document.line, document.text) for document in survey.sample] == originals
    assert (survey.is_whole, survey.fit.altered) == (True, 0)


def test_estimates_weigh_large_and_small_commits_fairly(
    prepare, page, text_of, write_jsonl, tmp_path, monkeypatch
):
    dataset = prepare([f"{n:0100}" for n in range(3000)], val_fraction=0)
    for commit in range(10):
        tags = [f"<p>{commit}{n:092}</p>".replace("0000000", "<b></b>") for n in range(100)]
        prepare(write_jsonl(tmp_path / f"{commit}.jsonl", tags), val_fraction=0)
    monkeypatch.setattr(sample, "MOST_SHARDS", 8)
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 20_000)
    text = text_of(first := page(dataset))
    assert "Text about 400.0 kB" in text
    assert "By source from a sample" in text
    assert "text.jsonl 3,000 300.0 kB 75.0%" in text
    assert "rest on a sample of 200 documents" in text
    assert "The text is markup. 25% of the text" in text
    assert page(dataset) == first


def test_of_a_long_document_only_the_start_is_decoded(prepare, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 100_000)
    survey = Survey.of(Reader(Dataset.open(prepare(["語" * 100_000], seq_len=1024))))
    [document] = survey.sample
    assert (document.size, document.text) == (300_000, "語" * (32 * 1024 // 3))
    assert not survey.is_whole


def test_sound_data_is_called_so(prepare, said):
    text = said(prepare([ENGLISH.format(n) for n in range(800)]))
    assert "The checks found nothing to mend." in text
    assert "No line is in two documents." in text
    assert "Nothing was dropped." in text


def test_a_banner_is_found_and_the_option_named_removes_it(prepare, said):
    texts = [f"{BANNER}\n" * (n % 2) + f"{ENGLISH.format(n)}\n}}" for n in range(200)]
    text = said(prepare(texts))
    assert "Lines recur. 50% of the documents" in text
    assert f"100.0% }} 50.0%, would go {BANNER}" in text
    text = said(prepare(texts, drop_repeated_lines=True, overwrite=True))
    assert "Lines recur" not in text
    assert BANNER not in text


@needs_extra
def test_mixed_languages_are_found_and_the_option_named_parts_them(prepare, said):
    texts = [(GERMAN if n % 4 else ENGLISH).format(n) for n in range(200)]
    text = said(prepare(texts))
    assert "Languages are mixed. The text is 76% de and 24% en . --language de keeps" in text
    text = said(prepare(texts, language="de", overwrite=True))
    assert "Languages are mixed" not in text
    assert re.search(rf"other language 50 text.jsonl:1 .*?{ENGLISH.format(0)}", text)


def test_without_the_extra_the_page_says_how_to_get_languages(prepare, said, monkeypatch):
    dataset = prepare([GERMAN.format(1), ENGLISH.format(1)])
    monkeypatch.setattr(extraction, "is_installed", lambda: False)
    assert f"Telling languages apart needs {extraction.INSTALL}" in said(dataset)


def test_pages_that_were_read_as_text_are_found_to_be_markup(prepare, said, tmp_path):
    (tmp_path / "a.html").write_text(f'<html><body><p class="a">{ENGLISH}</p></body></html>')
    text = said(prepare(tmp_path / "a.html", format="text"))
    assert "The text is markup. 100% of the text" in text
    assert "--format auto keeps only the main text" in text
    assert "There is no validation text." in text


def test_a_tokenizer_from_other_text_fits_badly(prepare, said, tmp_path):
    english = prepare([ENGLISH.format(n) for n in range(50)], tokenizer="train:300")
    shutil.copy(english / "tokenizer.json", tokenizer := tmp_path / "english.json")
    russian = [f"Ткач{'ы' * n}" for n in range(50)]
    text = said(prepare(russian, tokenizer=str(tokenizer), overwrite=True))
    assert "The tokenizer fits badly. It gives 1.0 bytes per token" in text


def test_unread_records_lost_characters_and_eager_cleaning_are_found(prepare, said, tmp_path):
    lines = [json.dumps({"text": f"{n} caf\ufffd" * (1 if n < 60 else 9)}) for n in range(98)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, "{", "{"]))
    text = said(prepare(tmp_path / "a.jsonl", min_chars=20))
    assert "Of 100 files and records, prepare dropped 2 as malformed." in text
    assert "Characters are lost. 100% of the documents" in text
    assert "60% were dropped as too short. If you want those, loosen --min-chars" in text


def test_a_drop_s_text_is_shown_only_while_its_source_is_unchanged(prepare, said, tmp_path):
    texts = [ENGLISH.format(1), "too brief", ENGLISH.format(1), ENGLISH.format(2)]
    dataset, source = prepare(texts, min_chars=20), tmp_path / "text.jsonl"
    duplicate = f"duplicate 1 text.jsonl:3 repeats text.jsonl:1 {ENGLISH.format(1)}"
    assert f"{duplicate} too short 1 text.jsonl:2 too brief" in said(dataset)
    os.utime(source, (1, 1))
    assert "too short 1 text.jsonl:2 too brief" in said(dataset)
    source.write_text(source.read_text().replace("too brief", "a secret!"))
    assert f"{duplicate} too short 1 text.jsonl:2 Where" in said(dataset)
    source.unlink()
    assert f"{duplicate} too short 1 text.jsonl:2 Where" in said(dataset)


def test_a_file_that_was_read_twice_lends_no_text_to_an_earlier_drop(prepare, said):
    prepare([ENGLISH.format(1), "old", ENGLISH.format(1)], min_chars=20)
    text = said(prepare([ENGLISH.format(2), "new"], min_chars=20))
    assert "too short 2 text.jsonl:2 text.jsonl:2 new" in text
    assert "duplicate 1 text.jsonl:3 repeats text.jsonl:1 Where" in text


def test_a_near_duplicate_stands_beside_what_it_repeats(prepare, page):
    words = " ".join(f"w{n}" for n in range(300))
    shown = page(prepare([f"first {words}", f"second {words}"], dedup="near"))
    assert re.findall("<mark>(.*?)</mark> w0 w1", shown) == ["first", "second"]


def test_what_a_mask_hides_is_hidden_in_drops_too(prepare, said):
    texts = ["ann\uff20example.org 10.1.2.3", *(ENGLISH.format(n) for n in range(3))]
    text = said(prepare(texts, mask=["email", "ip"], normalize="NFKC", min_chars=30))
    assert "too short 1 text.jsonl:1 <EMAIL> <IP>" in text


def test_an_unknown_reason_is_shown_and_its_detail_is_masked(prepare, said):
    dataset = prepare([ENGLISH.format(1), ""], mask=["email"])
    [rejects] = (dataset / "rejects").iterdir()
    reject = {"source": "<stdin>", "line": 2, "reason": "too_odd"}
    rejects.write_text(json.dumps(reject | {"detail": "of ann@example.org\nbob\\u0040example.org"}))
    commit = dataset / "commits/1.json"
    commit.write_text(commit.read_text().replace('"empty"', '"too_odd"'))
    assert "too odd 1 <stdin>:2 · of <EMAIL> Where" in said(dataset)


def test_copies_stand_beside_their_originals(prepare, page, text_of):
    texts = [ENGLISH.format(n) for n in range(40)]
    dataset = prepare(texts, augment=["word_delete:rate=0.2", "ngram:p=0.5"], copies=2)
    stored = {(d["line"], " ".join(d["text"].split())) for d in Dataset.open(dataset).documents()}
    section = page(dataset).partition("Copies beside")[2].partition("</section>")[0]
    kinds = []
    for item in section.split("<li>")[1:]:
        pattern = r"text.jsonl:(\d+) original (.*) copy(: new text, sampled by ngram)? (.*)"
        line, original, kind, copy = re.match(pattern, text_of(f"<body>{item}")).groups()
        assert original == texts[int(line) - 1] != copy
        assert (int(line), copy) in stored
        kinds.append((bool(kind), "<mark>" in item))
    assert kinds == [(False, True)] * 3 + [(True, False)] * 2


def test_a_late_difference_is_marked_with_a_little_context():
    before, after = marked("wool " * 999 + "the loom 日本語", "wool " * 999 + "the lomo 日語")
    assert before[0][0] == "…" + ("wool " * 999 + "the ")[-98:]
    assert before[1:] == [("loom", True), (" 日", False), ("本", True), ("語", False)]
    assert after[1:] == [("lomo", True), (" 日語", False)]


@pytest.fixture
def hostile(prepare, write_jsonl, tmp_path):
    texts = [MARKUP, MARKUP, "\x00\x1b\u202eمرحبا بالعالم", "x" * 300_000, "y" * 10_000_000]
    source = write_jsonl(tmp_path / "<img src=a>\u202e`\n.jsonl", texts)
    return prepare(source, max_chars=1_000_000, augment=["noise:rate=0.1"], seq_len=1024)


def test_users_text_stays_text_and_is_shortened(hostile, page, text_of):
    shown = page(hostile)
    assert not re.search("<(script|img)|[\x00\x1b\u202e]", shown)
    assert len(shown) < 40_000
    for text in (
        MARKUP,
        "\\x00\\x1b\\u202eمرحبا بالعالم",
        "<img src=a>\\u202e`",
        " " + "y" * 600 + "…",
    ):
        assert text in text_of(shown)


def test_a_browser_shows_markup_as_text(hostile, page, browse):
    page(hostile)
    shown = browse(hostile / "report.html")
    assert f"<bdi>{html.escape(MARKUP, quote=False)}</bdi>" in shown.stdout
    assert not re.search("<(script|img)", shown.stdout)
    assert ":CONSOLE" not in shown.stderr


def test_the_page_upsets_no_command_and_replaces_the_old_one_whole(
    prepare, page, command, sentences, tmp_path
):
    first = page(dataset := prepare(sentences[:50]))
    with (dataset / "report.html").open(encoding="utf-8") as old:
        prepare(sentences[:60])
        assert "kept of 60 read" in page(dataset)
        assert old.read() == first
    command("inspect", dataset, "--verify")
    prepare(tmp_path, overwrite=True)  # the dataset and its page lie within this input
    assert "kept of 60 read" in page(dataset)
    assert not list(dataset.glob(".*"))


def test_a_link_is_written_through(prepared, command, tmp_path):
    (tmp_path / "link.html").symlink_to(tmp_path / "page.html")
    command("report", prepared, "--out", tmp_path / "link.html")
    assert "kept of 1,503 read" in (tmp_path / "page.html").read_text("utf-8")


def test_a_damaged_shard_is_named(prepare, command, sentences):
    [shard] = (prepare(sentences[:50]) / "train").iterdir()
    shard.write_bytes(shard.read_bytes()[:-9])
    assert f"{shard} is damaged" in command("report", shard.parents[1], status=1).err


def test_the_page_of_a_url_goes_into_the_current_folder(
    prepared, command, gcs, text_of, tmp_path, monkeypatch
):
    gcs.upload(prepared, "dataset")
    monkeypatch.chdir(tmp_path)
    command("report", "gs://bucket/dataset")
    text = text_of((tmp_path / "report.html").read_text("utf-8"))
    assert text.startswith("tokenloom dataset gs://bucket/dataset")
    assert "1,503 documents read = 1,500 kept + 3 dropped" in text


@pytest.mark.parametrize(
    "release", sorted(RELEASES.glob("*/out/dataset")), ids=lambda p: p.parts[-3]
)
def test_a_dataset_of_an_earlier_release_is_shown(release, said, tmp_path):
    dataset = shutil.copytree(release, tmp_path / "dataset")
    originals = [d["text"] for d in Dataset.open(dataset).documents() if not d["variant"]]
    text = said(dataset)
    assert re.search(rf"By format documents text share jsonl \d sources {len(originals)} ", text)
    kept = text.partition("Some kept")[2].partition("Some dropped")[0]
    assert sum(" ".join(original.split()) in kept for original in originals) == 6


def test_the_page_needs_neither_beam_nor_tensorflow(prepared, tmp_path):
    words = [
        "-X",
        "importtime",
        "-m",
        "tokenloom",
        "report",
        prepared,
        "--out",
        tmp_path / "a.html",
    ]
    log = subprocess.run(
        [sys.executable, *words], capture_output=True, text=True, check=True
    ).stderr
    assert not re.search(r"\| +(apache_beam|tensorflow)\n", log)


def test_a_chat_template_s_lines_are_not_said_to_go(tmp_path, page):
    pairs = [{"prompt": f"Question {n}?", "completion": f"Reply {n}."} for n in range(20)]
    tokenloom.prepare(pairs, tmp_path, chat=True, tokenizer="bytes", seq_len=64)
    text = page(tmp_path)
    assert "always stay" in text
    assert "would go" not in text
    assert "would remove" not in text


def test_a_conversation_is_shown_from_its_first_token(tmp_path):
    pairs = [{"prompt": f"Question {n}?", "completion": f"Reply {n}."} for n in range(20)]
    tokenloom.prepare(pairs, tmp_path, chat=True, tokenizer="bytes", seq_len=16)
    dataset = Dataset.open(tmp_path)
    shown = sorted(document.text for document in Survey.of(Reader(dataset)).sample)
    assert shown == sorted(document["text"] for document in dataset.documents())
    assert shown[0].startswith("<|im_start|>user")
