"""Conversations: their form as a document's text, and their tokens under a chat template.

The marks here are noncharacters, which Unicode keeps for a program's own use. A reader replaces any
that a message has.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError
from tokenloom.base.hub import render_chat
from tokenloom.pipeline.text.tokenizer import Ids, Tokenizer

SYSTEM, USER, ASSISTANT = ROLES = ("system", "user", "assistant")
_ROLE_MARKS = "\ufdd0\ufdd1\ufdd2"
_OPEN, _CLOSE, _SPECIAL, _SPECIAL_END = "\ufdd8\ufdd9\ufdda\ufddb"
MARKS = re.compile("[\ufdd0-\ufddf]")
_TURN = re.compile(f"([{_ROLE_MARKS}])\n?([^{_ROLE_MARKS}]*?)\n?(?=[{_ROLE_MARKS}]|\\Z)")
_VISIBLE = re.compile(r"\S")
_REPLY = re.compile(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}(\\s*{_SPECIAL}\\d+{_SPECIAL_END}|\\s*)")


class Turn(NamedTuple):
    role: str
    content: str


def text_of(turns: Sequence[Turn]) -> str:
    """Join turns into the text that is cleaned and hashed. Each role is a mark on its own line."""
    return "".join(f"{_ROLE_MARKS[ROLES.index(role)]}\n{content}\n" for role, content in turns)


def turns_of(text: str) -> list[Turn]:
    return [Turn(ROLES[_ROLE_MARKS.index(mark)], content) for mark, content in _TURN.findall(text)]


def prose_of(text: str) -> str:
    """Return what the user and the assistant said, with a blank line between turns.

    The system's turn is left out, since it is often the same in every conversation.
    """
    return "\n\n".join(turn.content for turn in turns_of(text) if turn.role != SYSTEM)


def bytes_said(turns: Sequence[Turn], *roles: str) -> int:
    """Count the bytes of these roles' turns, or of all."""
    return sum(len(turn.content.encode()) for turn in turns if turn.role in (roles or ROLES))


class Refused(TokenloomError):
    """The template raised an error for this conversation."""


class Encoded(NamedTuple):
    ids: Ids
    is_reply: NDArray[np.bool_]  # for each token
    exchanges: list[int]  # the first token of each turn that follows a reply


class ChatEncoder:
    """Gives the ids of transformers' `apply_chat_template`, and tells which are the assistant's.

    A special token's name in a message stays text. For that, the names that the template wrote are
    replaced by stand-ins, which are tokens, in a tokenizer to which the names themselves are text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        if tokenizer.chat is None:
            raise TokenloomError(
                "this model has no chat template.",
                advice="Train it on a dataset that was prepared with --chat.",
                option="chat",
            )
        self._chat, self._end = tokenizer.chat, tokenizer.end_of_text
        self._whole = tokenizers.Tokenizer.from_buffer(tokenizer.json)
        self._whole.encode_special_tokens = True
        added = self._whole.get_added_tokens_decoder()
        specials = {id: token for id, token in added.items() if token.special}
        self.stand_ins = {id: f"{_SPECIAL}{id}{_SPECIAL_END}" for id in specials}
        self._stand_ins = {token.content: self.stand_ins[id] for id, token in specials.items()}
        self._whole.add_tokens(
            [
                tokenizers.AddedToken(
                    self._stand_ins[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False
                )
                for t in specials.values()
            ]
        )
        self._true_ids = np.arange(max(self._whole.get_vocab().values()) + 1, dtype=np.uint32)
        for id, token in specials.items():
            self._true_ids[self._whole.token_to_id(self._stand_ins[token.content])] = id
        names = sorted(self._stand_ins, key=len, reverse=True)
        self._names = re.compile("|".join(map(re.escape, names)))
        self._name_starts = re.compile(f"(?={self._names.pattern}).", re.DOTALL)

    def encode(self, turns: Sequence[Turn]) -> Encoded:
        """A reply's tokens are those of its content, and the one that ends its turn."""
        marked, pieces, spans, done, length = self.rendered(turns), [], [], 0, 0
        for reply in _REPLY.finditer(marked):
            before, said = marked[done : reply.start()], reply[1] + reply[2]
            pieces += [before, said]
            spans.append((length + len(before), length + len(before) + len(said)))
            done, length = reply.end(), spans[-1][1]
        text = "".join([*pieces, marked[done:]])
        encoding = self._whole.encode(text, add_special_tokens=False)
        starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
        is_reply = np.zeros(len(starts), bool)
        for start, end in spans:
            is_reply[np.searchsorted(ends, start, "right") : np.searchsorted(starts, end)] = True
        following = filter(None, (_VISIBLE.search(text, end) for _, end in spans))
        exchanges = np.searchsorted(ends, [found.start() for found in following], "right")
        return Encoded(self._true_ids[encoding.ids], is_reply, exchanges.tolist())

    def refusal(self, turns: Sequence[Turn]) -> str:
        """Return why the conversation cannot be learned from, or "" if it can."""
        try:
            return "" if _OPEN in self.rendered(turns) else "the chat template leaves out its reply"
        except Refused as refused:
            return refused.cause

    def prompt(self, turns: Sequence[Turn]) -> list[int]:
        """Return the ids after which the assistant is to speak."""
        text = self.unmarked(turns, add_generation_prompt=True)
        return list(self._true_ids[self._whole.encode(text, add_special_tokens=False).ids].tolist())

    def unmarked(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        return self.rendered(turns, add_generation_prompt).replace(_OPEN, "").replace(_CLOSE, "")

    def rendered(self, turns: Sequence[Turn], add_generation_prompt: bool = False) -> str:
        """Render with stand-ins for the special tokens, and with marks around each reply."""
        messages = []
        for role, content in turns:
            content = self._name_starts.sub(rf"\g<0>{_CLOSE}{_OPEN}", MARKS.sub("\ufffd", content))
            if role == ASSISTANT and (said := content.strip()):  # a template may trim the rest
                content = content.replace(said, f"{_OPEN}{said}{_CLOSE}", 1)
            messages.append({"role": role, "content": content})
        try:
            text = render_chat(
                self._chat.source,
                messages,
                add_generation_prompt=add_generation_prompt,
                bos_token=self._chat.bos_token,
                eos_token=self._end,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(f"the chat template refuses it: {error}") from None
        text = self._names.sub(lambda name: self._stand_ins[name[0]], text)
        return _paired(text.replace(_CLOSE + _OPEN, ""))


def _paired(text: str) -> str:
    """Mend the marks of a reply of which the template has left a part out, such as its thoughts."""
    text = re.sub(f"{_OPEN}(?![^{_OPEN}]*{_CLOSE})", "", text)
    return re.sub(f"({_OPEN}[^{_CLOSE}]*{_CLOSE})|{_CLOSE}", lambda match: match[1] or "", text)


@lru_cache(maxsize=2)
def encoder_of(tokenizer: Tokenizer) -> ChatEncoder:
    return ChatEncoder(tokenizer)


@lru_cache(maxsize=2)
def end_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that end a text: any that the template ends a reply with comes first."""
    ends = [tokenizer.end_of_text_id]
    if tokenizer.chat:
        try:
            ids, is_reply, _ = encoder_of(tokenizer).encode([Turn(USER, "a"), Turn(ASSISTANT, "b")])
        except Refused:
            return ends
        ends[:0] = [id for id in ids[is_reply][-1:].tolist() if id in tokenizer.specials()]
    return list(dict.fromkeys(ends))
