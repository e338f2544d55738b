import pytest

import tokenloom
from tokenloom import TokenloomError

SMALL = {"tokenizer": "bytes", "seq_len": 32}


def texts_of(result):
    return sorted(document["text"] for document in result.dataset.documents())


def test_prepare_takes_a_generator_function(tmp_path, sentences):
    def generate():
        yield from sentences[:20]

    result = tokenloom.prepare(generate, out=tmp_path / "dataset", **SMALL)
    assert texts_of(result) == sorted(sentences[:20])


def test_prepare_takes_a_list_of_paths_strings_and_functions(tmp_path, write_jsonl):
    first = write_jsonl(tmp_path / "first.jsonl", ["a"])
    second = write_jsonl(tmp_path / "second.jsonl", ["b"])
    inputs = [first, str(second), lambda: ["c"]]
    assert texts_of(tokenloom.prepare(inputs, out=tmp_path / "dataset", **SMALL)) == ["a", "b", "c"]


def test_prepare_takes_what_glob_returns(tmp_path, write_jsonl):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [name])
    result = tokenloom.prepare(tmp_path.glob("*.jsonl"), out=tmp_path / "dataset", **SMALL)
    assert texts_of(result) == ["a", "b"]


def test_a_generator_that_was_called_is_refused_with_the_fix(tmp_path):
    def endless():
        while True:
            yield "text"

    with pytest.raises(TokenloomError, match="the function itself"):
        tokenloom.prepare(endless(), out=tmp_path / "dataset", **SMALL)


def test_a_mistyped_keyword_suggests_the_right_one(tmp_path):
    with pytest.raises(TokenloomError, match=r"Did you mean seq_len\?"):
        tokenloom.prepare("notes.txt", out=tmp_path, seqlen=8)
    with pytest.raises(TokenloomError, match=r"Did you mean learning_rate\?"):
        tokenloom.train("dataset", out=tmp_path, learningrate=1e-3)


def test_train_takes_paths_and_knows_the_run_of_the_same_options(finished):
    out, _ = finished
    options = {"layers": 1, "heads": 2, "width": 16, "steps": 4}
    result = tokenloom.train(out / "dataset", out=out / "run", **options)
    assert (result.steps, result.trained) == (4, False)
    with pytest.raises(TokenloomError, match="--seed was 0 and is now 1"):
        tokenloom.train([out / "dataset"], out=out / "run", seed=1, **options)
