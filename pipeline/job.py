"""Everything that a stage needs to know about the job. It is sent to every worker."""

from dataclasses import dataclass
from functools import lru_cache

from tokenloom.pipeline.augment import Augmentation
from tokenloom.pipeline.cleaning import Cleaning
from tokenloom.pipeline.dataset import Manifest, Shard
from tokenloom.pipeline.dataset.schema import BandRun
from tokenloom.pipeline.dataset.storage import WORK, Storage
from tokenloom.pipeline.settings import PrepareSettings
from tokenloom.pipeline.tokenizer import Tokenizer


@dataclass(frozen=True)
class Job:
    id: str  # follows from all that decides the result, so a repeated job finds its finished work
    storage: Storage
    settings: PrepareSettings
    recorded: dict[str, object]  # the settings as the manifest has them
    cleaning: Cleaning
    augmentation: Augmentation
    tokenizer: str | None  # its file, unless the job is to learn one
    number: int  # of the commit to make
    manifest: Manifest | None  # None before the first commit
    shards: list[Shard]  # of earlier commits
    bands: list[BandRun]  # likewise

    def scratch(self, name: str) -> str:
        return f"{WORK}/{self.id}-{name}"


def share_tokenizer(storage: Storage, tokenizer: Tokenizer) -> str:
    """Write it where workers can load it, since it is megabytes large, and return that name."""
    name = f"{WORK}/tokenizer-{tokenizer.sha256}.json"
    storage.write(name, tokenizer.json)
    return name


@lru_cache(maxsize=1)
def shared_tokenizer(storage: Storage, name: str) -> Tokenizer:
    return Tokenizer(storage.read(name), storage.path(name))
