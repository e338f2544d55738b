"""The user's own functions: finding them, loading them on workers, and reporting their errors."""

import ast
import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import os
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import TokenloomError, did_you_mean
from tokenloom.pipeline.usercode.fingerprint import LIBRARIES, fingerprint, name_of

_REFERENCE = re.compile(r"(?P<place>.+\.py|[A-Za-z_][\w.]*):(?P<name>[A-Za-z_]\w*)")
_OURS = str(Path(__file__).parents[1])
COPIES = "tokenloom-code-"  # This begins the name of a worker's folder of the user's files.
# These errors come from the machine or the installation, so no document is rejected for them.
NOT_THE_DOCUMENT = (OSError, MemoryError, ImportError)


def names_code(text: str) -> bool:
    """Tell whether this has the form FILE.py:NAME or MODULE:NAME."""
    return _REFERENCE.fullmatch(text) is not None


@dataclass(frozen=True)
class UserCode:
    """A callable, in a form that another process can load."""

    name: str  # FILE.py:NAME without the folder, MODULE:NAME, or a function's own name.
    digest: str  # It changes when the code is edited.
    place: str = ""  # A file's full path, or a module's name.
    pickled: bytes = b""  # The callable itself, if it was passed from Python.
    file: str = ""  # The file that defines it, unless that is part of an installed library.
    folder: str = ""  # Where that file's imports are looked for.

    def sources(self) -> dict[Path, bytes]:
        """Return what another machine needs: this file, and the user's files that it imports."""
        return _sources(Path(self.file), Path(self.folder)) if self.file else {}

    def copied_to(self, root: str) -> "UserCode":
        """Return this code for a worker that has each of `sources` at its path under `root`."""
        if not self.file:
            return self
        place = root + self.place if self.place == self.file else self.place
        return dataclasses.replace(
            self, place=place, file=root + self.file, folder=root + self.folder
        )

    def resolve(self) -> Any:
        """Return the object that the name stands for. This runs the user's file."""
        if self.folder and self.folder not in sys.path:
            sys.path.append(self.folder)
        with blamed(self.name, "to load"):
            if self.pickled:
                return cloudpickle.loads(self.pickled)
            is_file = self.place.endswith(".py")
            module = _run(self.place, self.digest) if is_file else import_module(self.place)
        name = self.name.rpartition(":")[2]
        if not hasattr(module, name):
            raise TokenloomError(f"{self.place} has no {name}.{did_you_mean(name, vars(module))}")
        return getattr(module, name)

    def load(self) -> Callable[..., Any]:
        """Return the function. A class is instantiated once per process, for costly set-up."""
        return _load(self)

    def __str__(self) -> str:
        return f"{self.name} (code {self.digest[:8]})"


def find_code(reference: Any) -> UserCode:
    """Find and digest FILE.py:NAME, MODULE:NAME or a callable."""
    if callable(reference):
        inner = reference
        while isinstance(inner, functools.partial):
            inner = inner.func
        module = sys.modules.get(getattr(inner, "__module__", ""))
        home = _home(getattr(module, "__name__", ""), getattr(module, "__file__", None))
        return UserCode(name_of(reference), fingerprint(reference), "", _pickle(reference), *home)
    match = _REFERENCE.fullmatch(reference) if isinstance(reference, str) else None
    if match is None:
        raise TokenloomError(f"{reference} names no function.", advice="Write FILE.py:NAME.")
    place, name = match["place"], match["name"]
    if place.endswith(".py"):
        path = Path(os.path.abspath(os.path.expanduser(place)))
        if not path.is_file():
            raise TokenloomError(f"{place} does not exist.")
        file, folder = str(path), str(path.parent)
        return UserCode(f"{path.name}:{name}", _digest_of_file(path), file, b"", file, folder)
    try:
        spec = importlib.util.find_spec(place)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        raise TokenloomError(
            f"there is no module {place}.", advice=f"For a file, write {place}.py:{name}."
        )
    origin = Path(spec.origin or "")
    digest = _digest_of_file(origin) if origin.is_file() else ""
    return UserCode(reference, digest, place, b"", *_home(place, spec.origin))


def _home(module: str, file: str | None) -> tuple[str, str]:
    """Return a module's file and the folder that it is imported from, unless it is a library's."""
    if not file or not file.endswith(".py") or file.startswith(LIBRARIES):
        return "", ""
    path = Path(os.path.abspath(file))
    depth = module.count(".") + (path.stem == "__init__")
    return str(path), str(path.parents[min(depth, len(path.parents) - 1)])


@contextlib.contextmanager
def blamed(name: str, doing: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that points at their line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise blame(name, doing, error) from error


def blame(name: str, doing: str, error: BaseException) -> TokenloomError:
    """Make an error from one that the user's code raised. Its advice is the line to look at."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(("<frozen", _OURS))
    ]
    own = [frame for frame in frames if not frame.filename.startswith(LIBRARIES)] or frames
    where = ""
    if own and not isinstance(error, SyntaxError):
        file = re.sub(f".*/{COPIES}[^/]*", "", own[-1].filename)
        where = f"{file}, line {own[-1].lineno}: {own[-1].line or ''}"
    return TokenloomError(f"{name} failed {doing}: {type(error).__name__}: {error}", advice=where)


@functools.lru_cache(maxsize=32)
def _load(code: UserCode) -> Callable[..., Any]:
    found = code.resolve()
    if inspect.isclass(found):
        with blamed(code.name, "to set up"):
            found = found()
    if not callable(found):
        raise TokenloomError(f"{code.name} is a {type(found).__name__}, not a function.")
    return found


@functools.lru_cache(maxsize=32)
def _run(path: str, digest: str) -> types.ModuleType:
    """Run a file as a module, from its source, because cached bytecode can miss a quick edit."""
    module = types.ModuleType(f"{Path(path).stem}_{digest}")
    module.__file__ = path
    sys.modules[module.__name__] = module
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return module


def _digest_of_file(path: Path) -> str:
    """Digest the file, and the files beside it that it imports."""
    return xxh3_64_hexdigest(b"\0".join(_sources(path, path.parent).values()))


def _sources(path: Path, root: Path) -> dict[Path, bytes]:
    """Read a file and every file under `root` that it imports, directly or not."""
    sources: dict[Path, bytes] = {}
    packages = [folder / "__init__.py" for folder in path.parents if root in folder.parents]
    pending = [*packages, path]
    while pending:
        file = pending.pop()
        if file in sources or not file.is_file():
            continue
        sources[file] = file.read_bytes()
        with contextlib.suppress(SyntaxError, ValueError):  # Loading it will report the fault.
            for node in ast.walk(ast.parse(sources[file])):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    base = module.split(".") if (module := getattr(node, "module", "")) else []
                    level = min(getattr(node, "level", 0), len(file.parents))
                    folder = file.parents[level - 1] if level else root
                    for name in [base, *([*base, *a.name.split(".")] for a in node.names)]:
                        for depth in range(1, len(name) + 1):  # Each package on the way runs too.
                            stem = folder.joinpath(*name[:depth])
                            pending += [Path(f"{stem}.py"), stem / "__init__.py"]
    return sources


def _pickle(function: Any) -> bytes:
    """Pickle by value if possible, since a worker may be unable to import the caller's module."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module and not (getattr(module, "__file__", None) or "").startswith(LIBRARIES):
        cloudpickle.register_pickle_by_value(module)
        try:
            with contextlib.suppress(Exception):
                return bytes(cloudpickle.dumps(function))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise TokenloomError(
            f"{name_of(function)} cannot be sent to workers: {error}.",
            advice="Pass a class instead, and make that object in its __init__.",
        ) from None
