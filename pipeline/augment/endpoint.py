"""A client for an OpenAI-compatible chat endpoint: its address, its key, retries and errors."""

import ipaddress
import json
import os
import random
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.dataset.rewrites import Answer

if TYPE_CHECKING:
    import requests

T = TypeVar("T")
R = TypeVar("R")

# It has a name of its own, so that a key meant for one provider never goes to another unasked.
KEY = "TOKENLOOM_REWRITE_KEY"

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0  # seconds
_ATTEMPTS = 7  # The pauses between them come to about a minute, in which a server can restart.
_SILENCES = 3  # the most time-outs, or failures to reach a server that has not answered yet
_CONNECT_SECONDS = 10
_PASSING = (408, 409, 429, 500, 502, 503, 504, 529)
_UNFINISHED = ("length", "content_filter", "abort", "error")
_FILTERED = re.compile("content_filter|content_policy")
_THOUGHTS = re.compile(r"\A\s*<think>.*?(</think>|\Z)", re.DOTALL)


def chat_url(url: str) -> str:
    """Return the chat endpoint of a server's address or an API's base URL. Errors quote neither."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise TokenloomError("url must be an address such as http://127.0.0.1:8080/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise TokenloomError(
            "url cannot hold a password or a query.", advice=f"Put a key in the variable {KEY}."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return f"{parts.scheme}://{parts.netloc}{path}/chat/completions"


class Endpoint:
    """Sends one batch of requests. It holds the key, so it is made where it is used."""

    def __init__(self, url: str, concurrency: int, timeout: float) -> None:
        self._url, self._concurrency, self._timeout = chat_url(url), concurrency, timeout
        self._key = os.environ.get(KEY, "").strip()
        if not re.fullmatch("[!-~]*", self._key):  # the HTTP library's own error would quote it
            raise TokenloomError(f"{KEY} has a space or a character that no key has.")
        self._has_answered = False
        self._stopped = threading.Event()
        self._local = threading.local()

    def each(self, work: Callable[[T], R], items: Sequence[T]) -> Iterator[tuple[T, R]]:
        """Run `work`, which may call `ask`, on several items at once. Yields results as they come.

        After an error no request begins, and those under way are waited for, since they are paid
        for. The threads are daemons, unlike a thread pool's, so that Ctrl-C does not wait.
        """
        import requests

        waiting, ended = iter(items), SimpleQueue[tuple[T, R] | BaseException | None]()

        def serve() -> None:
            try:
                with requests.Session() as self._local.session:
                    self._local.session.trust_env = not _is_loopback(self._url)  # no proxy
                    for item in waiting:
                        if self._stopped.is_set():
                            break
                        ended.put((item, work(item)))
            except BaseException as error:
                ended.put(error)
                self._stopped.set()
            finally:
                ended.put(None)

        running, failure = min(self._concurrency, len(items)), None
        try:
            for _ in range(running):
                threading.Thread(target=serve, daemon=True).start()
            while running:
                if (result := ended.get()) is None:
                    running -= 1
                elif isinstance(result, BaseException):
                    failure = failure or result
                else:
                    yield result
        finally:
            self._stopped.set()
        if failure:
            raise failure

    def ask(self, body: bytes, place: str) -> Answer:
        """Send a request, again after a fault that may pass. `place` names its document."""
        import requests

        attempt = silences = 0
        while True:
            attempt += 1
            pause = _FIRST_PAUSE * 2 ** (attempt - 1) * random.uniform(0.75, 1.25)
            try:
                response = self._post(body)
            except requests.ReadTimeout:
                fault, silences = f"gave no answer in {self._timeout:g} s", silences + 1
                advice = "Raise rewrite's timeout, or lower its concurrency."
            except (requests.RequestException, ValueError) as error:
                fault = f"cannot be reached ({self._quoted(str(_root_of(error)))})"
                advice = "Start the server, or correct rewrite's url."
                silences += not self._has_answered
            else:
                self._has_answered = True
                if response.status_code not in _PASSING:
                    return self._answer(response, place)
                fault = f"answered {self._status(response)} for {place}"
                advice = "Look at the server's log, or lower rewrite's concurrency."
                if (wanted := response.headers.get("Retry-After", "")).isdecimal():
                    pause = max(pause, float(wanted))
            is_last = attempt == _ATTEMPTS or silences == _SILENCES
            if is_last or self._stopped.wait(min(pause, _LONGEST_PAUSE)):
                raise self._error(f"{fault}, in {attempt} attempts", advice)

    def _post(self, body: bytes) -> "requests.Response":
        # As `auth`, this also keeps the library from sending a password from ~/.netrc.
        def authorize(request: "requests.PreparedRequest") -> "requests.PreparedRequest":
            if self._key:
                request.headers["Authorization"] = f"Bearer {self._key}"
            return request

        return self._local.session.post(
            self._url,
            data=body,
            headers={"Content-Type": "application/json"},
            auth=authorize,
            timeout=(_CONNECT_SECONDS, self._timeout),
            allow_redirects=False,
        )

    def _answer(self, response: "requests.Response", place: str) -> Answer:
        code = response.status_code
        if code == 400 and _FILTERED.search(response.text):  # one document must not stop a stream
            return Answer("", True)
        if code != 200:
            raise self._refusal(response, place)
        try:
            choice = json.loads(response.content.decode(errors="replace"))["choices"][0]
            text = _THOUGHTS.sub("", choice["message"].get("content") or "").strip()
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._error(
                f'did not answer with a chat completion, but with "{self._quoted(response.text)}"',
                "Give the base URL of an OpenAI-compatible API, which usually ends in /v1.",
            ) from None
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)
        return Answer(text, choice.get("finish_reason") in _UNFINISHED)

    def _refusal(self, response: "requests.Response", place: str) -> TokenloomError:
        code, fault = response.status_code, f"answered {self._status(response)}"
        if code in (401, 403):
            advice = f"Check the key in {KEY}." if self._key else f"Put a key in {KEY}."
        elif 300 <= code < 400:
            target = response.headers.get("Location", "").partition("?")[0]
            fault = f"redirects to {self._quoted(target)}"
            advice = (
                "Text and key go only where you say. If you trust that address, give it as url."
            )
        elif code in (404, 405):
            advice = "Check rewrite's model, and its url, which usually ends in /v1."
        else:
            fault += f" for {place}"
            advice = "Check rewrite's model, and that its context holds the prompt and max_tokens."
        return self._error(fault, advice)

    def _status(self, response: "requests.Response") -> str:
        said: Any = response.text
        try:
            said = response.json()
            said = said.get("error", said)
            said = said.get("message", said)
        except (ValueError, AttributeError):
            pass
        return f"{response.status_code} ({self._quoted(str(said).strip() or response.reason)})"

    def _quoted(self, text: str) -> str:
        """Shorten what a server said, and take out the key, which some repeat."""
        return " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]

    def _error(self, fault: str, advice: str) -> TokenloomError:
        return TokenloomError(f"{self._url} {fault}.", advice=advice, option="augment")


def _root_of(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
