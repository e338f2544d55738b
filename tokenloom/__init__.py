"""From raw text to a GPT-2 you can trust.

The names in `__all__` and those of `tokenloom.beam` are the whole public API. Each is imported on
first use, because Beam and TensorFlow take seconds to load.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenloom.api import augment, evaluate, prepare, text_dataset, train
    from tokenloom.base.errors import TokenloomError
    from tokenloom.trainer.data.arrays import read_batches
    from tokenloom.trainer.data.reader import load_dataset
    from tokenloom.trainer.keras_api.models import GPT2, GPT2Classifier, Llama
    from tokenloom.trainer.model.config import GPT2Config

__all__ = [
    "GPT2",
    "GPT2Classifier",
    "GPT2Config",
    "Llama",
    "TokenloomError",
    "augment",
    "evaluate",
    "load_dataset",
    "prepare",
    "read_batches",
    "text_dataset",
    "train",
]

_HOMES = {
    "GPT2": "trainer.keras_api.models",
    "GPT2Classifier": "trainer.keras_api.models",
    "GPT2Config": "trainer.model.config",
    "Llama": "trainer.keras_api.models",
    "TokenloomError": "base.errors",
    "augment": "api",
    "evaluate": "api",
    "load_dataset": "trainer.data.reader",
    "prepare": "api",
    "read_batches": "trainer.data.arrays",
    "text_dataset": "api",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name == "beam":  # it is not in `__all__`, where `import *` would hide the caller's own
        return import_module("tokenloom.beam")
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
    if name != "TokenloomError":  # which a caller needs, to catch the refusal
        import_module("tokenloom.base.errors").check_platform()
    return getattr(import_module(f"tokenloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
