import pickle

import numpy as np
import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.augment.specs import TEXT_AUGMENTERS, Substitute, parse
from tokenloom.pipeline.text.graphemes import cuts

CLUSTERS = ["क्ष", "त्रि", "بَ", "น้ำ", "👨‍👩‍👧", "🇩🇪", "1️⃣", "\r\n", "\u1112\u1161\u11ab"]
PIECES = [*CLUSTERS, "日本", "です。", "The", "café", " ", ". ", "\n\n"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


def changed(spec, text):
    return parse(spec)(text, np.random.default_rng(0))


@settings(derandomize=True, deadline=None)
@given(TEXTS)
def test_cuts_are_those_of_unicode(text):
    assert cuts(text).nonzero()[0].tolist() == [0, *(m.end() for m in regex.finditer(r"\X", text))]


@pytest.mark.parametrize("kind", TEXT_AUGMENTERS)
def test_graphemes_stay_whole_and_only_seed_and_rate_decide(kind, tmp_path):
    (tmp_path / "t.csv").write_text("the,a\n日,月\nक,ka\nب,b\n1,one\n", encoding="utf-8")
    spec = f"{kind.name}:" + f"table={tmp_path}/t.csv," * (kind is Substitute)

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(TEXTS)
    def check(text):
        assert changed(f"{spec}rate=0", text) == text
        copy = changed(f"{spec}rate=0.6", text)
        assert copy == changed(f"{spec}rate=0.6", text)
        rest = regex.sub("|".join(CLUSTERS), "", copy)
        assert not set(rest) & set("".join(CLUSTERS)) - {"\n"}

    check()


@pytest.mark.parametrize(
    ("spec", "text", "expected"),
    [
        ("typo:kind=drop,layout=jcuken", "Да, yes", ", yes"),
        ("typo:kind=transpose", "ab cd", "ba dc"),
        ("case", "aÉß", "Aéß"),
        ("accents", "é e\u0301 й", "e e й"),
        ("lookalike", "pq", "рq"),
        ("noise:kind=double", "क्ष 🇩🇪", "क्षक्ष 🇩🇪🇩🇪"),
        ("word_swap", "don't,  go! 東京です", "go,  don't! です東京"),
        ("word_delete", "(a b).\n", "().\n"),
        ("sentence_shuffle", " Mr. A left.  Why?\n", " Why?  Mr. A left.\n"),
        ("paragraph_shuffle", "a\nb\r\n\r\nc", "c\r\n\r\na\nb"),
        ("crop", "a a a a", "a"),
    ],
)
def test_the_change_at_full_rate(spec, text, expected):
    assert changed(f"{spec}{',' if ':' in spec else ':'}rate=1", text) == expected


@pytest.mark.parametrize(
    "content", [b"big\tlarge\n", "Word;Synonym\r\nbig;large".encode("utf-16"), b'{"big": "large"}']
)
def test_a_table_travels_without_its_file_and_keeps_capitals(content, tmp_path):
    (path := tmp_path / "table").write_bytes(content)
    step = pickle.loads(pickle.dumps(Substitute(rate=1, table=path)))
    path.unlink()
    assert step("Big BIG bigger word", np.random.default_rng(0)) == "Large LARGE bigger word"
    assert "table=table@" in str(step)


def test_a_fault_in_a_table_names_its_line(tmp_path):
    (path := tmp_path / "t.csv").write_text("big,large\n\nsmall\n")
    with pytest.raises(TokenloomError, match=r"t\.csv, line 3"):
        Substitute(table=path)
