"""Finding the tokenizer that a user names: on a disk, in a bucket or on the Hugging Face hub.

A `tokenizer.json` is taken as it is. transformers' `AutoTokenizer` reads a local or hub folder only
if it has `vocab.json` and `merges.txt` instead, or if only the files beside `tokenizer.json` mark
its special tokens. Code in the folder is never run.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from tokenloom.base.errors import TokenloomError
from tokenloom.base.hub import hub_file, load_with_transformers
from tokenloom.base.progress import warn
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.storage.base import scheme
from tokenloom.pipeline.text.chat import end_ids
from tokenloom.pipeline.text.tokenizer import (
    END_OF_TEXT,
    ChatTemplate,
    NoEndOfText,
    Tokenizer,
    byte_tokenizer,
)

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARY_FILES = ("vocab.json", "merges.txt")  # older folders have these for a tokenizer.json
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
_CHAT_TEMPLATE = "chat_template.jinja"
SPECIAL_TOKEN_FILES = (TOKENIZER_CONFIG, _SPECIAL_TOKENS_MAP, "added_tokens.json", _CHAT_TEMPLATE)
# All that transformers may read to make a tokenizer.
_FILES = (TOKENIZER, *VOCABULARY_FILES, *SPECIAL_TOKEN_FILES, "config.json")

Find = Callable[[str], Path | None]  # finds a folder's file by its name
Read = Callable[[str], bytes | None]  # reads a folder's file by its name


def load_tokenizer(name: Any, own_end: bool = True) -> Tokenizer:
    """Load "bytes", a path, a gs:// URL, a hub name, or a tokenizers or transformers object.

    Without `own_end`, a model's eos_token is ignored, as it was for the datasets of release 0.1.0.
    """
    if not isinstance(name, str | Path):
        return Tokenizer.of(name, own_end=own_end)
    if name == "bytes":
        return byte_tokenizer()
    if scheme(str(name)):
        return _from_bucket(str(name), own_end)
    path = Path(name)
    if path.is_file():
        beside = _reader(partial(local_file, path.parent))
        return _described(path.read_bytes(), str(path), beside, own_end and path.name == TOKENIZER)
    if path.is_dir():
        if found := folder_tokenizer(partial(local_file, path), str(path / TOKENIZER), own_end):
            return found
        if "/" in str(name):  # a bare name, such as gpt2, may still be one on the hub
            raise TokenloomError(f"{path / TOKENIZER} does not exist.")
    if path.suffix == ".json":
        raise TokenloomError(f"{path} does not exist.")
    if found := folder_tokenizer(partial(hub_file, str(name)), str(name), own_end):
        return found
    raise TokenloomError(f"{name} has no {TOKENIZER} on huggingface.co.")


def folder_tokenizer(file: Find, name: str, own_end: bool = True) -> Tokenizer | None:
    """Return a Hugging Face folder's tokenizer, or None.

    A tokenizer.json that has an end-of-text token is taken as it is. transformers would rebuild
    it, which takes seconds and changes the bytes that datasets know it by. transformers is asked
    only if that file is missing, or leaves the special tokens to the files beside it.
    """
    if path := file(TOKENIZER):
        json = path.read_bytes()
        # For a tokenizer such as GPT-2's own, nothing more is downloaded.
        beside = partial(local_file, path.parent) if _adds_only_end_of_text(json) else file
        try:
            return _described(json, name, _reader(beside), own_end)
        except NoEndOfText:
            if not any(map(file, SPECIAL_TOKEN_FILES)):
                raise
    elif not all(map(file, VOCABULARY_FILES)):
        return None
    # Looking for a file of the hub downloads it, and all of them land in one folder.
    found = [path for filename in _FILES if (path := optional_file(file, filename))]
    is_bare = {path.name for path in found} == {*VOCABULARY_FILES}  # no file names a class
    loaded = load_with_transformers(
        "GPT2Tokenizer" if is_bare else "AutoTokenizer", found[0].parent
    )
    return Tokenizer.of(loaded, name, own_end)


def local_file(folder: Path, filename: str) -> Path | None:
    return folder / filename if (folder / filename).is_file() else None


def optional_file(file: Find, filename: str) -> Path | None:
    """Find a file that many models lack. Offline, or through a mirror, that looks like a fault."""
    try:
        return file(filename)
    except TokenloomError as error:
        if filename == TOKENIZER_CONFIG:  # nearly all have this one
            warn(f"{error.problem} Any eos_token that it names is not known.")
        return None


def _reader(file: Find) -> Read:
    return lambda filename: path.read_bytes() if (path := optional_file(file, filename)) else None


def _adds_only_end_of_text(json: bytes) -> bool:
    try:
        return [token["content"] for token in orjson.loads(json)["added_tokens"]] == [END_OF_TEXT]
    except (ValueError, KeyError, TypeError):  # `Tokenizer` says what is wrong with it
        return False


def _described(json: bytes, name: str, read: Read, heeds_files: bool) -> Tokenizer:
    """Give a tokenizer the eos_token and the chat template that transformers finds beside it.

    Where no eos_token is named, the model's id for it counts.
    """
    if not heeds_files:
        return Tokenizer(json, name)

    def fields(filename: str) -> dict[str, Any]:
        try:
            return {**orjson.loads(read(filename) or b"{}")}
        except (orjson.JSONDecodeError, TypeError):
            raise TokenloomError(
                f"the {filename} of {name} is damaged: it is not a JSON object."
            ) from None

    settings = fields(TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in settings:  # in older folders, the map has the last word
        settings |= fields(_SPECIAL_TOKENS_MAP)
    end = settings.get("eos_token")
    for filename in ("generation_config.json", "config.json"):
        end = fields(filename).get("eos_token_id") if end is None else end
    source = settings.get("chat_template")
    if isinstance(source, list):
        source = next((one["template"] for one in source if one["name"] == "default"), None)
    source = source or (read(_CHAT_TEMPLATE) or b"").decode(errors="replace")
    chat = ChatTemplate(source, str(_token(settings.get("bos_token")) or "")) if source else None
    return Tokenizer(json, name, _token(end), chat)


def _token(value: Any) -> str | int | None:
    match value:
        case (str() as token) | {"content": str() as token}:
            return token
        case (int() as id) | [int() as id, *_]:
            return id
    return None


def special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the ids for a model's generation_config.json. A reply may end with either of two."""
    ends = end_ids(tokenizer)
    return {
        "bos_token_id": tokenizer.first_id,
        "eos_token_id": ends if len(ends) > 1 else ends[0],
        "pad_token_id": tokenizer.end_of_text_id,
    }


def tokenizer_config(tokenizer: Tokenizer, context: int) -> dict[str, Any]:
    """Return the tokenizer_config.json with which transformers gives our ids."""
    chat = tokenizer.chat
    return {
        # GPT2Tokenizer would replace the pre-tokenizer; this class takes the file as it is.
        "tokenizer_class": "PreTrainedTokenizerFast",
        # A special token's name in a text stays text. That would undo a template's own tokens.
        "split_special_tokens": not chat,
        "clean_up_tokenization_spaces": False,
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "bos_token": (chat.bos_token or None) if chat else tokenizer.first,
        **dict.fromkeys(("eos_token", "pad_token"), tokenizer.end_of_text),
        **({"chat_template": chat.source} if chat else {}),
    }


def _from_bucket(url: str, own_end: bool) -> Tokenizer:
    """Read the tokenizer.json that is at this URL, or in the folder at this URL."""
    if scheme(url) != "gs":
        raise TokenloomError(f"a tokenizer is read from a disk or gs://, so download {url} first.")
    folder, name = url.rsplit("/", 1) if url.endswith(".json") else (url, TOKENIZER)
    storage = open_storage(folder)
    if not storage.exists(name):
        storage.exists("")  # this lists the folder, and so fails if the bucket is what is missing
        raise TokenloomError(f"{storage.path(name)} does not exist.")

    def read(filename: str) -> bytes | None:
        return storage.read(filename) if storage.exists(filename) else None

    return _described(storage.read(name), storage.path(name), read, own_end and name == TOKENIZER)
