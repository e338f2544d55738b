import os
import shutil

import pytest

from tokenloom.cli.main import main
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.storage.local import LocalStorage


@pytest.fixture
def revise(tmp_path, capsys):
    """Run `remove` or `rebuild` on tmp_path/out, and return the dataset, verified."""

    def run(command, *words, out=tmp_path / "out"):
        words = [*words, *["--yes"] * (command == "remove")]
        assert main([command, str(out), *map(str, words)]) == 0, capsys.readouterr().err
        (dataset := Dataset.open(out)).verify()
        return dataset

    return run


@pytest.fixture
def refusal(tmp_path, capsys, files_of):
    """Run a command that must fail and change no file, and return what it said."""

    def run(command, *words):
        before = files_of(tmp_path / "out")
        capsys.readouterr()
        assert main([command, str(tmp_path / "out"), *map(str, words)]) != 0
        assert files_of(tmp_path / "out") == before
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def killed(tmp_path, monkeypatch):
    """Run a command, and yield copies of the folder as a kill before each change would leave it."""

    def run(command, *words):
        copies, out = [], tmp_path / "out"

        def noting(change):
            def noted(storage, *arguments, **keywords):
                if os.path.samefile(storage.root, out) if os.path.exists(storage.root) else False:
                    copies.append(shutil.copytree(out, tmp_path / f"killed-{len(copies)}"))
                return change(storage, *arguments, **keywords)

            return noted

        with monkeypatch.context() as patch:
            for name in "write", "create", "delete":
                patch.setattr(LocalStorage, name, noting(getattr(LocalStorage, name)))
            assert main([command, str(out), *words]) == 0
        return copies

    return run
