import numpy as np
import pytest

from tokenloom.pipeline.text import repeated_lines
from tokenloom.pipeline.text.repeated_lines import Census, boilerplate_of, without_lines


def cleaned(texts):
    return list(map(without_lines, texts, Census.merged([Census.of(texts)]).boilerplate(texts)))


@pytest.fixture(scope="module")
def bodies(prose):
    return prose(30)


@pytest.mark.parametrize(
    "frame",
    [
        "Welcome to the Harbour Gazette\n\n{}\n\n© 2025 Harbour Ltd. All rights reserved.",
        "Home\nNews\nContact\n\n{}\nNext",
        "HOME\nNEWS\nSubscribe to our newsletter!\n{}",
        "Intranet\n{}",
        "  Home > Guides > Boats  \n{}",
        "[Home](index.md) | [Next](b.md)\n\n{}",
        "首页\n新闻\n{}\n版权所有，未经许可不得转载",
        "Главная\nНовости\n{}\nВсе права защищены.",
        "{}\nجميع الحقوق محفوظة للناشر",
    ],
)
def test_what_frames_every_document_goes(bodies, frame):
    assert cleaned([frame.format(body) for body in bodies]) == bodies


@pytest.mark.parametrize(
    "frame",
    [
        "#include <stdio.h>\nint main(void)\n{{\n    puts({0});\n    return 0;\n}}\n",
        "import numpy as np\n\ndef main():\n    {0}\n    pass\n\nmain()",
        "if true\nthen\n  {0}\nfi\nend\nend",
        "{0}\n```\nReading package lists and more\n```",
        "# How to install it\n\n{0}\n\n## Usage\n\n{0}.\n\n---",
        "First Citizen:\n{0}\n\nKING HENRY IV:\n{0}!",
        "{0}\nHamlet\n{0}!\nOphelia\n{0}?\nHAMLET.\n{0}.",
        "Duke of Venice\n{0}\nDuke of Venice\n{0}!\nDuke of Venice\n{0}?",
        "哈姆雷特：\n{0}",
    ],
)
def test_code_headings_and_speakers_stay(bodies, frame):
    texts = [frame.format(body) for body in bodies]
    assert cleaned(texts) == texts


@pytest.mark.parametrize("names", [("HAMLET", "HORATIO"), ("Hamlet", "Horatio", "Ophelia")])
def test_a_speaker_who_opens_a_document_stays(bodies, names):
    speeches = [f"{names[n % len(names)]}\n{body}" for n, body in enumerate(bodies)]
    assert cleaned(speeches) == speeches
    if names[0].isupper():
        assert cleaned([f"Read more plays at our site\n{text}" for text in speeches]) == speeches


def test_shakespeare_loses_no_speaker(shared):
    speeches = shared("data/tinyshakespeare.txt").read_text().split("\n\n")
    scenes = ["\n\n".join(speeches[at : at + 10]) for at in range(0, len(speeches), 10)]
    assert {*boilerplate_of(speeches), *boilerplate_of(scenes)} == {"3 KING HENRY VI"}  # a header


def test_a_line_must_be_in_eight_documents_or_in_nearly_all(bodies):
    def with_banner(count, total):
        return [f"Sent from my telephone\n{b}" for b in bodies[:count]] + bodies[count:total]

    for count, total, removed in [(8, 30, 8), (7, 30, 0), (3, 4, 3), (2, 2, 0), (3, 6, 0)]:
        assert boilerplate_of(with_banner(count, total)).total() == removed


def test_copies_of_one_document_are_not_many_documents(bodies):
    assert not boilerplate_of(["\n".join(bodies[:3])] * 20 + bodies[3:])


def test_censuses_merge_to_the_same_in_any_grouping(bodies):
    texts = [f"Sent from my telephone\n{body}" for body in bodies]
    whole = Census.merged([Census.of(texts)])
    pieces = [Census.merged([Census.of(texts[at::7])]) for at in (6, 0, 1, 2, 3, 4, 5, 0)]
    assert all(map(np.array_equal, vars(Census.merged(pieces)).values(), vars(whole).values()))


def test_a_full_census_keeps_the_commonest_and_the_newest_lines(prose, monkeypatch):
    monkeypatch.setattr(repeated_lines, "_MOST_SINGLES", 50)
    census = Census.merged([Census.of(prose(500, seed=1))])
    texts = [f"Sent from my telephone\n{body}" for body in prose(8)]
    for text, others in zip(texts, np.reshape(prose(160, seed=2), (8, 20)), strict=True):
        census = Census.merged([census, Census.of([text, *others])])
    assert len(census.lines) == 50 + 8 + 8
    assert census.boilerplate(texts) == [[0]] * 8


def test_a_removed_line_leaves_no_hole():
    assert without_lines("a\n\nx\n\nb\nx\nc\n\n\nd\n\nx\n", [2, 5, 11]) == "a\n\nb\nc\n\n\nd\n"
