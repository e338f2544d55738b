"""Sends a job to Dataflow and waits for it, in the same command or in a later one.

If Dataflow answers 404 for a minute and does not list the job as active, the job counts as ended. A
command fails and changes nothing if it meets a running job under --dry-run or a Flex Template, or a
job without a commit under another --runner.
"""

import dataclasses
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import Busy, Detached, TokenloomError
from tokenloom.base.progress import say
from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.runners import outcome
from tokenloom.pipeline.runners.beam import (
    beam,
    build,
    conclude,
    options_from,
    pipeline_from,
    quiet_logging,
    warn_of_unknown,
)
from tokenloom.pipeline.runners.dataflow.client import ENDED, ENDING, DataflowClient
from tokenloom.pipeline.runners.dataflow.state import (
    NO_UPDATE,
    StreamIsRunning,
    Submission,
    settings_digest,
)
from tokenloom.pipeline.runners.dataflow.wheel import write_wheel
from tokenloom.pipeline.settings import PrepareSettings, beam_option
from tokenloom.pipeline.stages.commit import Conflict
from tokenloom.pipeline.storage.base import Storage, scheme

POLL_SECONDS = 10.0
# These differ from launch to launch, or have no effect on a job that runs.
_INCIDENTAL = {"beam_options", "dry_run", "runner", "workers"}
_INCIDENTAL |= {"dataflow_job_file", "job_name", "labels", "staging_location", "template_location"}
_views = beam.options.pipeline_options


def run(job: Job, tasks: list[Task]) -> None:
    with quiet_logging():
        sent = send(job.storage, job.settings, partial(build, job=job, tasks=tasks))
        say(f"Sent the Dataflow job {sent.name}: {sent.link}")
        say("It goes on if this command ends, and the same command rejoins it.")
        _wait_for(job.storage, sent, DataflowClient(cloud_options(job.settings)))


def send(
    storage: Storage,
    settings: PrepareSettings,
    add_steps: Callable[[beam.Pipeline], None],
    source: str | None = None,
) -> Submission:
    """Record a job and send it, or raise `Detached` if it is only to be written as a template.

    The caller holds the dataset's lock. `source` is what a streaming job reads.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = _options(storage, settings, source is not None, folder)
        cloud = options.view_as(_views.GoogleCloudOptions)
        if not cloud.no_auth:
            DataflowClient(cloud)  # this refuses missing credentials, which Beam would not
        root = pipeline_from(options)
        add_steps(root)
        digest = settings_digest(settings) if source is None else stream_digest(settings)
        # A template's launcher does not wait for its job, so the next launch is a new command
        # whose --overwrite still has to be done.
        overwrites = settings.overwrite and not cloud.template_location
        job = Submission(cloud.project, cloud.region, cloud.job_name, source, digest, overwrites)
        if not settings.dry_run:
            job.write(storage)
        result = _run(root, storage, job)
    if settings.dry_run:
        raise Detached(f"Wrote the Dataflow job to {cloud.template_location}, and did not send it.")
    if cloud.template_location:
        raise Detached(f"Wrote the Dataflow job {job.name} to {cloud.template_location}.")
    job = dataclasses.replace(job, id=result.job_id())
    try:
        job.write(storage)
    except TokenloomError as error:  # after `Busy`, the caller leaves the job's files alone
        advice = f"{error.advice}\nThe job was sent, and the same command rejoins it.".lstrip()
        raise Busy.from_fields(error.fields(), advice=advice) from None
    return job


def wait_for_earlier(storage: Storage, job: Submission, settings: PrepareSettings) -> int | None:
    """Wait for the job of an earlier command, and return its commit if it has made one."""
    with quiet_logging():
        cloud = cloud_options(settings)
        client = DataflowClient(cloud)
        # Under a Flex Template the launcher is itself an active job, often of the same name.
        is_own_name = bool(cloud.template_location) and cloud.job_name == job.name
        state = client.state(job) if job.id else None
        if state in (None, "updated"):  # an update hands the name and the files on to a new job
            id, state = _find_by_name(client, job, is_own_name)
            job = dataclasses.replace(job, id=id)
        if state in ENDING:
            say(f"Waiting for the Dataflow job {job.name}, which is {state}.")
        while state in ENDING:
            time.sleep(POLL_SECONDS)
            state = client.state(job)
        if state in ENDED:
            number = outcome.committed(storage)
            if number is None and not job.source:
                failure = outcome.failure(storage)
                cause = f": {failure.problem}" if isinstance(failure, TokenloomError) else "."
                say(f"The Dataflow job {job.name} made no commit{cause}")
            return number
        if job.source and is_own_name:  # Dataflow accepts such a launch only as an update
            raise TokenloomError(NO_UPDATE, advice=job.how_to_stop)
        if job.source:
            raise StreamIsRunning(job, storage.root)
        if settings.dry_run or cloud.template_location:
            raise Busy(
                f"the Dataflow job {job.name} is writing {storage.root}: {job.link}",
                advice="Run this again when it has ended.",
            )
        say(f"Rejoining the Dataflow job {job.name}: {job.link}")
        job.write(storage)
        try:
            return _wait_for(storage, job, client)
        except Conflict:
            return None


def _find_by_name(
    client: DataflowClient, job: Submission, is_own_name: bool
) -> tuple[str | None, str]:
    """Return the id and the state of the active job that has this name and is no launcher."""
    # Two active jobs share a name only during an update, and only a stream can be updated.
    active = client.active(job) if job.source or not is_own_name else {}
    if is_own_name:  # a launcher's own job has not begun to run
        begun = {id: state for id, state in active.items() if state not in ("queued", "pending")}
        active = begun or (active if len(active) > 1 else {})
    return next(iter(active.items()), (None, "forgotten"))


def stream_digest(settings: PrepareSettings) -> str:
    """Extend `settings_digest` by all else that a running stream would have to be sent anew for."""
    given = options_from(settings.beam_options).get_all_options(drop_default=True)
    given |= {o.name: getattr(settings, o.name) for o in settings.options() if not o.affects_result}
    lasting = {name: value for name, value in given.items() if name not in _INCIDENTAL}
    data = orjson.dumps(lasting, default=str, option=orjson.OPT_SORT_KEYS)
    return f"{settings_digest(settings)}-{xxh3_64_hexdigest(data)}"


def _wait_for(storage: Storage, job: Submission, client: DataflowClient) -> int:
    shown = None
    while (state := client.state(job)) not in ENDED:
        if state != shown:
            say(f"The job is {(shown := state)}.")
        time.sleep(POLL_SECONDS)
    if state == "forgotten" and outcome.committed(storage) is None:  # it was known a moment ago
        raise Busy(
            f"Dataflow does not find its job {job.name}.",
            advice=f"It may still be running, and the same command rejoins it: {job.link}",
        )
    cause = client.cause_of_failure(job) if state == "failed" else ""
    return conclude(storage, f"{cause or f'Dataflow reports it as {state}'} ({job.link})")


def cloud_options(settings: PrepareSettings) -> Any:
    return options_from(settings.beam_options).view_as(_views.GoogleCloudOptions)


def _options(storage: Storage, settings: PrepareSettings, streaming: bool, folder: str) -> Any:
    words = settings.beam_options
    options = options_from(words, runner="DataflowRunner", streaming=streaming)
    warn_of_unknown(options)
    cloud = options.view_as(_views.GoogleCloudOptions)
    cloud.job_name = cloud.job_name or _job_name(storage)
    if settings.dry_run:  # to Beam, a template is a job that is staged and written, and not sent
        default = f"{cloud.temp_location.rstrip('/')}/{cloud.job_name}.json"
        local = beam_option(words, "dataflow_job_file")
        chosen = local if not local or scheme(local) else os.path.abspath(local)
        cloud.template_location = chosen or cloud.template_location or default
        options.view_as(_views.DebugOptions).dataflow_job_file = None
    if image := options.view_as(_views.WorkerOptions).sdk_container_image:
        say(  # an image cannot be looked into from here, and with others a stream would only stall
            f"The image {image} must have Python 3.{sys.version_info.minor}, apache-beam "
            f"{beam.__version__} and tokenloom {version('tokenloom')}, as this command has."
        )
    else:
        setup = options.view_as(_views.SetupOptions)
        setup.extra_packages = [write_wheel(folder), *(setup.extra_packages or ())]
    return options


def _job_name(storage: Storage) -> str:
    """Name the job after the dataset, so that Dataflow refuses a second one while it is active."""
    words = re.findall(r"[a-z0-9]+", storage.root.rstrip("/").rpartition("/")[2].lower()[:40])
    return "-".join(["tokenloom", *words, xxh3_64_hexdigest(storage.path("").encode())[:8]])


def _run(root: beam.Pipeline, storage: Storage, job: Submission) -> Any:
    from apache_beam.runners.dataflow.internal.apiclient import DataflowJobAlreadyExistsError
    from google.api_core.exceptions import ClientError
    from requests import RequestException

    try:
        return root.run()
    except (ClientError, DataflowJobAlreadyExistsError, OSError, RuntimeError, ValueError) as error:
        if not isinstance(error, RequestException | ConnectionError | TimeoutError):
            outcome.clear(storage)
            raise TokenloomError(f"the Dataflow job was not started: {error}") from None
        cause: Exception = error
    except Exception as error:
        cause = error
    raise Busy(
        f"the Dataflow job {job.name} may or may not have started: {cause}",
        advice="The same command finds out, and rejoins it or sends it again.",
    )
