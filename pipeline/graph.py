"""The stages of a job, in their order. Every runner builds its graph from this list.

The graph is a single line that ends in the commit, because some Beam runners compute only a graph's
last leaf. An element is a task, a slice of a spill or a tally, and never a single document.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.commit import commit
from tokenloom.pipeline.stages.dedup import match
from tokenloom.pipeline.stages.plan import plan
from tokenloom.pipeline.stages.read import read
from tokenloom.pipeline.stages.shuffle import merge, scatter
from tokenloom.pipeline.stages.survey import count, survey
from tokenloom.pipeline.stages.write import write

StageFunction = Callable[[Job, Any], Iterable[Any]]


class Stage(NamedTuple):
    name: str
    function: StageFunction
    # What one call gets of the previous stage's output: one element, a key with all of its
    # values, or the list of all elements. The first stage gets one task.
    takes: Literal["one", "group", "all"]


def stages(job: Job) -> list[Stage]:
    # On gs:// each slice of a spill costs a request, so many small slices are merged first.
    merges, matches = job.storage.is_remote, job.settings.dedup == "near"
    surveys = [Stage("Survey", survey, "one"), Stage("Count", count, "all")]
    return [
        *(surveys if job.settings.drop_repeated_lines else []),
        Stage("Read", read, "one"),
        Stage("Plan", plan, "all"),
        Stage("Scatter", scatter, "one"),
        *([Stage("Merge", merge, "group")] if merges else []),
        *([Stage("Match", match, "group")] if matches else []),
        *([Stage("Merge matches", merge, "group")] if merges and matches else []),
        Stage("Write", write, "group"),
        Stage("Commit", commit, "all"),
    ]


def run_until(last: str, job: Job, tasks: list[Task]) -> list[Any]:
    """Run the stages up to this one as plain calls, and return its output."""
    elements: list[Any] = list(tasks)
    for stage in stages(job):
        inputs = inputs_of(stage.takes, elements)
        elements = [output for element in inputs for output in stage.function(job, element)]
        if stage.name == last:
            break
    return elements


def run_inline(job: Job, tasks: list[Task]) -> None:
    """Run the whole job, for a caller that is itself a step of a Beam pipeline."""
    run_until("Commit", job, tasks)


def inputs_of(takes: str, outputs: list[Any]) -> list[Any]:
    """Return what each call of a stage gets, given all outputs of the stage before."""
    if takes == "group":
        return group_by_key(outputs)
    return [outputs] if takes == "all" else outputs


def group_by_key(pairs: Iterable[tuple[int, Any]]) -> list[tuple[int, list[Any]]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return list(groups.items())
