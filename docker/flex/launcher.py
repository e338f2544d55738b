"""What a Flex Template runs: `tokenloom prepare` or `stream`, from the template's parameters.

Dataflow passes those parameters and its own Beam options alike, as --NAME=VALUE and in any order.
It then runs the job that it finds at --template_location.

A launch fails while another batch job writes the dataset, or a stream with other options, and so
does one with --update. If nothing is new, or the same stream already runs, Dataflow is handed an
empty job, since a launch without any job would count as failed.
"""

import shlex
import sys
from collections.abc import Sequence

import tokenloom.cli.main
from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import say
from tokenloom.pipeline.settings import beam_option
from tokenloom.pipeline.storage import open_storage

PARAMETERS = ("command", "input", "out", "settings")


def main(words: Sequence[str]) -> int:
    try:
        command, beam_options = translate(words)
        if not (job_file := beam_option(beam_options, "template_location")):
            raise TokenloomError("there is no --template_location. Only Dataflow runs this file.")
        if status := tokenloom.cli.main.main([*command, "--", *beam_options]):
            return status
        folder, _, name = job_file.rpartition("/")
        if not open_storage(folder).exists(name):
            _write_empty_job(beam_options)
    except TokenloomError as error:
        say(f"error: {error}")
        return 1
    return 0


def translate(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """tokenloom's own arguments, and the Beam options."""
    given, beam_options = dict.fromkeys(PARAMETERS, ""), []
    for word in words:
        name, _, value = word.removeprefix("--").partition("=")
        if name in given:
            given[name] = value
        else:
            beam_options.append(word)
    for name in ("input", "out"):
        if not given[name].strip():
            raise TokenloomError(f"the template needs the parameter {name}.")
    if (command := given["command"] or "prepare") not in ("prepare", "stream"):
        raise TokenloomError(f'the parameter command must be prepare or stream, not "{command}".')
    inputs, settings = (_words(name, given[name]) for name in ("input", "settings"))
    if "--" in settings:  # first, so that Dataflow's own have the last word
        end = settings.index("--")
        settings, beam_options = settings[:end], [*settings[end + 1 :], *beam_options]
    return [command, *inputs, "--out", given["out"], *settings], beam_options


def _words(name: str, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise TokenloomError(f"the parameter {name} is read as a shell would: {error}.") from None


def _write_empty_job(beam_options: Sequence[str]) -> None:
    """Dataflow counts a launch without a job as failed, and a schedule often finds nothing new."""
    from tokenloom.pipeline.runners.beam import beam, options_from, pipeline_from, quiet_logging

    with quiet_logging():
        root = pipeline_from(options_from(beam_options, streaming=False))
        _ = root | "Nothing to do" >> beam.Create([])
        root.run()
    say("There is nothing to do, so the job is an empty one.")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
