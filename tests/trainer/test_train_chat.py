"""Training on conversations, scoring their replies, and answering."""

import json
import shutil

import numpy as np
import pytest
from small_run import ended, launch, logged, run, weights

import tokenloom
from tokenloom import TokenloomError
from tokenloom.cli.main import main
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.text.chat import Turn, encoder_of
from tokenloom.trainer.data.mixture import Mixture, MixturePart
from tokenloom.trainer.data.reader import training_batches
from tokenloom.trainer.runs.checkpoints import newest_checkpoint

END_OF_TURN = 258  # after the bytes, end-of-text and the start of a turn
REPLIES = {"sky": "BLUE", "grass": "GREEN", "coal": "BLACK"}
PAIRS = [
    {"prompt": f"{n} {asked}", "completion": r} for n in range(20) for asked, r in REPLIES.items()
]
LEARNING = {"width": 32, "steps": 150, "batch_size": 8, "dropout": 0, "token_noise": 0}
LEARNING |= {"eval_every": 150, "checkpoint_every": 140, "log_every": 50, "sample_tokens": 12}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    out = tmp_path_factory.mktemp("chats")
    tokenloom.prepare(PAIRS, out, chat=True, tokenizer="bytes", seq_len=72, val_fraction=0.1)
    return out


@pytest.fixture(scope="module")
def assistant(chats, tmp_path_factory):
    run(chats, out := tmp_path_factory.mktemp("assistant"), **LEARNING)
    return out


def counted(batch, tokenizer):
    _, targets, counts = map(np.asarray, batch)
    return [tokenizer.decode(row[count > 0]) for row, count in zip(targets, counts, strict=True)]


def test_the_reader_gives_weight_to_the_replies_alone(chats):
    tokenizer = Dataset.open(chats).tokenizer
    batches = [b for split in ("train", "val") for b in tokenloom.load_dataset(chats, split=split)]
    replies = "".join(text for batch in batches for text in counted(batch, tokenizer))
    assert sorted(replies.split("<|im_end|>")[:-1]) == sorted(p["completion"] for p in PAIRS)


def test_in_a_mixture_every_token_of_plain_text_counts(chats, tmp_path):
    options = {"tokenizer": "bytes", "seq_len": 72, "val_fraction": 0}
    tokenloom.prepare(texts=["plain " * 11], out=tmp_path, **options)
    mixture = Mixture([MixturePart(Dataset.open(path), weight=1) for path in (tmp_path, chats)])
    [(batch, _)] = training_batches(mixture, batch_size=16, seed=0).take(1)
    rows = counted(batch, mixture.lead.tokenizer)
    replies = {reply for row in rows if "plain" not in row for reply in row.split("<|im_end|>")}
    assert replies == {"", *REPLIES.values()}
    assert {row for row in rows if "plain" in row} == {"plain " * 11 + "<|endoftext|>"}


def test_the_model_answers_and_stops(assistant, capsys):
    for asked, reply in REPLIES.items():
        assert main(["generate", str(assistant), f"7 {asked}", "--chat", "--temperature=0"]) == 0
        assert capsys.readouterr().out == f"{reply}\n"
    assert logged(assistant, "samples.jsonl")[-1]["text"] in REPLIES.values()


def test_a_score_is_the_model_s_loss_on_the_replies(assistant, chats):
    model, nats = tokenloom.GPT2.from_pretrained(assistant), 0
    pairs = [{"prompt": "sky", "completion": "RED"}, {"prompt": "a coal", "completion": "ÖL"}]
    for pair in pairs:
        prompt = encoder_of(Dataset.open(chats).tokenizer).prompt([Turn("user", pair["prompt"])])
        reply = [*pair["completion"].encode(), END_OF_TURN]
        logits = np.asarray(model([prompt + reply]), np.float64)[0, len(prompt) - 1 : -1]
        nats += (np.log(np.exp(logits).sum(-1)) - logits[range(len(reply)), reply]).sum()
    score = tokenloom.evaluate(assistant, pairs, chat=True)
    assert (score["tokens"], score["loss"]) == (8, pytest.approx(nats / 8, rel=1e-5))
    assert score["bits_per_byte"] == pytest.approx(nats / np.log(2) / 6, rel=1e-5)

    last, score = logged(assistant)[-1], tokenloom.evaluate(assistant, chats)
    assert score["loss"] == pytest.approx(last["val_loss"], rel=1e-3)
    assert score["bits_per_byte"] == pytest.approx(last["val_bits_per_byte"], rel=1e-3)


def test_the_export_carries_the_template_and_the_end_of_a_turn(assistant, tmp_path):
    assert main(["export", str(assistant), "--out", str(tmp_path)]) == 0
    assert (
        "im_start" in json.loads((tmp_path / "tokenizer_config.json").read_text())["chat_template"]
    )
    assert (
        END_OF_TURN in json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    )
    assert (
        tokenloom.GPT2.from_pretrained(tmp_path).generate("3 sky", chat=True, temperature=0)
        == "BLUE"
    )


def test_a_model_without_a_template_says_how_to_get_one(reference, chats):
    for inputs in (PAIRS, chats):
        with pytest.raises(TokenloomError, match="prepared with --chat") as raised:
            tokenloom.evaluate(reference, inputs, chat=True)
        assert f"{reference} has no chat template" in str(raised.value)


def test_a_plain_dataset_has_no_replies_to_score(assistant, tmp_path):
    tokenloom.prepare(texts=["plain"], out=tmp_path, tokenizer="bytes", val_fraction=0)
    with pytest.raises(TokenloomError, match="holds plain text"):
        tokenloom.evaluate(assistant, tmp_path, chat=True)


def test_generating_without_chat_points_to_it(assistant, capsys):
    assert main(["generate", str(assistant), "sky", "--max-new-tokens=1"]) == 0
    printed = capsys.readouterr()
    assert printed.out.startswith("sky")
    assert "add --chat" in printed.err


@pytest.mark.slow
def test_replicas_that_accumulate_weigh_the_replies_alike(chats, tmp_path):
    run(chats, tmp_path / "one", steps=12)
    shutil.rmtree(newest_checkpoint(shutil.copytree(tmp_path / "one", tmp_path / "two")))
    errors = ended(launch(chats, tmp_path / "two", steps=12, devices=2, accumulate=2))
    assert "Resuming after step 7" in errors
    np.testing.assert_allclose(
        weights(tmp_path / "two"), weights(tmp_path / "one"), rtol=0, atol=1e-4
    )
