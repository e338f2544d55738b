"""The stages as a Beam pipeline, in this process or on a runner that has workers of its own.

Flink and Spark need no more than this. The rest of the package takes `beam` from here, because this
module imports it quickly and without touching the user's logging.
"""

import contextlib
import gc
import io
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tokenloom.base.errors import TokenloomError, did_you_mean
from tokenloom.base.progress import warn
from tokenloom.pipeline.graph import Stage, StageFunction, stages
from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job, WorkerDied
from tokenloom.pipeline.runners import outcome
from tokenloom.pipeline.runners.counters import count_stage
from tokenloom.pipeline.runners.parcel import Parcel
from tokenloom.pipeline.stages.commit import Conflict, commit
from tokenloom.pipeline.storage.base import Storage

# Dask keeps as many partitions as the graph began with, and its shuffle costs about their square.
_FEWEST_LANES, _MOST_LANES = 8, 256


@contextlib.contextmanager
def quiet_logging() -> Iterator[None]:
    """Give the root logger a handler, or else Beam's first message would configure it for good."""
    logging.getLogger().addHandler(silence := logging.NullHandler())
    try:
        yield
    finally:
        logging.getLogger().removeHandler(silence)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing Beam makes 300,000 lasting objects. Scanning them would take half as long again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # move them to the oldest generation, which is seldom scanned
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


with quiet_logging(), _without_garbage_collection():
    import apache_beam as beam
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.utils.shared import Shared


def options_from(words: Sequence[str], **values: Any) -> PipelineOptions:
    """Parse Beam's options. The `values` override what the `words` say."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):  # argparse prints pages of usage, and exits
            options = PipelineOptions(list(words), pipeline_type_check=False, **values)
            options.get_all_options()
    except SystemExit:
        cause = complaint.getvalue().rpartition("error: ")[2].strip()
        raise TokenloomError(f"Beam refuses its options: {cause}.", option="beam_options") from None
    return options


def warn_of_unknown(options: PipelineOptions) -> None:
    """Warn of a mistyped option, which Beam would ignore in silence."""
    known = options.get_all_options()
    for name in options.get_all_options(retain_unknown_options=True).keys() - known.keys():
        warn(f"Beam has no option --{name}.{did_you_mean(f'--{name}', (f'--{k}' for k in known))}")


def pipeline_from(options: PipelineOptions, runner: Any = None) -> beam.Pipeline:
    try:
        return beam.Pipeline(runner, options)
    except ValueError as error:
        cause = " ".join(str(error).split())
        raise TokenloomError(f"Beam refuses its options: {cause}", option="beam_options") from None


def apply_stages(
    elements: beam.PCollection, job: Job, transform: Callable[[Stage], beam.PTransform]
) -> None:
    """Apply the job's stages to its tasks. `transform` says how a stage reaches the workers."""
    for stage in stages(job):
        if stage.takes == "group":
            elements |= f"Group for {stage.name}" >> beam.GroupByKey()
        elif stage.takes == "all":
            elements |= f"Gather for {stage.name}" >> Gather()
        elements |= stage.name >> transform(stage)


class Gather(beam.PTransform):
    """Collects all elements into one list."""

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        return elements | beam.WithKeys(0) | beam.GroupByKey() | beam.Values() | beam.Map(list)


def share(runner: object) -> Shared:
    """Return a handle by which a step finds `runner`. Beam pickles steps even in one process."""
    handle = Shared()
    handle.acquire(lambda: runner)
    return handle


def run_in_process(job: Job, tasks: list[Task], runner: Shared) -> None:
    """Run the graph here, and leave each stage's work to the shared local runner."""
    with quiet_logging():
        from apache_beam.runners.portability.fn_api_runner import FnApiRunner

        # The runner is named because Beam's default one downloads a program.
        with beam.Pipeline(FnApiRunner(), PipelineOptions([], pipeline_type_check=False)) as root:
            listed = root | "List" >> beam.Create(tasks, reshuffle=False)
            apply_stages(listed, job, lambda stage: beam.ParDo(LocalStage(stage.function, runner)))


class LocalStage(beam.DoFn):
    """Hands a whole bundle to the local runner, whose processes work on it side by side."""

    def __init__(self, function: StageFunction, runner: Shared) -> None:
        self._function, self._runner = function, runner

    def start_bundle(self) -> None:
        self._elements: list[Any] = []

    def process(self, element: Any) -> None:
        # A group's values may be a lazy view, which cannot be sent to another process.
        grouped = isinstance(element, tuple)
        self._elements.append((element[0], list(element[1])) if grouped else element)

    def finish_bundle(self) -> Iterator[Any]:
        runner = self._runner.acquire(lambda: None)  # it exists, so nothing is constructed
        outputs = runner.run_stage(self._function, self._elements)
        return map(beam.window.GlobalWindows.windowed_value, outputs)


def run(job: Job, tasks: list[Task]) -> None:
    """Run the graph on the runner that the Beam options name."""
    with quiet_logging():
        root = pipeline_from(options_from(job.settings.beam_options))
        build(root, job, tasks)
        try:
            result = root.run()
        except Exception as error:  # each runner has its own type, and some run the whole job here
            conclude(job.storage, error)
        else:
            wait_for(result, job.storage)


def build(root: beam.Pipeline, job: Job, tasks: list[Task]) -> None:
    """Build the graph for remote workers, which get the job and its tasks from a parcel."""
    outcome.clear(job.storage)
    parcel = Parcel.send(job.storage, (job, tasks))
    lanes = min(max(len(tasks), _FEWEST_LANES), _MOST_LANES)

    def transform(stage: Stage) -> beam.PTransform:
        # A stage that takes all elements runs on one worker, so its outputs are spread again.
        if stage.takes == "all" and stage.function is not commit:
            return beam.ParDo(NumberedStage(stage.function, parcel)) | Spread()
        return beam.ParDo(RemoteStage(stage.function, parcel))

    numbers = beam.Create(range(lanes), reshuffle=False)
    listed = root | "List" >> (numbers | beam.FlatMap(_tasks_of, parcel, lanes) | Spread())
    apply_stages(listed, job, transform)


def _tasks_of(lane: int, parcel: Parcel, lanes: int) -> Iterator[tuple[int, Task]]:
    try:
        with parcel.opened() as (_, tasks):
            return ((task.number, task) for task in tasks[lane::lanes])
    except TokenloomError as error:
        outcome.note_failure(parcel.storage, error)
        raise


class RemoteStage(beam.DoFn):
    """Runs a stage on a worker, and notes an error or the commit beside the dataset."""

    def __init__(self, function: StageFunction, parcel: Parcel) -> None:
        self._function, self._parcel = function, parcel

    def process(self, element: Any) -> Iterable[Any]:
        storage, is_last = self._parcel.storage, self._function is commit
        try:
            with self._parcel.opened() as (job, _):
                if is_last and not storage.exists(self._parcel.name):
                    raise RuntimeError("a later command has given this job up, and swept its files")
                outputs = list(self._function(job, element))
        except (TokenloomError, Conflict) as error:
            outcome.note_failure(storage, error)
            raise
        count_stage(self._function, element, outputs)
        if is_last:
            outcome.note_commit(storage, job.number)
        return outputs


class NumberedStage(RemoteStage):
    def process(self, element: Any) -> Iterable[Any]:
        return list(enumerate(super().process(element)))


class Spread(beam.PTransform):
    """Spreads numbered elements over the workers.

    On Dask, `Reshuffle` moves nothing. Random keys would not do either: a partition that Dask
    computes again would lose some elements and double others.
    """

    def expand(self, numbered: beam.PCollection) -> beam.PCollection:
        return numbered | beam.GroupByKey() | "Values" >> beam.FlatMap(lambda group: group[1])


def wait_for(result: Any, storage: Storage) -> None:
    cause: Exception | str = "it ended without a commit"
    try:
        result.wait_until_finish()
    except Exception as error:
        cause = error
    conclude(storage, cause)


def conclude(storage: Storage, cause: Exception | str) -> int:
    """Return the commit of a job that has ended, or raise what a worker noted, or else `cause`."""
    number, failure = outcome.committed(storage), outcome.failure(storage)
    outcome.clear(storage)
    if number is not None:
        return number
    if failure is not None:
        raise failure
    if isinstance(cause, TokenloomError):  # from a worker that could not reach the dataset
        raise cause
    raise WorkerDied(
        f"the job failed: {last_line(str(cause)) or type(cause).__name__}.",
        advice="The same command goes on from the finished work.",
    )


def last_line(message: str) -> str:
    """Return the cause from a runner's message, which may quote a worker's whole traceback."""
    return message.strip().rpartition("\n")[2].rstrip(".")
