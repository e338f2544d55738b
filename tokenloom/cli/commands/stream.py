"""Keep adding text to a dataset as it arrives in a folder, from Kafka or Pub/Sub, or by POST.

It runs until SIGTERM or Ctrl-C. The same command goes on where it stopped, even after a kill.
"""

import signal
from argparse import Namespace

from tokenloom.base.signals import Interruption
from tokenloom.cli import output
from tokenloom.cli.arguments import PREPARE_TITLES, Parser, UsageError, settings_from
from tokenloom.pipeline.streaming.settings import StreamSettings


def add_arguments(parser: Parser) -> None:
    parser.usage = "%(prog)s [SOURCE] [--listen] --out DATASET [settings] [-- BEAM OPTIONS]"
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a folder, a file or a quoted glob, here or on gs:// or s3://; a Kafka topic, as "
        "kafka://HOST:PORT/TOPIC; or a Pub/Sub subscription, as "
        "projects/PROJECT/subscriptions/NAME",
    )
    parser.add_argument(
        "--listen",
        action="store_true",
        help="take documents at POST /documents on --port, with or without a SOURCE",
    )
    parser.add_argument(
        "--out", required=True, metavar="DATASET", help="the folder or gs:// URL to write"
    )
    parser.add_settings(StreamSettings, **PREPARE_TITLES, flush_every="the service")


def execute(arguments: Namespace) -> None:
    settings = settings_from(arguments, StreamSettings)
    if "host" in arguments and settings.port is None:
        raise UsageError("--host needs a --port.", option="host")
    if arguments.listen and settings.port is None:
        raise UsageError("--listen needs a --port.", advice="Add --port 8080.", option="port")
    if not arguments.source and not arguments.listen:
        raise UsageError(
            "there is no SOURCE.",
            advice="Name a folder, a topic or a subscription, or take POSTs with --listen.",
        )
    if settings.is_remote:
        _submit(arguments.source, arguments.out, settings)
    else:
        _serve(arguments.source, arguments.out, settings, arguments.listen)


def _serve(source: str | None, out: str, settings: StreamSettings, listen: bool) -> None:
    # A second Ctrl-C does not wait for the flush. A second SIGTERM does.
    with Interruption(urgent=[signal.SIGINT]) as interruption:
        from tokenloom.pipeline.streaming.service import stream

        try:
            totals = stream(source, out, settings, lambda: interruption.requested, listen)
        finally:
            if interruption.requested:
                interruption.ignore_further_signals()
    if totals.commits:
        output.show(f"Stopped. {out} has {totals.kept:,} documents, as of commit {totals.commits}.")
    else:
        output.show(f"Stopped before a first commit to {out}. The same command goes on from here.")


def _submit(source: str, out: str, settings: StreamSettings) -> None:
    if settings.port is not None:
        raise UsageError(
            "--port is for the local runner.",
            advice="A cluster has its own monitoring.",
            option="port",
        )
    if source.startswith("kafka://"):
        raise UsageError(
            "Kafka is read by the local runner.", advice="Leave out --runner.", option="runner"
        )

    from tokenloom.pipeline.streaming.beam import submit

    submit(source, out, settings)
