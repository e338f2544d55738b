"""Every layout of a conversation gives the same turns, and a malformed one is a counted drop."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenloom import TokenloomError


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def rendered(*turns):
    return "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)


SYSTEM, ASKED, REPLY = ("system", "Be brief."), ("user", "Größe?\n\n12"), ("assistant", "Small.")
EARLIER = [("user", "Hi"), ("assistant", "Hello")]
LAYOUTS = {
    "messages": ({"messages": said(SYSTEM, ASKED, REPLY)}, [SYSTEM, ASKED, REPLY]),
    "a bare list": (said(ASKED, REPLY), [ASKED, REPLY]),
    "ShareGPT": (
        {
            "system": SYSTEM[1],
            "conversations": [
                {"from": "human", "value": ASKED[1]},
                {"from": "gpt", "value": "Small."},
            ],
        },
        [SYSTEM, ASKED, REPLY],
    ),
    "Alpaca": ({"instruction": "Größe?", "input": "12", "output": "Small."}, [ASKED, REPLY]),
    "Alpaca, no input": (
        {"instruction": ASKED[1], "input": "", "output": "Small."},
        [ASKED, REPLY],
    ),
    "Alpaca, history": (
        {"instruction": ASKED[1], "output": "Small.", "history": [["Hi", "Hello"]]},
        [*EARLIER, ASKED, REPLY],
    ),
    "completion": ({"Prompt": ASKED[1], "Completion": "Small."}, [ASKED, REPLY]),
    "completion as messages": (
        {"prompt": said(*EARLIER, ASKED), "completion": said(REPLY)},
        [*EARLIER, ASKED, REPLY],
    ),
    "parts": (
        {"messages": said(ASKED, ("Assistant", [{"type": "text", "text": "Small."}]))},
        [ASKED, REPLY],
    ),
    "an instruction and a question": (
        {"instruction": "Größe?", "question": "12", "answer": "Small."},
        [ASKED, REPLY],
    ),
    "a prompt made from the question": (
        {"prompt": ASKED[1], "question": "Größe?", "answer": "Small."},
        [ASKED, REPLY],
    ),
    "a reply that only looks like messages": (
        {"prompt": ASKED[1], "completion": '[{"from": "Oslo"}]'},
        [ASKED, ("assistant", '[{"from": "Oslo"}]')],
    ),
    "sender and text": (
        {
            "chat_messages": [
                {"sender": "human", "text": ASKED[1]},
                {"sender": "assistant", "text": "Small."},
            ]
        },
        [ASKED, REPLY],
    ),
    "user and assistant": (dict([SYSTEM, ASKED, REPLY]), [SYSTEM, ASKED, REPLY]),
    "a user's name beside a prompt": (
        {"user": "Ann", "assistant": "Bot", "prompt": ASKED[1], "response": "Small."},
        [ASKED, REPLY],
    ),
    "customer and agent": (
        {"messages": said(("Customer", ASKED[1]), ("Agent", "Small."))},
        [ASKED, REPLY],
    ),
    "a number": ({"question": ASKED[1], "answer": 12}, [ASKED, ("assistant", "12")]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_turns(layout, prepare, folder_of, texts_of):
    record, turns = LAYOUTS[layout]
    dataset = prepare(folder_of({"a.jsonl": lines(record)}), chat=True)
    assert texts_of(dataset) == [rendered(*turns)]


def table(rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def parquet(records):
    pq.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def test_every_format_with_fields_holds_conversations(prepare, folder_of, texts_of):
    def one(name):
        return said(("user", name), REPLY)

    files = {
        "array.json": json.dumps([{"messages": one("array")}], indent=2),
        "single.json": json.dumps({"messages": one("single")}, indent=2),
        "bare.json": json.dumps(one("bare"), indent=2),
        "wrapped.json": json.dumps({"data": [{"messages": one("wrapped")}]}, indent=2),
        "pairs.csv": table([["prompt", "completion"], ["pairs", "Small."]]),
        "json.csv": table([["id", "messages"], [1, json.dumps(one("json"))]]),
        "pandas.csv": table([["id", "messages"], [1, repr(one("pandas"))]]),
        "cells.csv": table(
            [["prompt", "completion"], [json.dumps(one("cells")[:1]), repr(said(REPLY))]]
        ),
        "nested.parquet": parquet([{"id": 1, "messages": one("nested")}]),
    }
    expected = sorted(rendered(("user", name.partition(".")[0]), REPLY) for name in files)
    assert texts_of(prepare(folder_of(files), chat=True)) == expected


def test_another_field_can_be_named(prepare, folder_of):
    path = folder_of({"a.jsonl": lines({"n": 7, "log": {"turns": said(ASKED, REPLY)}})})
    with pytest.raises(TokenloomError, match="Name another list of messages with --text-field"):
        prepare(path, chat=True)
    [one] = prepare(path, chat=True, text_field="log.turns", id_field="n").documents()
    assert (one["id"], one["text"]) == ("7", rendered(ASKED, REPLY))


def test_a_malformed_conversation_is_dropped_with_its_line(prepare, folder_of, rejects_of):
    faults = {
        "has no reply": said(ASKED),
        "message 2 is empty": said(ASKED, ("assistant", " ")),
        'message 1 has the role "tool"': said(("tool", "12"), REPLY),
        'message 1 has no "role"': [{"content": "12"}],
        "message 2 is not an object": [*said(ASKED), "Small."],
        "calls a tool": [*said(ASKED), {"role": "assistant", "tool_calls": [{"id": "1"}]}],
        "has the weight 0": [*said(ASKED), {"role": "assistant", "content": "No", "weight": 0}],
        "a part that is not text": said(("user", [{"type": "image_url"}]), REPLY),
        "is not a list": "Hello",
    }
    records = [{"messages": value} for value in (said(ASKED, REPLY), *faults.values())]
    dataset = prepare(folder_of({"a.jsonl": lines(*records)}), chat=True, max_reject_fraction=1)
    for line, (cause, reject) in enumerate(zip(faults, rejects_of(dataset), strict=True), 2):
        assert (reject["line"], reject["reason"]) == (line, "malformed")
        assert cause in reject["detail"]
    assert dataset.summary()["documents_kept"] == 1


@pytest.mark.parametrize("layout", ["messages", "ShareGPT", "Alpaca", "completion"])
def test_without_chat_the_error_points_to_it(layout, prepare, folder_of):
    with pytest.raises(TokenloomError, match="use --chat"):
        prepare(folder_of({"a.jsonl": lines(LAYOUTS[layout][0])}))


def test_a_text_file_holds_no_conversation(prepare, folder_of):
    with pytest.raises(TokenloomError, match="--chat"):
        prepare(folder_of({"a.txt": "User: hi\nAssistant: hello"}) / "a.txt", chat=True)
