"""Each of these features matters only past the part of a document that is compared."""

import orjson
import pytest
import tokenizers
from tokenizers import AddedToken, Regex, normalizers
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

from tokenloom.pipeline.text.tokenizer import Tokenizer, byte_tokenizer
from tokenloom.pipeline.text.vocabulary import _SPLIT, learn_bpe

WORDS = Split(Regex(_SPLIT), "isolated")
BYTES = ByteLevel(add_prefix_space=False, use_regex=False)


def variant(added=(), merges=(), **parts):
    spec = orjson.loads(byte_tokenizer().json)
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {"".join(pair): 256 + n for n, pair in enumerate(merges)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    made.pre_tokenizer = ByteLevel(add_prefix_space=False)
    made.add_special_tokens(["<|endoftext|>"])
    made.add_tokens(list(added))
    for name, part in parts.items():
        setattr(made, name, part)
    return Tokenizer.of(made)


def agrees(tokenizer, ending):
    text = "z" * 3000 + ending
    return tokenizer.encode_batch([text.encode()])[0].tolist() == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("features", "ending"),
    [
        ({"added": [AddedToken("cat", single_word=True)]}, " concatenate a cat"),
        ({"added": ["café"], "normalizer": normalizers.NFC()}, " cafe\u0301"),
        ({"added": [AddedToken("ab"), AddedToken("bc", normalized=False)]}, " abc"),
        ({"added": [AddedToken("|>q", normalized=False)]}, " <|endoftext|>q"),
        ({"added": [AddedToken("\f", rstrip=True)]}, "\f\f"),
        ({"added": [" a", "<x>"], "pre_tokenizer": ByteLevel(add_prefix_space=True)}, "<x>a"),
        ({"merges": [("x", "!")], "pre_tokenizer": BYTES}, " x!"),
        (
            {
                "merges": [("x", "y")],
                "pre_tokenizer": Sequence([WORDS, Split("y", "isolated"), BYTES]),
            },
            " xy",
        ),
        (
            {
                "merges": [("(", "x")],
                "pre_tokenizer": Sequence([WORDS, ByteLevel(add_prefix_space=False)]),
            },
            "(x",
        ),
    ],
)
def test_a_feature_that_gigatoken_reads_past_still_counts(features, ending):
    assert agrees(variant(**features), ending)


@pytest.mark.parametrize(
    "features",
    [
        {"added": ["<tool_call>", "</tool_call>"]},
        {"added": ["  ", "    "], "normalizer": normalizers.NFC()},
        {"added": [AddedToken("<tool_call>", normalized=False)], "normalizer": normalizers.NFC()},
        {"pre_tokenizer": Sequence([Split(Regex(_SPLIT), "removed", invert=True), BYTES])},
    ],
)
def test_what_usual_tokenizers_have_keeps_the_fast_path(features):
    tokenizer = variant(**features)
    assert agrees(tokenizer, " a<tool_call>     e\u0301</tool_call><|endoftext|>")
    assert tokenizer._fast is not None


def test_a_learned_tokenizer_keeps_the_fast_path():
    assert learn_bpe([b"warp and weft"] * 9, 265, fim_tokens=True)._fast is not None
