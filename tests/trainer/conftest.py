import shutil
import sys
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pytest
from xxhash import xxh3_128_hexdigest

from tokenloom.pipeline.dataset import Commit, Dataset, Manifest, Shard, index, is_dataset
from tokenloom.pipeline.dataset.packing import pack_documents
from tokenloom.pipeline.dataset.schema import MANIFEST, TOKENIZER, commit_name
from tokenloom.pipeline.dataset.tfrecord import encode_shard, examples_of
from tokenloom.pipeline.storage import open_storage
from tokenloom.pipeline.text.pretrained import load_tokenizer

sys.path.append(str(Path(__file__).parent))  # for small_run.py


@pytest.fixture(scope="session")
def commit_shards():
    """Add a commit to a dataset, or begin one. `train` and `val` are shards: lists of texts.

    Unlike `prepare`, this lets a test choose how many shards there are and what each holds.
    """
    tokenizer = load_tokenizer("bytes")

    def commit(path, train, val=(), seq_len=16, token_dtype="uint16"):
        storage, end = open_storage(str(path)), tokenizer.end_of_text_id
        number = Dataset.open(path).version + 1 if is_dataset(path) else 1
        manifest = Manifest({}, seq_len, token_dtype, end + 1, end, tokenizer.sha256, "0" * 16)
        storage.write(MANIFEST, orjson.dumps(manifest))
        storage.write(TOKENIZER, tokenizer.json)
        shards, blocks = [], []
        for split, texts in [*(("train", t) for t in train), *(("val", t) for t in val)]:
            documents = [np.frombuffer(text.encode(), np.uint8).astype(np.uint32) for text in texts]
            packed = pack_documents(documents, seq_len, end, dtype=token_dtype)
            data, places = encode_shard(examples_of(packed))
            name, size = f"{number}-{len(shards)}", sum(map(len, documents))
            shard = Shard(
                path=f"{split}/{name}.tfrecord",
                index=f"index/{name}.parquet",
                split=split,
                rows=len(packed.tokens),
                tokens=size + len(texts),
                documents=len(texts),
                text_bytes=size,
                size=len(data),
                checksum=xxh3_128_hexdigest(data),
                highest_hash="0" * 16,
            )
            storage.write(shard.path, data)
            known = [{"hash": bytes(16), "variant": 0, "text_bytes": len(d)} for d in documents]
            entries = pa.Table.from_pylist(known, index.DOCUMENTS)
            storage.write(shard.index, index.encode(entries))
            shards.append(shard)
            blocks.append(index.shard_blocks(shard.path, places))
        count = sum(shard.documents for shard in shards)
        entry = Commit(number, shards, f"index/{number}.parquet", [], {}, count, count, {}, {}, {})
        storage.write(entry.blocks, index.encode_blocks(blocks))
        storage.create({commit_name(number): orjson.dumps(entry)})
        return Dataset.open(path)

    return commit


@pytest.fixture(scope="session")
def data(tmp_path_factory, commit_shards):
    """The validation rows fill no whole number of batches, and lie in one shard."""
    from small_run import texts

    path = tmp_path_factory.mktemp("data")
    commit_shards(path, [texts(30, 0), texts(20, 1)], [texts(9, 2)])
    return path


@pytest.fixture(scope="session")
def reference(data, tmp_path_factory):
    """A run that nothing interrupted, on one replica."""
    from small_run import run

    out = tmp_path_factory.mktemp("reference")
    run(data, out)
    return out


@pytest.fixture
def copy(reference, tmp_path):
    return Path(shutil.copytree(reference, tmp_path / "run"))
