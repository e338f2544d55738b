from pathlib import Path

import pytest

from tokenloom.recipe.load import load_recipe

GERMAN = (
    "Die Fähre Nummer {} fährt im Winter nur zweimal am Tag, und bei Sturm fährt sie gar nicht."
)
ENGLISH = "Ferry number {} sails only twice a day in the winter, and not at all during a storm."
BANNER = "Willkommen bei der Hafenzeitung, dem Blatt für die ganze Küste"


@pytest.fixture
def init(command, tmp_path, monkeypatch):
    """Run `init` on a folder of these files, and return what it printed and the recipe."""

    def run(files):
        monkeypatch.chdir(tmp_path)
        Path("in").mkdir()
        for name, data in files.items():
            Path("in", name).write_bytes(data.encode() if isinstance(data, str) else data)
        return command("init", "in"), load_recipe("recipe.yaml")

    return run


def test_a_banner_and_a_second_language_turn_the_cleaners_on(init, make):
    def page(n):
        return make.page(BANNER, *map(GERMAN.format, range(n, n + 3)), ENGLISH.format(n))

    said, recipe = init({f"{n}.html": page(10 * n) for n in range(12)})
    assert (recipe.prepare.drop_repeated_lines, recipe.prepare.language) == (True, ("de",))
    assert '12 of 12 documents have the line "Willkommen' in said.out
    assert "the text is 77% de and 23% en" in said.out
    assert list(recipe.prompts) == ["Die Fähre"]


def test_clean_text_gets_no_cleaner_and_no_shared_line_for_a_prompt(init):
    said, recipe = init({f"{n}.txt": f"{BANNER}\n{GERMAN.format(n)}" for n in range(2)})
    assert (recipe.prepare.drop_repeated_lines, recipe.prepare.language) == (False, ())
    assert (list(recipe.prompts), said.err) == (["Die Fähre"], "")


def test_an_even_mix_of_languages_is_left_to_the_user(init):
    said, recipe = init({f"{n}.txt": (GERMAN, ENGLISH)[n % 2].format(n) for n in range(12)})
    assert not recipe.prepare.language
    assert "set prepare.language" in said.out


def test_running_heads_in_a_single_pdf_are_noticed(init, make):
    pages = [["Hafenzeitung", f"Zeile {'x' * n} endet.", str(n)] for n in range(1, 5)]
    said, recipe = init({"a.pdf": make.pdf(*pages)})
    assert recipe.prepare.drop_repeated_lines
    assert "8 running heads" in said.out


@pytest.mark.parametrize(("read", "warns"), [("a.md", True), ("a.html", False)])
def test_a_folder_that_goes_mostly_unread_is_warned_of(init, make, read, warns):
    said, _ = init({read: make.page("Text."), "b.doc": ""} | {f"{n}.png": "" for n in range(7)})
    assert "7 .png files and b.doc (unknown format)" in said.err
    assert ("would go unread: 8 of 9 files (7 .png and 1 .doc)" in said.err) == warns
    assert ("warning" in said.err) == warns


@pytest.mark.parametrize("zipped", [False, True])
def test_a_workbook_s_column_of_prose_is_found(init, make, zipped):
    book = make.xlsx(One=[["n", "body"], *([n, GERMAN.format(n)] for n in range(12))])
    _, recipe = init({"a.zip": make.zipped({"b.xlsx": book})} if zipped else {"a.xlsx": book})
    assert recipe.prepare.text_field == "body"


def test_a_recipe_may_name_norwegian_without_quotes(tmp_path):
    for value in ("no", "[no, da]"):
        (tmp_path / "r.yaml").write_text(f"out: o\nprepare:\n  inputs: .\n  language: {value}\n")
        assert load_recipe(str(tmp_path / "r.yaml")).prepare.language[0] == "no"


def test_an_archive_is_judged_as_a_folder_is(init, make):
    records = "".join(f'{{"body": "{GERMAN.format(n)}"}}\n' for n in range(20))
    members = {"README.md": "Hello", "a.jsonl": records} | {f"{n}.odt": "" for n in range(9)}
    said, recipe = init({"a.zip": make.zipped(members)})
    assert recipe.prepare.text_field == "body"
    assert "(9 .odt)" in said.err
