import numpy as np
import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline.augment import Augmentation, chain, specs
from tokenloom.pipeline.augment.base import TextAugmenter
from tokenloom.pipeline.batch import DocumentBatch
from tokenloom.pipeline.text.pretrained import load_tokenizer

SET_UP = """
import os

class Tagger:
    def __init__(self):
        with open(os.path.dirname(__file__) + "/set-ups", "a") as log:
            print(os.getpid(), file=log)

    def __call__(self, text, rng):
        return text[:50]
"""


def copies(specs, count=200, seed=0):
    chain = Augmentation.from_specs(specs, count, seed)
    return [chain.copy_of("x", variant, "here") for variant in range(1, count + 1)]


def test_steps_run_in_order_and_none_discards():
    add_a, add_b = (lambda text, rng: text + "a"), (lambda text, rng: text + "b")
    assert copies([add_b, add_a], 1) == ["xba"]
    assert copies([lambda text, rng: None, add_a], 1) == [None]


def test_p_and_the_seed_decide_which_copies_change(tmp_path, monkeypatch):
    (tmp_path / "shouting.py").write_text("def shout(text, rng):\n    return text.upper()\n")
    monkeypatch.syspath_prepend(tmp_path)
    from_file = copies([f"{tmp_path}/shouting.py:shout:p=0.25"])
    assert 30 < from_file.count("X") < 70
    assert (
        copies(["shouting:shout:p=0.25"]) == from_file != copies(["shouting:shout:p=0.25"], seed=1)
    )


def test_a_class_is_set_up_once_per_worker(prepare, write_jsonl, prose, tmp_path):
    (tmp_path / "tagger.py").write_text(SET_UP)
    source = write_jsonl(tmp_path / "a.jsonl", prose(300, 2000))
    dataset = prepare(source, augment=f"{tmp_path}/tagger.py:Tagger", workers=2, seq_len=4096)
    processes = (tmp_path / "set-ups").read_text().split()
    assert len(dataset.shards()) > 2 >= len(set(processes)) == len(processes)


def test_unchanged_copies_are_dropped_with_a_warning(prepare, capsys):
    amharic = [f"ሰላም ለዓለም እንዴት ናችሁ {'ሀ' * n}" for n in range(20)]
    assert prepare(lambda: amharic, augment="typo:rate=0.5").summary()["copies"] == {
        "unchanged": 20
    }
    assert "20 of 20 copies equalled their original" in capsys.readouterr().err
    assert prepare(lambda: amharic, "b", augment="noise:rate=0.5").summary()["copies"] == {
        "kept": 20
    }
    assert "equalled" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("typo:rat=0.1", "Did you mean rate"),
        ("typo:0.1", "as KEY=VALUE"),
        ("typo:rate=2", "rate must be at most 1"),
        ("fim:p=x", "p must be a number"),
        ("missing.py:f", "missing.py does not exist"),
        ("no_such_module:f", "there is no module"),
    ],
)
def test_a_faulty_spec_is_explained(spec, message):
    with pytest.raises(TokenloomError, match=message):
        copies([spec])


@pytest.mark.parametrize("batch_bytes", [1, 1000, 1 << 20])
def test_a_step_gets_many_documents_a_call_and_the_batch_decides_nothing(
    prose, monkeypatch, batch_bytes
):
    class Numbering(TextAugmenter):
        name = "numbering"

        def apply(self, batch, rngs):
            sizes.append(len(batch.texts))
            numbers = [rng.integers(5) for rng in rngs]
            return [f"{text}{n}" if n else "" for text, n in zip(batch.texts, numbers, strict=True)]

    monkeypatch.setitem(specs.BUILT_IN, "numbering", Numbering)
    monkeypatch.setattr(chain, "BATCH_BYTES", batch_bytes)
    augmentation = Augmentation.from_specs(["numbering", "typo:p=0.5,rate=0.2"], 1, 0)
    sizes, texts, tokenizer = [], prose(50), load_tokenizer("bytes")
    documents = DocumentBatch([text.encode() for text in texts])
    made = augmentation.copies_of(documents, tokenizer.encode_batch(documents.texts), tokenizer, 64)
    assert sum(sizes) == 50
    assert len(sizes) <= sum(map(len, texts)) // batch_bytes + 1
    alone = {at: augmentation.copy_of(text, 1, "here") for at, text in enumerate(texts)}
    together = dict(zip(made.owners, map(tokenizer.decode, made.ids), strict=True))
    assert together == {at: copy for at, copy in alone.items() if copy}
    assert 0 < made.counts["discarded"] == 50 - len(together)


@pytest.mark.parametrize("digest", [0, 5, 2**96 - 1, 2**128 - 1])
@pytest.mark.parametrize("seed", [0, 2**32, 2**63 - 1])
def test_a_copy_s_generator_is_the_one_that_stored_datasets_used(monkeypatch, digest, seed):
    monkeypatch.setattr(chain, "xxh3_128_intdigest", lambda text: digest)
    drawn = copies([lambda text, rng: str(rng.random())], 1, seed)
    assert drawn == [str(np.random.default_rng([digest, 1, seed]).random())]
