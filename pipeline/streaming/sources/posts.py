"""POST /documents: each document becomes a message, and the reply waits until that is written.

One thread writes, and the requests that come meanwhile share its next raw batch and its one sync.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import json
import os
import re
import resource
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import size
from tokenloom.pipeline.streaming.flush import describe
from tokenloom.pipeline.streaming.monitor import Status
from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources import bodies
from tokenloom.pipeline.streaming.sources.bodies import Refusal
from tokenloom.pipeline.streaming.sources.incoming import Incoming
from tokenloom.pipeline.streaming.sources.messages import Message

TOKEN = "TOKENLOOM_TOKEN"
MOST_BYTES = 10_000_000

_SMALL_BYTES = 256_000  # a smaller body is parsed in the server's own thread, and always has room
_MOST_HELD_BYTES = 200_000_000  # of the bodies of all requests that are under way
_STALL_SECONDS = 30.0
_RETRY_SECONDS = 2
_OPEN_FILES = 16_384
_KEY = re.compile(r"[ -~]{1,255}")
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "POST"},
    503: {"Retry-After": str(_RETRY_SECONDS)},
}


def token_for(host: str) -> str:
    """Return the token that a POST must bear. Only on loopback may there be none."""
    token = os.environ.get(TOKEN, "").strip()
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    if not token and not is_loopback:
        raise TokenloomError(
            f"--listen on {host} needs a token, or anyone who reaches the port could add text.",
            advice=f"Put a secret in {TOKEN}, and send it as Authorization: Bearer SECRET.",
            option="host",
        )
    return token


class Posts:
    def __init__(
        self, incoming: Incoming, settings: StreamSettings, status: Status, token: str
    ) -> None:
        self._incoming, self._settings, self._status = incoming, settings, status
        self._token = os.fsencode(token)
        self._writer = ThreadPoolExecutor(1)
        self._unwritten: SimpleQueue[_Pending] = SimpleQueue()
        self._is_closed = False
        self._held_bytes = 0
        self._failure, self._failed_until = "", 0.0
        self.routes = [web.route("*", "/documents", self._answer, expect_handler=self._expect)]
        _allow_more_connections()

    @property
    def trouble(self) -> str:
        """Why a write has just failed. It lapses, since an unhealthy service may get no more."""
        return self._failure if time.monotonic() < self._failed_until else ""

    def close(self) -> None:
        """Refuse further documents, and wait until those that were taken are in `incoming`."""
        self._is_closed = True
        self._writer.submit(int).result()

    async def _expect(self, request: web.Request) -> web.Response | None:
        """Spare a client that asks first from sending a body which would be refused."""
        try:
            self._admit(request)
        except Refusal as refusal:
            return _refused(refusal)
        if request.version == HttpVersion11:
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return None

    async def _answer(self, request: web.Request) -> web.Response:
        data = bytearray()
        try:
            self._admit(request)
            key = _key_of(request)
            await self._read(request, data)
            given = bytes(data), request.content_type, request.charset, self._settings
            is_small = len(data) < _SMALL_BYTES
            body = (
                bodies.parse(*given) if is_small else await asyncio.to_thread(bodies.parse, *given)
            )
            if body.records:
                await self._keep([Message(f"post:{key}:{n}", r) for n, r in body.records.items()])
        except Refusal as refusal:
            return _refused(refusal)
        finally:
            self._held_bytes -= len(data)
        malformed = [{"line": line, "error": cause} for line, cause in body.malformed.items()]
        reply = {"accepted": len(body.records), "malformed": malformed}
        if malformed and not body.records:
            return _reply(400, {"error": "every record is malformed.", **reply})
        return _reply(200, reply)

    def _admit(self, request: web.Request) -> None:
        """Refuse what the headers alone rule out."""
        if self._token:
            kind, _, given = request.headers.get("Authorization", "").partition(" ")
            is_right = hmac.compare_digest(os.fsencode(given.strip()), self._token)
            if kind.lower() != "bearer" or not is_right:
                advice = f"Send the service's {TOKEN} as Authorization: Bearer SECRET."
                raise Refusal(401, "the token is missing or wrong.", advice=advice)
        elif "Origin" in request.headers:  # any web page can make a browser post to loopback
            advice = f"Start the service with a secret in {TOKEN}."
            raise Refusal(403, "a request from a web page needs a token.", advice=advice)
        if request.method != "POST":
            raise Refusal(405, "/documents takes POST only.")
        _check_size(request.content_length or 0)
        self._check_open()

    def _check_open(self) -> None:
        if self._is_closed:
            raise _paused("the service is stopping.")
        if self._status.paused:
            raise _paused(self._status.paused)
        if self._incoming.is_full:
            raise _paused("text comes faster than it is committed.")

    async def _read(self, request: web.Request, data: bytearray) -> None:
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(_STALL_SECONDS):
                    chunk = await request.content.readany()
                data += chunk
                self._held_bytes += len(chunk)
                _check_size(len(data))
                if len(data) > _SMALL_BYTES and self._held_bytes > _MOST_HELD_BYTES:
                    raise _paused("too many large requests are under way.")
        except TimeoutError:
            raise Refusal(408, f"no more of the body came in {_STALL_SECONDS:g} s.") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise Refusal(400, "the body is cut short, or not in its Content-Encoding.") from None

    async def _keep(self, messages: list[Message]) -> None:
        self._unwritten.put(pending := _Pending(messages))
        await asyncio.wrap_future(self._writer.submit(self._write))
        if pending.refusal:
            raise pending.refusal

    def _write(self) -> None:
        """Write all that waits. That is nothing if an earlier call took this one's request too."""
        group = [self._unwritten.get() for _ in range(self._unwritten.qsize())]
        if not group:
            return
        refusal = None
        try:
            self._check_open()
            self._incoming.keep([message for pending in group for message in pending.messages])
            self._failure = ""
        except Refusal as paused:
            refusal = paused
        except Exception as error:  # whatever it is, no request of the group may be acknowledged
            self._failure, self._failed_until = describe(error), time.monotonic() + 10
            refusal = _paused(self._failure)
        for pending in group:
            pending.refusal = refusal


class _Pending:
    """The messages of a request, and once they have had their turn, why they were not written."""

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.refusal: Refusal | None = None


def _key_of(request: web.Request) -> str:
    key = request.headers.get("Idempotency-Key") or uuid.uuid4().hex
    if not _KEY.fullmatch(key):
        raise Refusal(400, "an Idempotency-Key must be at most 255 printable ASCII characters.")
    return key


def _check_size(length: int) -> None:
    if length > MOST_BYTES:
        cause = f"the body is over the limit of {size(MOST_BYTES)}."
        raise Refusal(413, cause, advice="Send it in several requests.")


def _paused(cause: str) -> Refusal:
    return Refusal(503, f"intake is paused: {cause}", advice="Send this again later.")


def _refused(refusal: Refusal) -> web.Response:
    return _reply(refusal.status, {"error": " ".join(str(refusal).splitlines())})


def _reply(status: int, content: dict[str, Any]) -> web.Response:
    text = json.dumps(content) + "\n"
    return web.json_response(text=text, status=status, headers=_HEADERS.get(status))


def _allow_more_connections() -> None:
    """Raise the usual limit of 1,024 open files, which idle clients could use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
