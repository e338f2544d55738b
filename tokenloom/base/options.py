"""How a setting is declared once, for its flag, recipe key, keyword and reference page.

    @dataclass(frozen=True)
    class TrainSettings(Settings):
        steps: int = option(1000, "optimizer steps", minimum=1)

A setting's type is bool, int, float or str, optionally `| None`, or a tuple (a repeatable flag).
"""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import InitVar, dataclass
from difflib import get_close_matches
from operator import ne
from typing import Any, Self

from tokenloom.base.errors import TokenloomError, did_you_mean, listed, squashed


@dataclass(frozen=True)
class Spelling:
    """How the user writes a setting's name, such as --seq-len, prepare.seq_len or seq_len."""

    prefix: str = ""
    separator: str = "_"

    def __call__(self, name: str) -> str:
        return self.prefix + name.replace("_", self.separator)


flag = Spelling("--", "-")
keyword = Spelling()


@dataclass(frozen=True)
class Option:
    help: str
    metavar: str | None = None
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    below: float | None = None
    path: bool = False  # it may name a file, which a recipe gives relative to itself
    objects: bool = False  # Python callers may pass an object in place of its name
    affects_result: bool = True  # changing it on an existing output is refused
    # The rest are taken from the dataclass field.
    name: str = ""
    default: Any = None
    kind: type = str
    optional: bool = False
    repeatable: bool = False

    @property
    def flag(self) -> str:
        return flag(self.name)


def option(default: Any, help: str, **details: Any) -> Any:
    """Declare a dataclass field as a setting. `details` are fields of `Option`."""
    return dataclasses.field(default=default, metadata={"option": Option(help, **details)})


@dataclass(frozen=True)
class Settings:
    """Checks and converts every value on construction, wherever it came from.

    `spell` is not stored. It lets an error name a setting the way that the user wrote it.
    """

    spell: InitVar[Spelling] = dataclasses.field(default=flag, kw_only=True)

    def __post_init__(self, spell: Spelling) -> None:
        for declared in self.options():
            value = _checked(declared, getattr(self, declared.name), spell)
            object.__setattr__(self, declared.name, value)

    @classmethod
    def options(cls) -> list[Option]:
        hints = typing.get_type_hints(cls)
        return [_described(field, hints[field.name]) for field in dataclasses.fields(cls)]

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def from_mapping(
        cls, values: Mapping[str, Any], *arguments: str, **others: type["Settings"]
    ) -> Self:
        """Build the settings from a Python caller's keywords.

        For an unknown keyword, the error suggests one of these settings, one of the calling
        function's own `arguments`, or a setting of one of the `others`, given by function name.
        """
        for key in values:
            if key not in cls.names():
                elsewhere = {function: kind.names() for function, kind in others.items()}
                name, places = meant(key, [*cls.names(), *arguments], elsewhere)
                hint = f" Did you mean {name}?" if name else ""
                if places:
                    hint = f" {name} is an option of {listed(places)}."
                raise TokenloomError(f'there is no option "{key}".{hint}')
        return cls(**values, spell=keyword)

    def result_values(self) -> dict[str, Any]:
        """Return the settings that affect the result, as JSON would give them back."""
        values = {o.name: getattr(self, o.name) for o in self.options() if o.affects_result}
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    @classmethod
    def check_stored(cls, stored: Mapping[str, Any]) -> None:
        """Raise ValueError if these stored `result_values` show damage.

        An earlier release stored fewer names, and a later one may store more. A name is damaged
        if it is unknown, and differs by one letter from a name that is absent.
        """
        unknown = stored.keys() - set(cls.names())
        for option in cls.options():
            if option.name not in stored:
                for name in unknown:
                    if len(name) == len(option.name) and sum(map(ne, name, option.name)) == 1:
                        raise ValueError(f"there is no setting {name!r}")
            elif option.choices and (value := stored[option.name]):
                values = value if option.repeatable else [value]
                if not set(values) <= set(option.choices):
                    raise ValueError(f"{option.name} cannot be {value!r}")


def differences(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], spell: Spelling = flag
) -> list[str]:
    """Return one phrase per setting that differs, such as "--seed was 0 and is now 1".

    A setting that `stored` lacks came with a later release, and counts as unset there.
    """

    def shown(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value)) or "unset"
        return "unset" if value is None else str(value)

    return [
        f"{spell(name)} was {shown(stored.get(name))} and is now {shown(value)}"
        for name, value in wanted.items()
        if (stored[name] != value if name in stored else value)
    ]


def _described(field: dataclasses.Field[Any], hint: Any) -> Option:
    arguments = typing.get_args(hint)
    return dataclasses.replace(
        field.metadata["option"],
        name=field.name,
        default=field.default,
        kind=next((kind for kind in (bool, int, float) if kind in (hint, *arguments)), str),
        optional=types.NoneType in arguments,
        repeatable=typing.get_origin(hint) is tuple,
    )


def _checked(declared: Option, value: Any, spell: Spelling) -> Any:
    if declared.repeatable:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        return tuple(_checked_item(declared, item, spell) for item in items)
    if value is None and declared.optional:
        return None
    return _checked_item(declared, value, spell)


def _checked_item(declared: Option, value: Any, spell: Spelling) -> Any:
    def refusal(expected: str) -> TokenloomError:
        hint = did_you_mean(str(value), declared.choices)
        cause = f"{spell(declared.name)} must be {expected}, not {value!r}.{hint}"
        return TokenloomError(cause, option=declared.name)

    if declared.kind is bool:
        if not isinstance(value, bool):
            raise refusal("true or false")
        return value
    if declared.kind is str:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if value is False and "off" in declared.choices:  # YAML reads a bare `off` as false
            value = "off"
        if declared.choices and value not in declared.choices:
            raise refusal(listed(declared.choices, "or"))
        plain = value is None or isinstance(value, numbers.Number | dict | list)
        if not isinstance(value, str) and (plain or not declared.objects):
            raise refusal("text")
        return value

    number = _number(value)
    if number is None or (declared.kind is int and number != int(number)):
        raise refusal("a whole number" if declared.kind is int else "a number")
    value = declared.kind(number)
    if declared.minimum is not None and value < declared.minimum:
        raise refusal(f"at least {declared.minimum}")
    if declared.maximum is not None and value > declared.maximum:
        raise refusal(f"at most {declared.maximum}")
    if declared.below is not None and value >= declared.below:
        raise refusal(f"below {declared.below}")
    return value


def _number(value: Any) -> float | None:
    """Convert text too, since every flag is text, and YAML takes 3e-4 for text."""
    if isinstance(value, bool):
        return None
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, str) and value.isdecimal())
    try:
        if math.isfinite(number := float(value)):
            return int(value) if is_whole else number
    except (TypeError, ValueError, OverflowError):
        pass
    return None


# What other tools call our settings. No spelling distance would find these.
_ELSEWHERE_CALLED = {
    "accumulate": "gradient_accumulation_steps grad_accum accumulation_steps",
    "batch_size": "bs per_device_train_batch_size",
    "checkpoint_every": "save_steps save_every save_interval",
    "clip_norm": "grad_clip max_grad_norm",
    "devices": "gpus num_gpus",
    "eval_every": "eval_steps eval_interval",
    "heads": "n_head num_heads",
    "init": "pretrained from_pretrained init_from finetune model_name_or_path",
    "inputs": "data files",
    "layers": "n_layer num_layers depth",
    "learning_rate": "lr",
    "log_every": "logging_steps log_interval",
    "max_new_tokens": "max_length max_tokens length tokens",
    "out": "o output output_dir out_dir",
    "overwrite": "force",
    "precision": "dtype fp16 bf16",
    "seq_len": "block_size context context_length max_length max_seq_length sequence_length",
    "steps": "epochs epoch num_epochs num_train_epochs max_steps max_iters iterations iters",
    "text_field": "column field text_column text_key",
    "tokenizer": "vocab vocab_size",
    "weight_decay": "wd",
    "width": "n_embd d_model hidden_size dim",
    "workers": "jobs num_proc num_workers",
}


def _synonym(word: str, known: Collection[str]) -> str | None:
    """Find the name that differs only in case and dashes, or that other tools call `word`."""
    by_letters = {squashed(name): name for name in known}
    ours = (n for n, theirs in _ELSEWHERE_CALLED.items() if _is_among(word, theirs.split()))
    return next(filter(None, (by_letters.get(squashed(name)) for name in (word, *ours))), None)


def meant(
    word: str, own: Collection[str], others: Mapping[str, Collection[str]]
) -> tuple[str | None, list[str]]:
    """Guess which name the user meant by a mistyped flag, recipe key or keyword.

    Returns the likeliest name and, unless it is among `own`, the keys of `others` that have it.
    """
    foreign = list(dict.fromkeys(name for names in others.values() for name in names))
    name = _synonym(word, own) or _synonym(word, foreign)
    name = name or _close(word, own) or _close(word, foreign)
    if name is None or name in own:
        return name, []
    return name, [place for place, names in others.items() if name in names]


def _close(word: str, known: Collection[str]) -> str | None:
    by_letters, letters = {squashed(name): name for name in known}, squashed(word)
    longer = [name for name in by_letters if len(letters) > 2 and name.startswith(letters)]
    close = get_close_matches(letters, longer, 1, 0) or get_close_matches(
        letters, by_letters, 1, 0.72
    )
    return by_letters[close[0]] if close else None


def _is_among(word: str, names: list[str]) -> bool:
    return squashed(word) in map(squashed, names)
