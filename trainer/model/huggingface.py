"""Reading and writing Hugging Face folders, such as checkpoints. Needs no TensorFlow."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from tokenloom.base.errors import TokenloomError, listed
from tokenloom.base.hub import hub_file, load_with_transformers
from tokenloom.pipeline.text.pretrained import (
    SPECIAL_TOKEN_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    VOCABULARY_FILES,
    folder_tokenizer,
    local_file,
    optional_file,
    special_ids,
    tokenizer_config,
)
from tokenloom.pipeline.text.tokenizer import Tokenizer
from tokenloom.trainer.model.config import (
    ARCHITECTURES,
    Config,
    architecture_of,
    sizes_of,
    special_ids_of,
)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"
_FLOATS = ("F64", "F32", "BF16", "F16")


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, in a folder or on the hub. Each is read when first needed."""

    name: str
    folder: Path | None

    def file(self, filename: str) -> Path | None:
        if self.folder is None:
            return hub_file(self.name, filename)
        return local_file(self.folder, filename)

    @cached_property
    def config(self) -> Config:
        path = self.file(CONFIG)
        if path is None:
            raise TokenloomError(f"{self.name} is not a model: it has no {CONFIG}.")
        return config_from(_read_json(path), f"{self.name}/{CONFIG}", path)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        name = f"{self.name}/{TOKENIZER}"
        if tokenizer := folder_tokenizer(self.file, name):
            check_tokenizer(tokenizer, self.config, name)
        return tokenizer

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise TokenloomError(
                f"{self.name} has no {TOKENIZER}, so it cannot read or write text.",
                advice="Copy in the one that the model was trained with.",
            )
        return self.tokenizer

    def files(self) -> dict[str, Path]:
        """Return every file that transformers reads, by its name."""
        weights = self._weight_files()
        names = [CONFIG, _GENERATION_CONFIG]
        names += [TOKENIZER] if self.file(TOKENIZER) else VOCABULARY_FILES
        names += [name for name in SPECIAL_TOKEN_FILES if optional_file(self.file, name)]
        names += [] if WEIGHTS in weights else [_WEIGHTS_INDEX]
        return weights | {name: path for name in names if (path := self.file(name))}

    def tensors(self, unused: tuple[str, ...] = ()) -> Iterator[tuple[Path, str, NDArray[Any]]]:
        """Yield each stored tensor, after the path of its file and its name.

        One whose name ends as any of `unused` is skipped.
        """
        for path in self._weight_files().values():
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for name in (name for name in file.keys() if not name.endswith(unused)):  # noqa: SIM118
                        if (kind := file.get_slice(name).get_dtype()) not in _FLOATS:
                            raise TokenloomError(
                                f"{path} holds {name} as {kind}, and no quantized weight is read.",
                                advice="Save the model in float32, bfloat16 or float16.",
                            )
                        yield path, name, file.get_tensor(name)
            except safetensors.SafetensorError as error:
                raise TokenloomError(f"{path} is damaged: {error}") from None

    def is_bfloat16(self) -> bool:
        """Whether the weights were stored in that type, as far as the config tells."""
        fields = _read_json(path) if (path := self.file(CONFIG)) else {}
        return "bfloat16" in (fields.get("dtype"), fields.get("torch_dtype"))

    def _weight_files(self) -> dict[str, Path]:
        if path := self.file(WEIGHTS):
            return {WEIGHTS: path}
        index = self.file(_WEIGHTS_INDEX)
        names = set(_read_json(index).get("weight_map", {}).values()) if index else {WEIGHTS}
        if any(Path(name).name != name for name in names):
            raise TokenloomError(f"{index} is damaged: it names a file outside its folder.")
        paths = {name: self.file(name) for name in sorted(names)}
        if missing := [name for name, path in paths.items() if path is None]:
            raise TokenloomError(
                f"{self.name} has no {listed(missing, 'or')}. Weights are read from safetensors "
                "only, which transformers' save_pretrained writes."
            )
        return {name: path for name, path in paths.items() if path}


def check_tokenizer(tokenizer: Tokenizer, config: Config, name: str = "the tokenizer") -> None:
    if tokenizer.vocab_size > config.vocab_size:
        raise TokenloomError(
            f"{name} has {tokenizer.vocab_size:,} tokens, and the model only {config.vocab_size:,}."
        )


def write_folder(
    folder: Path,
    config: Config,
    tensors: dict[str, NDArray[Any]],
    tokenizer: Tokenizer | None,
    more_fields: dict[str, Any] | None = None,
) -> None:
    """Write a model's files in place. It is for the caller to make that atomic."""
    folder.mkdir(parents=True, exist_ok=True)
    ids = special_ids_of(config)
    generation = ids | {"pad_token_id": ids["eos_token_id"]}
    if tokenizer:
        ids = {"bos_token_id": tokenizer.first_id, "eos_token_id": tokenizer.end_of_text_id}
        generation = special_ids(tokenizer)
    _write_json(folder / CONFIG, _config_fields(config) | ids | (more_fields or {}))
    _write_json(folder / _GENERATION_CONFIG, generation)

    try:
        safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise TokenloomError(f"cannot write {folder / WEIGHTS}: {error}") from None
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors makes it private to its owner

    if tokenizer is not None:
        (folder / TOKENIZER).write_bytes(tokenizer.json)
        _write_json(
            folder / TOKENIZER_CONFIG, tokenizer_config(tokenizer, sizes_of(config).context)
        )


def config_from(fields: dict[str, Any], name: str, path: Path | None = None) -> Config:
    """Read the fields of a config.json, and refuse a model that we cannot compute.

    Ours state every field that matters. For any other at `path`, transformers supplies defaults.
    """
    kind = fields.get("model_type")
    architecture = ARCHITECTURES.get(str(kind))
    if architecture is None:
        titles = listed((known.title for known in ARCHITECTURES.values()), "or")
        kinds = listed((f'"{known}"' for known in ARCHITECTURES), "or")
        raise TokenloomError(f"{name} is not a {titles}: its model_type is {kind!r}, not {kinds}.")
    dropout = architecture.dropout_fields[-1]
    if path and not fields.keys() >= {*architecture.plain_fields, *architecture.fixed, dropout}:
        fields = load_with_transformers("AutoConfig", path).to_dict()
    try:
        plain = {name: fields[name] for name in architecture.plain_fields}
        special = architecture.read_special(fields)
        config = architecture.config(**plain | special, dropout=fields[dropout])
    except TokenloomError as error:
        raise error.at(name) from None
    derived = {size: (value(config), None) for size, value in architecture.derived.items()}
    for option, allowed in {**architecture.fixed, **architecture.unwritten, **derived}.items():
        if fields.get(option, allowed[0]) not in allowed:
            raise TokenloomError(
                f"{name} sets {option} to {fields[option]!r}, and this {architecture.title} "
                f"implements only {allowed[0]!r}."
            )
    return config


def _config_fields(config: Config) -> dict[str, Any]:
    architecture = architecture_of(config)
    return {
        "architectures": [architecture.transformers_class],
        "model_type": architecture.model_type,
        **{name: getattr(config, name) for name in architecture.plain_fields},
        **architecture.write_special(config),
        **{option: allowed[0] for option, allowed in architecture.fixed.items()},
        **dict.fromkeys(architecture.dropout_fields, config.dropout),
    }


def _read_json(path: Path) -> dict[str, Any]:
    try:
        fields = orjson.loads(path.read_bytes())
    except orjson.JSONDecodeError as error:
        raise TokenloomError(f"{path} is damaged: {error}") from None
    if not isinstance(fields, dict):
        raise TokenloomError(f"{path} is damaged: it is not a JSON object.")
    return fields


def _write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_bytes(orjson.dumps(fields, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
