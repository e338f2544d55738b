"""Packs the running tokenloom as a wheel for Dataflow's workers, from a checkout or installed.

A build tool would need the project's files, which an installed package does not have.
"""

import base64
import contextlib
import hashlib
import os
import zipfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

_FOR_TRAINING = {"keras", "safetensors", "tensorflow", "tensorflow-tpu"}
_EXTRAS = ("", "gcp", "aws", "documents")
_WHEEL = "Wheel-Version: 1.0\nGenerator: tokenloom\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheel(folder: str) -> str:
    """Write the wheel into the folder, and return its path."""
    release, package = metadata.version("tokenloom"), Path(__file__).parents[3]
    files = {
        path.relative_to(package.parent).as_posix(): path.read_bytes()
        for parent, _, names in os.walk(package, followlinks=True)
        for path in (Path(parent, name) for name in names if name.endswith(".py"))
    }
    info = f"tokenloom-{release}.dist-info"
    fields = ["Metadata-Version: 2.1", "Name: tokenloom", f"Version: {release}"]
    fields += [f"Requires-Dist: {pin}" for pin in sorted(set(_pins()))]
    files |= {f"{info}/METADATA": "\n".join(fields).encode(), f"{info}/WHEEL": _WHEEL.encode()}
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    path = os.path.join(folder, f"tokenloom-{release}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _pins() -> Iterator[str]:
    """Pin the launcher's versions, since workers unpickle its objects and must match its bytes."""
    for needed in map(Requirement, metadata.requires("tokenloom") or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in _EXTRAS)
        if applies and needed.name not in {*_FOR_TRAINING, "tokenloom"}:
            with contextlib.suppress(metadata.PackageNotFoundError):  # an extra that is not in use
                yield f"{needed.name}=={metadata.version(needed.name)}"


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
