"""The answers that `--augment rewrite` has paid for, kept beside the dataset.

Each answer is a file, written as it arrives and never replaced. So a killed job loses only the
requests that were under way, and two workers that ask the same question use the same answer. A
name begins with its document's hash, as the index has it, so one document's answers can be deleted.
"""

import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import orjson

from tokenloom.base.errors import TokenloomError, check_format
from tokenloom.pipeline.storage.base import WORK, Storage

FORMAT = 1
FOLDER = "rewrites"
_NAME = re.compile(rf"{FOLDER}/[0-9a-f]{{2}}/[0-9a-f]{{32}}-[0-9a-f]{{32}}\.json")
_asking = threading.Lock()
_HANDOVER_SECONDS = 1.0


class Answer(NamedTuple):
    text: str
    cut_off: bool


def name_of(document: bytes, request: bytes) -> str:
    """Name an answer by the hashes of the original document and of the request."""
    return f"{FOLDER}/{document[:1].hex()}/{document.hex()}-{request.hex()}.json"


def read(storage: Storage, name: str) -> Answer | None:
    try:
        fields = dict(orjson.loads(storage.read(name)))
        check_format(storage.path(name), fields.pop("format"), FORMAT)
        answer = Answer(**fields)
        if isinstance(answer.text, str) and isinstance(answer.cut_off, bool):
            return answer
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError):
        pass
    raise TokenloomError(
        f"{storage.path(name)} is damaged.", advice="Delete it, and its request is sent again."
    )


def keep(storage: Storage, name: str, answer: Answer) -> Answer:
    """Store an answer, and return the one that counts: another worker's, if that came first."""
    data = orjson.dumps({"format": FORMAT, **answer._asdict()}, option=orjson.OPT_APPEND_NEWLINE)
    return answer if storage.create({name: data}) else read(storage, name) or answer


@contextlib.contextmanager
def turn_to_ask(storage: Storage) -> Iterator[None]:
    """Let one worker ask at a time, so that a limit on requests holds for the whole job.

    A bucket has no lock that is cheap enough, so there only the threads of a process take turns.
    """
    if storage.is_remote:
        with _asking:
            yield
        return
    os.makedirs(storage.path(WORK), exist_ok=True)
    folder = os.open(storage.path(WORK), os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            fcntl.flock(folder, fcntl.LOCK_EX)
            # The turn also comes when a stopped job's workers end, one after another. A request
            # that this one began before its own end would be paid for and lost.
            time.sleep(_HANDOVER_SECONDS)
        yield
    finally:
        os.close(folder)


def copy(source: Storage, target: Storage) -> None:
    """Give another dataset the answers that it lacks."""
    names = sorted(_listed(source) - _listed(target))
    source.each(lambda name: target.create({name: source.read(name)}), names)


def delete(storage: Storage, is_gone: Callable[[bytes], bool]) -> None:
    """Delete the answers for the documents of some hashes."""
    names = [n for n in _listed(storage) if is_gone(bytes.fromhex(os.path.basename(n)[:32]))]
    storage.each(storage.delete, names)


def _listed(storage: Storage) -> set[str]:
    folders = storage.each(storage.names, storage.names(FOLDER))
    return {name for names in folders for name in names if _NAME.fullmatch(name)}
