"""The HTTP server of `stream --port`, with /healthz and /metrics. It has a thread of its own."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenloom.base.errors import TokenloomError

_IDLE_SECONDS = 75.0  # for a connection to send a request's headers; proxies keep theirs for 60 s
_STOP_SECONDS = 0.5  # for the requests that are under way at a stop


@dataclass(frozen=True)
class Totals:
    """The counts of the whole dataset, so that a restart does not reset them."""

    commits: int = 0
    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    committed_at: float | None = None


@dataclass(eq=False)
class Status(Collector):
    """The service assigns its fields, and the server's thread reads them."""

    totals: Totals = field(default_factory=Totals)
    backlog: int = 0
    trouble: str = "starting"  # why the service is unhealthy, or ""
    waiting: str = ""  # what the first commit waits for
    paused: str = ""  # why no text is taken in

    def collect(self) -> Iterator[Metric]:
        totals = self.totals
        for name, help, count in (
            ("commits", "Commits in the dataset", totals.commits),
            ("documents_read", "Records read", totals.read),
            ("documents_kept", "Documents in the dataset", totals.kept),
        ):
            yield CounterMetricFamily(f"tokenloom_{name}", help, count)
        drops = CounterMetricFamily("tokenloom_documents_dropped", "Rejects", labels=["reason"])
        # A series must exist before its first increase, or an alert on its rate misses that one.
        reasons = "augmenter_failed", "duplicate", "empty", "malformed", "unreadable"
        usual = dict.fromkeys(reasons, 0)
        for reason, count in sorted((usual | totals.dropped).items()):
            drops.add_metric([reason], count)
        yield drops
        yield GaugeMetricFamily("tokenloom_backlog_bytes", "Arrived, not committed", self.backlog)
        yield GaugeMetricFamily("tokenloom_healthy", "1 if /healthz is 200", not self.trouble)
        age = GaugeMetricFamily("tokenloom_last_commit_age_seconds", "Since the last commit")
        if totals.committed_at is not None:
            age.add_metric([], max(time.time() - totals.committed_at, 0))
        yield age


class Monitor:
    """Takes its port at once, so that a busy one is refused early, and answers after `start`."""

    def __init__(self, host: str, port: int, status: Status) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            raise TokenloomError(
                f"cannot serve on port {port} of {host}: {error.strerror}.",
                advice="Choose another --port or --host, or stop what is using it.",
                option="port",
            ) from None
        self.status, self.server_address = status, self._socket.getsockname()[:2]
        shown = f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{self.server_address[1]}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    @contextlib.contextmanager
    def start(self, *routes: web.RouteDef) -> Iterator[None]:
        """Answer the server's own routes and these, until the `with` ends."""
        registry, app = CollectorRegistry(), web.Application()
        registry.register(self.status)
        ProcessCollector(registry=registry)
        metrics = make_aiohttp_handler(registry)
        app.add_routes([web.get("/healthz", self._health), web.get("/metrics", metrics), *routes])
        app.add_routes([web.route("*", "/{rest:(?!(healthz|metrics)$).*}", _not_found)])
        loop, stopped = asyncio.new_event_loop(), asyncio.Event()
        serving = self._serve(app, stopped)
        thread = threading.Thread(target=loop.run_until_complete, args=[serving], daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(stopped.set)
            thread.join()
            loop.close()

    async def _serve(self, app: web.Application, stopped: asyncio.Event) -> None:
        # aiohttp would log a request that it cannot parse, with a traceback and perhaps its token.
        silent = logging.Logger(__name__, logging.CRITICAL)
        runner = web.AppRunner(
            app,
            access_log=None,
            logger=silent,
            keepalive_timeout=_IDLE_SECONDS,
            shutdown_timeout=_STOP_SECONDS,
        )
        await runner.setup()
        await web.SockSite(runner, self._socket, backlog=socket.SOMAXCONN).start()
        await stopped.wait()
        await runner.cleanup()

    async def _health(self, _: web.Request) -> web.Response:
        trouble, waiting = self.status.trouble, self.status.waiting
        if trouble:
            return _text(503, trouble)
        return _text(200, f"ok, waiting: {waiting}" if waiting else "ok")


async def _not_found(_: web.Request) -> web.Response:
    return _text(404, "There are /healthz and /metrics, and with --listen, POST /documents.")


def _text(status: int, line: str) -> web.Response:
    return web.Response(status=status, text=f"{line}\n".encode(errors="backslashreplace").decode())
