"""JSON Lines. A line that cannot be parsed costs that record alone."""

import io
import json
from collections.abc import Iterator
from typing import Any

import orjson

from tokenloom.pipeline.formats.fields import Fields
from tokenloom.pipeline.formats.source import MALFORMED, Batch
from tokenloom.pipeline.formats.stream import TextStream

TOO_DEEP = "the record is nested too deeply"


def read_jsonl(stream: TextStream, fields: Fields) -> Iterator[Batch]:
    checked = stream.part.start > 0
    for number, chunk in stream.line_chunks():
        batch = Batch()
        if chunk is None:
            batch.drop_too_large(number)
            yield batch
            continue
        unusual, plain = [], fields.plain
        texts, lines, ids = batch.texts, batch.lines, batch.ids
        for line, raw in enumerate(io.BytesIO(chunk), number):  # thrice as fast as `split`
            try:
                record = orjson.loads(raw)
            except orjson.JSONDecodeError:
                if not raw.strip(b" \t\r\n\xef\xbb\xbf"):
                    continue
                try:
                    record = _parse_leniently(stream, raw.removesuffix(b"\n"))
                except ValueError as error:
                    batch.drop(line, MALFORMED, str(error))
                    continue
            if type(record) is dict and type(text := record.get(plain)) is str:
                texts.append(text)  # `batch.add`, without the cost of a call
                lines.append(line)
                ids.append(None)
                checked = True
            else:
                fields.add(batch, record, line)
                if not checked:
                    unusual.append(record)
        if unusual and not checked:
            fields.require(unusual, stream.name)
            checked = True
        yield batch


def _parse_leniently(stream: TextStream, raw: bytes) -> Any:
    """What orjson refuses and people's files hold: lone surrogates, NaN, raw tabs, a stray mark."""
    try:
        line = stream.decode(raw)
        if line.startswith("\ufeff"):
            stream.notes.repairs["byte_order_marks"] += 1
        return json.loads(line.removeprefix("\ufeff"), strict=False)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"byte {error.start + 1} is not valid UTF-8; another encoding needs --encoding"
        ) from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON: {cause} at column {error.colno}") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
