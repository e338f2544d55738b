"""After a removal: learning the n-gram model again, and writing every sampled copy again."""

from collections.abc import Collection
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa

from tokenloom.base.progress import warn
from tokenloom.pipeline.augment import Augmentation
from tokenloom.pipeline.augment.sampling import SAMPLE_BYTES
from tokenloom.pipeline.augment.specs import is_self_contained
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.dataset import Dataset, index
from tokenloom.pipeline.dataset.commits import rows_of
from tokenloom.pipeline.dataset.contents import Contents, originals_of
from tokenloom.pipeline.dataset.packing import pack_documents
from tokenloom.pipeline.revise.originals import texts_of

COPY = ["hash", "source", "line", "variant"]  # the columns that tell copies apart


def ngram_sample(dataset: Dataset, removed: Collection[bytes]) -> list[bytes]:
    """Draw the remaining training text with the lowest hashes, as a first commit does."""
    shards, found = dataset.shards("train"), list[tuple[bytes, int]]()
    kept = []
    for shard in shards:
        entries = originals_of(index.read(dataset.storage, shard.index))
        kept.append(entries.filter(~index.is_among(entries["hash"], removed)))
        found += rows_of(kept[-1].select(["hash", "text_bytes"]))
    longest = SAMPLE_BYTES // (1 if sum(size for _, size in found) <= SAMPLE_BYTES else 16)
    wanted, room = set(), SAMPLE_BYTES
    for hash, size in sorted(set(found)):
        if room <= 0:
            break
        wanted.add(hash)
        room -= min(size, longest)
    sample: dict[bytes, bytes] = {}
    for shard, entries in zip(shards, kept, strict=True):
        if entries := entries.filter(index.is_among(entries["hash"], wanted)):
            contents = Contents.read(dataset.storage, shard)
            texts = texts_of(contents, entries, dataset.manifest, dataset.tokenizer)
            cut = (text.encode()[:longest] for text, _ in texts)
            sample.update(zip(entries["hash"].to_pylist(), cut, strict=True))
    return [sample[hash] for hash in sorted(sample)]


class Resampler:
    """Writes the copies that `ngram` wrote, through it and the augmenters that follow it."""

    def __init__(self, dataset: Dataset, sample: list[bytes]) -> None:
        settings, self._dataset = dataset.manifest.settings, dataset
        steps = settings["augment"]
        first, *rest = steps[next(n for n, one in enumerate(steps) if one.startswith("ngram:")) :]
        self.lost = [step for step in rest if not is_self_contained(step)]
        for step in self.lost:
            warn(
                f"the dataset does not store all of --augment {step.partition(':')[0]}, so the new "
                "sampled text does not pass through it. tokenloom rebuild can mend that."
            )
        specs = [first, *(step for step in rest if step not in self.lost)]
        chain = Augmentation.from_specs(specs, settings["copies"], settings["seed"])
        always = (replace(chain.text_steps[0], p=1.0), *chain.text_steps[1:])  # type: ignore[type-var]
        texts = [text.decode(errors="ignore") for text in sample]
        self._chain = replace(chain, text_steps=always).taught(texts)

    def __call__(self, contents: Contents) -> Contents:
        manifest, tokenizer = self._dataset.manifest, self._dataset.tokenizer
        is_sampled = contents.entries[index.SAMPLED].to_numpy()
        wanted = set(rows_of(contents.entries.filter(is_sampled).select(COPY)))
        originals = originals_of(contents.entries)
        texts = [text.encode() for text, _ in texts_of(contents, originals, manifest, tokenizer)]
        columns = {name: originals[name] for name in ("source", "line")}
        ids = [one.astype(np.uint32) for one in contents.ids(manifest, originals)]
        made = self._chain.copies_of(
            DocumentBatch(texts, columns), ids, tokenizer, manifest.seq_len
        )
        own = {"variant": made.variants, "text_bytes": made.text_bytes, index.SAMPLED: made.sampled}
        entries = originals.select(["hash", "source", "line", "id"]).take(
            np.array(made.owners, int)
        )
        for name, values in own.items():
            entries = entries.append_column(name, pa.array(values, originals[name].type))
        is_wanted = np.array([copy in wanted for copy in rows_of(entries.select(COPY))], bool)
        rest = contents.without(is_sampled, manifest)
        if not is_wanted.any():
            return rest
        packed = pack_documents(
            list(compress(made.ids, is_wanted)),
            manifest.seq_len,
            tokenizer.end_of_text_id,
            first_id=tokenizer.first_id,
            variants=np.array(made.variants)[is_wanted],
            rng=np.random.default_rng(self._chain.seed),
            dtype=manifest.token_dtype,
        )
        return rest + Contents.of(packed, entries.filter(is_wanted), contents.entries.schema)
