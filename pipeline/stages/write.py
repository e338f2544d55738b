"""The Write stage: deduplicate, split, tokenize, augment and pack one bucket's documents."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.dataset import index
from tokenloom.pipeline.dataset.contents import Contents
from tokenloom.pipeline.dataset.packing import pack_conversations, pack_documents
from tokenloom.pipeline.job import Job, shared_augmentation, shared_tokenizer
from tokenloom.pipeline.stages import conversations, tokenizer_check
from tokenloom.pipeline.stages.accounting import AUGMENTER_FAILED, TALLIES, Tally, write_rejects
from tokenloom.pipeline.stages.dedup import deduplicate
from tokenloom.pipeline.stages.plan import Placed, Plan
from tokenloom.pipeline.stages.receipts import once
from tokenloom.pipeline.stages.spill import gather
from tokenloom.pipeline.text.chat import prose_of


def write(job: Job, group: tuple[int, Iterable[Any]]) -> list[Tally]:
    """Write the shards of one bucket. The tallies of earlier stages pass through unchanged."""
    bucket, members = group[0], list(group[1])
    if bucket == TALLIES:
        return members

    def files(tally: Tally) -> list[str]:
        return [*tally.rejects, *(name for s in tally.shards for name in (s.path, s.index))]

    return [
        once(job, f"bucket-{bucket}", Tally, lambda: _write_bucket(job, bucket, members), files)
    ]


def _write_bucket(job: Job, bucket: int, members: list[Placed]) -> Tally:
    plan = members[0].plan
    spills = [member.spill for member in members if member.holds == "documents"]
    documents = DocumentBatch.from_table(gather(job.storage, spills))
    matches = [member.spill for member in members if member.holds == "matches"]
    table = documents.table()
    kept, rejects = deduplicate(job, table, matches)
    tally = Tally(kept=len(kept), dropped=Counter(reject[2] for reject in rejects))
    tally.rejects = write_rejects(job, rejects)
    held_out = index.numbers_of(table["hash"])[:, 0] < np.uint64(plan.threshold)
    held_out |= table["validation"].to_numpy()
    for split, places in (("train", kept[~held_out[kept]]), ("val", kept[held_out[kept]])):
        if len(places):
            _write_shard(job, plan, bucket, split, documents.take(places), tally)
    return tally


def _tokenized(
    job: Job, plan: Plan, split: str, documents: DocumentBatch, tally: Tally
) -> DocumentBatch:
    """Tokenize and augment. If the policy allows, reject a document that an augmenter fails on."""
    failures: dict[int, str] | None = {} if job.policy.tolerates_bad_records else None
    job = replace(job, augmentation=replace(job.augmentation, failures=failures))
    made = _with_copies(job, plan, split, documents, tally)
    if not failures:
        return made
    failed = documents.take(sorted(job.augmentation.failed_among(documents)))
    rejects, columns = [], map(failed.column, ("source", "line", "order", "id"))
    for text, source, line, order, id in zip(failed.texts, *columns, strict=True):
        quote = f"\nmessage {id}: {text.decode()}" if job.policy.is_transient(source) else ""
        rejects.append((source, line, AUGMENTER_FAILED, failures[order] + quote, "", 0))
    tally.rejects += write_rejects(job, rejects)
    tally.kept -= len(rejects)
    tally.dropped[AUGMENTER_FAILED] += len(rejects)
    return made.take([at for at, order in enumerate(made.column("order")) if order not in failures])


def _with_copies(
    job: Job, plan: Plan, split: str, documents: DocumentBatch, tally: Tally
) -> DocumentBatch:
    """Return the documents as token ids, each followed by its copies, which have its columns."""
    tokenizer, texts = shared_tokenizer(job.storage, plan.tokenizer), documents.texts
    if job.settings.chat:
        texts = [prose_of(text.decode()).encode() for text in texts]
    ids = tokenizer.encode_batch(texts)
    tally.fit += tokenizer_check.measure(tokenizer, texts, ids, plan.buckets)
    augmentation = None
    if split == "train" and job.settings.copies:
        augmentation = shared_augmentation(job, plan.ngram, plan.ngram_checksum)
    if job.settings.chat:
        seq_len = job.settings.seq_len
        return conversations.tokenized(documents, tokenizer, augmentation, seq_len, tally)
    owners, variants, sizes = list(range(len(texts))), [0] * len(texts), list(map(len, texts))
    sampled = [False] * len(texts)
    if augmentation:
        copies = augmentation.copies_of(documents, ids, tokenizer, job.settings.seq_len)
        tally.copies += copies.counts
        owners, variants = owners + copies.owners, variants + copies.variants
        ids, sizes = ids + copies.ids, sizes + copies.text_bytes
        sampled += copies.sampled
    order = np.lexsort((variants, owners))
    columns = documents.columns_at(np.array(owners)[order]) | {
        "variant": pa.array(np.array(variants, np.int32)[order]),
        "text_bytes": pa.array(np.array(sizes, np.int64)[order]),
        index.SAMPLED: pa.array(np.array(sampled)[order]),
    }
    return DocumentBatch([ids[at] for at in order.tolist()], columns)


def _pack(job: Job, plan: Plan, bucket: int, tokenized: DocumentBatch) -> Contents:
    """Pack the documents into rows, and index where each lies."""
    entries, tokenizer = tokenized.table(), shared_tokenizer(job.storage, plan.tokenizer)
    pack_plain = partial(pack_documents, first_id=tokenizer.first_id)
    packed = (pack_conversations if job.settings.chat else pack_plain)(
        tokenized.texts,
        job.settings.seq_len,
        tokenizer.end_of_text_id,
        # The trainer chooses rows by kind, so edited and sampled copies get different ones.
        variants=2 * entries["variant"].to_numpy() + entries[index.SAMPLED].to_numpy(),
        rng=np.random.default_rng([job.settings.seed, job.number, bucket]),
        dtype=plan.token_dtype,
    )
    tokenized.texts.clear()  # this frees the ids before the rows are serialised
    schema = index.DOCUMENTS
    if plan.ngram_checksum:
        schema = schema.append(entries.field(index.SAMPLED))
    if job.settings.chat:
        schema = pa.schema([*schema, *index.REPLIES])
    return Contents.of(packed, entries, schema)


def _write_shard(
    job: Job, plan: Plan, bucket: int, split: str, documents: DocumentBatch, tally: Tally
) -> None:
    if not (tokenized := _tokenized(job, plan, split, documents, tally)).texts:
        return
    contents = _pack(job, plan, bucket, tokenized)
    shard, blocks = contents.write(job.storage, split, f"{job.number}-{bucket:05}")
    tally.shards.append(shard)
    tally.blocks.append(blocks)
