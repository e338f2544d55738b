"""The Beam graph of `prepare`.

It is one line that ends in the commit, because some runners compute only a graph's last leaf. An
element is a task, a slice of a spill or a tally, never one document.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tokenloom.pipeline import workers
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.reading import Task
from tokenloom.pipeline.stages.commit import commit
from tokenloom.pipeline.stages.match import match
from tokenloom.pipeline.stages.plan import plan
from tokenloom.pipeline.stages.read import read
from tokenloom.pipeline.stages.scatter import scatter
from tokenloom.pipeline.stages.write import write

# Beam logs through the root logger as it loads, which would set up the user's logging for them.
logging.getLogger().addHandler(_silence := logging.NullHandler())
import apache_beam as beam  # noqa: E402
from apache_beam.options.pipeline_options import PipelineOptions  # noqa: E402
from apache_beam.runners.portability.fn_api_runner import FnApiRunner  # noqa: E402
from apache_beam.transforms.window import GlobalWindows  # noqa: E402

logging.getLogger().removeHandler(_silence)


def build(root: beam.Pipeline, job: Job, tasks: list[Task]) -> None:
    (
        root
        | "List" >> beam.Create(tasks, reshuffle=False)
        | "Read" >> beam.ParDo(Stage(read, job))
        | "Gather counts" >> Gather()
        | "Plan" >> beam.ParDo(Stage(plan, job))
        | "Scatter" >> beam.ParDo(Stage(scatter, job))
        | "Near dedup" >> NearDedup(job)
        | "Shuffle" >> beam.GroupByKey()
        | "Write" >> beam.ParDo(Stage(write, job))
        | "Gather shards" >> Gather()
        | "Commit" >> beam.ParDo(Stage(commit, job))
    )


def run_locally(job: Job, tasks: list[Task]) -> None:
    """The runner is named, because Beam's default downloads a program."""
    logging.getLogger().addHandler(_silence)
    try:
        options = PipelineOptions([], pipeline_type_check=False)
        with beam.Pipeline(FnApiRunner(), options) as root:
            build(root, job, tasks)
    finally:
        logging.getLogger().removeHandler(_silence)


class Stage(beam.DoFn):
    """Runs a stage on a bundle's elements, side by side on the job's workers."""

    def __init__(self, function: Callable[[Job, Any], Iterable[Any]], job: Job) -> None:
        self._function, self._job = function, job

    def start_bundle(self) -> None:
        self._elements: list[Any] = []

    def process(self, element: Any) -> None:
        # A group's values may be a lazy view, which cannot be sent to another process.
        grouped = isinstance(element, tuple)
        self._elements.append((element[0], list(element[1])) if grouped else element)

    def finish_bundle(self) -> Iterator[Any]:
        outputs = workers.of(self._job).run(self._function, self._elements)
        return map(GlobalWindows.windowed_value, outputs)


class NearDedup(beam.PTransform):
    """Groups band keys, and sends each match on to its document's bucket. The rest passes by."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        if self._job.settings.dedup != "near":
            return elements
        return elements | beam.GroupByKey() | "Match" >> beam.ParDo(Stage(match, self._job))


class Gather(beam.PTransform):
    """All elements as one list."""

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        return elements | beam.WithKeys(0) | beam.GroupByKey() | beam.Values() | beam.Map(list)
