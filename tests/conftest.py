import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Cloud clients would otherwise probe a metadata address.
os.environ.update(NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """A path under the folder of real text beside the checkout. Skips where it is absent."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
        return SHARED / name

    return find


@pytest.fixture(scope="session")
def cli():
    """Run the command line in a new process. It must end as `ok` says, and without a traceback."""

    def run(*arguments, ok=True, **keywords):
        command = [sys.executable, "-m", "tokenloom", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **keywords)
        assert (result.returncode == 0) == ok, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def write_jsonl():
    def write(path, texts):
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path

    return write
