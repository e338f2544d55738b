"""Text to token ids and back, for both the pipeline and the trainer."""

import contextlib
import hashlib
import resource
import sys
from collections.abc import Sequence
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, NamedTuple, Self, cast

import numpy as np
import orjson
import tokenizers
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, processors

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline.text.fast_path import fast_encoder
from tokenloom.pipeline.text.long_words import LONGEST_ENCODED, pieces_to_encode

END_OF_TEXT = "<|endoftext|>"
FIM_TOKENS = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
# Where no other is named, these names and their order decide end-of-text, also in stored files.
_END_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")
# The entries of the post-processor in which `Tokenizer.json` keeps what it has no field for.
_OWN_END, _FIRST, _CHAT = "eos_token", "bos_token", "chat_template"
# ChatML, for a tokenizer that has no template. llama.cpp knows it, and stops at its end of a turn.
_CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# The fast encoder, gigatoken, is compared with `tokenizers` on _PROBE and on a part of each batch.
_CHECKED_DOCUMENTS = 8
_CHECKED_BYTES = 2048
_PROBE = (
    "It's 12,345 o'clock:\r\n\n\t  naïve e\u0301 हिन्दी العَرَبِيَّة 日本語 "
    f"\U0001f469\u200d\U0001f52c {END_OF_TEXT} \x00 "
).encode()
_REFERENCE_BATCH_BYTES = 1 << 20  # `tokenizers` needs about 100 times its input in memory
# gigatoken remembers every distinct word, and is half as fast until it knows the usual ones. So it
# is renewed after this much text, but only in a process that has grown beyond that.
_FAST_LIFETIME_BYTES, _LARGE_PROCESS_BYTES = 128 << 20, 512 << 20

Ids = NDArray[np.uint32]


class NoEndOfText(TokenloomError):
    """A tokenizer has no special token that is named as its end-of-text, or has a usual name."""


class ChatTemplate(NamedTuple):
    source: str  # Jinja
    bos_token: str = ""  # what that name means in it


class Tokenizer:
    """A tokenizer.json, made safe for packing.

    Truncation, padding and template tokens are taken out, and a special token's name in a
    document stays text. `json` is the result, and is all that a dataset or a model stores.

    A model's other files name `end`, its end-of-text as a token or a special token's id, and
    `chat`. A tokenizer.json has no field for these. So `json` lists them among the special tokens
    of its post-processor, which adds only the first token, if the tokenizer has one of its own.
    """

    def __init__(
        self,
        json: str | bytes,
        name: str = "the tokenizer",
        end: str | int | None = None,
        chat: ChatTemplate | None = None,
    ) -> None:
        try:
            spec = orjson.loads(json)
            kept = (spec.get("post_processor") or {}).get("special_tokens", {})
            spec.update(truncation=None, padding=None)
            if spec["model"].get("dropout"):
                spec["model"]["dropout"] = None
            self._reference = tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
        except Exception as error:  # `tokenizers` raises nothing more specific
            raise TokenloomError(f"{name} is not a valid tokenizer.json: {error}") from None
        first = self._own_first()
        self._reference.post_processor = spec["post_processor"] = None
        self._reference.encode_special_tokens = True
        self._encoded_bytes = 0
        self.end_of_text = self._choose_end(
            name, end, kept.get(_OWN_END, {}).get("tokens", [None])[0]
        )
        self.end_of_text_id = cast(int, self._reference.token_to_id(self.end_of_text))
        if self.end_of_text not in self.specials().values():
            self._reference.add_special_tokens([self.end_of_text])
            spec["added_tokens"] = orjson.loads(self._reference.to_str())["added_tokens"]
        self.first_id = self.end_of_text_id if first is None else first
        self.first = cast(str, self._reference.id_to_token(self.first_id))
        self.chat = chat or (ChatTemplate(*kept[_CHAT]["tokens"]) if _CHAT in kept else None)
        spec["post_processor"] = self._post_processor()
        self.json: bytes = orjson.dumps(spec, option=orjson.OPT_SORT_KEYS)

    def _own_first(self) -> int | None:
        """Return the token that the post-processor puts before a text, if any."""
        with contextlib.suppress(Exception):  # a vocabulary may have no token for the probe
            probe = self._reference.encode("a")
            if probe.special_tokens_mask[0] and 0 in probe.special_tokens_mask:
                return int(probe.ids[0])
        return None

    def _post_processor(self) -> Any:
        end, entries = self.end_of_text_id, list[dict[str, Any]]()
        if self.end_of_text != self._usual_end():
            entries.append({"id": _OWN_END, "ids": [end], "tokens": [self.end_of_text]})
        if start := f"{_FIRST} " * (self.first_id != end):
            entries.append({"id": _FIRST, "ids": [self.first_id], "tokens": [self.first]})
        if self.chat:
            entries.append({"id": _CHAT, "ids": [end, end], "tokens": list(self.chat)})
        template = processors.TemplateProcessing(f"{start}$A", f"{start}$A $B:1", entries)
        return orjson.loads(template.__getstate__()) if entries else None

    def bare(self) -> Self:
        """Return it without a first token and a template, as releases up to 0.2.0 stored it."""
        spec = orjson.dumps(orjson.loads(self.json) | {"post_processor": None})
        return type(self)(spec, end=self.end_of_text)

    def with_chat_template(self) -> Self:
        """Return a tokenizer that has a template. Any new tokens' ids follow all others."""
        if self.chat:
            return self
        grown = tokenizers.Tokenizer.from_buffer(self.json)
        grown.add_special_tokens(list(CHAT_TOKENS))
        if self.first_id == self.end_of_text_id:
            return type(self)(grown.to_str(), chat=ChatTemplate(_CHATML))
        return type(self)(
            grown.to_str(), chat=ChatTemplate("{{ bos_token }}" + _CHATML, self.first)
        )

    def _choose_end(self, name: str, named: str | int | None, kept: str | None) -> str:
        specials = self.specials()
        # A config often has GPT-2's 50256 by default, whatever its vocabulary.
        own = specials.get(named) if isinstance(named, int) else named
        if own in specials.values():
            return cast(str, own)
        other = kept if kept in specials.values() else self._usual_end()
        if other is None:
            raise NoEndOfText(
                f"{name} has no end-of-text token to close documents with.",
                advice=f'Add one with add_special_tokens(["{END_OF_TEXT}"]), '
                "or use --tokenizer train:N.",
                option="tokenizer",
            )
        if own and self._reference.token_to_id(own) is None:
            warn(f"{name} lacks its eos_token {own!r}, so its end-of-text is {other!r}.")
            return other
        return own or other

    def specials(self) -> dict[int, str]:
        added = self._reference.get_added_tokens_decoder()
        return {id: token.content for id, token in added.items() if token.special}

    def _usual_end(self) -> str | None:
        return next(filter(set(self.specials().values()).__contains__, _END_NAMES), None)

    @classmethod
    def of(cls, given: Any, name: str = "the tokenizer", own_end: bool = True) -> "Tokenizer":
        """Convert a tokenizer object: one of ours, or one from `tokenizers` or `transformers`."""
        if isinstance(given, TokenizerView):
            return given._whole
        if isinstance(given, cls):
            return given
        backend = getattr(given, "backend_tokenizer", given)
        if not hasattr(backend, "to_str"):
            raise TokenloomError(
                f"a {type(given).__name__} is not a tokenizer.",
                advice="Pass a name, a path, or a tokenizer from `tokenizers` or `transformers`.",
                option="tokenizer",
            )
        end = getattr(given, "eos_token", None) if own_end else None
        source = getattr(given, "chat_template", None)
        source = source.get("default") if isinstance(source, dict) else source
        chat = ChatTemplate(source, getattr(given, "bos_token", None) or "") if source else None
        return cls(backend.to_str(), name, end, chat)

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        return type(self), (self.json,)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.json).hexdigest()

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._reference.get_vocab())

    @cached_property
    def vocab_size(self) -> int:
        return max(self.vocabulary.values()) + 1

    @cached_property
    def fim_ids(self) -> tuple[int, ...]:
        """The ids of FIM_TOKENS. It is empty if the tokenizer lacks any of them."""
        ids = [self._reference.token_to_id(token) for token in FIM_TOKENS]
        return () if None in ids else tuple(cast(list[int], ids))

    def with_fim_tokens(self) -> Self:
        """Return a tokenizer that has FIM_TOKENS. If they are new, their ids follow all others."""
        if self.fim_ids:
            return self
        grown = tokenizers.Tokenizer.from_buffer(self.json)
        grown.add_special_tokens(list(FIM_TOKENS))
        return type(self)(grown.to_str())

    @cached_property
    def merged_from(self) -> NDArray[np.int64]:
        """For each token, the two tokens that BPE joins into it, or -1: [vocab_size, 2]."""
        halves, model = np.full((self.vocab_size, 2), -1), orjson.loads(self.json)["model"]
        if not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")):
            ids = self.vocabulary
            pairs = [m.split(" ") if isinstance(m, str) else m for m in model.get("merges", ())]
            for left, right in reversed(pairs):
                halves[ids[left + right]] = ids[left], ids[right]
        return halves

    def encode(self, text: str) -> list[int]:
        """Return one text's ids, with no end-of-text."""
        return list(self._reference.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: Sequence[int] | NDArray[np.integer]) -> str:
        return str(self._reference.decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def decode_quickly(self, ids: NDArray[np.integer]) -> bytes | None:
        """Decode a text without special tokens. Nothing checks this, so compare its hash."""
        with contextlib.suppress(Exception):
            return self._fast and bytes(self._fast.decode(ids.astype(np.uint32)))
        return None

    def spell(self, ids: Ids) -> list[str]:
        """Return each token's text, for display. Tokens that share a character come as one."""
        stream = decoders.DecodeStream(skip_special_tokens=False)
        return list(filter(None, (stream.step(self._reference, id) for id in ids.tolist())))

    def encode_quickly(self, text: str) -> Ids:
        """Encode without checking the fast encoder. Use it on text that `encode_batch` has seen."""
        ids = self.encode(text) if self._fast is None else self._fast.encode(text.encode())
        return np.array(ids, np.uint32)

    def encode_batch(self, texts: Sequence[bytes]) -> list[Ids]:
        """Encode UTF-8 texts, with no end-of-text. gigatoken does it, as long as it is right."""
        # Some tokenizers put a space before each text, so a word cannot be encoded in pieces.
        has_long = max(map(len, texts), default=0) > LONGEST_ENCODED
        if has_long and self.decode(self.encode("a") * 2) == "aa":
            pieces = list(map(pieces_to_encode, texts))
            if any(len(cut) > 1 for cut in pieces):
                ids = iter(self._encode_whole([piece for cut in pieces for piece in cut]))
                return [np.concatenate(list(islice(ids, len(cut)))) for cut in pieces]
        return self._encode_whole(texts)

    def _encode_whole(self, texts: Sequence[bytes]) -> list[Ids]:
        is_old = self._encoded_bytes > _FAST_LIFETIME_BYTES
        if is_old and self._fast is not None and _peak_memory() > _LARGE_PROCESS_BYTES:
            del self._fast
            self._encoded_bytes = 0
        if self._fast is not None and not self._fast_agrees(texts):
            warn("gigatoken disagrees with `tokenizers` on this text; using `tokenizers`.")
            self._fast = None
        self._encoded_bytes += sum(map(len, texts))
        if self._fast is not None:
            # The ids are copied, because each result holds on to a buffer of at least 4 kB.
            return list(map(np.ndarray.copy, map(self._fast.encode, texts)))
        encoded: list[Ids] = []
        ends = np.cumsum([len(text) for text in texts]) // _REFERENCE_BATCH_BYTES
        cuts = [0, *(np.flatnonzero(np.diff(ends)) + 1), len(texts)]
        for start, stop in pairwise(cuts):
            batch = [text.decode() for text in texts[start:stop]]
            results = self._reference.encode_batch_fast(batch, add_special_tokens=False)
            encoded += [np.array(result.ids, np.uint32) for result in results]
        return encoded

    @cached_property
    def _fast(self) -> Any:
        return fast_encoder(orjson.loads(self.json))

    def _fast_agrees(self, texts: Sequence[bytes]) -> bool:
        sample = [_PROBE, *texts[:: len(texts) // _CHECKED_DOCUMENTS + 1]]
        heads = (text[:_CHECKED_BYTES].decode(errors="ignore") for text in sample)
        return all(self._fast.encode(head).tolist() == self.encode(head) for head in heads)


class TokenizerView:
    """The `tokenizer` of a model, and of what `load_dataset` and `text_dataset` return.

    Whatever takes a tokenizer takes this too.
    """

    def __init__(self, whole: Tokenizer) -> None:
        self._whole = whole

    def __repr__(self) -> str:
        return f"<tokenizer of {self.vocab_size:,} tokens>"

    @property
    def vocab_size(self) -> int:
        """The number of token ids."""
        return self._whole.vocab_size

    @property
    def end_of_text_id(self) -> int:
        """The token after every document, and before it unless the tokenizer has a first token."""
        return self._whole.end_of_text_id

    def encode(self, text: str) -> list[int]:
        """One text's ids, with no end-of-text."""
        if not isinstance(text, str):
            raise TokenloomError(
                f"encode takes one string, not a {type(text).__name__}.",
                advice="Call it for each text.",
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TokenloomError(
                f"the text is not valid UTF-8 at character {error.start + 1}."
            ) from None
        return self._whole.encode(text)

    def decode(self, ids: Sequence[int] | NDArray[np.integer]) -> str:
        """The text of one row of ids."""
        row = np.asarray(ids)
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise TokenloomError(
                f"decode takes one row of token ids, not {row.dtype} of the shape {row.shape}."
            )
        if (outside := row[(row < 0) | (row >= self.vocab_size)]).size:
            raise TokenloomError(
                f"the token id {outside[0]} is outside the vocabulary, 0 to {self.vocab_size - 1}."
            )
        return self._whole.decode(row)


def byte_tokenizer() -> Tokenizer:
    """Return the tokenizer in which each byte's id is its value, and end-of-text is 256."""
    # Byte-level BPE writes printable bytes as themselves and the others from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(symbol for symbol in alphabet if ord(symbol) > 255))
    vocabulary = {chr(b) if chr(b) in alphabet else next(stand_ins): b for b in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    return Tokenizer(tokenizer.to_str())


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
