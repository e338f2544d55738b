import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from tokenizers.pre_tokenizers import ByteLevel, Metaspace

from tokenloom.pipeline.tokenizer import Tokenizer

TEXTS = ["It's 2 o'clock.\n\n", "a literal <|endoftext|> marker", "हिन्दी 日本語 🙂", " ", ""]


@pytest.fixture(scope="module")
def gpt2_json():
    return Tokenizer.load("gpt2").json


def encoded(tokenizer):
    return [ids.tolist() for ids in tokenizer.encode_batch([text.encode() for text in TEXTS])]


def test_the_fast_path_is_taken_and_agrees_with_the_reference(gpt2_json):
    tokenizer = Tokenizer(gpt2_json)
    assert encoded(tokenizer) == [tokenizer.encode(text) for text in TEXTS]
    assert tokenizer._fast is not None
    assert tokenizer.end_of_text_id == 50256
    assert 50256 not in encoded(tokenizer)[1]


def test_a_document_that_holds_the_separator_stays_one(gpt2_json):
    tokenizer, texts = Tokenizer(gpt2_json), ["before", "one \U0010fffe document", "after"]
    expected = [tokenizer.encode(text) for text in texts]
    assert [ids.tolist() for ids in tokenizer.encode_batch([t.encode() for t in texts])] == expected
    assert [tokenizer.encode_quickly(text).tolist() for text in texts] == expected


@pytest.mark.parametrize(
    "cutter",
    [ByteLevel(add_prefix_space=True), Metaspace(prepend_scheme="first"), Metaspace()],
    ids=["prefix space", "marked start", "marked pieces"],
)
def test_neighbours_in_a_batch_do_not_change_a_document(cutter, prose):
    learned = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    learned.pre_tokenizer = cutter
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=500, special_tokens=["</s>"], initial_alphabet=ByteLevel.alphabet()
    )
    learned.train_from_iterator(prose(20), trainer)
    learned.add_tokens([tokenizers.AddedToken("<tag>", lstrip=True, rstrip=True)])
    texts = [*prose(30), "ends  ", "<tag>", "  begins", "", "\n", "\nab <tag> cd\n", "ef"]
    tokenizer = Tokenizer.load(learned)
    found = tokenizer.encode_batch([text.encode() for text in texts])
    assert [ids.tolist() for ids in found] == [tokenizer.encode(text) for text in texts]


def test_without_gigatoken_the_reference_takes_over(gpt2_json, monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    tokenizer = Tokenizer(gpt2_json)
    assert [tokenizer.decode(ids) for ids in encoded(tokenizer)] == TEXTS


def test_a_fast_path_that_disagrees_is_dropped(capsys):
    tokenizer = Tokenizer.load("bytes")
    assert tokenizer._fast is not None
    tokenizer._fast = SimpleNamespace(encode=lambda text: np.zeros(1, np.uint32))
    assert encoded(tokenizer) == [list(text.encode()) for text in TEXTS]
    assert "gigatoken disagrees" in capsys.readouterr().err


def test_a_file_and_its_folder_give_the_same_tokenizer(tmp_path):
    original = Tokenizer.load("bytes")
    (tmp_path / "tokenizer.json").write_bytes(original.json)
    for path in (tmp_path, tmp_path / "tokenizer.json"):
        assert Tokenizer.load(str(path)).sha256 == original.sha256
