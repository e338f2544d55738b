import itertools

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from tokenloom import GPT2, GPT2Config, TokenloomError, text_dataset
from tokenloom.pipeline.text.pretrained import load_tokenizer
from tokenloom.trainer.data import in_memory

TEXTS = [f"the loom number {n} weaves" for n in range(100)]


def documents(dataset):
    """The texts of one epoch, in order. None may be longer than a row."""
    ids = np.concatenate([targets[weights > 0] for _, targets, weights in dataset])
    return dataset.tokenizer.decode(ids).split("<|endoftext|>")[:-1]


def test_a_batch_is_packed_as_on_disk_and_has_a_static_shape():
    dataset = text_dataset(["abc", "", "d"], "bytes", seq_len=7, batch_size=2)
    assert [spec.shape for spec in tf.nest.flatten(dataset.element_spec)] == [(2, 7)] * 5
    ((inputs, targets, weights),) = dataset.as_numpy_iterator()
    row = [part[0, :6].tolist() for part in (inputs["input_ids"], targets, inputs["position_ids"])]
    assert row in (
        [[256, 97, 98, 99, 256, 100], [97, 98, 99, 256, 100, 256], [0, 1, 2, 3, 0, 1]],
        [[256, 100, 256, 97, 98, 99], [100, 256, 97, 98, 99, 256], [0, 1, 0, 1, 2, 3]],
    )
    assert weights.tolist() == [[1] * 6 + [0], [0] * 7]


@pytest.mark.parametrize(
    "texts", [TEXTS, lambda: iter(TEXTS), tf.data.Dataset.from_tensor_slices(TEXTS).batch(7)]
)
def test_every_epoch_holds_each_text_once_in_an_order_that_the_seed_decides(texts):
    dataset = text_dataset(texts, "bytes", seq_len=64)
    first, second = documents(dataset), documents(dataset)
    assert sorted(first) == sorted(second) == sorted(TEXTS)
    assert first != second
    assert documents(text_dataset(texts, load_tokenizer("bytes"), seq_len=64)) == first


def test_a_list_has_a_cardinality_that_every_epoch_meets(monkeypatch):
    monkeypatch.setattr(in_memory, "_GROUP_BYTES", 100)
    texts = ["w" * length for length in np.random.default_rng(0).integers(1, 30, 200)]
    dataset = text_dataset(texts, "bytes", seq_len=32, batch_size=1)
    assert [sum(1 for _ in dataset) for _ in range(4)] == [int(dataset.cardinality())] * 4
    assert len(dataset.map(lambda *batch: batch)) == len(dataset)
    assert text_dataset(lambda: texts, "bytes").cardinality() == tf.data.UNKNOWN_CARDINALITY


def test_with_copies_the_cardinality_is_the_first_epoch_s_and_fit_runs_longer_ones_whole():
    def new():
        def copy(text, rng):
            return "w" * int(rng.integers(1, 40))

        return text_dataset(["warp"], "bytes", seq_len=8, batch_size=1, augment=copy, seed=1)

    dataset = new()
    lengths = [sum(1 for _ in dataset) for _ in range(3)]
    assert len(new()) == lengths[0] < max(lengths)
    model = GPT2(GPT2Config(257, 8, 16, 1, 2))
    model.compile("sgd", run_eagerly=True)
    model.fit(new(), epochs=3, verbose=0)
    assert int(model.optimizer.iterations) == sum(lengths)


def library(name):
    return pytest.importorskip(name, reason=f"tries the tables of {name}, which is not installed")


COLUMNS = {"id": ["a", "b", "c"], "text": ["warp", None, "weft"]}
TABLES = {
    "dict": lambda: COLUMNS,
    "Arrow": lambda: pa.table(COLUMNS),
    "pandas": lambda: library("pandas").DataFrame(COLUMNS),
    "pandas with NA": lambda: library("pandas").DataFrame(COLUMNS, dtype="string"),
    "pandas with categories": lambda: library("pandas").DataFrame(COLUMNS, dtype="category"),
    "datasets": lambda: library("datasets").Dataset.from_dict(COLUMNS),
    "streamed": lambda: library("datasets").Dataset.from_dict(COLUMNS).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_its_texts_and_not_its_column_names(kind):
    table = TABLES[kind]()
    for texts in table, table["text"], lambda: table:
        assert sorted(documents(text_dataset(texts, "bytes"))) == ["warp", "weft"]


def test_records_give_their_texts():
    dataset = text_dataset(pa.table(COLUMNS).to_pylist(), "bytes")
    assert sorted(documents(dataset)) == ["warp", "weft"]


def test_a_dataset_s_splits_are_not_chosen_unasked():
    splits = library("datasets").DatasetDict(test=TABLES["datasets"](), train=TABLES["datasets"]())
    with pytest.raises(TokenloomError, match=r"data\['train'\]"):
        text_dataset(splits, "bytes")


def test_every_epoch_has_the_originals_and_new_copies():
    dataset = text_dataset(TEXTS, "bytes", augment=lambda text, rng: f"{rng.random()}")
    first, second = set(documents(dataset)), set(documents(dataset))
    assert first & second == set(TEXTS)
    assert len(first) == len(second) == 200


def test_a_tokenizer_is_learned_with_room_for_the_augmenter_s_tokens():
    dataset = text_dataset(lambda: iter(TEXTS), "train:275", augment="fim")
    assert dataset.tokenizer.vocab_size == 275
    assert len(dataset.tokenizer.encode("the loom")) < 5
    assert any("<|fim_middle|>" in text for text in documents(dataset))


def test_a_generator_without_end_gives_batches():
    dataset = text_dataset(lambda: itertools.repeat("weave " * 1000), "bytes", seq_len=16)
    assert next(iter(dataset))[1].shape == (8, 16)


def test_the_generator_s_error_reaches_the_caller_of_fit():
    def sentences():
        yield "one"
        raise KeyError("two")

    model = GPT2(GPT2Config(257, 8, 16, 1, 2))
    model.compile()
    with pytest.raises(TokenloomError, match=r"(?s)^sentences failed.*KeyError.*line \d+: [^\n]*$"):
        model.fit(text_dataset(sentences, "bytes", seq_len=8), verbose=0)


def test_the_error_keeps_its_fields_through_a_mapped_dataset():
    model = GPT2(GPT2Config(257, 8, 16, 1, 2))
    model.compile()
    dataset = text_dataset(lambda: ["one", 2], "bytes", seq_len=8).map(lambda *batch: batch)
    with pytest.raises(TokenloomError) as caught:
        model.evaluate(dataset, verbose=0)
    assert caught.value.place.endswith("text 2")


def test_a_model_refuses_a_dataset_with_another_tokenizer():
    model = GPT2(GPT2Config(300, 8, 16, 1, 2))
    model.tokenizer = "bytes"
    model.compile()
    with pytest.raises(TokenloomError, match="different tokenizers"):
        model.fit(text_dataset(TEXTS, "train:260", seq_len=8))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (iter(TEXTS), "not called"),
        ("notes.txt", "use prepare"),
        ([], "has no text"),
        (pa.table({"body": TEXTS}), r"""no column "text". It has \['body'\]"""),
        ({"a": "warp", "b": "weft"}, 'no column "text"'),
        ({"text": "warp"}, "not a str"),
        ([{"body": "warp"}], 'under the key "text"'),
        (["a", 1], r"text 2: a text must be a string, not 1\.$"),
        (["a", b"\xff"], "text 2: it is not valid UTF-8"),
        (["\ud800"], "text 1: it is not valid UTF-8"),
        (tf.data.Dataset.range(3), "must hold strings"),
    ],
)
def test_what_is_no_text_is_refused_at_once(texts, message):
    with pytest.raises(TokenloomError, match=message):
        text_dataset(texts, "bytes")


def test_text_dataset_learns_the_ids_that_saved_weights_have():
    text = "It's 2025! हिन्दी (किताबें) لُغَةٌ\n\n"
    tokenizer = text_dataset([text] * 4, "train:300", seq_len=8).tokenizer
    assert tokenizer.encode(text) == [262, 261, 221, 18, 16, 18, 21, 1, 295, 276, 297, 9, 296, 275]
    assert len(tokenizer.encode(" हिन्दी")) == 1  # marks stay with their letters


def test_text_dataset_refuses_rewrite_before_it_sends_anything():
    with pytest.raises(TokenloomError, match="rewrite would pay for each again"):
        text_dataset(TEXTS, "bytes", augment="rewrite:url=http://127.0.0.1:9/v1,model=any")
