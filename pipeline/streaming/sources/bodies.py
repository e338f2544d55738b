"""The documents in the body of a POST, which is JSON, JSON Lines or plain text."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from tokenloom.base.errors import TokenloomError
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.formats.conversations import is_messages
from tokenloom.pipeline.formats.fields import Fields, NoSuchField
from tokenloom.pipeline.settings import ReadSettings

MOST_RECORDS = 100_000

_FORM = "application/x-www-form-urlencoded"
_UNDECLARED = (_FORM, "application/octet-stream")  # curl's default, and that of a missing header
_TEXT = ("text/plain", "text/markdown")
_TYPES = "Send application/json, application/x-ndjson or text/plain."
_BEGINS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"|\s*\[\s*("[^"\\]*(\\|"\s*[,\]])|\]\s*$)')
_BEGINS_AS_FORM = re.compile(r"[\w.-]+=\S*$")
_OBJECT_LINE = re.compile(r'^[ \t]*\{\s*"', re.MULTILINE)
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte
_NOT_DECODED = "a byte is not valid in the charset; name that in Content-Type, or send UTF-8"
_BLANK = " \t\ufeff"


class Refusal(TokenloomError):
    """Nothing of a request is taken. `status` is the HTTP status that says why."""

    def __init__(self, status: int, cause: str, **fields: Any) -> None:
        super().__init__(cause, **fields)
        self.status = status


class Body(NamedTuple):
    """Both are by the number of the line, or in a JSON array of the item."""

    records: dict[int, bytes]  # each a JSON object, which a raw batch reads as a record
    malformed: dict[int, str]


def parse(data: bytes, content_type: str, charset: str | None, settings: ReadSettings) -> Body:
    text, fields, body = _decoded(data, content_type, charset), Fields(settings), Body({}, {})
    if not text or text.isspace():
        raise Refusal(400, "the body is empty.")
    if _is_json(text, content_type):
        values = _json_values(text, settings.chat)
    else:
        _require_decoded(text)
        values = iter([(1, text, "")])
    for number, value, line in values:
        try:
            record = _record(value, fields, settings)
            body.records[number] = line.encode() if line and record is value else _dumped(record)
        except ValueError as fault:
            body.malformed[number] = str(fault)
    return body


def _decoded(data: bytes, content_type: str, charset: str | None) -> str:
    if "json" not in content_type and content_type not in (*_TEXT, *_UNDECLARED):
        raise Refusal(415, f"{content_type} cannot be read.", advice=_TYPES)
    found = json.detect_encoding(data)  # by a byte-order mark, or by the zeros of UTF-16
    encoding = (charset or found) if found == "utf-8" else found
    try:
        text = data.decode(encoding, "surrogateescape")
    except LookupError:
        raise Refusal(415, f"there is no charset {charset}.", advice="Send UTF-8.") from None
    except ValueError:
        raise Refusal(400, f"the body is not {encoding}.", advice="Send UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _is_json(text: str, content_type: str) -> bool:
    """Go by the content too: curl calls JSON a form, and JavaScript's fetch calls it text."""
    if "json" in content_type or _BEGINS_AS_JSON.match(text):
        return True
    if content_type == _FORM and _BEGINS_AS_FORM.match(text):
        raise Refusal(415, "the body is a form.", advice=_TYPES)
    if "\0" in text:
        raise Refusal(415, "the body is not text.", advice="Name any gzip in Content-Encoding.")
    return content_type in _UNDECLARED and _OBJECT_LINE.search(text) is not None


def _json_values(text: str, chat: bool) -> Iterator[tuple[int, Any, str]]:
    """Yield each record's number, its value or else a ValueError, and its line if it has one."""
    whole = _loaded(text)
    if isinstance(whole, ValueError):
        # One value over many lines is taken whole or not at all, as its lines are no records.
        first = text.lstrip().partition("\n")[0].strip()
        if first == "{" or (first[:1] == "[" and isinstance(_loaded(first), ValueError)):
            _require_decoded(text)
            raise Refusal(400, f"{whole}.", place=f"line {getattr(whole, 'line', 1)}")
        lines = _few(text.rstrip().split("\n", MOST_RECORDS))
        for number, line in enumerate(lines, 1):
            if line := line.strip(_BLANK):
                yield number, _loaded(line), line
    elif isinstance(whole, list) and not (chat and is_messages(whole)):
        for number, item in enumerate(_few(whole), 1):
            yield number, item, ""
    else:
        yield 1, whole, text


class _NotJson(ValueError):
    def __init__(self, error: json.JSONDecodeError) -> None:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        if error.msg == "Extra data":
            cause += "; give each record a line of its own (curl keeps them with --data-binary)"
        super().__init__(cause)
        self.line = error.lineno


def _loaded(text: str) -> Any:
    """Return a JSON value, or a ValueError that says why there is none."""
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        pass
    try:
        value = json.loads(text, strict=False)  # it allows NaN, lone surrogates and raw tabs
    except json.JSONDecodeError as error:
        return _NotJson(error)
    except (ValueError, RecursionError):
        return ValueError("the record is nested too deeply, or has a number that is too long")
    return ValueError(_NOT_DECODED) if _UNDECODED.search(text) else value


def _record(value: Any, fields: Fields, settings: ReadSettings) -> dict[str, Any]:
    """Return the value as an object that gives a document, or raise ValueError."""
    if isinstance(value, ValueError):
        raise value
    if isinstance(value, str) and (settings.chat or settings.template):
        raise ValueError(f"--{'chat' if settings.chat else 'template'} needs a JSON object")
    if value is None or isinstance(value, str) or (settings.chat and isinstance(value, list)):
        value = {fields.of_text[0]: value}
    if not (isinstance(value, dict) and isinstance(value.get(fields.plain), str)):
        fields.add(batch := DocumentBatch(), value, 1)
        if batch.drops:
            try:
                fields.require([value], "the record")  # this names the fields that it has
            except TokenloomError as error:
                advice = error.advice if isinstance(error, NoSuchField) else "Send that list alone."
                raise ValueError(f"{error.cause} {advice}") from None
            raise ValueError(batch.drops[0].detail)
    return value


def _dumped(record: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(record)
    except orjson.JSONEncodeError:
        try:
            return json.dumps(record).encode()
        except RecursionError:
            raise ValueError("the record is nested too deeply") from None


def _few(records: list[Any]) -> list[Any]:
    if len(records) > MOST_RECORDS:
        cause = f"the body is over the limit of {MOST_RECORDS:,} lines or items."
        raise Refusal(413, cause, advice="Send it in several requests.")
    return records


def _require_decoded(text: str) -> None:
    if match := _UNDECODED.search(text):
        line = text.count("\n", 0, match.start()) + 1
        raise Refusal(400, f"{_NOT_DECODED}.", place=f"line {line}")
