"""The documentation that ships inside Python, as a generator of documents.

    tokenloom prepare examples/python_docs.py:documents --out dataset

Docstrings are parsed out of the standard library's source: importing a module would run it.
"""

import ast
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

_SKIPPED_FOLDERS = {"dist-packages", "site-packages", "idle_test", "test", "tests"}
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def documents() -> Iterator[str]:
    """The language reference by topic, then the docstrings of each module."""
    for name in sorted(topics):
        yield topics[name]
    for path in _modules():
        yield from _docstrings(path)


def _modules() -> Iterator[Path]:
    for folder, subfolders, files in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = sorted(set(subfolders) - _SKIPPED_FOLDERS)
        yield from (Path(folder, name) for name in sorted(files) if name.endswith(".py"))


def _docstrings(path: Path) -> Iterator[str]:
    pending: list[ast.AST] = [ast.parse(path.read_bytes())]
    while pending:
        node = pending.pop()
        if isinstance(node, _DOCUMENTED):
            if docstring := ast.get_docstring(node):
                yield docstring
            pending += reversed(node.body)
