"""The local runner's processes.

Beam's own worker processes each import Beam, which takes seconds, and talk over ports. So Beam
runs the graph in this process, and hands each stage's elements to a pool that needs no Beam.
"""

import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, Self

from tokenloom.errors import TokenloomError
from tokenloom.pipeline.job import Job, shared_tokenizer
from tokenloom.pipeline.reading import Task
from tokenloom.pipeline.stages.read import read
from tokenloom.pipeline.stages.tally import TALLIES
from tokenloom.pipeline.stages.write import write
from tokenloom.progress import Progress

_SMALL_JOB = 4 << 20  # bytes of input that one process handles before others have started
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
_running: dict[str, "Workers"] = {}


class WorkerDied(TokenloomError):
    pass


def of(job: Job) -> "Workers":
    return _running[job.storage.root]


class Workers:
    def __init__(self, job: Job, tasks: Sequence[Task]) -> None:
        self._job, self._pool = job, None
        self._failure: BaseException | None = None
        self._began = time.monotonic()
        size = sum(task.size for task in tasks)
        small = size * (1 + (job.settings.copies or 0)) < _SMALL_JOB
        if job.settings.workers == 1 or (job.settings.workers is None and small):
            return
        import loky

        count = job.settings.workers or loky.cpu_count()
        self._pool = loky.ProcessPoolExecutor(
            count, initializer=_begin, initargs=(os.getpid(),), env=_ONE_THREAD
        )
        # Started now, the first stage runs while this process imports Beam.
        self._reading = {task.number: self._pool.submit(read, job, task) for task in tasks}
        for _ in range(count):
            self._pool.submit(_load_tokenizer, job)

    def __enter__(self) -> Self:
        _running[self._job.storage.root] = self
        return self

    def __exit__(self, *_: object) -> None:
        del _running[self._job.storage.root]
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
        if self._failure is not None:
            raise self._failure

    def run(self, stage: Callable[[Job, Any], Iterable[Any]], elements: Sequence[Any]) -> list[Any]:
        """A failed stage gives nothing, so the graph ends without a commit. The error is raised on
        leaving the `with` block: Beam would print it with a traceback and change its message."""
        try:
            return [] if self._failure else self._run(stage, elements)
        except BrokenProcessPool:
            self._failure = WorkerDied(
                "a worker process died: it was killed, ran out of memory or crashed in your code.\n"
                "The same command goes on from here; fewer --workers need less memory."
            )
        except BaseException as error:
            self._failure = error
        return []

    def _run(
        self, stage: Callable[[Job, Any], Iterable[Any]], elements: Sequence[Any]
    ) -> list[Any]:
        if stage is read:
            label, unit, sizes = "Reading", "bytes", [task.size for task in elements]
        elif stage is write:
            label, unit, sizes = "Packing", "buckets", [int(key != TALLIES) for key, _ in elements]
        else:
            label, unit, sizes = "", "", [0] * len(elements)
        outputs: list[Any] = []
        began = self._began if stage is read and self._pool else None
        with Progress(label, sum(sizes), unit, since=began) as progress:
            if self._pool is None or (len(elements) == 1 and stage is not read):
                for element, size in zip(elements, sizes, strict=True):
                    outputs += stage(self._job, element)
                    progress.advance(size)
                return outputs
            futures = [
                self._reading[e.number] if stage is read else self._pool.submit(stage, self._job, e)
                for e in elements
            ]
            size_of = dict(zip(futures, sizes, strict=True))
            for future in as_completed(futures):
                outputs += future.result()
                progress.advance(size_of[future])
        return outputs


def _begin(parent: int) -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(100_000)  # stages hold long lists, which every collection would walk
    threading.Thread(target=watch, daemon=True).start()


def _load_tokenizer(job: Job) -> None:
    if job.tokenizer is not None:
        shared_tokenizer(job.storage, job.tokenizer).encode_batch([])
