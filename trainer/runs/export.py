"""Putting a model's files where the user asked, without harming what is there."""

import contextlib
import dataclasses
import filecmp
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import Storage, scheme
from tokenloom.pipeline.storage.gcs import mapped
from tokenloom.trainer.model import huggingface
from tokenloom.trainer.model.config import family_of
from tokenloom.trainer.runs.checkpoints import sync
from tokenloom.trainer.runs.locate import locate
from tokenloom.trainer.runs.mirror import scratch_folder

MARKER = ".tokenloom-export"  # lists the files that a later export may replace
_PARTIAL = ".tokenloom-partial"
_GGUF_MAGIC = b"GGUF"


def is_gguf(out: str | os.PathLike[str]) -> bool:
    return os.fspath(out).lower().endswith(".gguf")


def export(model_name: str, out: str | os.PathLike[str]) -> None:
    """Make `out` a folder that transformers loads, or NAME.gguf a file that llama.cpp loads.

    A checkpoint is such a folder already, so that is a copy without the optimizer's state. Neither
    needs TensorFlow.
    """
    if is_gguf(out):
        from tokenloom.trainer.runs.gguf import write_gguf

        return _publish_gguf(os.fspath(out), partial(write_gguf, locate(model_name)))
    files = locate(model_name).files()

    def copy(folder: Path) -> None:
        for name, path in files.items():
            shutil.copyfile(path, folder / name)

    publish(out, copy)


def export_with_context(model_name: str, out: str, context: int) -> None:
    """Export a model for longer rows than it has learned. GPT-2's last position serves the rest."""
    model = locate(model_name)
    field = "n_positions" if family_of(model.config) == "gpt2" else "max_position_embeddings"
    config = dataclasses.replace(model.config, **{field: context})
    tensors = {name: tensor for _, name, tensor in model.tensors()}
    for name in (name for name in tensors if name.endswith("wpe.weight")):
        tensors[name] = np.pad(tensors[name], [(0, context - len(tensors[name])), (0, 0)], "edge")
    publish(out, lambda folder: huggingface.write_folder(folder, config, tensors, model.tokenizer))


def publish(out: str | os.PathLike[str], write: Callable[[Path], None]) -> None:
    """Give `out` the files that `write` puts in an empty folder.

    They replace those of an earlier export and no others. Whenever the process dies, `out` does
    not load as a mix of two models.
    """
    if scheme(os.fspath(out)):
        return _upload(open_storage(os.fspath(out)), write)
    folder = Path(out)
    if os.path.lexists(folder) and not folder.is_dir():
        raise TokenloomError(f"{folder} is a file.", advice="Name a folder to export to.")
    is_new = not folder.exists()
    staged = folder.with_name(f".{folder.name}{_PARTIAL}") if is_new else folder / _PARTIAL
    try:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        write(staged)
        names = {path.name for path in staged.iterdir()}
        (staged / MARKER).write_text("\n".join(sorted(names)))
        for path in staged.iterdir():
            sync(path)
        if is_new:
            sync(staged)
            sync(staged.rename(folder).parent)
        else:
            _move_in(staged, names, folder)
    except OSError as error:
        raise TokenloomError(f"cannot write {folder}: {error.strerror or error}.") from None
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _upload(storage: Storage, write: Callable[[Path], None]) -> None:
    """Publish to a bucket. Nothing loads without the config: delete it first, write it last."""
    with scratch_folder() as staged:
        write(staged)
        names = set(os.listdir(staged))
        earlier = _replaceable(storage, names)
        for name in (huggingface.CONFIG, *(earlier - names)):
            storage.delete(name)
        storage.write(MARKER, "\n".join(sorted(names)).encode())
        for name in sorted(names, key=lambda name: name == huggingface.CONFIG):
            storage.write(name, (staged / name).read_bytes())


def _replaceable(out: Storage, names: set[str]) -> set[str]:
    """Return the files of an earlier export, and refuse to replace any other."""
    present = set(out.names())
    marked = out.read(MARKER).decode().splitlines() if MARKER in present else []
    earlier = present.intersection(marked)
    if foreign := sorted((names & present) - earlier):
        raise TokenloomError(
            f"{out.root} holds {listed(foreign)}, which no export put there and this one would "
            "replace.",
            advice="Name a new or empty folder.",
        )
    return earlier


def _move_in(staged: Path, names: set[str], folder: Path) -> None:
    earlier = _replaceable(open_storage(str(folder)), names)
    same = {name for name in names & earlier if filecmp.cmp(staged / name, folder / name, False)}
    changed = (names | earlier) - same
    if not changed:
        return
    # One changed file is one atomic rename. For more, the config is deleted first and comes back
    # last, because nothing loads the folder without it.
    if len(changed) > 1:
        changed.add(huggingface.CONFIG)
        (folder / huggingface.CONFIG).unlink(missing_ok=True)
    for name in earlier - names:
        (folder / name).unlink(missing_ok=True)
    for name in (MARKER, *sorted(changed & names, key=lambda name: name == huggingface.CONFIG)):
        (staged / name).replace(folder / name)


def _publish_gguf(out: str, write: Callable[[Path], None]) -> None:
    """Make `out` the file that `write` writes. Until that is whole, an earlier one stays."""
    try:
        if scheme(out):
            _upload_gguf(out, write)
        else:
            _save_gguf(Path(out), write)
    except OSError as error:
        raise TokenloomError(f"cannot write {out}: {error.strerror or error}.") from None


def _save_gguf(path: Path, write: Callable[[Path], None]) -> None:
    if path.is_dir():
        raise TokenloomError(f"{path} is a folder.", advice="Name a file to export to.")
    if os.path.lexists(path):
        _require_gguf(open_storage(str(path.parent)), path.name, path.is_file())
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}{_PARTIAL}")
    try:
        write(staged)
        sync(staged)
        sync(staged.replace(path).parent)
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()


def _upload_gguf(url: str, write: Callable[[Path], None]) -> None:
    folder, name = url.rsplit("/", 1)
    if not scheme(folder):
        raise TokenloomError(f"{url} names a bucket.", advice="Name a file in it to export to.")
    storage = open_storage(folder)
    if storage.exists(name):
        _require_gguf(storage, name, storage.size(name) > 0)
    with scratch_folder() as staged:
        write(staged / name)
        with (staged / name).open("rb") as file:
            storage.write(name, mapped(file, (staged / name).stat().st_size))


def _require_gguf(storage: Storage, name: str, can_be_read: bool) -> None:
    if not can_be_read or storage.read(name, range(len(_GGUF_MAGIC))) != _GGUF_MAGIC:
        raise TokenloomError(
            f"{storage.path(name)} exists and is no GGUF file, so it is not replaced.",
            advice="Name another file.",
        )
