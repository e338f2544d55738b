import pytest
import regex
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import models, pre_tokenizers, processors

import tokenloom
from tokenloom.pipeline.stages import plan
from tokenloom.pipeline.text.pretrained import load_tokenizer

SENTENCES = {
    "नमस्ते": "नमस्ते दुनिया, यह हिन्दी में लिखा एक वाक्य है।",
    "مَرْحَبًا": "مَرْحَبًا بِالْعَالَمِ، هٰذِهِ جُمْلَةٌ عَرَبِيَّةٌ.",
    "か\u3099っこう": "か\u3099っこう、今日は良い天気ですね。",
}
TEXTS = [f"{sentence} {n}" for sentence in SENTENCES.values() for n in range(30)]


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    out = tmp_path_factory.mktemp("learned")
    tokenloom.prepare(lambda: TEXTS, out, tokenizer="train:600")
    return load_tokenizer(out)


@pytest.mark.parametrize("word", SENTENCES)
def test_marks_stay_with_their_letters(learned, word):
    assert len(learned.encode(word)) == 1
    pieces = [learned.decode([id]) for id in learned.encode(SENTENCES[word])]
    assert not any(regex.match(r"\p{M}", piece) for piece in pieces)


@given(st.text())
def test_a_learned_tokenizer_round_trips_any_text(learned, text):
    assert learned.decode(learned.encode_batch([text.encode()])[0]) == text


def test_the_capped_sample_draws_on_every_input(
    prepare, write_jsonl, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(plan, "SAMPLE_BYTES", 3000)
    words = ("aardvark", "zeppelin")
    files = [write_jsonl(tmp_path / f"{w}.jsonl", [f"{w} {n}" for n in range(2000)]) for w in words]
    tokenizer = prepare(files, tokenizer="train:271").tokenizer
    assert [len(tokenizer.encode(word)) for word in words] == [1, 1]
    assert "from 3.0 kB of text" in capsys.readouterr().err


def test_warnings_about_the_tokenizer(prepare, prose, capsys):
    prepare(lambda: ["The house is on the hill, and the people are there."], "a", tokenizer="gpt2")
    assert "warning" not in capsys.readouterr().err
    prepare(lambda: [*TEXTS, "The end.<|endoftext|>"], "b", tokenizer="gpt2")
    log = capsys.readouterr().err
    assert regex.search(r"fits this text badly: 1\.\d bytes per token", log)
    assert "1 documents already end in a literal end-of-text" in log


@pytest.mark.parametrize("file", ["", "/tokenizer.json"])
def test_another_dataset_s_tokenizer_is_not_advised_against(prepare, capsys, file):
    first = prepare(lambda: TEXTS, "a", tokenizer="train:300")
    prepare(lambda: TEXTS[::-1], "b", tokenizer=first.path + file)
    assert "train:16384" not in capsys.readouterr().err


def test_a_large_vocabulary_with_baked_in_settings(prepare, texts_of):
    words = {f"w{n}": n for n in range(70_000)}
    tokenizer = tokenizers.Tokenizer(models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=9)
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 70_000)])
    dataset = prepare(lambda: ["w1 w69999 w65536 w3"], tokenizer=tokenizer)
    assert dataset.manifest.token_dtype == "uint32"
    assert texts_of(dataset) == ["w1 w69999 w65536 w3"]
    assert dataset.totals("train")["tokens"] == 5


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_wordpiece_and_unigram_work_with_a_warning(prepare, texts_of, capsys, name):
    dataset = prepare(lambda: ["plain words", "Two\nLines"], tokenizer=name)
    assert "plain words" in texts_of(dataset)
    assert "cannot round-trip this text: 1 of 2" in capsys.readouterr().err


def test_a_tokenizer_without_an_end_is_refused():
    with pytest.raises(tokenloom.TokenloomError, match="no end-of-text token"):
        load_tokenizer(tokenizers.Tokenizer(models.WordLevel({"a": 0}, "a")))
