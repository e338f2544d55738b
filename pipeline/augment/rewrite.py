"""The augmenter `rewrite`, which has a language model write a document anew, piece by piece.

A request's hash names its kept answer. So the built-in prompt, the cuts between pieces and the
request's bytes are part of the stored format: after a change, every answer is paid for again.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import orjson
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest, xxh3_128_digest

from tokenloom.base.errors import TokenloomError
from tokenloom.base.options import Spelling, option
from tokenloom.base.progress import Progress
from tokenloom.pipeline.augment.base import BuiltIn
from tokenloom.pipeline.augment.endpoint import Endpoint, chat_url
from tokenloom.pipeline.dataset import rewrites
from tokenloom.pipeline.dataset.rewrites import Answer
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.graphemes import cuts

PARAPHRASE = (
    "Rewrite the text below in other words. Keep its meaning, its facts, its language, its style "
    "and its layout. Do not answer it or comment on it. Reply with the rewritten text only."
    "\n\n{text}"
)
EMPTY, CUT_OFF = "empty_answers", "cut_off_answers"  # among a commit's counts of copies

# About 400 tokens of English. Given much more, a model summarises instead of rewriting.
_PIECE_BYTES = 1500
_BREAKS = [re.compile(p) for p in (r"\n\s*\n", r"[.!?…।؟]\s|[。！？]", r"\n", r"\s")]  # best first
_VISIBLE = re.compile(r"\S")


class Draft(NamedTuple):
    """A copy as it reaches this step."""

    text: str
    variant: int
    document: bytes  # the hash of its original
    place: str


class _Request(NamedTuple):
    body: bytes
    place: str


@dataclass(frozen=True)
class Rewrite(BuiltIn):
    """Has a language model behind an OpenAI-compatible endpoint write the text anew."""

    name: ClassVar[str] = "rewrite"
    # A server may move between two runs of a job, so the model's name alone identifies it.
    url: str | None = option(None, "the API's base URL", metavar="URL", affects_result=False)
    model: str | None = option(None, "the model's name on that server", metavar="NAME")
    prompt: str | None = option(
        None, "a file with your prompt (default: to paraphrase)", metavar="FILE", path=True
    )
    versions: int | None = option(
        None, "rewrites of a text, which further copies reuse (default: one per copy)", minimum=1
    )
    max_tokens: int = option(1024, "the longest answer for one piece", minimum=1)
    concurrency: int = option(4, "requests at once", minimum=1, maximum=1024, affects_result=False)
    timeout: float = option(
        300.0, "seconds to wait for an answer", minimum=0.01, maximum=86400, affects_result=False
    )

    def __post_init__(self, spell: Spelling) -> None:
        super().__post_init__(spell)
        if not self.url or not self.model:
            raise TokenloomError(
                "rewrite needs a url and a model, as in "
                "rewrite:url=http://127.0.0.1:8080/v1,model=NAME."
            )
        chat_url(self.url)
        # The prompt is kept beside the settings, so that it reaches workers that lack the file.
        self._template: str
        template = PARAPHRASE if self.prompt is None else _read_prompt(self.prompt)
        object.__setattr__(self, "_template", template)

    def result_values(self) -> dict[str, Any]:
        """Identify the prompt by its words, so that its file may move."""
        return super().result_values() | {"prompt": xxh3_64_hexdigest(self._template.encode())}

    def rewritten(
        self, drafts: Sequence[Draft], seed: int, storage: Storage | None, counts: Counter[str]
    ) -> list[str]:
        """Return each draft's new text, and count the answers that are discarded.

        A piece whose answer is discarded stays as it was, or one bad answer would waste all that
        was paid for a long document. A draft without any good answer becomes blank.
        """
        requests: dict[str, _Request] = {}
        pieces: list[list[tuple[int, int, str]]] = []
        for text, variant, document, place in drafts:
            pieces.append([])
            for start, end in piece_spans(text):
                body = self._body(text[start:end], seed, variant)
                name = rewrites.name_of(document, xxh3_128_digest(body))
                requests[name] = _Request(body, place)
                pieces[-1].append((start, end, name))
        answers, texts = self._answers(requests, storage), []
        for draft, spans in zip(drafts, pieces, strict=True):
            parts, done = [], 0
            for start, end, name in spans:
                if answers[name].cut_off or not answers[name].text:
                    counts[CUT_OFF if answers[name].cut_off else EMPTY] += 1
                else:
                    parts += [draft.text[done:start], answers[name].text]
                    done = end
            texts.append("".join([*parts, draft.text[done:]]) if parts else "")
        return texts

    def _body(self, piece: str, seed: int, variant: int) -> bytes:
        # The copy's own generator is not used, since other steps draw from it too. A change to one
        # of those would then change every request.
        version = (variant - 1) % (self.versions or variant)
        return orjson.dumps(
            {
                "model": self.model,
                "messages": [{"role": "user", "content": self._template.replace("{text}", piece)}],
                "max_tokens": self.max_tokens,
                "seed": xxh3_64_intdigest(f"{seed} {version} {piece}".encode()) >> 33,
            }
        )

    def _answers(
        self, requests: Mapping[str, _Request], storage: Storage | None
    ) -> dict[str, Answer]:
        """Answer every request, from the kept answers where they have one."""
        answers: dict[str, Answer] = {}
        if storage:
            kept = storage.each(partial(rewrites.read, storage), requests)
            answers = {name: one for name, one in zip(requests, kept, strict=True) if one}
        if not (missing := [name for name in requests if name not in answers]):
            return answers
        endpoint = Endpoint(self.url or "", self.concurrency, self.timeout)

        def fetch(name: str) -> Answer:
            if storage is None:
                return endpoint.ask(*requests[name])
            meanwhile = rewrites.read(storage, name)  # the same bundle may run twice at once
            return meanwhile or rewrites.keep(storage, name, endpoint.ask(*requests[name]))

        turn = rewrites.turn_to_ask(storage) if storage else contextlib.nullcontext()
        with turn, Progress("Rewriting", len(missing), "pieces") as progress:
            for name, answer in endpoint.each(fetch, missing):
                answers[name] = answer
                progress.advance()
        return answers


def _read_prompt(path: str) -> str:
    try:
        prompt = Path(os.path.expanduser(path)).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise TokenloomError(
            f"cannot read the prompt {path}: {cause}.",
            advice="Name a text file that holds the prompt.",
        ) from None
    if not prompt:
        raise TokenloomError(f"the prompt {path} is empty.")
    return prompt if "{text}" in prompt else prompt + "\n\n{text}"


def piece_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the spans that are sent one by one. The whitespace between them is in none."""
    start = 0
    while visible := _VISIBLE.search(text, start):
        start = visible.start()
        piece = text[start : start + 2 * _PIECE_BYTES]
        if len(data := piece.encode()) > _PIECE_BYTES:
            room = min(_PIECE_BYTES, len(data) * 2 // 3)  # so that the last piece is no scrap
            piece = piece[: _best_cut(piece, len(data[:room].decode(errors="ignore")))]
        yield start, start + len(piece.rstrip())
        start += len(piece)


def _best_cut(text: str, most: int) -> int:
    """Choose where to cut, in the second half of the first `most` characters."""
    between = cuts(text)
    for pattern in _BREAKS:
        ends = [m.end() for m in pattern.finditer(text, most // 2, most) if between[m.end()]]
        if ends:
            return ends[-1]
    return next((at for at in range(most, most // 2, -1) if between[at]), most)
