"""From the amount of text and the length of its documents to settings, each with its reason.

The aim is a first model on two CPU cores: within ten minutes for scarce text, with the settings
that docs/scarce-data.md measures, and within about half an hour for more, by rules of thumb.
"""

import math
from itertools import accumulate
from typing import NamedTuple

from tokenloom.base.progress import size
from tokenloom.pipeline.text.chat import turns_of
from tokenloom.recipe.suggest.mix import Mix, usual_edits
from tokenloom.recipe.suggest.sample import Sample
from tokenloom.recipe.write import Choice

SCARCE, AMPLE = 1_000_000, 20_000_000  # bytes of text
_TOO_LITTLE_FOR_A_VOCABULARY = 10_000
_TOKENS_PER_STEP = 2048  # the default batch
_MOST_STEPS = 2000
_MOST_EPOCHS, _MOST_SCARCE_EPOCHS, _MOST_CHAT_EPOCHS = 8, 270, 40
_TOKENS_OF_A_TURN = 5  # what a chat template adds
_TOKENS_OF_A_SYSTEM = 32  # some templates add a system's turn, as SmolLM2's does


class _Tier(NamedTuple):
    """The settings for scarce text of under so many bytes."""

    below: int
    width: int
    rows: int
    most_steps: int
    learning_rate: float
    weight_decay: float
    mix: Mix


# Only the scarcest text gains from misspelled copies.
_STRONG_EDITS = (*usual_edits(2), "noise:rate=0.02")
_STRONG_MIX = Mix(_STRONG_EDITS, 0.4, 0.6, "ngram:order=7,discount=0.95", 0.05)
_MILD_MIX = Mix(usual_edits(), 0.45, 0.4, "ngram:order=8,discount=0.95", 0.1)
_TIERS = (
    _Tier(100_000, 64, 8, 9000, 0.008, 0.15, _STRONG_MIX),
    _Tier(400_000, 96, 16, 4000, 0.008, 0.1, _MILD_MIX),
    _Tier(SCARCE, 128, 16, 3600, 0.005, 0.2, _MILD_MIX._replace(sampled=0.35)),
)


class Choices(NamedTuple):
    prepare: list[Choice]
    train: list[Choice]
    tokens: int  # for training, roughly


def choose(sample: Sample) -> Choices:
    # If a generator had more to give, a small sample does not mean that text is scarce.
    amount = max(sample.text_bytes, SCARCE) if sample.is_open_ended else sample.text_bytes
    tokenizer, per_token = _tokenizer(amount)
    if sample.is_chat:
        return _for_conversations(sample.texts, amount, tokenizer, per_token)
    lengths = sorted(len(text.encode()) / per_token + 1 for text in sample.texts)
    # Validation takes a twentieth, but one document at least, and that may be the longest.
    held_out = max(amount / per_token / 20, lengths[-1] * (len(lengths) > 1 and sample.is_whole))
    tokens = max(round(amount / per_token - held_out), 1)
    seq_len = _seq_len(lengths, 64 if amount < SCARCE else 128 if amount < AMPLE else 256)
    prepare = [tokenizer, seq_len]
    if amount < SCARCE:
        remedies, train = _for_scarce_text(amount, tokens, seq_len.value)
        return Choices(prepare + remedies, train, tokens)

    per_step = min(_TOKENS_PER_STEP, 16 * seq_len.value)
    steps = _rounded(min(_MOST_EPOCHS * tokens / per_step, _MOST_STEPS))
    epochs = steps * per_step / tokens
    reason = f"about {_passes(epochs)} over the text"
    if sample.is_open_ended:
        reason = "for a first model; more steps extend the run"
    elif epochs < 0.7:
        reason = f"for a first model; one pass over the text is {_rounded(tokens / per_step):,}"
    train = [
        Choice("model", "tiny", "4 layers of width 128: a larger one would need more text")
        if amount < AMPLE
        else Choice("model", "small", "4 layers of width 256, for a CPU; on a GPU, try large"),
        Choice("steps", steps, reason),
    ]
    if epochs > 4 and not sample.is_open_ended:
        train.append(Choice("dropout", 0.1, "against learning repeated text by heart"))
    return Choices(prepare, train, tokens)


def _tokenizer(amount: int) -> tuple[Choice, float]:
    """Choose the tokenizer, and estimate how many bytes of English one of its tokens covers."""
    if amount < _TOO_LITTLE_FOR_A_VOCABULARY:
        return Choice("tokenizer", "bytes", f"{size(amount)} is too little for a vocabulary"), 1
    bits = min(max(int(math.log2(3 * math.sqrt(amount))), 9), 13)
    reason = "learned from your text, and small enough that it has each token often"
    return Choice("tokenizer", f"train:{2**bits}", reason), 0.45 * bits - 1.9


def _seq_len(lengths: list[float], longest: int) -> Choice:
    """Attention stops at a document's end, so a row longer than the documents teaches no more."""
    most = 0.8 * sum(lengths)
    usual = next(n for n, sofar in zip(lengths, accumulate(lengths), strict=True) if sofar >= most)
    if usual > longest:
        return Choice("seq_len", longest, "the context; longer documents are cut, for speed")
    length = max(2 ** math.ceil(math.log2(usual)), 32)
    return Choice("seq_len", length, "the context; most of your documents fit in it")


def _for_scarce_text(amount: int, tokens: int, seq_len: int) -> tuple[list[Choice], list[Choice]]:
    tier = next(tier for tier in _TIERS if amount < tier.below)
    rows = min(max(tokens // seq_len, 1), tier.rows)
    steps = _MOST_SCARCE_EPOCHS * tokens / (rows * seq_len)
    steps = max(_rounded(min(steps, tier.most_steps)), 100)
    epochs = steps * rows * seq_len / tokens
    return tier.mix.prepare_choices(epochs), [
        Choice("layers", 2, "a very small model, since a larger one learns scarce text by heart"),
        Choice("heads", tier.width // 32),
        Choice("width", tier.width),
        Choice("steps", steps, f"as many tokens as {_passes(epochs)} over the text"),
        Choice("batch_size", rows, "small, for many steps in little time"),
        Choice("optimizer", "muon", "these settings were measured with it"),
        Choice("learning_rate", tier.learning_rate),
        Choice("weight_decay", tier.weight_decay, "against learning by heart"),
        *tier.mix.train_choices(),
    ]


def _for_conversations(
    texts: list[str], amount: int, tokenizer: Choice, per_token: float
) -> Choices:
    """A row holds a whole conversation if it can, so that a reply comes with its question."""
    lengths = sorted(
        len(text.encode()) / per_token + _TOKENS_OF_A_TURN * len(turns_of(text)) for text in texts
    )
    tokens = max(round(0.8 * sum(lengths) * amount / len("".join(texts).encode())), 1)
    seq_len = _seq_len([length + _TOKENS_OF_A_SYSTEM for length in lengths], 1024)
    rows = max(min(tokens, _TOKENS_PER_STEP) // seq_len.value, 1)
    steps = _rounded(min(_MOST_CHAT_EPOCHS * tokens / (rows * seq_len.value), _MOST_STEPS))
    prepare = [tokenizer, seq_len]
    if amount < AMPLE:
        reason = "a mistyped copy of each question, with the same reply"
        prepare.append(Choice("augment", ["typo:rate=0.1"], reason))
    train = [
        Choice("model", "tiny" if amount < AMPLE else "small", "a larger one would need more text"),
        Choice("steps", steps, f"about {_passes(steps * rows * seq_len.value / tokens)} over it"),
        Choice("batch_size", rows),
    ]
    return Choices(prepare, train, tokens)


def _rounded(number: float) -> int:
    """Round to two significant digits."""
    return max(round(float(f"{number:.2g}")), 1)


def _passes(epochs: float) -> str:
    return "one pass" if epochs < 1.5 else f"{_rounded(epochs):,} passes"
