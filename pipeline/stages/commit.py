"""The Commit stage: the one write that makes a job's files part of the dataset."""

from collections.abc import Iterable
from functools import partial

from xxhash import xxh3_64_hexdigest

from tokenloom.base.errors import TokenloomError
from tokenloom.base.progress import counted, size, warn
from tokenloom.pipeline.dataset import Commit, census, index
from tokenloom.pipeline.dataset.housekeeping import retire_commits
from tokenloom.pipeline.dataset.schema import MANIFEST, commit_name, json_file
from tokenloom.pipeline.job import Job
from tokenloom.pipeline.stages import conversations, tokenizer_check
from tokenloom.pipeline.stages.accounting import AUGMENTER_FAILED, Tally
from tokenloom.pipeline.stages.plan import SMALLEST_CORPUS
from tokenloom.pipeline.stages.survey import CENSUS


class Conflict(Exception):
    """Another job made this commit first, so this one's dedup is out of date."""


def commit(job: Job, tallies: Iterable[Tally]) -> list[int]:
    tally = Tally.merged(tallies)
    if tally.read != tally.kept + tally.dropped.total():
        raise RuntimeError(f"read {tally.read}, but kept {tally.kept} and dropped {tally.dropped}")
    _judge(job, tally)
    blocks = index.encode_blocks(sorted(tally.blocks))
    entry = Commit(
        number=job.number,
        shards=sorted(tally.shards, key=lambda shard: shard.path),
        blocks=f"index/{job.number}-blocks-{xxh3_64_hexdigest(blocks)}.parquet",
        rejects=sorted(set(tally.rejects)),
        inputs=dict(sorted(tally.inputs, key=lambda named: named[0])),
        documents_read=tally.read,
        documents_kept=tally.kept,
        dropped=dict(sorted(tally.dropped.items())),
        repairs=dict(sorted(tally.repairs.items())),
        copies=dict(sorted(tally.copies.items())),
        bands=sorted(tally.bands, key=lambda run: run.path),
    )
    job.storage.write(entry.blocks, blocks)
    files = {commit_name(job.number): json_file(entry)}
    for manifest, scratch in tally.frozen:
        learned = {name: job.storage.read(source) for name, source in scratch.items()}
        files = {MANIFEST: json_file(manifest.to_json()), **learned, **files}
    lines = census.name_of(job.number, xxh3_64_hexdigest(files[commit_name(job.number)]))
    if job.settings.drop_repeated_lines:
        job.storage.write(lines, job.storage.read(job.scratch(CENSUS)))
    make_way = partial(retire_commits, job.storage, lines) if job.settings.overwrite else None
    if not job.storage.create(files, first=make_way):
        raise Conflict
    return [job.number]


def _judge(job: Job, tally: Tally) -> None:
    """Refuse a first commit with nothing to train on, and warn of what the user should check."""
    splits = {shard.split for shard in tally.shards}
    if tally.frozen and "train" not in splits and tally.dropped[AUGMENTER_FAILED]:
        job.policy.on_no_documents(
            "your augmenter raises on each", "tokenloom preview shows its error."
        )
    if tally.frozen and "train" not in splits:
        raise TokenloomError(
            "no document is left for training: each is in the validation split or repeats one "
            "that is.",
            advice="Use a --val that is not the whole input, or --val-fraction 0.",
        )
    is_whole = not job.policy.is_increment
    if tally.frozen and is_whole and "val" not in splits and job.settings.val_fraction != 0:
        warn(
            f"there is no validation set, with {counted(tally.kept, 'document')} "
            "kept. To cut a text file into more, use --document paragraph or --document line."
        )
    elif tally.frozen and is_whole and "val" in splits:
        _judge_validation(job, tally)
    tokenizer_check.judge(job, tally.fit)
    if tally.frozen or is_whole:
        job.augmentation.judge(tally.copies)
        conversations.judge(tally, job.settings.seq_len)


def _judge_validation(job: Job, tally: Tally) -> None:
    """Warn if the validation split is too small to decide by, and the corpus could spare more."""
    held_out = [shard for shard in tally.shards if shard.split == "val"]
    count, amount = sum(s.documents for s in held_out), sum(s.text_bytes for s in held_out)
    with_copies = sum(shard.text_bytes for shard in tally.shards) - amount
    whole = amount + with_copies / (1 + (job.settings.copies or 0))
    if whole >= SMALLEST_CORPUS and (count == 1 or amount < SMALLEST_CORPUS / 10):
        warn(
            f"the validation split is {counted(count, 'document')} of {size(amount)}, so "
            "it may favour a checkpoint or a setting by chance. Use a larger --val-fraction, or "
            "cut a text file into more documents with --document paragraph."
        )
