"""Files of a model on the Hugging Face hub: the only download that a local run makes."""

import functools
import os
from pathlib import Path
from typing import Any

from tokenloom.base.errors import TokenloomError

_NO_ADVICE = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
_FULL_NAMES = {
    "distilgpt2": "distilbert/distilgpt2",
    **{n: f"openai-community/{n}" for n in ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")},
}


def hub_file(name: str, filename: str) -> Path | None:
    """Return a local copy of the file, or None if the model lacks it.

    A cached copy is used without asking the hub, so a repeated command works offline.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository = _FULL_NAMES.get(name, name)
    try:
        cached = try_to_load_from_cache(repository, filename)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(repository, filename))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise TokenloomError(f"{name} does not exist.") from None
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        reason = (str(error).strip().splitlines() or ["no answer"])[0]
        raise TokenloomError(
            f"{name} is no file or folder here, and huggingface.co did not give its {filename}.",
            advice=reason,
        ) from None


def render_chat(template: str, messages: list[dict[str, str]], **variables: Any) -> str:
    """Render a conversation as `apply_chat_template` does, in transformers' sandbox."""
    _import_transformers()
    from transformers.utils.chat_template_utils import render_jinja_template

    [text], _ = render_jinja_template([messages], chat_template=template, **variables)
    return str(text)


@functools.cache
def _import_transformers() -> Any:
    """On import it would advise installing PyTorch."""
    is_quiet_already = _NO_ADVICE in os.environ
    os.environ.setdefault(_NO_ADVICE, "1")
    import transformers

    if not is_quiet_already:
        del os.environ[_NO_ADVICE]
    return transformers


def load_with_transformers(auto_class: str, path: Path) -> Any:
    """Have one of transformers' Auto classes load local files. Code among them is never run.

    Importing transformers takes seconds, so call this only where a plain JSON file is not enough.
    """
    transformers = _import_transformers()
    # On loading it would remark on fields that we ignore.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(path, local_files_only=True, trust_remote_code=False)
    except Exception as error:  # it raises errors of many kinds for a file that it cannot use
        reason = " ".join(str(error).split())
        raise TokenloomError(f"transformers cannot read it: {reason}", place=path) from None
    finally:
        transformers.logging.set_verbosity(verbosity)
