"""`--tokenizer train:N`: byte-level BPE, learned from a sample of the training documents."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages.spill import Spill
from tokenloom.pipeline.tokenizer import END_OF_TEXT, FIM_TOKENS, Tokenizer
from tokenloom.progress import say, size, warn

SAMPLE_BYTES = 32_000_000
_PIECE = 1 << 16  # `tokenizers` needs about 100 times one text in memory

# GPT-2's pattern parts a letter from its combining marks, which in Hindi is every syllable.
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def learn_tokenizer(job: Job, spills: Sequence[Spill], threshold: int, total: int) -> Tokenizer:
    wanted = job.settings.vocabulary_to_learn or 0
    sample = _sample(job, spills, threshold, total)
    say(f"Learning a vocabulary of {wanted:,} from {size(sum(map(len, sample)))} of text")
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    learner.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=wanted - len(FIM_TOKENS) * job.augmentation.needs_fim_tokens,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learner.train_from_iterator(_pieces(sample), trainer)
    tokenizer = job.augmentation.fitted(Tokenizer(learner.to_str()))
    if tokenizer.vocab_size < wanted:
        warn(f"the text is enough for {tokenizer.vocab_size:,} tokens only, not {wanted:,}.")
    return tokenizer


def _sample(job: Job, spills: Sequence[Spill], threshold: int, total: int) -> list[bytes]:
    """The training documents with the lowest hashes: a fair draw from all inputs, each once."""
    longest = total if total <= SAMPLE_BYTES else SAMPLE_BYTES // 16
    step = max(2**64 * SAMPLE_BYTES // total // 8, 1)
    sample: list[bytes] = []
    room = SAMPLE_BYTES
    for low in range(threshold, 2**64, step):
        bounds = np.array([low, min(low + step, 2**64 - 1)], np.uint64)
        found: dict[bytes, bytes] = {}
        held_out = set()
        for spill in spills:
            start, stop = np.searchsorted(spill.table(job.storage)["key"].to_numpy(), bounds)
            rows = dataclasses.replace(spill, start=start, stop=stop).table(job.storage)
            columns = (rows[name].to_pylist() for name in ("hash", "text", "validation"))
            for hash, text, validation in zip(*columns, strict=True):
                found[hash] = text[:longest]
                if validation:
                    held_out.add(hash)
        for hash in sorted(found.keys() - held_out):
            sample.append(found[hash])
            if (room := room - len(found[hash])) <= 0:
                return sample
    return sample


def _pieces(sample: list[bytes]) -> Iterator[str]:
    for document in sample:
        text = document.decode(errors="ignore")  # it may have been cut within a character
        for start in range(0, len(text), _PIECE):
            yield text[start : start + _PIECE]
