"""A parcel: the file beside the dataset from which remote workers get a job and the user's code.

The graph holds only the file's name, since Dataflow accepts a graph of 10 MB at most. Only the
workers of the job that sent a parcel ever open it, so its pickle is no stored format.

The request itself stays under 200 kB with 100,000 input files.
"""

import contextlib
import hashlib
import io
import pickle
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.runners.outcome import FOLDER
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.usercode.load import COPIES, UserCode

# Stages share a tokenizer and the user's objects, which are not thread-safe.
_one_at_a_time = threading.RLock()


@dataclass(frozen=True)
class Parcel:
    storage: Storage
    sha256: str  # a worker unpickles nothing but what the launcher wrote
    release: str

    @classmethod
    def send(cls, storage: Storage, content: object) -> Self:
        data = _packed(content)
        parcel = cls(storage, hashlib.sha256(data).hexdigest(), version("tokenloom"))
        storage.write(parcel.name, data)
        return parcel

    @property
    def name(self) -> str:
        return f"{FOLDER}/{self.sha256[:32]}.parcel"

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield the content. A process loads it once, and one thread at a time may use it."""
        with _one_at_a_time:
            yield _load(self).ready()


@dataclass(frozen=True)
class Enclosure:
    """Like a parcel, but it travels in the graph, for a step that has no dataset to put it in."""

    data: bytes

    @classmethod
    def of(cls, content: object) -> Self:
        return cls(_packed(content))

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        with _one_at_a_time:
            yield _load_enclosed(self.data).ready()


class _Loaded(NamedTuple):
    content: Any
    folders: list[str]  # in which the user's code finds its imports

    def ready(self) -> Any:
        """Return the content. Loading another since, for another step, took the folders away."""
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        return self.content


def _packed(content: object) -> bytes:
    packer = _Packer(packed := io.BytesIO())
    packer.dump(content)
    return pickle.dumps((packer.files, packed.getvalue()))


def _unpacked(data: bytes) -> _Loaded:
    files, content = pickle.loads(data)
    unpacker = _Unpacker(content, _install(files) if files else "")
    return _Loaded(unpacker.load(), unpacker.folders)


_load_enclosed = lru_cache(maxsize=16)(_unpacked)


class _Packer(pickle.Pickler):
    """Collects the source files of any user's code that it pickles."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.files: dict[str, bytes] = {}

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, UserCode):
            return None
        self.files |= {str(path): source for path, source in value.sources().items()}
        return vars(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, root: str) -> None:
        super().__init__(io.BytesIO(data))
        self._root = root
        self.folders: list[str] = []

    def persistent_load(self, fields: Any) -> UserCode:
        code = UserCode(**fields).copied_to(self._root)
        self.folders += [code.folder] * bool(code.folder)
        return code


@lru_cache(maxsize=1)
def _load(parcel: Parcel) -> _Loaded:
    path = parcel.storage.path(parcel.name)
    if (installed := version("tokenloom")) != parcel.release:
        raise TokenloomError(
            f"a worker has tokenloom {installed}, and the job was made by {parcel.release}.",
            advice="Install the same release on both.",
        )
    try:
        data = parcel.storage.read(parcel.name)
    except FileNotFoundError:
        raise TokenloomError(
            f"a worker cannot find {path}.",
            advice="--out must be on gs://, or on a disk that every worker has at the same path.",
        ) from None
    if hashlib.sha256(data).hexdigest() != parcel.sha256:
        raise TokenloomError(
            f"{path} has changed since the job was sent.", advice="Send the job again."
        )
    return _unpacked(data)


def _install(files: dict[str, bytes]) -> str:
    """Write the user's files to a new folder, and return it.

    A worker may outlive many jobs, so it forgets the modules that it imported for earlier ones.
    """
    home = _home().name
    sys.path[:] = [folder for folder in sys.path if not folder.startswith(home)]
    for name, module in list(sys.modules.items()):
        fields = getattr(module, "__dict__", {})
        if home in f"{fields.get('__file__')} {fields.get('__spec__')}":
            del sys.modules[name]
    root = tempfile.mkdtemp(prefix=COPIES, dir=home)
    for name, source in files.items():
        path = Path(root + name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source)
    return root


@cache
def _home() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="tokenloom-")
