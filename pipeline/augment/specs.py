"""What an --augment value means."""

import re
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError, did_you_mean, listed
from tokenloom.pipeline.augment.base import BuiltIn
from tokenloom.pipeline.augment.catalog import TEXT_AUGMENTERS
from tokenloom.pipeline.augment.tokens import Fim, Resegment
from tokenloom.pipeline.usercode import UserCode, find_code, names_code

_KINDS: list[type[BuiltIn]] = [*TEXT_AUGMENTERS, Fim, Resegment]
BUILT_IN = {kind.name: kind for kind in _KINDS}


@dataclass(frozen=True)
class Own:
    """The user's function, and the probability that a copy passes through it."""

    code: UserCode
    p: float = 1.0

    def __str__(self) -> str:
        return f"{self.code}:p={self.p}"


def parse(spec: Any) -> BuiltIn | Own:
    """NAME[:KEY=VALUE,...], FILE.py:NAME[:p=P], MODULE:NAME[:p=P] or a callable."""
    if not isinstance(spec, str):
        return Own(find_code(spec))
    name, arguments = _parts(spec)
    kind = BUILT_IN.get(name, BuiltIn)
    values = _values(kind, arguments, spec)
    try:
        built = kind(**values)  # type: ignore[arg-type]
    except TokenloomError as error:
        raise TokenloomError(f"--augment {spec}: {str(error).removeprefix('--')}") from None
    return built if name in BUILT_IN else Own(find_code(name), built.p)


def check_spelling(spec: str) -> None:
    """Refuse an unknown name or key, without opening any file."""
    name, arguments = _parts(spec)
    _values(BUILT_IN.get(name, BuiltIn), arguments, spec)


def _parts(spec: str) -> tuple[str, str]:
    """A built-in's name or the user's function, and what follows it."""
    name, _, arguments = spec.partition(":")
    if name in BUILT_IN:
        return name, arguments
    if names_code(spec):
        return spec, ""
    reference, _, arguments = spec.rpartition(":")
    if names_code(reference):
        return reference, arguments
    hint = did_you_mean(re.split("[,= ]", name)[0], BUILT_IN)
    raise TokenloomError(
        f'there is no augmenter "{name}".{hint}\n'
        f"Choose among {listed(BUILT_IN)}, as NAME or NAME:KEY=VALUE,..., or name your own as "
        "FILE.py:NAME."
    )


def _values(kind: type[BuiltIn], arguments: str, spec: str) -> dict[str, str]:
    keys, values = kind.names(), {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = map(str.strip, argument.partition("="))
        if not equals or key not in keys or key in values:
            hint = "" if key in keys else did_you_mean("p" if key[:4] == "prob" else key, keys)
            raise TokenloomError(
                f'--augment {spec}: cannot use "{argument}".{hint}\n'
                f"It takes {listed(keys)}, each once, as KEY=VALUE with commas between."
            )
        values[key] = value
    return values
