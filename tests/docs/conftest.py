import re
import textwrap
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
README, MANUAL = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))
FENCED = re.compile(r"^( *)```([^\n`]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Page:
    path: Path

    @property
    def blocks(self):
        """What follows each opening fence, and the code."""
        found = FENCED.findall(self.path.read_text(encoding="utf-8"))
        return [(tag, textwrap.dedent(code)) for _, tag, code in found]

    @property
    def prose(self):
        return FENCED.sub("", self.path.read_text(encoding="utf-8"))


@pytest.fixture(params=[README, *MANUAL], ids=lambda path: path.stem)
def page(request):
    return Page(request.param)


@pytest.fixture(params=MANUAL, ids=lambda path: path.stem)
def manual_page(request):
    return Page(request.param)


@pytest.fixture
def readme():
    return Page(README)


@pytest.fixture(scope="session")
def targets():
    """Those of the Makefile."""
    return set(re.findall(r"^([a-z][a-z0-9-]*):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@pytest.fixture(scope="session")
def beam_flags():
    """Read from Beam's source, since importing it takes seconds."""
    beam = Path(find_spec("apache_beam").origin).parent
    files = ["options/pipeline_options.py", "runners/dask/dask_runner.py"]
    return {flag for f in files for flag in re.findall(r"'(--\w+)'", (beam / f).read_text())}
