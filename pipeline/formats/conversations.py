"""Taking a conversation from a record, in the layouts that people fine-tune with."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tokenloom.pipeline.text.chat import ASSISTANT, MARKS, SYSTEM, USER, Turn

# Tokenizing a conversation takes about a hundred times its size in memory.
MOST_CHARACTERS = 5_000_000
LAYOUTS = (
    "messages, ShareGPT's conversations, Alpaca's instruction, input and output, or prompt and "
    "completion"
)

_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "input")
_REPLIES = ("output", "completion", "response", "answer")
_EXTRAS = ("system", "system_prompt", "history", "input", "context", "question")
# These count only in a record that has none of the above, and no field "text".
_OTHER_LIST, _OTHER_PAIR = "chat_messages", ("user", "assistant")
SPEAKERS, _SAID = ("role", "from", "sender"), ("content", "value", "text")
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from|sender|content|value)["']\s*:""", re.I
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human", "prompter", "customer"), USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot"), ASSISTANT),
    "agent": ASSISTANT,
}


class Malformed(Exception):
    """The record is no conversation. The argument says why."""


def layout_among(names: Iterable[str]) -> list[str]:
    """Return the fields that hold a conversation, the main one first, or none if there is none."""
    known = set(map(_folded, names))
    main = [next((name for name in group if name in known), "") for group in (_PROMPTS, _REPLIES)]
    messages = [name for name in _LISTS if name in known]
    if not (messages or all(main) or "text" in known):
        messages = [_OTHER_LIST] * (_OTHER_LIST in known)
        main = [name if name in known else "" for name in _OTHER_PAIR]
    if messages:
        return [messages[0], *(name for name in _EXTRAS[:2] if name in known)]
    if not all(main):
        return []
    return list(dict.fromkeys([*main, *(name for name in _EXTRAS if name in known)]))


def is_messages(value: Any) -> bool:
    """Return whether a value is a list that begins with a message."""
    first = value[0] if isinstance(value, list) and value else None
    # A mail has a sender too.
    return isinstance(first, dict) and any(
        role_of(said) if _folded(key) == "sender" else _folded(key) in SPEAKERS
        for key, said in first.items()
    )


def role_of(speaker: Any) -> str | None:
    return _ROLES.get(_folded(speaker))


def conversation_in(record: Any) -> list[Turn]:
    """Return the turns of a record, or of a bare list of messages. Raises `Malformed`."""
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict) or not (layout := layout_among(record)):
        raise Malformed("the record has neither messages, nor a prompt with its reply")
    fields = {_folded(name): value for name, value in record.items()}
    values = {name: fields[name] for name in layout}
    is_list = layout[0] in (*_LISTS, _OTHER_LIST)
    turns = _listed(values[layout[0]], layout[0]) if is_list else _paired(values)
    for name in _EXTRAS[:2]:
        if not any(turn.role == SYSTEM for turn in turns):
            turns.insert(0, Turn(SYSTEM, _text(values.get(name), f'"{name}"')))
            turns = [turn for turn in turns if turn.content.strip()]
    if not any(turn.role == ASSISTANT for turn in turns):
        raise Malformed("the conversation has no reply by the assistant")
    return [Turn(role, MARKS.sub("\ufffd", content)) for role, content in turns]


def _paired(values: Mapping[str, Any]) -> list[Turn]:
    """Read a prompt and its reply, which are the first two values. Either may be messages."""
    (prompt, asked), (reply, answered), *extras = values.items()
    history = _parsed(values.get("history") or [], "history")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise Malformed('"history" is not a list of pairs of a prompt and its reply')
    turns = [
        Turn(role, _filled(said, 'an entry of "history"'))
        for pair in history
        for role, said in zip((USER, ASSISTANT), pair, strict=True)
    ]
    if messages := _messages_in(asked):
        turns += _listed(messages, prompt)
        answered = _messages_in(answered) or answered
    else:
        given = [(prompt, asked), *(extra for extra in extras if extra[0] in _EXTRAS[3:])]
        parts = {name: _text(value, f'"{name}"') for name, value in given}
        if prompt != "question" and parts.get("question", "") in parts[prompt]:
            parts.pop("question", None)  # the prompt was made from it
        said = "\n\n".join(filter(str.strip, parts.values()))
        turns.append(Turn(USER, _filled(said, f'"{prompt}"')))
    if is_messages(answered):
        return turns + _listed(answered, reply)
    return [*turns, Turn(ASSISTANT, _filled(answered, f'"{reply}"'))]


def _messages_in(value: Any) -> list[Any]:
    """Return the messages that a value is, or that it spells out as a table's cell does, if any."""
    if isinstance(value, str) and _WRITTEN_MESSAGES.match(value):
        with contextlib.suppress(Malformed):
            value = _parsed(value, "")
    return value if is_messages(value) else []


def _listed(value: Any, name: str) -> list[Turn]:
    turns = (_turn(item, f"message {at}") for at, item in enumerate(_parsed(value, name), 1))
    return [turn for turn in turns if turn.content.strip()]


def _parsed(value: Any, name: str) -> list[Any]:
    """A table's cell holds a list as JSON, or as Python prints it."""
    if isinstance(value, str) and len(value) <= 2 * MOST_CHARACTERS:
        for parse in (json.loads, ast.literal_eval):
            try:
                value = parse(value.strip())
                break
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    if not isinstance(value, list):
        raise Malformed(f'"{name}" is not a list')
    return value


def _turn(message: Any, what: str) -> Turn:
    if not isinstance(message, dict):
        raise Malformed(f"{what} is not an object")
    fields = {_folded(name): value for name, value in message.items() if value is not None}
    speaker = next((fields[name] for name in SPEAKERS if name in fields), None)
    if speaker is None:
        raise Malformed(f'{what} has no "role"')
    if (role := role_of(speaker)) is None:
        raise Malformed(
            f'{what} has the role "{str(speaker)[:40]}", and not system, user or assistant'
        )
    if fields.get("tool_calls") or fields.get("function_call"):
        raise Malformed(f"{what} calls a tool, and only text can be learned")
    if role == ASSISTANT and fields.get("weight") == 0:
        raise Malformed(f"{what} has the weight 0, and every reply would be learned")
    said = next((fields[name] for name in _SAID if name in fields), None)
    return Turn(role, _text(said, what) if role == SYSTEM else _filled(said, what))


def _filled(value: Any, what: str) -> str:
    if not (text := _text(value, what)).strip():
        raise Malformed(f"{what} is empty")
    return text


def _text(value: Any, what: str) -> str:
    """A message may come in parts, as OpenAI's API has them, and an answer may be a number."""
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        if all(isinstance(part.get("text"), str) for part in value):
            return "\n".join(part["text"] for part in value)
        raise Malformed(f"{what} has a part that is not text")
    if isinstance(value, dict | list | bytes):
        raise Malformed(f"{what} is not text")
    return "" if value is None or value != value else str(value)  # pandas writes NaN for none


def _folded(name: Any) -> str:
    return str(name).strip().casefold()
