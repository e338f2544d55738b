"""Fingerprints of Python functions, by which a dataset or a run tells that one was edited.

Datasets and runs store these digests, so what goes into one is part of the stored format.

Whatever of tokenloom's a function refers to counts by its name alone, so an upgrade is no edit. A
model counts as its class, without its size or weights. In two cases an upgrade does count as one:

- Release 0.1.0 looked inside a model object, and inside all of tokenloom if it ran from a checkout.
  What it stored for a function that refers to those no longer matches.
- An object of the user's own subclass of a model counts with its attributes, which an upgrade of
  tokenloom or Keras may change.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import linecache
import re
import sys
import sysconfig
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DATA_DEPTH = 4  # How far into nested objects `describe` looks for data.
_PACKAGE = f"{Path(__file__).parents[2]}/"

# Our own code is no edit of the user's, so it counts by name alone. Release 0.1.0 also counted the
# names of these classes' members, as they were then. These lists must never change.
_MEMBERS_IN_0_1_0 = {
    "GPT2": "__init__ call _logits _named_weights from_pretrained save_pretrained generate "
    "_decoder metrics train_step test_step _logs _compile_objective _check_options _implied_y "
    "_batch",
    "GPT2Classifier": "__init__ from_pretrained call _compile_objective _check_options _implied_y "
    "_batch",
    "GPT2Config": "dropout __post_init__ parameters _check_ids",
}
_NOT_FUNCTIONS = {"from_pretrained": None, "metrics": None, "parameters": None, "dropout": 0.0}
_CONFIG_IN_0_1_0 = dataclasses.make_dataclass(
    "GPT2Config",
    ["vocab_size", "n_positions", "n_embd", "n_layer", "n_head", ("dropout", float, 0.0)],
    namespace={"__post_init__": None},
    frozen=True,
)


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def fingerprint(function: Any) -> str:
    """Digest a function's code, and the constants and other functions that it refers to.

    Lists and dicts are left out, because a function may keep state in them.
    """
    return xxh3_64_hexdigest(repr(_described(function, set())).encode())


def describe(code: Any) -> str:
    """Return the name and fingerprint that a run stores for a user's loss or schedule.

    The fingerprint also covers the arrays that the code uses, and the lists and dicts that an
    object or a partial holds. TensorFlow variables are left out, since training changes them.
    """
    return f"{name_of(code)} ({fingerprint(_with_data(code, _DATA_DEPTH))[:8]})"


def _with_data(value: Any, depth: int) -> Any:
    """Turn the data in a value into bytes and tuples, which `fingerprint` does cover."""
    if hasattr(value, "__array__") and not hasattr(value, "assign") and not inspect.isclass(value):
        return np.asarray(value).tobytes()
    if not depth or inspect.isclass(value) or _is_our_callable(value):
        return value
    if isinstance(value, list | tuple | dict):
        parts = list(value.items() if isinstance(value, dict) else value)
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        arrays = [
            v for v in (*used.globals.values(), *used.nonlocals.values()) if hasattr(v, "__array__")
        ]
        return value, _with_data(arrays, depth - 1)
    elif callable(value) and not inspect.isroutine(value):
        fields = getattr(value, "__dict__", {})
        # A Keras loss numbers its `name` by how many were made before it in this process.
        parts = [type(value), *(field for name, field in fields.items() if name != "name")]
    else:
        return value
    return tuple(_with_data(part, depth - 1) for part in parts)


def _described(value: Any, seen: set[int]) -> Any:
    """Reduce a value to plain data whose repr is the same in every process."""
    if value is None or isinstance(value, str | bytes | int | float | complex | Path):
        return value
    if isinstance(value, re.Pattern):  # Its own repr stops at 200 characters.
        return value.pattern, value.flags
    if isinstance(value, tuple):
        return [_described(item, seen) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_described(item, seen)) for item in value)
    if isinstance(value, types.CodeType):
        return _syntax_of(value) or _bytecode_of(value)
    if not callable(value) or id(value) in seen:
        return None
    seen.add(id(value))
    if _is_ours(value):
        return _described_by_name(value, seen)
    if _is_ours(type(value)):  # It is a model, whose attributes are ours and Keras's to change.
        parts: list[Any] = [name_of(value)]
    elif isinstance(value, types.MethodType) and _is_our_callable(value.__self__):
        parts = [value.__name__, value.__self__]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, *value.keywords.items()]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, *getattr(value.__self__, "__dict__", {}).items()]
    elif hasattr(value, "__wrapped__"):
        parts = [value.__wrapped__]
    elif isinstance(value, types.FunctionType):
        if value.__code__.co_filename.startswith((*LIBRARIES, _PACKAGE)):
            return value.__qualname__
        cells = inspect.getclosurevars(value).nonlocals.values()
        names = {name for code in _within(value.__code__) for name in code.co_names}
        used = [value.__globals__[name] for name in sorted(names & value.__globals__.keys())]
        keywords = (value.__kwdefaults__ or {}).items()
        parts = [value.__code__, value.__defaults__, *keywords, *cells, *used]
    else:  # It is a class, or an instance of one.
        fields = getattr(value, "__dict__", {}).items()
        parts = [name_of(value), *(f for f in fields if callable(f[1]) or f[0][:1] != "_")]
        parts += [] if inspect.isclass(value) else [type(value)]
    return _described(tuple(parts), seen)


def _is_ours(value: Any) -> bool:
    """Tell whether this is one of tokenloom's own classes or functions."""
    if not isinstance(value, type | types.FunctionType):
        return False
    if str(value.__module__).partition(".")[0] != "tokenloom":
        return False
    # A user's wrapper may have copied the module and the name, so look the name up.
    return getattr(sys.modules.get(value.__module__), value.__name__, None) is value


def _is_our_callable(value: Any) -> bool:
    """Tell whether this is a class or a function of ours, or a model."""
    return callable(value) and (_is_ours(value) or _is_ours(type(value)))


def _described_by_name(ours: Any, seen: set[int]) -> Any:
    """Describe one of our classes or functions as an installed release 0.1.0 did."""
    name = ours.__name__
    if not inspect.isclass(ours):
        return [name] if name == "load_dataset" else name  # That one had a decorator.
    members = _MEMBERS_IN_0_1_0.get(name, "").split()
    parts = [
        name,
        *((member, _NOT_FUNCTIONS.get(member, f"{name}.{member}")) for member in members),
    ]
    if name == "GPT2Config":  # The methods that `dataclass` writes counted too.
        seen.add(id(_CONFIG_IN_0_1_0))
        parts += [field for field in vars(_CONFIG_IN_0_1_0).items() if callable(field[1])]
    return _described(tuple(parts), seen)


def _syntax_of(code: types.CodeType) -> list[Any]:
    """Return the code's syntax tree, which depends on neither its layout nor Python's version.

    It is empty if no source compiles to this code, as after an edit or at Python's prompt.
    """
    linecache.checkcache(code.co_filename)
    tree, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    name, bytecode = code.co_name, _bytecode_of(code)
    lines = {c.co_firstlineno for c in compiled.get(name, ()) if _bytecode_of(c) == bytecode}
    if code.co_firstlineno in lines:  # Otherwise an edit since the import has moved the code.
        lines = {code.co_firstlineno}
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        and getattr(node, "name", "<lambda>") == name
        and [*getattr(node, "decorator_list", ()), node][0].lineno in lines
    ]
    return _plain(found) if len(found) == 1 else []


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> tuple[ast.Module, dict[str, list[types.CodeType]]]:
    """Return a file's syntax tree, and the code objects that it compiles to, by name."""
    compiled: dict[str, list[types.CodeType]] = {}
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
        for code in _within(compile(tree, "", "exec")):
            compiled.setdefault(code.co_name, []).append(code)
        return tree, compiled
    return ast.Module([], []), compiled


def _plain(node: Any) -> Any:
    """Turn a syntax tree into tuples, without the empty fields that each new Python adds."""
    if isinstance(node, ast.JoinedStr):  # Python 3.12 leaves empty pieces in some f-strings.
        return "f", _plain([piece for piece in node.values if getattr(piece, "value", 0) != ""])
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, [(name, _plain(value)) for name, value in sorted(fields)]
    return list(map(_plain, node)) if isinstance(node, list) else node


def _bytecode_of(code: types.CodeType) -> list[Any]:
    def constants(one: types.CodeType) -> str:
        values = tuple(c for c in one.co_consts if not isinstance(c, types.CodeType))
        return repr(_described(values, set()))

    return [(one.co_code, one.co_names, constants(one)) for one in _within(code)]


def _within(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yield the code, and that of every function that is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _within(constant)
