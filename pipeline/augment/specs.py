"""What an --augment value means."""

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
    name, _, arguments = spec.partition(":")
    if name in BUILT_IN:
        return _built(BUILT_IN[name], arguments, spec)
    if names_code(spec):
        return Own(find_code(spec))
    reference, _, arguments = spec.rpartition(":")
    if names_code(reference):
        return Own(find_code(reference), _built(BuiltIn, arguments, spec).p)
    raise TokenloomError(
        f'there is no augmenter "{name}".{did_you_mean(name, BUILT_IN)}\n'
        f"Choose among {listed(BUILT_IN)}, or name your own as FILE.py:NAME."
    )


def _built(kind: type[BuiltIn], arguments: str, spec: str) -> BuiltIn:
    keys = [option.name for option in kind.options()]
    values = {}
    for argument in filter(None, arguments.split(",")):
        key, equals, value = map(str.strip, argument.partition("="))
        if not equals or key not in keys or key in values:
            hint = "" if key in keys else did_you_mean(key, keys)
            raise TokenloomError(
                f'--augment {spec}: cannot use "{argument}".{hint}\n'
                f"It takes {listed(keys)}, each once, as KEY=VALUE with commas between."
            )
        values[key] = value
    try:
        return kind(**values)  # type: ignore[arg-type]
    except TokenloomError as error:
        raise TokenloomError(f"--augment {spec}: {str(error).removeprefix('--')}") from None
