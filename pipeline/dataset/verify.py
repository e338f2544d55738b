"""Checks of a dataset's files against what its commits say about them.

Each check raises an error that names the first missing or damaged file.

- Opening a dataset checks the names of fields and settings, each shard's split, that read = kept +
  dropped, and rows and sizes against the block index. Loading the tokenizer checks its hash, size
  and end-of-text.
- `prepare`, even with nothing new, checks that the tokenizer is there, and every shard at its size.
  Above 5,000 shards it checks only that each is there, and in a bucket only 33 of them. While a
  file that a commit names is missing, it deletes no shard, index or rejects.
- `train`, `eval` and `inspect` check that every shard is there at its size.
- `inspect --verify` checks every checksum; each commit's counts, reasons for drops and ranges of
  hashes, worked out again from the files; each commit's digest, if a snapshot covers it; and the
  derived files against the commits.

Some values are stored only once, so a change in them can pass `--verify`:

- in a commit that no snapshot covers yet, `repairs`, and the `inputs`, where a change can make
  `prepare` read a file again;
- in the manifest, the values of most settings, which `prepare` then reports as changed, and a
  `val_threshold` that is still below every training document.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import orjson
import pyarrow as pa
from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from tokenloom.pipeline.dataset import index, revisions
from tokenloom.pipeline.dataset.commits import (
    History,
    missing_commit,
    read_commits,
    rows_of,
    values_of,
    verify_snapshots,
)
from tokenloom.pipeline.dataset.housekeeping import commit_numbers
from tokenloom.pipeline.dataset.index import damage
from tokenloom.pipeline.dataset.schema import (
    MANIFEST,
    SPLITS,
    TOKENIZER,
    Commit,
    Manifest,
    Shard,
    commit_name,
)
from tokenloom.pipeline.dataset.tfrecord import DamagedRecord, decode_row, split_records
from tokenloom.pipeline.storage.base import Storage

_FEW_SHARDS, _SAMPLED_SHARDS = 5000, 32


def verified_log(storage: Storage, version: int) -> History:
    """Read the log from the commits' own files, and check it for gaps and against the snapshots."""
    log = read_commits(storage, 1, version)
    # Opening a dataset looks only a few commits past a gap, and a broken-off copy may lack many.
    present = set(commit_numbers(storage))
    for number in range(len(log) + 1, max(present, default=0)):
        if number not in present and not storage.exists(commit_name(number)):
            raise missing_commit(storage, number)
    verify_snapshots(storage, log)
    return log


def verify_sizes(storage: Storage, committed: Mapping[str, int]) -> None:
    """Check that files exist and have the sizes that were committed, without reading them."""
    sizes = storage.sizes(committed)
    for name, expected in committed.items():
        if name not in sizes:
            raise damage(storage, name, "is missing.")
        if (size := sizes[name]) != expected:
            cause = "is cut short" if size < expected else "is damaged"
            raise damage(storage, name, f"{cause}: it has {size:,} bytes, not {expected:,}.")


def verify_present(storage: Storage, shards: pa.Table) -> None:
    """Check the tokenizer's presence, and the shards' `path` and `size` if they are few.

    Of many, a disk is only listed. A bucket takes a request to list each thousand, so there only
    some are looked for, from the first to the last.
    """
    names = [TOKENIZER, *values_of(shards["path"])]
    if len(shards) <= _FEW_SHARDS:
        verify_sizes(storage, dict(rows_of(shards)))
        names = [TOKENIZER]
    elif storage.is_remote:
        names = [TOKENIZER, *names[: 0 : -len(shards) // _SAMPLED_SHARDS], names[1]]
    else:
        listed = {name for split in SPLITS for name in storage.names(split)}
        names = [name for name in names if name not in listed][:_SAMPLED_SHARDS]
    for name, is_there in zip(names, storage.each(storage.exists, names), strict=True):
        if not is_there:
            raise damage(storage, name, "is missing.")


def verify_files(storage: Storage, manifest: Manifest, commits: History) -> None:
    """Read every file that these commits name, and work out again what they say of it.

    A file is checked against its own checksums first, so that a difference is the commit's fault.
    """
    for commit in commits:
        for what, stored, found in _claims(storage, manifest, commit):
            if stored != found:
                cause = f"is damaged: it gives {stored} for {what}, and the files give {found}."
                raise damage(storage, commit_name(commit.number), cause)


def _claims(storage: Storage, manifest: Manifest, commit: Commit) -> Iterator[tuple[str, Any, Any]]:
    """Yield each fact's name, its value in the commit, and its value according to the files."""
    originals = Counter[str]()
    for shard in commit.shards:
        examples, entries = verified_examples(storage, shard), index.read(storage, shard.index)
        keys = index.numbers_of(entries["hash"])[:, 0]
        rows = (decode_row(example, manifest.token_dtype) for example in examples)
        found = {
            "rows": len(examples),
            "tokens": sum(sum(row.segment_lengths) for row in rows),
            "documents": len(entries),
            "text_bytes": entries["text_bytes"].to_numpy().sum(),
            "lowest_hash": f"{keys[0]:016x}",
            "highest_hash": f"{keys[-1]:016x}",
        }
        yield from ((f"{n} of {shard.path}", getattr(shard, n), found[n]) for n in found)
        originals[shard.split] += int((entries["variant"].to_numpy() == 0).sum())
        # A rebuild keeps a document in its split, though cleaning may give it another hash.
        is_by_hash = shard.split == "train" and not revisions.FILE.fullmatch(shard.path)
        if is_by_hash and shard.lowest_hash < manifest.val_threshold:
            cause = f"is damaged: its val_threshold is above a document of {shard.path}."
            raise damage(storage, MANIFEST, cause)
    yield "documents_kept", commit.documents_kept, originals.total()
    # Each copy is counted once, under one of these outcomes.
    made = sum(commit.copies.get(outcome, 0) for outcome in ("kept", "unchanged", "discarded"))
    if made != originals["train"] * manifest.settings.get("copies", 0):
        cause = f"and {MANIFEST} disagree on the number of copies, so one of them is damaged."
        raise damage(storage, commit_name(commit.number), cause)
    for run in commit.bands:
        keys = index.read(storage, run.path)["key"].to_numpy()
        yield f"lowest_key of {run.path}", run.lowest_key, f"{keys[0]:016x}"
        yield f"highest_key of {run.path}", run.highest_key, f"{keys[-1]:016x}"
    reasons = {reason for name in commit.rejects for reason in _reasons_in(storage, name)}
    yield "the reasons of drops", sorted(+Counter(commit.dropped)), sorted(reasons)


def _reasons_in(storage: Storage, name: str) -> set[str]:
    """Return the reasons in a file of rejects, whose name ends in its checksum."""
    if not storage.exists(name):
        raise damage(storage, name, "is missing.")
    if not name.endswith(f"-{xxh3_64_hexdigest(data := storage.read(name))}.jsonl"):
        raise damage(storage, name, "is damaged: it is not the file that was committed.")
    return set(map(bytes.decode, set(re.findall(rb',"reason":"([^"]+)"', data))))


def verified_ngram_texts(storage: Storage, name: str, checksum: str) -> list[str]:
    """Return the texts in ngram.json, or in the scratch file that is to become it."""
    try:
        data = storage.read(name)
    except FileNotFoundError:
        raise damage(storage, name, "is missing.") from None
    if xxh3_128_hexdigest(data) != checksum:
        cause = f"does not have the checksum that {MANIFEST} gives, so one of them is damaged."
        raise damage(storage, name, cause)
    return list(orjson.loads(data)["texts"])


def verified_examples(storage: Storage, shard: Shard) -> list[bytes]:
    """Return a shard's serialised rows, after checking their checksums and that of the file."""
    data = storage.read(shard.path)
    try:
        examples = list(split_records(data))
    except DamagedRecord as fault:
        raise damage(storage, shard.path, f"{fault}.") from None
    if xxh3_128_hexdigest(data) != shard.checksum:
        cause = "does not have the checksum that its commit gives, so one of them is damaged."
        raise damage(storage, shard.path, cause)
    return examples
