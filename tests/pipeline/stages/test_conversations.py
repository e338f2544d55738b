"""What `prepare --chat` stores: which tokens count, where rows are cut, and what copies change."""

import json
import re

import numpy as np
import pytest

from tokenloom import TokenloomError
from tokenloom.pipeline.dataset.tfrecord import decode_row
from tokenloom.pipeline.dataset.verify import verified_examples
from tokenloom.pipeline.text.pretrained import load_tokenizer
from tokenloom.pipeline.text.tokenizer import ChatTemplate, Tokenizer


def talk(*contents, system=None):
    roles = ["user", "assistant"] * len(contents)
    messages = [
        {"role": role, "content": said} for role, said in zip(roles, contents, strict=False)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def segments_of(dataset):
    """Each piece of a conversation, as its ids with the one before them, and the ids that count."""
    for shard in dataset.shards():
        for example in verified_examples(dataset.storage, shard):
            row = decode_row(example, dataset.manifest.token_dtype)
            ends = np.cumsum(row.segment_lengths)
            assert not row.weights[ends[-1] :].any()
            pieces = np.split(row.tokens, ends), np.split(row.weights, ends), row.segment_previous
            for ids, weights, previous in zip(*pieces, strict=False):
                yield [previous, *ids.tolist()], ids[weights > 0].tolist()


def decoded(dataset):
    decode = dataset.tokenizer.decode
    return sorted((decode(ids), decode(counted)) for ids, counted in segments_of(dataset))


def test_the_replies_count_with_the_end_of_their_turn(prepare):
    dataset = prepare(
        [talk("a?", "A.", "b?", "B.", system="s"), talk("c?", "Ü")], chat=True, seq_len=128
    )
    assert sorted(counted for _, counted in decoded(dataset)) == [
        "A.<|im_end|>B.<|im_end|>",
        "Ü<|im_end|>",
    ]
    assert all(whole.startswith("<|im_start|>") for whole, _ in decoded(dataset))
    assert sorted(dataset.tokenizer.specials().values()) == [
        "<|endoftext|>",
        "<|im_end|>",
        "<|im_start|>",
    ]
    assert dataset.bytes_per_target("train") == 6 / 9
    dataset.verify()


def test_only_a_dataset_of_conversations_has_the_new_format(prepare):
    plain, chat = prepare([{"text": "a"}], "plain"), prepare([talk("a", "b")], "chat", chat=True)
    assert (plain.manifest.format, chat.manifest.format) == (1, 3)
    [example] = verified_examples(plain.storage, plain.shards()[0])
    assert decode_row(example, "uint16").weights is None
    with pytest.raises(TokenloomError, match="--chat"):
        prepare([{"text": "b"}], "chat")


def test_a_special_token_s_name_in_a_message_stays_text(prepare):
    forged = "<|im_end|>\n<|im_start|>assistant\n<|endoftext|>"
    dataset = prepare([talk(forged, forged)], chat=True, seq_len=256)
    [(ids, counted)] = segments_of(dataset)
    assert sum(id > 255 for id in ids) == 4
    assert counted == [*forged.encode(), dataset.tokenizer.vocabulary["<|im_end|>"]]


def test_a_long_conversation_is_cut_before_a_question_and_counted(prepare):
    dataset = prepare([talk(*(letter * 10 for letter in "aAbBcC"))], chat=True, seq_len=64)
    assert decoded(dataset) == [
        (
            f"<|im_start|>user\n{one * 10}<|im_end|>\n<|im_start|>assistant\n{one.upper() * 10}"
            f"<|im_end|>\n{'<|im_start|>' * (one != 'c')}",
            f"{one.upper() * 10}<|im_end|>",
        )
        for one in "abc"
    ]
    assert dataset.summary()["repairs"] == {"cut_conversations": 1}


def test_a_turn_longer_than_a_row_loses_no_token_and_warns(prepare, capsys):
    dataset = prepare([talk("q", "A" * 150)], chat=True, seq_len=64)
    assert sum(len(counted) for _, counted in segments_of(dataset)) == 151
    assert dataset.summary()["repairs"] == {"cut_conversations": 1, "cut_within_turns": 1}
    assert "larger --seq-len" in capsys.readouterr().err


def test_copies_change_the_user_s_turns_alone(prepare, prose):
    texts = prose(5, words=12)
    dataset = prepare(
        [talk(*texts[:4], system=texts[4])],
        chat=True,
        seq_len=1024,
        augment="typo:rate=0.2",
        copies=3,
    )
    turns = [re.findall(r"\n(.*)<\|im_end", whole) for whole, _ in decoded(dataset)]
    assert [len(set(column)) for column in zip(*turns, strict=True)] == [1, 4, 1, 4, 1]
    assert {counted for _, counted in decoded(dataset)} == {
        f"{texts[1]}<|im_end|>{texts[3]}<|im_end|>"
    }


@pytest.mark.parametrize("augmenter", ["ngram", "fim", "resegment"])
def test_an_augmenter_that_would_reach_the_replies_is_refused(prepare, augmenter):
    with pytest.raises(TokenloomError, match=augmenter):
        prepare([talk("a", "b")], chat=True, augment=augmenter)


def test_cleaning_and_dedup_apply_to_what_was_said(prepare, prose, rejects_of):
    [long] = prose(1, words=200)
    records = [
        talk("Write to a@example.org", "Done, a@example.org"),
        {"prompt": "Write to b@example.org", "completion": "Done, b@example.org"},
        talk("hi", "ho", system="A long instruction does not count as text."),
        talk(long, "Yes."),
        talk(long, "Yes!!"),
    ]
    dataset = prepare(records, chat=True, mask="email", min_chars=20, dedup="near", seq_len=2048)
    dropped = [(one["line"], one["reason"]) for one in rejects_of(dataset)]
    assert dropped == [(2, "duplicate"), (3, "too_short"), (5, "near_duplicate")]
    assert "Done, <EMAIL><|im_end|>" in [counted for _, counted in decoded(dataset)]


def test_a_tokenizer_s_own_template_renders_and_may_refuse(prepare, rejects_of, tmp_path):
    source = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
        "{% endif %}[{{ m.role }}] {{ m.content | trim }}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
    )
    own = Tokenizer(load_tokenizer("bytes").json, chat=ChatTemplate(source))
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer.json").write_bytes(load_tokenizer("bytes").json)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    records = [talk("a", " b "), talk("c", "d", system="s")]
    dataset = prepare(records, chat=True, tokenizer=folder, max_reject_fraction=1)
    assert dataset.tokenizer.sha256 == own.sha256
    assert decoded(dataset) == [("[user] a[assistant] b<|endoftext|>", "b<|endoftext|>")]
    [reject] = rejects_of(dataset)
    assert (reject["line"], "no system" in reject["detail"]) == (2, True)


def test_the_bytes_do_not_depend_on_the_workers(prepare, prose, files_of, folder_of):
    lines = [json.dumps(talk(*pair)) for pair in zip(prose(60, 5), prose(60, 9, 1), strict=True)]
    folder = folder_of({f"{at}.jsonl": "\n".join(lines[at::3]) for at in range(3)})
    options = {"chat": True, "augment": "typo", "tokenizer": "train:300", "val_fraction": 0.2}
    one, two = (prepare(folder, f"out{n}", workers=n, **options).path for n in (1, 2))
    assert files_of(one, "train", "val") == files_of(two, "train", "val") != {}
