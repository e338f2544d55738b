"""`--exclude`: find documents that share a run of words with an evaluation set."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import warn
from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.formats.fields import NoSuchField
from tokenloom.pipeline.inputs.tasks import Document, documents
from tokenloom.pipeline.settings import BASIC, PrepareSettings, ReadSettings
from tokenloom.pipeline.storage.base import WORK, Storage, StoreError
from tokenloom.pipeline.text.shingles import Hashes, runs_of

WORDS = 13
_SIEVE_SHIFT = np.uint64(64 - 24)
_AT_ONCE = 1000  # Documents that are hashed in one call.


@dataclass(frozen=True)
class Exclusion:
    """The hashes of the runs of words to exclude. Workers load them from a scratch file."""

    storage: Storage
    digest: str
    count: int

    @classmethod
    def build(cls, settings: PrepareSettings, storage: Storage) -> Self:
        held = [document for item in settings.exclude for document in _read(item, settings)]
        found = [
            runs_of([document.text for document in held[at : at + _AT_ONCE]], WORDS)
            for at in range(0, len(held), _AT_ONCE)
        ]
        if not any(len(runs.hashes) for runs in found):
            raise TokenloomError(
                f"--exclude would drop nothing: none of its documents has {WORDS} words.",
                option="exclude",
            )
        owners = np.concatenate([r.owners + n * _AT_ONCE for n, r in enumerate(found)])
        if short := len(held) - len(np.unique(owners)):
            warn(f"{short:,} documents of --exclude have under {WORDS} words, and exclude nothing.")
        hashes, firsts = np.unique(np.concatenate([r.hashes for r in found]), return_index=True)
        places = pa.array([f"{document.source}, line {document.line}" for document in held])
        runs = {"key": hashes, "source": pa.DictionaryArray.from_arrays(owners[firsts], places)}
        exclusion = cls(storage, xxh3_64_hexdigest(hashes.tobytes()), len(hashes))
        storage.write(exclusion.file, index.encode(pa.table(runs)))
        return exclusion

    @property
    def file(self) -> str:
        return f"{WORK}/exclude-{self.digest}.parquet"

    def overlaps(self, texts: Sequence[str]) -> list[str]:
        """For each text, say which document it shares a run of words with, or give ""."""
        known, sieve, places = _loaded(self)
        hashes, owners = runs_of(texts, WORDS)
        maybe = sieve[hashes >> _SIEVE_SHIFT]
        hashes, owners = hashes[maybe], owners[maybe]
        at = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
        hits = known[at] == hashes
        details = [""] * len(texts)
        owners, firsts = np.unique(owners[hits], return_index=True)
        for owner, run in zip(owners.tolist(), at[hits][firsts].tolist(), strict=True):
            details[owner] = f"shares {WORDS} words with {places[run]}"
        return details

    def __str__(self) -> str:
        return f"{self.count:,} runs of words (digest {self.digest[:8]})"


def _read(item: Any, settings: ReadSettings) -> list[Document]:
    """Read with the corpus's field and encoding or, where those do not fit, with the defaults."""
    read = partial(documents, [item], purpose="excluding")
    try:
        return list(read(dataclasses.replace(settings, document="file", id_field=None)))
    except StoreError:
        raise
    except TokenloomError as error:
        try:
            basic = BASIC if settings.format == BASIC else None
            return list(read(ReadSettings(document="file", format=basic)))
        except TokenloomError:
            if not isinstance(error, NoSuchField):
                raise error from None
            # The error's own advice, to name another field, would apply to the corpus as well.
            raise TokenloomError.from_fields(
                error.fields(),
                advice='--exclude reads the corpus\'s field, or "text". Rename the field, or '
                "yield the texts from a generator, FILE.py:NAME.",
                option="exclude",
            ) from None


@lru_cache(maxsize=1)
def _loaded(exclusion: Exclusion) -> tuple[Hashes, NDArray[np.bool_], pa.Array]:
    """Return the sorted hashes, a sieve, and the place that each hash came from.

    The sieve marks the first 24 bits of every hash, which spares most lookups a search.
    """
    table = index.read(exclusion.storage, exclusion.file)
    known, sieve = table["key"].to_numpy(), np.zeros(1 << 24, bool)
    sieve[known >> _SIEVE_SHIFT] = True
    return known, sieve, table["source"]
