"""The census of lines that a dataset with --drop-repeated-lines keeps for its next commit.

It is written just before a commit, under that commit's digest, so it belongs to that commit alone.
Only the newest is kept. It holds hashes, and no text.
"""

import re

import pyarrow as pa

from tokenloom.base.errors import check_format
from tokenloom.base.progress import warn
from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.commits import History
from tokenloom.pipeline.storage.base import Storage
from tokenloom.pipeline.text.repeated_lines import Census

FORMAT = 1
FOLDER = "lines"
_NAME = re.compile(rf"{FOLDER}/v(\d+)-(\d+)-([0-9a-f]{{16}})\.parquet")


def name_of(number: int, digest: str) -> str:
    return f"{FOLDER}/v{FORMAT}-{number}-{digest}.parquet"


def write(storage: Storage, name: str, census: Census) -> None:
    storage.write(name, index.encode(pa.table(vars(census))))


def read(storage: Storage, name: str) -> Census:
    table = index.read_whole(storage, name)
    return Census(table["lines"].to_numpy(), table["documents"].to_numpy())


def listed(storage: Storage) -> list[str]:
    return list(filter(_NAME.fullmatch, storage.names(FOLDER)))


def newest(storage: Storage, log: History) -> str | None:
    """Return the name of the last commit's census. If that is lost, counting begins anew."""
    for match in filter(None, map(_NAME.fullmatch, listed(storage))):
        if (int(match[2]), match[3]) == (len(log), log.digest(len(log))):
            check_format(storage.path(match[0]), int(match[1]), FORMAT)
            return match[0]
    missing = storage.path(name_of(len(log), log.digest(len(log))))
    warn(f"{missing} is missing, so the lines of earlier commits no longer count as repeats.")
    return None


def retire(storage: Storage, log: History) -> None:
    """Delete the censuses of earlier commits, and of jobs that lost a race."""
    own = name_of(len(log), log.digest(len(log)))
    matches = filter(None, map(_NAME.fullmatch, listed(storage)))
    storage.each(storage.delete, [m[0] for m in matches if int(m[2]) <= len(log) and m[0] != own])
