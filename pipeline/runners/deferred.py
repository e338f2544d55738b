"""A job that one step of a running Beam graph makes, for later steps to carry out.

Every worker has the writer, from a parcel. So only what sets one job apart from the writer's others
has to travel with the elements.
"""

import dataclasses
from typing import Any, NoReturn

from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job

Ticket = dict[str, Any]  # the fields in which a job differs from its writer's template


class Deferred(Exception):
    """The writer has made a job, and nothing of it has run."""

    def __init__(self, job: Job, tasks: list[Task]) -> None:
        self.job, self.tasks = job, tasks


def defer(job: Job, tasks: list[Task]) -> NoReturn:
    """A runner that hands the job back to whoever called the writer."""
    raise Deferred(job, tasks)


def ticket_of(job: Job, template: Job) -> Ticket:
    fields = vars(job).items()
    return {name: value for name, value in fields if value != getattr(template, name)}


def job_of(ticket: Ticket, template: Job) -> Job:
    return dataclasses.replace(template, **ticket)
