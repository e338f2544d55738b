"""Google Cloud Dataflow, whose jobs outlive the command that sent them.

What is here needs no Beam, since every command that writes a dataset has to look for such a job.
"""

import dataclasses
from collections.abc import Sequence, Set
from typing import Any

from tokenloom.base.errors import Busy, TokenloomError
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.inputs.feeds import is_feed
from tokenloom.pipeline.runners import outcome
from tokenloom.pipeline.runners.dataflow.state import NO_UPDATE, Submission, settings_digest
from tokenloom.pipeline.settings import PrepareSettings, beam_option
from tokenloom.pipeline.storage.base import Storage, scheme
from tokenloom.pipeline.usercode.load import names_code


def check(inputs: Sequence[Any], out: str, settings: PrepareSettings) -> None:
    """Refuse an update, and the paths that Dataflow's workers could not reach."""
    if beam_option(settings.beam_options, "update") not in (None, "false"):
        raise TokenloomError(NO_UPDATE, advice="Leave --update out.", option="beam_options")
    if scheme(out) != "gs":
        raise TokenloomError(
            f"Dataflow's workers cannot write {out}.", advice="Give --out as gs://BUCKET/FOLDER."
        )
    for item in (item for item in inputs if isinstance(item, str) and not is_feed(item)):
        if scheme(item) == "s3" and not beam_option(settings.beam_options, "sdk_container_image"):
            raise TokenloomError(
                f"Dataflow's workers have no AWS credentials with which to read {item}.",
                advice="Copy it to gs://, or name an --sdk_container_image that has them.",
            )
        if not scheme(item) and not names_code(item):
            raise TokenloomError(
                f"Dataflow's workers cannot read {item}, which is on this machine.",
                advice=f"Copy it with: gcloud storage cp --recursive {item} gs://BUCKET/FOLDER/",
            )


def rejoin(
    storage: Storage, settings: PrepareSettings, inputs: Set[str]
) -> tuple[int | None, PrepareSettings]:
    """Wait for a job that an earlier command left. The caller holds the lock, and sweeps later.

    Returns the number of that job's commit, if it made one, and the settings to go on with. They
    lose --overwrite if that job has done it, with these settings and only the named `inputs`.
    """
    names = storage.names(outcome.FOLDER)
    job = Submission.read(storage) if outcome.SUBMISSION in names else None
    number = None
    if job is not None and settings.runner == "dataflow":
        from tokenloom.pipeline.runners.dataflow import submit

        number = submit.wait_for_earlier(storage, job, settings)
    elif job is not None and (number := outcome.committed(storage)) is None:
        raise Busy(
            f"the Dataflow job {job.name} may still be writing {storage.root}: {job.link}",
            advice="Use --runner dataflow to rejoin it. If it has ended, delete "
            f"{storage.path(outcome.SUBMISSION)}.",
        )
    if names:
        outcome.clear(storage)
    has_overwritten = (
        number and job and job.overwrites and job.settings == settings_digest(settings)
    )
    if has_overwritten and Dataset.open(storage.root).positions.keys() <= inputs:
        settings = dataclasses.replace(settings, overwrite=False)
    return number, settings
