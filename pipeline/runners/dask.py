"""Runs the graph on the Dask cluster that the Beam options name, or on one on this machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import distributed

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import counted, say
from tokenloom.pipeline.inputs.tasks import Task
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.runners import beam, outcome
from tokenloom.pipeline.settings import PrepareSettings


def run(job: Job, tasks: list[Task]) -> None:
    with beam.quiet_logging():
        from apache_beam.runners.dask.dask_runner import DaskOptions, DaskRunner

        options = beam.options_from(job.settings.beam_options)
        beam.warn_of_unknown(options)
        dask = options.view_as(DaskOptions)
        if not (dask.npartitions or dask.partition_size):
            dask.partition_size = 1  # by default, 128 lanes would share one worker
        with _cluster(dask, job.settings):
            root = beam.pipeline_from(options, DaskRunner())
            beam.build(root, job, tasks)
            try:
                result = root.run()
            except (OSError, ValueError) as error:
                outcome.clear(job.storage)
                raise TokenloomError(
                    f"cannot reach the Dask scheduler {dask.address or dask.scheduler_file}: "
                    f"{error}.",
                    advice="Start it with `dask scheduler`, or correct --dask_client_address.",
                ) from None
            with result.client:  # closing it cancels whatever is left
                count = len(result.client.nthreads())
                say(f"Running on Dask, with {counted(count, 'worker')} so far.")
                beam.wait_for(result, job.storage)


@contextlib.contextmanager
def _cluster(dask: Any, settings: PrepareSettings) -> Iterator[None]:
    """Start a cluster on this machine, unless the options name one."""
    if dask.scheduler_file and not os.path.isfile(dask.scheduler_file):  # Dask would wait for it
        raise TokenloomError(
            f"the --dask_scheduler_file {dask.scheduler_file} does not exist.",
            option="beam_options",
        )
    if dask.address or dask.scheduler_file:
        yield
        return
    with distributed.LocalCluster(
        n_workers=settings.workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # its health routes are served even without a dashboard
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,
    ) as cluster:
        dask.address = cluster.scheduler_address
        yield
