"""Taking a document's text and id from a record, as --text-field, --template or --chat say."""

import shlex
import string
from collections.abc import Iterable, Sequence
from typing import Any

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.pipeline.batch import MALFORMED, TOO_LARGE, DocumentBatch
from tokenloom.pipeline.formats import conversations
from tokenloom.pipeline.settings import ReadSettings
from tokenloom.pipeline.text.chat import text_of

MISSING = object()
_LIKELY = ("text", "content", "body", "document", "article", "sentence", "message", "review")
_KINDS = {dict: "an object", list: "a list", bool: "true or false", bytes: "invalid UTF-8"}
_SHOWN_FIELDS = 30


class NoSuchField(TokenloomError):
    """The file named `source` lacks the field that `option` asks for. It does have `names`."""

    def __init__(
        self, cause: str, *, source: str = "", names: Sequence[str] = (), **fields: Any
    ) -> None:
        super().__init__(cause, **fields)
        self.source, self.names = source, names


class Fields:
    """The fields that the settings ask of each record."""

    def __init__(self, settings: ReadSettings) -> None:
        self.id, self.chat, self._named = settings.id_field, settings.chat, settings.text_field
        self._template = None if settings.template is None else _parsed(settings.template)
        if self._template is None:
            self.of_text = [settings.text_field or ("messages" if settings.chat else "text")]
        else:
            self.of_text = list(dict.fromkeys(name for _, name in self._template if name))
        # If this is set and `record[plain]` is a string, a reader may skip `add` and take that.
        is_plain = self._template is None and self.id is None and not self.chat
        self.plain = self.of_text[0] if is_plain else None

    def among(self, names: Iterable[str]) -> list[str]:
        """Return the fields to take from a record that has these. A conversation's may vary."""
        layout = conversations.layout_among(names) if self.chat and not self._named else []
        return [*(layout or self.of_text), *([self.id] if self.id else [])]

    def is_record(self, whole: dict[str, Any]) -> bool:
        """Return whether an object has one value for the text, and so is a record itself."""
        value = lookup(whole, self.among(whole)[0])
        is_single = value is not MISSING and not isinstance(value, dict | list)
        return is_single or conversations.is_messages(value)

    def add(self, batch: DocumentBatch, record: Any, line: int) -> None:
        """Add the record's document to the batch, or its drop."""
        if self.chat:
            return self._add_conversation(batch, record, line)
        if record is None or isinstance(record, str):
            return batch.add(record or "", line)
        if not isinstance(record, dict):
            return batch.drop(line, MALFORMED, f"the record is {_kind(record)}, not an object")
        values = {}
        for name in self.of_text:
            value = lookup(record, name)
            if value is MISSING:
                return batch.drop(line, MALFORMED, f'the record has no field "{name}"')
            if conversations.is_messages(value):
                return batch.drop(line, MALFORMED, f'"{name}" is a conversation, so use --chat')
            if isinstance(value, dict | list | bytes) or (
                self._template is None and not isinstance(value, str | None)
            ):
                return batch.drop(line, MALFORMED, f'"{name}" is {_kind(value)}, not text')
            values[name] = "" if value is None else str(value)
        if self._template is None or not any(value.strip() for value in values.values()):
            text = values[self.of_text[0]]
        else:
            text = "".join(literal + values.get(name, "") for literal, name in self._template)
        batch.add(text, line, self._id_of(record))

    def _add_conversation(self, batch: DocumentBatch, record: Any, line: int) -> None:
        held = record
        if self._named and isinstance(record, dict):
            held = {"messages": lookup(record, self._named)}
            if held["messages"] is MISSING:
                return batch.drop(line, MALFORMED, f'the record has no field "{self._named}"')
        try:
            text = text_of(conversations.conversation_in(held))
        except conversations.Malformed as fault:
            return batch.drop(line, MALFORMED, str(fault))
        if len(text) > (most := conversations.MOST_CHARACTERS):
            cause = f"the conversation is over the limit of {most:,} characters"
            return batch.drop(line, TOO_LARGE, cause)
        batch.add(text, line, self._id_of(record))

    def _id_of(self, record: Any) -> str | None:
        id = lookup(record, self.id) if self.id else None
        if isinstance(id, bytes):
            id = id.hex()
        return None if id is None or id is MISSING else str(id)

    def require(self, records: Sequence[Any], file: str) -> None:
        """Refuse a file in whose first records a field never occurs: the name must be wrong."""
        objects = [record for record in records if isinstance(record, dict)]
        if not objects or any(isinstance(record, str) for record in records):
            return
        for name in self.among({key for record in objects for key in record}):
            if all(lookup(record, name) is MISSING for record in objects):
                key = _wrapped_list(objects[0]) if len(records) == 1 else None
                if key and not conversations.is_messages(objects[0][key]):
                    raise TokenloomError(
                        f'{file} is one object with no field "{name}", and has its records inside '
                        f'"{key}".',
                        advice="Save that list alone, or yield its items from a generator, "
                        "FILE.py:NAME.",
                    )
                known = (path for record in objects[:100] for path in _paths(record))
                raise self.refusal(file, name, known, "field")

    def refusal(
        self, file: str, name: str, known: Iterable[str], noun: str, best: str = ""
    ) -> NoSuchField:
        """Make the error for a file that has the `known` fields or columns, but not `name`."""
        names = list(dict.fromkeys(known))
        shown = names[:_SHOWN_FIELDS] + ["more"] * (len(names) > _SHOWN_FIELDS)
        likely = [known for known in names if known.lower().rpartition(".")[2] in _LIKELY]
        example = shlex.quote(best or (likely or names or ["NAME"])[-1])
        if name not in self.of_text:
            option, advice = "id_field", "Choose one with --id-field."
        elif self.chat:
            option, advice = "chat", f"--chat reads {conversations.LAYOUTS}."
            advice += " Name another list of messages with --text-field."
        elif self._template is not None:
            option, advice = "template", "Use those in --template."
        else:
            option, advice = "text_field", f"Choose one with --text-field {example}."
            if conversations.layout_among(known.partition(".")[0] for known in names):
                advice = "These are conversations, so use --chat, which learns the replies."
                advice += " To learn one field as plain text, name it with --text-field."
        cause = f'{file} has no {noun} "{name}". Its {noun}s are {listed(shown)}.'
        return NoSuchField(cause, source=file, names=names, advice=advice, option=option)


def lookup(record: Any, name: str) -> Any:
    """Return a field's value, or MISSING.

    `a.b` means the key of that name, or else b within a. `a.0` means the first item of a list.
    """
    if record is None:
        return None
    first, dot, rest = name.partition(".")
    if isinstance(record, dict):
        if (key := matching(name, record)) is not None:
            return record[key]
        if dot and (key := matching(first, record)) is not None:
            return lookup(record[key], rest)
    elif isinstance(record, list) and first.isdecimal() and int(first) < len(record):
        return lookup(record[int(first)], rest) if dot else record[int(first)]
    return MISSING


def matching(name: str, known: Iterable[str]) -> str | None:
    """Return the name if known, or else the only one that differs in case or surrounding space."""
    if name in known:
        return name
    close = {key for key in known if key.strip().casefold() == name.casefold()}
    return close.pop() if len(close) == 1 else None


def _parsed(template: str) -> list[tuple[str, str]]:
    """Split a template into pairs of literal text and the name of the field that follows."""
    # A shell passes \n on as two characters.
    pieces = (p.replace("\\n", "\n").replace("\\t", "\t") for p in template.split("\\\\"))
    try:
        parts = list(string.Formatter().parse("\\".join(pieces)))
        if not any(name for _, name, _, _ in parts):
            raise ValueError("it names no field")
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise ValueError("braces must hold a field's name and nothing else")
    except ValueError as error:
        raise TokenloomError(
            f"--template {template!r} cannot be used: {error}.",
            advice='Write it as in "{prompt}\\n{reply}", with {{ and }} for literal braces.',
            option="template",
        ) from None
    return [(literal, name or "") for literal, name, _, _ in parts]


def _paths(record: dict[str, Any], depth: int = 3) -> Iterable[str]:
    """Yield the dotted names of a record's fields, to offer them in a message."""
    for key, value in record.items():
        if isinstance(value, dict) and value and depth:
            yield from (f"{key}.{path}" for path in _paths(value, depth - 1))
        elif isinstance(value, list) and value and depth:
            yield from _paths({f"{key}.0": value[0]}, depth - 1)
        else:
            yield key


def _wrapped_list(record: dict[str, Any]) -> str | None:
    """Return the key under which an object holds a list of records."""
    lists = ((key, value) for key, value in record.items() if isinstance(value, list))
    return next((key for key, items in lists if len(items) > 1 and type(items[0]) is dict), None)


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "a number" if isinstance(value, int | float) else "a value")
