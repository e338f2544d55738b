"""The reference page and the demo stay in step with the code."""

import runpy
import subprocess
import sys
from pathlib import Path

from tokenloom.recipe import load_recipe

ROOT = Path(__file__).resolve().parents[2]


def test_the_reference_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]()
    page = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    assert page == written, "run `make reference`"


def test_the_demo_trains_a_tokenizer_and_augments():
    recipe = load_recipe(ROOT / "examples/quickstart.yaml")
    assert recipe.inputs == [f"{ROOT}/examples/python_docs.py:documents"]
    assert recipe.prepare.tokenizer.startswith("train:")
    assert recipe.prepare.augment


def test_the_demo_s_text_is_read_without_importing_what_it_documents():
    script = (
        "import json, runpy, sys\n"
        "texts = list(runpy.run_path(sys.argv[1])['documents']())\n"
        "assert json.dumps.__doc__.partition('\\n')[0] in ''.join(texts)\n"
        "assert not {'antigravity', 'this', 'asyncio'} & set(sys.modules)\n"
        "print(sum(map(len, texts)))\n"
    )
    words = [sys.executable, "-c", script, ROOT / "examples/python_docs.py"]
    assert 1_500_000 < int(subprocess.check_output(words)) < 3_000_000
