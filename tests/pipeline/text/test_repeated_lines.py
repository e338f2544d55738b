import random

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
        "/* This is free, and you may pass it on\n   under the terms that came with it. */\n{0}",
        "FROM python:3\nWORKDIR /app\nRUN echo {0}\nUSER app",
        "#!/bin/sh\ncase $1 in\nconfigure)\ncat <<EOF\n{0}\nAll is set up now\nEOF",
        "<|user|>\n{0}\n<|assistant|>\n{0}!\n<|end|>",
        "{0}\n| Name | Type |\n|---|---|\n1 teaspoon salt.\n{0}!",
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


@pytest.mark.parametrize(
    "names", [("HAMLET", "FIRST CLOWN"), ("Hamlet", "Horatio", "Duke of Venice"), ("太郎", "花子")]
)
def test_a_dialogue_keeps_its_speakers_and_their_short_replies(prose, names):
    rng = random.Random(0)
    speeches = [*prose(400), *["Yes.", "I do not know.", "(under her breath)\nNo."] * 40]
    scenes = [
        "\n\n".join(f"{rng.choice(names)}\n{rng.choice(speeches)}" for _ in range(8))
        for _ in range(60)
    ]
    assert cleaned(scenes) == scenes
    assert cleaned([f"Read more plays at our site\n{scene}" for scene in scenes]) == scenes


@pytest.mark.parametrize(
    "endings", [("positive", "negative"), ("Answer: Yes, it is.", "Answer: No.")]
)
def test_a_label_at_a_document_s_end_stays(bodies, endings):
    texts = [f"{body}\n{endings[n % 2]}" for n, body in enumerate(bodies)]
    assert cleaned(texts) == texts


def test_versions_of_one_text_keep_it(bodies):
    drafts = ["\n".join([f"Draft {n}", *bodies[:4]]) for n in range(9)]
    assert cleaned(drafts + bodies[4:])[:9] == drafts


def test_markdown_loses_the_links_below_its_title(bodies):
    texts = [f"# Part {n}\n\n{body}\n\n| a | b |\n|---|---|" for n, body in enumerate(bodies)]
    linked = [text.replace("\n\n", "\n\n[Home](/) | [Guide](/g)\n\n", 1) for text in texts]
    assert cleaned(linked) == texts


def test_a_listing_loses_the_banner_above_it(bodies):
    listings = [f'int main() {{\n  puts("{body}");\n  return 0;\n}}' for body in bodies]
    assert cleaned([f"Welcome to the Harbour Gazette\n{code}" for code in listings]) == listings


def test_shakespeare_loses_no_speaker(shared):
    speeches = shared("data/tinyshakespeare.txt").read_text().split("\n\n")
    scenes = ["\n\n".join(speeches[at : at + 10]) for at in range(0, len(speeches), 10)]
    assert {*boilerplate_of(speeches), *boilerplate_of(scenes)} == set()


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
