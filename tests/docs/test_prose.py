"""What the pages name exists: links, anchors, commands, flags, recipe keys, targets and files."""

import dataclasses
import re
import runpy
from pathlib import Path

import tokenloom
from tokenloom.cli.commands import COMMANDS, parser_for
from tokenloom.recipe.keys import KEYS, SECTIONS

ROOT = Path(__file__).resolve().parents[2]
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# Of Docker, gcloud, pip and TensorBoard.
FOREIGN_FLAGS = {
    "--build-arg",
    "--find-links",
    "--logdir",
    "--parameters",
    "--profile",
    "--volumes",
}


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", page.prose)]


def anchors(page):
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.+)", page.prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_reference_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == written, "run `make reference`"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [path.name for path in ROOT.glob("docs/*.md") if f"docs/{path.name}" not in readme] == []


def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.prose):
        file, _, anchor = link.partition("#")
        path = page.path.parent / file if file else page.path
        assert path.exists(), link
        assert not anchor or anchor in anchors(dataclasses.replace(page, path=path)), link


def test_commands_and_flags_exist(page, beam_flags):
    ours = {name: set(parser_for(name).flags) for name in COMMANDS}
    scripts = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("benchmarks/*.py"))
    of_scripts = set(re.findall(r'"(--[a-z-]+)"', scripts))
    anyone_s = set().union(*ours.values(), beam_flags, of_scripts, FOREIGN_FLAGS, ["--version"])
    for span in spans(page):
        if command := re.match(r"tokenloom ([a-z]+)", span):
            assert command[1] in ours, span
        known = ours.get(span.removeprefix("tokenloom ").partition(" ")[0], anyone_s)
        assert set(FLAG.findall(span.partition(" -- ")[0])) <= known, span


def test_recipe_keys_python_names_and_make_targets_exist(page, targets):
    for span in spans(page):
        key = re.match(rf"(--set )?((?:{'|'.join(SECTIONS)})\.(?!py\b|yaml\b|log\b)[a-z_]+)", span)
        assert not key or key[2] in KEYS, span
        name = re.match(r"tokenloom\.(?!pipeline|trainer|json)([A-Za-z]\w*)", span)
        assert not name or name[1] in ("beam", *tokenloom.__all__), span
        target = re.match(r"make ([a-z][a-z0-9-]*)", span)
        assert not target or target[1] in targets, span


def test_the_repository_s_files_exist(page):
    folders = "benchmarks|docker|docs|examples|pipeline|tests|tokenloom|trainer"
    for span in spans(page):
        for name in re.findall(rf"(?<![\w/.-])(?:{folders})/[a-z0-9_./*-]*(?![\w./*-])", span):
            assert any(ROOT.glob(name.rstrip("/"))), span
