"""The local runner: Beam runs the graph in this process, and a pool of processes does the work.

Beam's own worker processes would each import Beam, which takes seconds, and talk over ports. The
pool needs no Beam, and begins to read while this process is still importing it.
"""

import contextlib
import gc
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import resource_tracker
from typing import Any, NamedTuple, Self

from tokenloom.base.progress import Progress
from tokenloom.pipeline.formats import cost_of
from tokenloom.pipeline.graph import StageFunction, stages
from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job, WorkerDied, shared_tokenizer
from tokenloom.pipeline.stages.accounting import TALLIES
from tokenloom.pipeline.stages.read import read
from tokenloom.pipeline.stages.survey import survey
from tokenloom.pipeline.stages.write import write

_SMALL_JOB = 4 << 20  # one process handles this many bytes before others would have started
_LEAK_BYTES = 2_000_000_000  # a worker that has grown by this much is replaced between two tasks
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}
# Each task frees the memory that the next one needs. A worker keeps that memory, in huge pages, so
# that it is not faulted in again.
_ONE_HEAP = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=0x2000000"
    ":glibc.malloc.trim_threshold=0x10000000",
}


class _StageProgress(NamedTuple):
    label: str = ""
    unit: str = ""
    size_of: Callable[[Any], int] = lambda element: 0  # a bar that never advances is not shown


_PROGRESS: dict[StageFunction, _StageProgress] = {
    survey: _StageProgress("Counting lines", "bytes", lambda task: task.size),
    read: _StageProgress("Reading", "bytes", lambda task: task.size),
    write: _StageProgress("Packing", "buckets", lambda group: int(group[0] != TALLIES)),
}


class LocalRunner:
    """Runs one job after another on this machine. Its processes stay alive between the jobs."""

    def __init__(self, progress: bool = True) -> None:
        self._pool = _Pool()
        self._bars = _PROGRESS if progress else {}
        self._handle: Any = None  # by which Beam's steps find this object

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.stop()

    def __call__(self, job: Job, tasks: list[Task]) -> None:
        self._job, self._began = job, time.monotonic()
        self._failure: BaseException | None = None
        self._uses_pool = _is_worth_a_pool(job, tasks)
        try:
            self._reading = self._pool.start_reading(job, tasks) if self._uses_pool else {}

            from tokenloom.pipeline.runners import beam

            self._handle = self._handle or beam.share(self)
            beam.run_in_process(job, tasks, self._handle)
        except BaseException as error:
            self._failure = self._failure or error
        failure, self._failure, self._reading = self._failure, None, {}
        del self._job  # Beam keeps the last object that it shared alive
        if failure is None:
            return
        if self._uses_pool:
            self._pool.stop()  # or the rest of this job would go on writing
        if isinstance(failure, BrokenProcessPool):
            raise WorkerDied(
                "a worker process died: it was killed, ran out of memory or crashed in your code.",
                advice="The same command goes on from here; fewer --workers need less memory.",
            ) from None
        raise failure

    def run_stage(self, stage: StageFunction, elements: Sequence[Any]) -> list[Any]:
        """Beam calls this for each stage, with all of its input.

        After an error no stage gives any output, so the graph ends without a commit. The error is
        raised only then, because Beam would print it with a traceback and change its message.
        """
        try:
            return [] if self._failure else self._outputs(stage, elements)
        except BaseException as error:
            self._failure = error
            return []

    def _outputs(self, stage: StageFunction, elements: Sequence[Any]) -> list[Any]:
        bar = self._bars.get(stage, _StageProgress())
        sizes, since = list(map(bar.size_of, elements)), None
        results: Iterable[tuple[Iterable[Any], int]]
        if self._uses_pool and stage is stages(self._job)[0].function:
            results = _as_done([self._reading[task.number] for task in elements], sizes)
            since = self._began
        elif self._uses_pool and len(elements) > 1:
            results = _as_done([self._pool.submit(stage, self._job, e) for e in elements], sizes)
        else:
            results = zip((stage(self._job, e) for e in elements), sizes, strict=True)
        outputs: list[Any] = []
        with Progress(bar.label, sum(sizes), bar.unit, since=since) as progress:
            for result, size in results:
                outputs += result
                progress.advance(size)
        return outputs


def _is_worth_a_pool(job: Job, tasks: Sequence[Task]) -> bool:
    if job.settings.workers is not None:
        return job.settings.workers > 1
    size = sum(task.size for task in tasks) * (1 + (job.settings.copies or 0))
    # Extracting text takes so long that two tasks of it are worth two processes.
    extracts = any(cost_of(task.parts[0].source, job.settings) > 1 for task in tasks)
    return size >= _SMALL_JOB or (len(tasks) > 1 and extracts)


def _as_done(futures: list[Future[Any]], sizes: list[int]) -> Iterable[tuple[Any, int]]:
    size_of = dict(zip(futures, sizes, strict=True))
    return ((future.result(), size_of[future]) for future in as_completed(futures))


class _Pool:
    """Processes that start when a job first needs them, and serve later jobs too."""

    def __init__(self) -> None:
        self._executor: Any = None

    def start_reading(self, job: Job, tasks: Sequence[Task]) -> dict[int, Future[Any]]:
        """Submit every task to the first stage, and return the results to come by task number."""
        first = stages(job)[0].function
        if self._executor is not None:
            try:
                return {task.number: self.submit(first, job, task) for task in tasks}
            except BrokenProcessPool:  # a process died between two jobs
                self.stop()

        import loky

        loky.process_executor._MAX_MEMORY_LEAK_SIZE = _LEAK_BYTES  # loky's warning quotes this
        count = job.settings.workers or loky.cpu_count()
        environment = _ONE_HEAP | dict(os.environ) | _ONE_THREAD
        self._executor = loky.ProcessPoolExecutor(
            count, initializer=_set_up_worker, initargs=(os.getpid(),), env=environment
        )
        with _ctrl_c_blocked():
            self._executor.submit(int)  # the first task starts the processes
        reading = {task.number: self.submit(first, job, task) for task in tasks}
        for _ in range(count):
            self._executor.submit(_load_tokenizer, job)
        return reading

    def submit(self, stage: StageFunction, job: Job, element: Any) -> Future[Any]:
        return self._executor.submit(stage, job, element)

    def stop(self) -> None:
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
            self._executor = None


@contextlib.contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Processes that start meanwhile inherit the block, so Ctrl-C cannot break their imports."""
    resource_tracker.ensure_running()  # starting the tracker later would unblock the signal
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _set_up_worker(parent: int) -> None:
    """Make a worker leave Ctrl-C and SIGTERM to its parent, and end when its parent has ended."""
    import loky

    def watch_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    for sent_to_the_group in (signal.SIGINT, signal.SIGTERM):
        signal.signal(sent_to_the_group, signal.SIG_IGN)
    # loky's own limit is 300 MB, which a sound worker outgrows. It measures with psutil.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = _LEAK_BYTES
    gc.set_threshold(100_000)  # the stages hold long lists, which every collection would scan
    threading.Thread(target=watch_parent, daemon=True).start()


def _load_tokenizer(job: Job) -> None:
    if job.tokenizer is not None:
        shared_tokenizer(job.storage, job.tokenizer).encode_batch([])
