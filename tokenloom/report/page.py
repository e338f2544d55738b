"""Writing an HTML page that needs no other file, and in which a user's text stays text."""

import base64
import contextlib
import hashlib
import os
import re
import uuid
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import duration, size
from tokenloom.pipeline.storage.base import scheme

# Control characters, those that reorder the text around them, and surrogates, which stand for
# bytes of a path that are not UTF-8. Joiners and direction marks are part of normal writing.
_UNSHOWABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def check_page_path(out: str, name: str) -> None:
    """Refuse a place where no page can go. `name` is a file's name to suggest."""
    if scheme(out):
        raise TokenloomError(f"a report is written to a local file, not to {out}.")
    if Path(out).is_dir():
        advice = f"Name a file, such as --out {Path(out) / name}."
        raise TokenloomError(f"{Path(out)} is a folder.", advice=advice)


def write_page(path: Path, command: str, title: str, **values: Any) -> None:
    """Fill the template of a command, such as run.html, with these values."""
    style = Path(__file__).with_name("page.css").read_bytes()
    digest = base64.b64encode(hashlib.sha256(style).digest()).decode()
    frame = {"command": command, "title": title, "style": Markup(style.decode())}
    page = (
        _environment().get_template(f"{command}.html").render(frame | values, style_digest=digest)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_special(path):
        path.write_text(page, encoding="utf-8")
        return
    staged = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        staged.write_text(page, encoding="utf-8")
        os.replace(staged, path)  # so a reader sees the old page or the new one, never a part
    except OSError as error:
        advice = "Name another place for the page with --out."
        raise TokenloomError(f"cannot write {path}: {error.strerror}.", advice=advice) from None
    finally:
        with contextlib.suppress(OSError):
            staged.unlink()


def is_special(path: Path) -> bool:
    """Return whether this is a link or a device, as /dev/stdout is. Neither is replaced."""
    return path.is_symlink() or (path.exists() and not path.is_file())


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(number=_number, duration=duration, size=size)
    environment.tests["list"] = lambda value: isinstance(value, list)
    return environment


def _number(value: float, form: str = ",") -> str:
    return format(value, form)


def _visible(value: object) -> object:
    """Spell out the characters of a user's text that a browser would hide or obey."""
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], value.replace("\r\n", "\n"))
