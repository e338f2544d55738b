"""The chain of augmenters, and how copies are made with it.

A copy passes through the text steps in order, and then through the token steps. Its randomness
follows from the seed, its original's text and its number, and from nothing else. What a language
model answers to `rewrite` need not, so its answers are kept.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_128_digest, xxh3_128_intdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline.augment.base import TextAugmenter, places_of
from tokenloom.pipeline.augment.rewrite import CUT_OFF, EMPTY, Draft, Rewrite
from tokenloom.pipeline.augment.sampling import SAMPLE_BYTES, Ngram, Sampler
from tokenloom.pipeline.augment.specs import UserAugmenter, parse
from tokenloom.pipeline.augment.tokens import Fim, Piece, Resegment
from tokenloom.pipeline.batch import BATCH_BYTES, DocumentBatch
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.tokenizer import Ids, Tokenizer
from tokenloom.pipeline.text.vocabulary import learn_bpe


def _drafts(originals: DocumentBatch, texts: Sequence[str], variants: Sequence[int]) -> list[Draft]:
    # A conversation's turn comes with the hash of the whole conversation.
    if "hash" in originals.columns:
        hashes = originals.column("hash")
    else:
        hashes = [xxh3_128_digest(text.encode()) for text in originals.texts]
    return list(map(Draft, texts, variants, hashes, places_of(originals)))


class _Copy(NamedTuple):
    """A copy that the text steps have kept."""

    owner: int
    variant: int
    text: bytes
    is_sampled: bool
    rng: np.random.Generator


@dataclass
class Copies:
    """The copies of a batch, with an entry in each list for every piece that is to be packed.

    A copy is one piece, unless `fim` has cut it into windows.
    """

    owners: list[int] = field(default_factory=list)  # The original's place in the batch.
    variants: list[int] = field(default_factory=list)  # The copy's number, from 1.
    ids: list[Ids] = field(default_factory=list)
    text_bytes: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)  # Whether `ngram` wrote the copy.
    counts: Counter[str] = field(default_factory=Counter)  # Kept, unchanged and discarded copies.


@dataclass(frozen=True)
class Augmentation:
    """All of the --augment steps, and how many copies to make with them."""

    text_steps: tuple[TextAugmenter | UserAugmenter | Ngram | Sampler | Rewrite, ...]
    token_steps: tuple[Fim | Resegment, ...]
    copies: int
    seed: int
    storage: Storage | None = None  # where `rewrite` keeps its answers, if anywhere
    # If this is given, a user's augmenter that raises on a document ends nothing. The cause is put
    # here under the document's `order`, and the caller leaves the document and its copies out.
    failures: dict[int, str] | None = None

    @classmethod
    def from_specs(cls, specs: Sequence[Any], copies: int, seed: int) -> Self:
        steps = list(map(parse, specs))
        for kind in (Fim, Ngram):
            if sum(isinstance(step, kind) for step in steps) > 1:
                raise TokenloomError(f"--augment {kind.name} can be given once.", option="augment")
        fims = [step for step in steps if isinstance(step, Fim)]
        return cls(
            tuple(
                step
                for step in steps
                if isinstance(step, TextAugmenter | UserAugmenter | Ngram | Rewrite)
            ),
            (*fims, *(step for step in steps if isinstance(step, Resegment))),
            copies,
            seed,
        )

    @property
    def descriptions(self) -> tuple[str, ...]:
        """The steps as the manifest records them. An edit to a step changes its description."""
        return tuple(map(str, (*self.text_steps, *self.token_steps)))

    @property
    def needs_fim_tokens(self) -> bool:
        return any(isinstance(step, Fim) for step in self.token_steps)

    @property
    def samples(self) -> bool:
        """Whether `ngram` is among the steps. No copy can then be made before `taught`."""
        return any(isinstance(step, Ngram | Sampler) for step in self.text_steps)

    @property
    def rewrites(self) -> bool:
        """Whether `rewrite` is among the steps, so that a copy may cost a request."""
        return any(isinstance(step, Rewrite) for step in self.text_steps)

    def taught(self, texts: Iterable[str]) -> Self:
        """Let `ngram` learn from the first of these texts, up to its limit."""
        if not self.samples:
            return self
        sample, room = [], SAMPLE_BYTES
        for text in texts:
            sample.append(text[:room].encode()[:room].decode(errors="ignore"))
            if (room := room - len(text[:room].encode())) <= 0:
                break
        steps = (Sampler(s, sample) if isinstance(s, Ngram) else s for s in self.text_steps)
        return replace(self, text_steps=tuple(steps))

    def fitted(self, tokenizer: Tokenizer) -> Tokenizer:
        """Add the tokens that these steps need, and refuse a tokenizer that they cannot use."""
        for step in self.token_steps:
            if isinstance(step, Resegment):
                step.check(tokenizer)
        return tokenizer.with_fim_tokens() if self.needs_fim_tokens else tokenizer

    def learn_tokenizer(self, sample: list[bytes], size: int, chat: bool = False) -> Tokenizer:
        """Learn a vocabulary of this size, which includes the tokens that these steps need."""
        return self.fitted(learn_bpe(sample, size, self.needs_fim_tokens, chat))

    def check_for_chat(self) -> None:
        """Refuse the steps that do not turn a question into another form of it."""
        for step in (*self.text_steps, *self.token_steps):
            if isinstance(step, Ngram | Fim | Resegment):
                raise TokenloomError(
                    f"--augment {step.name} cannot be used with --chat, where an augmenter edits "
                    "the text of the user's turns.",
                    advice="Use one such as typo, case or rewrite.",
                    option="augment",
                )

    def copy_of(self, text: str, variant: int, place: str) -> str | None:
        """Return one copy after the text steps alone, or None if one of them discards it."""
        batch = DocumentBatch([text], {"source": [place]})
        return self._rewritten(batch, [variant], [self._rng(text.encode(), variant)])[0][0]

    def first_copies(self, texts: Sequence[str]) -> list[str]:
        """Return each text's first copy after the text steps, or the text if they discard it."""
        places = [f"text {number:,}" for number in range(1, len(texts) + 1)]
        documents = DocumentBatch([text.encode() for text in texts], {"source": places})
        copies = list(texts)
        for batch in replace(self, copies=1).text_copies(documents):
            for copy in batch:
                copies[copy.owner] = copy.text.decode()
        return copies

    def show_tokens(self, text: str, variant: int, tokenizer: Tokenizer, row_length: int) -> str:
        """Return one copy after all steps, with a bar between tokens if they were resegmented."""
        tokenizer, rng = self.fitted(tokenizer), self._rng(text.encode(), variant)
        batch = DocumentBatch([text], {"source": ["a document"]})
        changed = self._rewritten(batch, [variant], [rng])[0][0] or ""
        (ids,) = tokenizer.encode_batch([changed.encode()])
        pieces = self._as_tokens(changed, ids, tokenizer, row_length, rng)
        if not any(isinstance(step, Resegment) for step in self.token_steps):
            return tokenizer.end_of_text.join(tokenizer.decode(piece.ids) for piece in pieces)
        return tokenizer.end_of_text.join("|".join(tokenizer.spell(p.ids)) for p in pieces)

    def copies_of(
        self, documents: DocumentBatch, ids: Sequence[Ids], tokenizer: Tokenizer, row_length: int
    ) -> Copies:
        """Make and tokenize every copy of these documents, whose own tokens are `ids`.

        The texts are UTF-8 bytes. The columns `source` and `line` name a document in an error.
        """
        result, outcomes = Copies(), list[tuple[int, str]]()
        for made in self.text_copies(documents, result.counts):
            encoded = tokenizer.encode_batch([copy.text for copy in made])
            for (owner, variant, copy, is_sampled, rng), plain in zip(made, encoded, strict=True):
                pieces = [Piece(plain, len(copy))]
                if self.token_steps:
                    pieces = self._as_tokens(copy.decode(), plain, tokenizer, row_length, rng)
                if len(pieces) == 1 and np.array_equal(pieces[0].ids, ids[owner]):
                    outcomes.append((owner, "unchanged"))
                    continue
                outcomes.append((owner, "kept"))
                result.owners += [owner] * len(pieces)
                result.variants += [variant] * len(pieces)
                result.sampled += [is_sampled] * len(pieces)
                result.ids += [piece.ids for piece in pieces]
                result.text_bytes += [piece.text_bytes for piece in pieces]
        failed = self.failed_among(documents)
        counted = Counter(outcome for owner, outcome in outcomes if owner not in failed)
        result.counts["discarded"] = (len(ids) - len(failed)) * self.copies - counted.total()
        result.counts.update(counted)
        return result

    def failed_among(self, documents: DocumentBatch) -> set[int]:
        """Return the places in this batch of the documents that are in `failures`."""
        if not self.failures:
            return set()
        return {at for at, order in enumerate(documents.column("order")) if order in self.failures}

    def judge(self, counts: Counter[str]) -> None:
        """Warn if most copies were the same as their originals, or many answers of no use."""
        made = counts["kept"] + counts["unchanged"] + counts["discarded"]
        if (counts[EMPTY] + counts[CUT_OFF]) * 10 > made:
            warn(
                f"rewrite discarded {counts[CUT_OFF]:,} cut-off and {counts[EMPTY]:,} empty "
                "answers.\nRaise its max_tokens, or try another model or prompt with tokenloom "
                "preview."
            )
        if counts["unchanged"] * 2 > made:
            warn(
                f"{counts['unchanged']:,} of {made:,} copies equalled their original and "
                "were dropped.\nRaise the rate or p, or choose an augmenter that suits the text: "
                "--augment noise works in any script."
            )

    def _rng(self, original: bytes, variant: int) -> np.random.Generator:
        # NumPy would cut the numbers into these same words, but takes twice as long over it.
        numbers = xxh3_128_intdigest(original), variant, self.seed
        words = b"".join(n.to_bytes(-(-n.bit_length() // 32) * 4 or 4, "little") for n in numbers)
        return np.random.default_rng(np.frombuffer(words, "<u4"))

    def text_copies(
        self, documents: DocumentBatch, counts: Counter[str] | None = None
    ) -> Iterator[list[_Copy]]:
        """Yield the copies that the text steps keep: all first copies, then all second ones.

        The steps get about BATCH_BYTES a call. Decoded text can take four times that memory, and
        `ngram` is slow on much less. The answers that `rewrite` discards are added to `counts`.
        """
        # A copy's generator takes more memory than a short text does.
        sizes = np.fromiter(map(len, documents.texts), np.int64).clip(BATCH_BYTES >> 15)
        batches = np.cumsum(np.tile(sizes, self.copies)) // BATCH_BYTES
        for numbers in np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1):
            owners, variants = (numbers % len(sizes)).tolist(), (numbers // len(sizes) + 1).tolist()
            batch = documents.take(owners)
            rngs = list(map(self._rng, batch.texts, variants))
            batch.texts = list(map(bytes.decode, batch.texts))
            texts, sampled = self._rewritten(batch, variants, rngs, counts)
            yield [
                _Copy(owners[at], variants[at], text.encode(), at in sampled, rngs[at])
                for at, text in enumerate(texts)
                if text
            ]

    def _rewritten(
        self,
        batch: DocumentBatch,
        variants: Sequence[int],
        rngs: Sequence[np.random.Generator],
        counts: Counter[str] | None = None,
    ) -> tuple[list[str | None], set[int]]:
        """Pass the batch through the text steps. A copy that one of them discards becomes None.

        Also returns the places of the copies that `ngram` wrote.
        """
        texts, sampled = list(batch.texts), set[int]()
        for step in self.text_steps:
            assert not isinstance(step, Ngram), "`taught` must come first"
            chosen = [
                at
                for at, text in enumerate(texts)
                if text is not None and (step.p == 1 or rngs[at].random() < step.p)
            ]
            if not chosen:
                continue
            if isinstance(step, Sampler):
                sampled.update(chosen)
            given = DocumentBatch([texts[at] for at in chosen], batch.columns_at(chosen))
            if isinstance(step, Rewrite):
                drafts = _drafts(batch.take(chosen), given.texts, [variants[at] for at in chosen])
                tally = Counter[str]() if counts is None else counts
                copies = step.rewritten(drafts, self.seed, self.storage, tally)
            elif isinstance(step, UserAugmenter):
                copies = step.apply(given, [rngs[at] for at in chosen], self.failures)
            else:
                copies = step.apply(given, [rngs[at] for at in chosen])
            for at, copy in zip(chosen, copies, strict=True):
                texts[at] = None if not copy or copy.isspace() else copy
        return texts, sampled

    def _as_tokens(
        self, text: str, ids: Ids, tokenizer: Tokenizer, row_length: int, rng: np.random.Generator
    ) -> list[Piece]:
        pieces = [Piece(ids, len(text.encode()))]
        for step in self.token_steps:
            if rng.random() >= step.p:
                continue
            if isinstance(step, Fim):
                pieces = step(text, tokenizer, row_length, rng) or pieces
            else:
                pieces = [p._replace(ids=step(p.ids, tokenizer, rng)) for p in pieces]
        return pieces
