"""Conversations get transformers' ids, and an export answers and stops in its `pipeline`."""

import pytest

import tokenloom
from tokenloom.cli.main import main
from tokenloom.pipeline.text.chat import Turn, encoder_of
from tokenloom.pipeline.text.pretrained import load_tokenizer

REASON = "compares with PyTorch and transformers, which the `parity` extra installs"
pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = [
    Turn("system", "Be brief."),
    Turn("user", "  हिन्दी, 12?\n"),
    Turn("assistant", "Größe:\n\n  12."),
    Turn("user", "And 日本?"),
    Turn("assistant", "It's <b>far</b>."),
]


@pytest.mark.parametrize("turns", [TURNS, TURNS[1:]], ids=["own system", "the template's"])
def test_smollm_s_ids_are_those_of_apply_chat_template(turns):
    # AutoTokenizer would leave out the step of SmolLM2's tokenizer.json that splits digits off.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    ours = encoder_of(load_tokenizer(SMOLLM))
    messages = [turn._asdict() for turn in turns]
    ids, is_reply, _ = ours.encode(turns)
    assert ids.tolist() == theirs.apply_chat_template(messages)["input_ids"]
    assert theirs.decode(ids[is_reply]) == "Größe:\n\n  12.<|im_end|>It's <b>far</b>.<|im_end|>"
    asked = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True)
    assert ours.prompt(turns[:-1]) == asked["input_ids"]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_an_export_answers_and_stops_in_the_pipeline(architecture, tmp_path):
    replies = {"sky": "Blue.", "grass": "Green."}
    pairs = [
        {"prompt": f"{n} {key}", "completion": replies[key]} for n in range(30) for key in replies
    ]
    dataset, run, model = (str(tmp_path / name) for name in ("dataset", "run", "model"))
    tokenloom.prepare(pairs, dataset, chat=True, tokenizer="train:280", seq_len=48, val_fraction=0)
    sizes = {"layers": 1, "heads": 2, "width": 32, "batch_size": 8, "sample_tokens": 0}
    tokenloom.train(dataset, run, architecture=architecture, steps=150, learning_rate=0.01, **sizes)
    assert main(["export", run, "--out", model]) == 0

    pipeline = transformers.pipeline("text-generation", model)
    messages = [turn._asdict() for turn in TURNS]
    ours = encoder_of(load_tokenizer(model)).encode(TURNS).ids.tolist()
    assert ours == pipeline.tokenizer.apply_chat_template(messages)["input_ids"]
    for asked, reply in replies.items():
        question = [{"role": "user", "content": f"7 {asked}"}]
        [answer] = pipeline(question, max_new_tokens=20, do_sample=False)
        assert answer["generated_text"][-1] == {"role": "assistant", "content": reply}
