import json

import pytest

from tokenloom.pipeline.streaming.settings import StreamSettings
from tokenloom.pipeline.streaming.sources.bodies import MOST_RECORDS, Refusal, parse

JSON, LINES, TEXT = "application/json", "application/x-ndjson", "text/plain"
CURL = "application/x-www-form-urlencoded"
TWO = '{"text": "café"}\n{"text": "b"}\n'
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def parsed(body, kind=JSON, charset=None, **options):
    data = body if isinstance(body, bytes) else body.encode()
    records, malformed = parse(data, kind, charset, StreamSettings(**options))
    return {number: json.loads(record) for number, record in records.items()}, malformed


@pytest.mark.parametrize("kind", [JSON, LINES, TEXT, CURL])
@pytest.mark.parametrize(
    ("body", "charset"),
    [
        (TWO, None),
        (TWO.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        (TWO.replace("\n", "\n\ufeff"), None),
        (TWO.encode("utf-16"), None),
        (TWO.encode("cp1252"), "windows-1252"),
        ('[\n  {"text": "café"},\n  {"text": "b"}\n]', None),
        ('["café", "b"]', None),
    ],
)
def test_json_is_read_however_it_is_sent(body, charset, kind):
    assert parsed(body, kind, charset) == ({1: {"text": "café"}, 2: {"text": "b"}}, {})


@pytest.mark.parametrize("kind", [TEXT, CURL])
@pytest.mark.parametrize("text", ["two\n\nparagraphs\n", "[1] A note", '"Quoted"', "{braces}", "7"])
def test_plain_text_is_one_document(text, kind):
    sent = text.replace("\n", "\r\n").encode("utf-8-sig")
    assert parsed(sent, kind) == ({1: {"text": text}}, {})
    assert parsed(sent, kind, text_field="body") == ({1: {"body": text}}, {})


@pytest.mark.parametrize("kind", [LINES, CURL])
def test_each_malformed_line_is_named(kind):
    lines = [b"oops", b'{"text": "a"}', b"", b'{"text": "cut', b'{"body": 1}', b'{"text": "\xff"}']
    records, malformed = parsed(b"\n".join([*lines, b"7", b"[" * 5000, b'{"text": "b"}']), kind)
    assert records == {2: {"text": "a"}, 9: {"text": "b"}}
    causes = {1: "JSON", 4: "Unterminated", 5: "no field", 6: "charset", 7: "number", 8: "nested"}
    assert malformed.keys() == causes.keys()
    assert [line for line, cause in causes.items() if cause not in malformed[line]] == []


def test_json_after_a_stray_line_passes_for_text_only_if_it_is_called_text():
    fenced = '```json\n{\n  "text": "a"\n}\n```'
    assert parsed(fenced, CURL)[0] == {}
    assert parsed(fenced, TEXT) == ({1: {"text": fenced}}, {})


def test_a_conversation_is_a_record_or_a_bare_list():
    one = {"messages": TURNS}
    assert parsed(json.dumps(TURNS), chat=True) == ({1: one}, {})
    assert parsed(json.dumps([one, TURNS, "Hi"]), chat=True) == (
        {1: one, 2: one},
        {3: "--chat needs a JSON object"},
    )
    assert "use --chat" in parsed(json.dumps(one))[1][1]


@pytest.mark.parametrize(
    ("body", "kind", "charset", "status", "message"),
    [
        (" \n", JSON, None, 400, "empty"),
        ('[\n{"text": "a"}\n{"text": "b"}\n]', JSON, None, 400, "line 3: not valid JSON"),
        (b"fine\ncaf\xe9", TEXT, None, 400, "line 2: a byte is not valid"),
        ("a", TEXT, "klingon", 415, "no charset klingon"),
        ("text=two+words", CURL, None, 415, "a form"),
        (b"\x1f\x8b\x08\x00\x00", CURL, None, 415, "not text"),
        ("<p>a</p>", "text/html", None, 415, "text/html cannot"),
        pytest.param("{}\n" * (MOST_RECORDS + 1), LINES, None, 413, "100,000 lines", id="many"),
    ],
)
def test_a_body_that_cannot_be_read_is_refused_whole(body, kind, charset, status, message):
    with pytest.raises(Refusal, match=message) as refusal:
        parsed(body, kind, charset)
    assert refusal.value.status == status
