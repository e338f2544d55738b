"""The record of a Dataflow job, kept beside the dataset so that a later command can find it.

It is written before the job is sent, and the job's id is added after.
"""

import dataclasses
from dataclasses import dataclass
from typing import Self

import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import Busy
from tokenloom.pipeline.runners.outcome import SUBMISSION, damaged, read_record, write_record
from tokenloom.pipeline.settings import AUTO, BASIC, PrepareSettings
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.usercode.fingerprint import name_of

NO_UPDATE = "a job of tokenloom's cannot be updated in place: drain it, and then send the new one."


@dataclass(frozen=True)
class Submission:
    """A Dataflow job. It is recorded before it is sent, and again once it has an id."""

    project: str
    region: str
    name: str
    source: str | None  # what a streaming job reads, and None for a batch job
    settings: str  # see `settings_digest`, and for a streaming job `stream_digest`
    overwrites: bool = False
    id: str | None = None

    @classmethod
    def read(cls, storage: Storage) -> Self | None:
        fields = read_record(storage, SUBMISSION)
        try:
            return None if fields is None else cls(**fields)
        except TypeError:
            raise damaged(storage, SUBMISSION) from None

    def write(self, storage: Storage) -> None:
        write_record(storage, SUBMISSION, dataclasses.asdict(self))

    @property
    def link(self) -> str:
        job = f"/{self.region}/{self.id}" if self.id else ""
        return f"https://console.cloud.google.com/dataflow/jobs{job}?project={self.project}"

    @property
    def how_to_stop(self) -> str:
        return (
            f"Follow it at: {self.link}\nStop it with: gcloud dataflow jobs drain {self.id} "
            f"--project={self.project} --region={self.region}"
        )


class StreamIsRunning(Busy):
    """A streaming job writes the dataset. It never ends by itself, so waiting is of no use."""

    def __init__(self, job: Submission, dataset: str) -> None:
        cause = f"the Dataflow job {job.name} streams into {dataset}."
        super().__init__(cause, advice=job.how_to_stop)
        self.job = job


def settings_digest(settings: PrepareSettings) -> str:
    """Hash the settings that affect the result, without loading the files that they name.

    Those that release 0.1.0 lacked count only if they are set, so a job outlives an upgrade.
    """
    values = settings.result_values()
    for name in ("format", "chat", "language", "drop_repeated_lines"):
        if not values[name] or values[name] in (AUTO, BASIC):
            del values[name]
    return xxh3_64_hexdigest(orjson.dumps(values, default=name_of))
