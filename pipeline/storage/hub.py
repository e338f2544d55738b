"""Reading the files of a dataset or a model on the Hugging Face hub, by hf:// URLs."""

import contextlib
from typing import Any

from xxhash import xxh3_64_intdigest

from tokenloom.pipeline.storage.base import StoreError, StoreOutage
from tokenloom.pipeline.storage.bucket import ETAG, Bucket, ObjectInfo, one_line

_FORM = "Write hf://datasets/OWNER/NAME/PATH. If it is private or gated, run: hf auth login"


class HubBucket(Bucket):
    """What lies under hf://datasets, or under a model's owner. A file's version is its commit."""

    def find(self, start: str = "") -> dict[str, ObjectInfo]:
        folder = start.rpartition("/")[0]

        def send(fs: Any) -> dict[str, ObjectInfo]:
            top, commit, path = self._pinned(fs, folder)
            found = fs.find(f"{top}/{path}".rstrip("/"), detail=True)
            stem = folder.removesuffix(path).rstrip("/")
            infos = {name: self._info(about | {"commit": commit}) for name, about in found.items()}
            return {stem + name.partition(commit)[2]: info for name, info in infos.items()}

        with contextlib.suppress(FileNotFoundError):
            found = self._request("list", folder, send)
            return {name: info for name, info in found.items() if name.startswith(start)}
        return {}

    def stat(self, name: str) -> ObjectInfo | None:
        def send(fs: Any) -> ObjectInfo | None:
            top, commit, path = self._pinned(fs, name)
            about = fs.info(f"{top}/{path}")
            return self._info(about | {"commit": commit}) if about["type"] == "file" else None

        with contextlib.suppress(FileNotFoundError):
            return self._request("read", name, send)
        return None

    def read_version(self, name: str, span: range, version: str) -> bytes:
        def send(fs: Any) -> bytes:
            top, _, path = self._pinned(fs, name, version)
            with fs.open(f"{top}/{path}", cache_type="none") as file:
                file.seek(span.start)
                return bytes(file.read(len(span)))

        return self._request("read", name, send)

    def _pinned(self, fs: Any, name: str, commit: str = "") -> tuple[str, str, str]:
        """Return a name's repository at one commit, that commit, and the path within it."""
        from huggingface_hub import HfApi

        place = fs.resolve_path(f"{self.bucket}/{name}")
        where = {"repo_type": place.repo_type, "revision": place.revision}
        commit = commit or str(HfApi().repo_info(place.repo_id, **where).sha)
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{kind}{place.repo_id}@{commit}", commit, place.path_in_repo

    def _file_system(self) -> Any:
        from huggingface_hub import HfFileSystem

        return HfFileSystem()  # what it remembers of a commit never changes

    def _info(self, details: dict[str, Any]) -> ObjectInfo:
        """The content's hash stands in for a time, which the hub is slow to tell."""
        stamp = xxh3_64_intdigest(details["blob_id"].encode()) >> 2
        return ObjectInfo(details["size"], stamp, details["commit"], ETAG + details["blob_id"])

    def _translate(self, error: Exception, verb: str) -> Exception:
        from huggingface_hub import errors

        cause = error.__cause__ if isinstance(error, FileNotFoundError) else error
        if isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            return StoreError("there is no such repository or revision.", advice=_FORM)
        if isinstance(error, FileNotFoundError | errors.EntryNotFoundError):
            return FileNotFoundError()
        if isinstance(error, NotImplementedError | ValueError):
            return StoreError("it names no repository.", advice=_FORM)
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status >= 500 or status in (408, 429):
            return StoreOutage(f"status {status}")
        return StoreError(f"{one_line(error)}.", advice=_FORM if status else "")
