import pyarrow as pa
import pytest

from tokenloom.pipeline import batch, cleaning, formats
from tokenloom.pipeline.augment import specs
from tokenloom.pipeline.augment.base import TextAugmenter
from tokenloom.pipeline.batch import DocumentBatch, Drop
from tokenloom.pipeline.stages import plan, read, write


@pytest.fixture(autouse=True)
def language(monkeypatch):
    """The one line that declares a column."""
    monkeypatch.setitem(batch.COLUMNS, "language", pa.string())


def test_a_column_that_a_reader_sets_for_some_documents_stays_with_them():
    first, second = DocumentBatch(), DocumentBatch()
    first.add("one", 1)
    second.add("zwei", 2)
    second.column("language")[-1] = "de"
    second.add("?", 3)
    second.add("four", 4, "id4")
    first.extend(second)
    first.drop_where([False, False, "no letters", False], "filtered")
    assert first.drops == [Drop(3, "filtered", "no letters")]
    assert first.take([2, 1, 0]).table().to_pydict() == {
        "line": [4, 2, 1],
        "id": ["id4", None, None],
        "language": [None, "de", None],
    }
    with pytest.raises(KeyError, match="not declared"):
        first.column("langauge")


@pytest.mark.parametrize("dedup", ["off", "exact", "near"])
def test_a_column_reaches_augmenters_and_the_packer(
    prepare, write_jsonl, prose, tmp_path, monkeypatch, dedup
):
    def detect(documents):
        documents.column("language")[:] = [text[:2] for text in documents.texts]
        return [text.startswith("xx") for text in documents.texts]

    class Label(TextAugmenter):
        name = "label"

        def apply(self, documents, rngs):
            pairs = zip(documents.column("language"), documents.texts, strict=True)
            return [f"{code} {text}" for code, text in pairs]

    def spy(job, plan, bucket, tokenized):
        texts = [bytes(ids.tolist()).decode() for ids in tokenized.texts]
        packed.extend(zip(tokenized.column("language"), texts, strict=True))
        return pack(job, plan, bucket, tokenized)

    packed, pack = [], write._pack
    monkeypatch.setattr(write, "_pack", spy)
    monkeypatch.setattr(cleaning, "built_in_filters", lambda settings: {"language": detect})
    monkeypatch.setitem(specs.BUILT_IN, "label", Label)
    monkeypatch.setattr(formats, "PART_BYTES", 4000)
    monkeypatch.setattr(read, "SPILL_WEIGHT", 1)
    monkeypatch.setattr(plan, "_buckets", lambda weight: 3)

    texts = [f"{('de', 'en', 'xx')[n % 3]} {text}" for n, text in enumerate(prose(90))]
    again = [texts[0], texts[1].upper().replace("EN", "en", 1)]
    source = write_jsonl(tmp_path / "a.jsonl", texts + again)
    dataset = prepare(source, augment="label", dedup=dedup, workers=1)
    kept = [text for text in texts if not text.startswith("xx")]
    kept += {"off": again, "exact": again[1:], "near": []}[dedup]
    expected = kept + [f"{text[:2]} {text}" for text in kept]
    assert sorted(packed) == sorted((text[:2], text) for text in expected)
    assert dataset.summary()["dropped"]["language"] == 30
