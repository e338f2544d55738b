import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.pipeline.dataset.packing import pack, pack_documents
from tokenloom.pipeline.dataset.tfrecord import (
    DamagedRecord,
    decode_row,
    encode_shard,
    examples_of,
    split_records,
)

END = 7
documents = st.lists(st.lists(st.integers(0, 70_000), max_size=50), min_size=1, max_size=30)


def packed(texts, row_length, **keywords):
    arrays = [np.array(text, np.uint32) for text in texts]
    rng = np.random.default_rng(0)
    return pack_documents(arrays, row_length, END, rng=rng, dtype="uint32", **keywords)


@given(documents, st.integers(2, 40))
def test_records_give_back_every_document_and_cut_only_long_ones(texts, row_length):
    result = packed(texts, row_length)
    rows = [
        decode_row(example, "uint32")
        for example in split_records(encode_shard(examples_of(result))[0])
    ]
    assert sum(sum(row.segment_lengths) for row in rows) == sum(len(text) + 1 for text in texts)
    for number, text in enumerate(texts):
        pieces = range(*result.document_starts[number : number + 2])
        assert len(pieces) == len(text) // row_length + 1
        tokens = [END]
        for piece in pieces:
            row, at = rows[result.piece_rows[piece]], result.piece_segments[piece]
            assert row.segment_previous[at] == tokens[-1]
            tokens += np.split(row.tokens, np.cumsum(row.segment_lengths))[at].tolist()
        assert tokens == [END, *text, END]


@given(documents, st.integers(2, 300))
def test_the_encoder_agrees_with_protocol_buffers(texts, row_length):
    from tensorflow.core.example.example_pb2 import Example

    result = packed(texts, row_length)
    for number, example in enumerate(split_records(encode_shard(examples_of(result))[0])):
        features = Example.FromString(example).features.feature
        segments = slice(*result.row_starts[number : number + 2])
        assert features["tokens"].bytes_list.value == [result.tokens[number].tobytes()]
        for name in ("segment_lengths", "segment_previous"):
            assert features[name].int64_list.value == getattr(result, name)[segments].tolist()


@given(st.lists(st.integers(1, 64), min_size=1, max_size=200))
def test_no_row_overflows_and_no_two_rows_would_fit_in_one(lengths):
    used = np.sort(np.bincount(pack(np.array(lengths), 64), lengths))
    assert used[-1] <= 64
    assert len(used) == 1 or used[0] + used[1] > 64


def test_rows_of_web_like_documents_are_full():
    lengths = np.random.default_rng(0).lognormal(5.5, 1.2, 5000).astype(int) + 1
    result = packed([[1] * length for length in lengths], 1024)
    assert result.segment_lengths.sum() / result.tokens.size > 0.995


def test_variants_never_share_a_row():
    variants = np.arange(40) % 2
    rows = packed([[1, 2]] * 40, 32, variants=variants).piece_rows
    assert not set(rows[variants == 0]) & set(rows[variants == 1])


def test_blocks_start_at_records():
    data, blocks = encode_shard(examples_of(packed([[1] * 7] * 300, 8)))
    counted = [len(list(split_records(data[at : at + size]))) for at, size, _ in blocks]
    assert counted == [rows for *_, rows in blocks] == [128, 128, 44]


@given(documents, st.integers(0, 10**6), st.integers(1, 255))
def test_any_changed_byte_is_noticed(texts, place, flip):
    data = bytearray(encode_shard(examples_of(packed(texts, 16)))[0])
    data[place % len(data)] ^= flip
    with pytest.raises(DamagedRecord):
        list(split_records(bytes(data)))
