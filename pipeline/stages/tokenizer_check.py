"""Whether the tokenizer suits the text. Write measures each shard, and Commit judges the sum."""

from collections import Counter
from collections.abc import Sequence

from tokenloom.base.progress import warn
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.settings import TRAINED
from tokenloom.pipeline.text.tokenizer import END_OF_TEXT, Ids, Tokenizer

# GPT-2's tokenizer gives over 4 in English, and under this in Hindi, Arabic, Russian and Japanese.
POOR_BYTES_PER_TOKEN = 2.5
_DECODED_DOCUMENTS = 256  # This many over all buckets, and at most 64 of one shard.
_DECODED_BYTES = 1024


def measure(
    tokenizer: Tokenizer, texts: Sequence[bytes], ids: Sequence[Ids], buckets: int
) -> Counter[str]:
    """Count bytes, tokens, texts that end in a marker, and sampled texts that decode altered."""
    markers = tuple(
        f"{marker}{end}".encode()
        for marker in {END_OF_TEXT, tokenizer.end_of_text}
        for end in ("", " ", "\n", "\n\n")
    )
    sample = texts[:: len(texts) // min(_DECODED_DOCUMENTS // buckets + 1, 64) + 1]
    heads = list(map(_head, sample))
    encoded = map(tokenizer.encode_quickly, heads)
    return Counter(
        bytes=sum(map(len, texts)),
        tokens=sum(map(len, ids)),
        marked=sum(text.endswith(markers) for text in texts),
        decoded=len(heads),
        altered=sum(tokenizer.decode(e) != head for head, e in zip(heads, encoded, strict=True)),
    )


def _head(text: bytes) -> str:
    if len(text) > _DECODED_BYTES:  # Cut at a space: a tokenizer may know a word but not half.
        text = text[:_DECODED_BYTES].rsplit(b" ", 1)[0]
    return text.decode(errors="ignore")


def suits_any_text(tokenizer: str) -> bool:
    """Whether this --tokenizer is bytes, or is learned from the text itself."""
    return tokenizer == "bytes" or tokenizer.startswith(TRAINED)


def judge(job: Job, fit: Counter[str]) -> None:
    if job.policy.is_increment and job.manifest is not None:
        return  # The warnings would come at every commit, and the tokenizer is frozen anyway.
    name = job.settings.tokenizer
    ratio = fit["bytes"] / max(fit["tokens"], 1)
    # Another dataset's tokenizer is named so that the two can be mixed, which a new one would undo.
    is_settled = suits_any_text(name) or job.borrows_tokenizer
    if fit["tokens"] and ratio < POOR_BYTES_PER_TOKEN and not is_settled:
        warn(
            f"the tokenizer {name} fits this text badly: {ratio:.1f} bytes per token, where 4 is "
            "usual.\nUnless you fine-tune its model, learn one with --tokenizer train:16384."
        )
    if fit["altered"]:
        warn(
            f"the tokenizer {name} cannot round-trip this text: {fit['altered']:,} of "
            f"{fit['decoded']:,} sampled documents decode differently, and a model would learn "
            "that form.\n--tokenizer train:16384 keeps every byte."
        )
    if fit["marked"]:
        warn(
            f"{fit['marked']:,} documents already end in a literal end-of-text marker such as "
            f"{END_OF_TEXT}. It stays as text, and the real token follows; you may want to "
            "remove it from the input."
        )
