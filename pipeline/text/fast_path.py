"""Loading the fast encoder, gigatoken, for the tokenizers that it encodes as `tokenizers` does.

gigatoken refuses most of what it lacks, but it reads past some features of a tokenizer.json. One of
those may matter for one word in a million, which no sample would find.

`tokenizers` takes over for added tokens that are `single_word`, are matched after normalizing or
overlap a special token's name, or an unusual pre-tokenizer. It also takes over if the two disagree
on a sample of a batch: the first 2 kB of up to 8 documents, and a fixed text of many scripts. The
rest is not compared.
"""

from itertools import permutations
from typing import Any

import orjson

Spec = dict[str, Any]  # a tokenizer.json, or a part of one


def fast_encoder(spec: Spec) -> Any:
    """Return gigatoken's encoder, or None if it is absent or may give other ids."""
    # It is not told of the special tokens, because their names in a document stay text.
    added = [token for token in spec.get("added_tokens") or () if not token["special"]]
    if not _suits_model(spec) or (added and not _suits_added_tokens(spec, added)):
        return None
    try:
        import gigatoken

        return gigatoken.Tokenizer.from_json(orjson.dumps(spec | {"added_tokens": added})).backend
    except (ImportError, ValueError, RuntimeError):
        return None


def _suits_model(spec: Spec) -> bool:
    model = spec["model"]
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return False
    if model.get("byte_fallback"):  # here it checks the pre-tokenizer itself, but has no <unk>
        ids = model["vocab"]
        has_bytes = all(f"<0x{b:02X}>" in ids or (b < 128 and chr(b) in ids) for b in range(256))
        return has_bytes and not model.get("ignore_merges")
    # It splits by the patterns of the Split steps if there are any, and otherwise as GPT-2 does.
    whole = spec.get("pre_tokenizer") or {}
    *splits, last = whole.get("pretokenizers") or [whole]
    if last.get("type") != "ByteLevel" or last.get("use_regex", True) == bool(splits):
        return False
    return all(_isolates_matches(step) and not last["add_prefix_space"] for step in splits)


def _isolates_matches(step: Spec) -> bool:
    way = step.get("behavior"), step.get("invert")
    return "Regex" in step.get("pattern", ()) and way in (("Isolated", False), ("Removed", True))


def _suits_added_tokens(spec: Spec, added: list[Spec]) -> bool:
    """gigatoken finds all added tokens in one pass over the raw text, wherever they stand.

    `tokenizers` finds the `normalized` ones in a second pass, after normalizing, and looks for none
    within a special token's name. That comes to the same if these three kinds cannot overlap.
    """
    special = [token["content"] for token in spec["added_tokens"] if token["special"]]
    raw = [token["content"] for token in added if not token["normalized"]]
    normalized = [token["content"] for token in added if token["normalized"]]
    if any(token["single_word"] for token in added):
        return False
    if spec.get("normalizer") and any(text.strip(" ") for text in normalized):
        return False
    # The two also differ on whether a space that was added or stripped can be part of a token.
    adds_space = b'"add_prefix_space":true' in orjson.dumps(spec.get("pre_tokenizer"))
    strips = any(token["lstrip"] or token["rstrip"] for token in added)
    if (adds_space or strips) and any(text != text.strip() for text in (*raw, *normalized)):
        return False
    return not any(_can_overlap(*pair) for pair in permutations((special, raw, normalized), 2))


def _can_overlap(first: list[str], second: list[str]) -> bool:
    """Whether a token of `first` lies within one of `second`, or ends as one of them begins."""
    joined = "\0".join(second)
    starts = {token[:n] for token in second for n in range(1, len(token))}
    return any(t in joined or any(t[n:] in starts for n in range(1, len(t))) for t in first)
