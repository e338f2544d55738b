"""Describing a tokenizer in a GGUF file, if llama.cpp can then give the same ids.

llama.cpp does not read a tokenizer.json. It takes the tokens, the merges, and the name of one of
the pre-tokenizers that it has built in.
"""

from typing import Any

import orjson
from gguf import GGUFWriter, Keys, TokenType
from tokenizers.pre_tokenizers import ByteLevel

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline.text.chat import USER, Refused, Turn, encoder_of, end_ids
from tokenloom.pipeline.text.tokenizer import Tokenizer

Spec = dict[str, Any]  # a tokenizer.json, or a part of one

_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's names, by the patterns that split a text in turn, and by whether a word that is in the
# vocabulary skips the merges. It has more, but only approximates some of them.
_PRE_TOKENIZERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",  # also that of `train:N`
}


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Add the tokenizer of a model with `vocab_size` embeddings, or refuse it."""
    spec = orjson.loads(tokenizer.json)
    _check_model(spec)
    _check_added_tokens(spec)
    writer.add_tokenizer_model("gpt2")  # llama.cpp's name for any byte-level BPE
    writer.add_tokenizer_pre(_pre_tokenizer(spec))
    _check_normalizer(spec)

    # Each embedding needs a token, and no two tokens may be the same.
    tokens = [f"[PAD{id}]" for id in range(vocab_size)]
    types = [TokenType.UNUSED] * vocab_size
    for token, id in tokenizer.vocabulary.items():
        tokens[id], types[id] = token, TokenType.NORMAL
    for added in spec["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        types[tokenizer.vocabulary[added["content"]]] = kind
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]]
    # llama.cpp insists on a merge. Byte-level BPE has no symbol "€", so this one never applies.
    writer.add_token_merges(merges or ["€ €"])
    _add_special_tokens(writer, tokenizer)


def _add_special_tokens(writer: GGUFWriter, tokenizer: Tokenizer) -> None:
    writer.add_bos_token_id(tokenizer.first_id)
    writer.add_eos_token_id(tokenizer.end_of_text_id)
    writer.add_eot_token_id(end_ids(tokenizer)[0])
    writer.add_add_bos_token(_always_begins_with_first_token(tokenizer))
    writer.add_add_eos_token(False)
    fim_keys = Keys.Tokenizer.FIM_PRE_ID, Keys.Tokenizer.FIM_SUF_ID, Keys.Tokenizer.FIM_MID_ID
    for key, id in zip(fim_keys, tokenizer.fim_ids, strict=False):
        writer.add_uint32(key, id)
    if chat := tokenizer.chat:
        source = chat.source
        if "bos_token" in source and chat.bos_token != tokenizer.first:
            # llama.cpp would give that variable the first token's name.
            source = f"{{% set bos_token = {orjson.dumps(chat.bos_token).decode()} %}}{source}"
        writer.add_chat_template(source)


def _always_begins_with_first_token(tokenizer: Tokenizer) -> bool:
    """llama.cpp puts that token before both plain text and conversations, or before neither.

    So a template decides. Where it writes the token itself, llama.cpp does not add a second.
    """
    if tokenizer.chat is None:
        return True
    try:
        return encoder_of(tokenizer).prompt([Turn(USER, "a")])[:1] == [tokenizer.first_id]
    except Refused:
        return tokenizer.first_id != tokenizer.end_of_text_id


def _refusal(reason: str) -> TokenloomError:
    return TokenloomError(
        f"llama.cpp would not give this tokenizer's ids: {reason}.",
        advice="Export to a folder, or train with another tokenizer, such as train:N or gpt2.",
    )


def _check_model(spec: Spec) -> None:
    model = spec["model"]
    if (kind := model.get("type", "BPE" if "merges" in model else "another kind")) != "BPE":
        raise _refusal(f"its model is {kind}, and only byte-level BPE is written")
    if not any(step["type"] == "ByteLevel" for step in _steps(spec)):
        raise _refusal("its BPE works on characters, and only byte-level BPE is written")
    if mark := model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise _refusal(f"it marks parts of words with {mark!r}")
    has_stand_in = model.get("unk_token") or model.get("byte_fallback")
    if has_stand_in and not model["vocab"].keys() >= set(ByteLevel.alphabet()):
        raise _refusal("it has a stand-in for the bytes that it lacks, which llama.cpp leaves out")


def _check_added_tokens(spec: Spec) -> None:
    for token in spec["added_tokens"]:
        for option in ("lstrip", "rstrip", "single_word"):
            if token[option]:
                raise _refusal(f"its token {token['content']!r} sets {option}")


def _check_normalizer(spec: Spec) -> None:
    whole = spec.get("normalizer") or {"normalizers": []}
    kinds = [step["type"] for step in whole.get("normalizers", [whole])]
    if other := [kind for kind in kinds if kind != "NFC"]:
        raise _refusal(f"it first changes the text, with the normalizer {other[0]}")
    if kinds:  # Qwen's tokenizers have it, and nearly all text is in that form already
        warn("this tokenizer normalizes text to NFC, and llama.cpp does not. Send it text in NFC.")


def _steps(spec: Spec) -> list[Spec]:
    whole = spec.get("pre_tokenizer") or {"pretokenizers": []}
    return list(whole.get("pretokenizers", [whole]))


def _pre_tokenizer(spec: Spec) -> str:
    *splits, last = _steps(spec)
    if last["type"] != "ByteLevel":
        raise _refusal(f"its pre-tokenizer has a {last['type']} step after ByteLevel")
    if last["add_prefix_space"]:
        raise _refusal("it puts a space before each text")
    patterns = (*map(_pattern, splits), *[_GPT2] * last.get("use_regex", True))
    ignores_merges = bool(spec["model"].get("ignore_merges"))
    if name := _PRE_TOKENIZERS.get((patterns, ignores_merges)):
        return name
    if (patterns, False) in _PRE_TOKENIZERS:
        raise _refusal("it sets ignore_merges, which llama.cpp does not for this pre-tokenizer")
    if not patterns:
        raise _refusal("it does not split text into words")
    raise _refusal(
        f"it splits text by {' and then '.join(patterns)}, which is not the pattern of GPT-2, "
        "SmolLM, Llama 3, Qwen or train:N"
    )


def _pattern(step: Spec) -> str:
    """Return the regular expression whose matches a step makes into words."""
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
            return pattern
        # This drops what does not match, and these patterns match everything.
        case {"pattern": {"Regex": str(pattern)}, "behavior": "Removed", "invert": True} if (
            pattern in (_GPT2, _LLAMA3, _QWEN2, _QWEN35)
        ):
            return pattern
    raise _refusal(f"its pre-tokenizer has the step {orjson.dumps(step).decode()}")
