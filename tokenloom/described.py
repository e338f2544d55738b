"""How a run tells that a user's loss or schedule has changed."""

import inspect
from functools import partial
from typing import Any

import numpy as np

from tokenloom.pipeline.fingerprints import fingerprint, name_of

_DEPTH = 4


def describe(code: Any) -> str:
    """A name, and a digest of the code with the constants and arrays that it holds or uses.

    Lists, dicts and variables that a function refers to are left out: it may record things there.
    """
    return f"{name_of(code)} ({fingerprint(_by_value(code, _DEPTH))[:8]})"


def _by_value(value: Any, depth: int) -> Any:
    if hasattr(value, "__array__") and not hasattr(value, "assign") and not inspect.isclass(value):
        return np.asarray(value).tobytes()
    if not depth or inspect.isclass(value):
        return value
    if isinstance(value, list | tuple | dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        arrays = [
            v for v in (*used.globals.values(), *used.nonlocals.values()) if hasattr(v, "__array__")
        ]
        return value, _by_value(arrays, depth - 1)
    elif callable(value) and not inspect.isroutine(value):
        fields = getattr(value, "__dict__", {})
        # A Keras loss numbers its `name` by how many were made before it in this process.
        parts = [type(value), *(field for name, field in fields.items() if name != "name")]
    else:
        return value
    return tuple(_by_value(part, depth - 1) for part in parts)
