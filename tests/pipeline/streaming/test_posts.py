"""POST /documents, to a server in this process and to the command."""

import contextlib
import errno
import gzip
import http.client
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenloom.cli.main import main
from tokenloom.pipeline.dataset import Dataset
from tokenloom.pipeline.streaming.flush import NotYet
from tokenloom.pipeline.streaming.monitor import Monitor, Status
from tokenloom.pipeline.streaming.sources import incoming, messages, posts
from tokenloom.pipeline.streaming.sources.incoming import ReceivedMessages
from tokenloom.pipeline.streaming.sources.messages import Message

SECRET = "s3cret-of-the-test"


def post(address, body, **headers):
    """The status, the JSON and the headers of the reply."""
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=30)) as client:
        client.request("POST", "/documents", body, named)
        reply = client.getresponse()
        return reply.status, json.loads(reply.read()), reply.headers


@pytest.fixture
def listen(writer):
    class Listening:
        def __init__(self, token="", **options):
            self.writer, self.status = writer(**options), Status(trouble="")
            self.source = ReceivedMessages(None, self.writer, self.writer.settings)
            self.posts = posts.Posts(self.source.incoming, self.writer.settings, self.status, token)
            monitor = stack.enter_context(Monitor("127.0.0.1", 0, self.status))
            stack.enter_context(monitor.start(*self.posts.routes))
            self.address = monitor.server_address

        def post(self, body, **headers):
            return post(self.address, body, **headers)

        def begin(self, rest):
            """Send the start of a request, and return a file of the reply."""
            client = stack.enter_context(socket.create_connection(self.address, timeout=30))
            client.sendall(f"POST /documents HTTP/1.1\r\nHost: here\r\n{rest}".encode())
            return stack.enter_context(client.makefile("rb"))

        def flush(self):
            self.source.flush(self.writer, self.source.due())
            return {one["id"]: one["text"] for one in self.writer.head.documents()}

    with contextlib.ExitStack() as stack:
        yield Listening


@pytest.mark.slow
def test_a_request_that_is_sent_again_adds_only_what_was_corrected(listen):
    server, broken = listen(), '{"text": "a"}\n{"text": "b\n"a"'
    status, reply, _ = server.post(broken, Idempotency_Key="k")
    assert (status, reply["accepted"], [m["line"] for m in reply["malformed"]]) == (200, 2, [2])
    assert server.post(broken, Idempotency_Key="k")[1] == reply
    assert server.flush() == {"post:k:1": "a", "post:k:3": "a"}
    restarted = listen()
    mended = gzip.compress(broken.replace('"b', '"b"}').encode())
    restarted.post(mended, Idempotency_Key="k", Content_Encoding="gzip")
    restarted.post("plain")
    restarted.post("plain")
    assert sorted(restarted.flush().values()) == ["a", "a", "b", "plain", "plain"]


@pytest.mark.slow
def test_conversations_are_posted_with_their_ids(listen):
    server = listen(chat=True, id_field="n")
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert server.post(json.dumps({"n": 7, "messages": turns}))[0] == 200
    status, reply, _ = server.post("Hi")
    assert (status, reply["malformed"][0]["error"]) == (400, "--chat needs a JSON object")
    assert "Hello" in server.flush()["7"]


@pytest.mark.slow
def test_a_large_body_is_refused_before_it_is_sent_or_unpacked(listen):
    server, length = listen(), f"Content-Length: {posts.MOST_BYTES + 1}\r\n"
    for asks_first in ("", "Expect: 100-continue\r\n"):
        assert b" 413 " in server.begin(f"{length}{asks_first}\r\n").readline()
    assert b" 100 " in server.begin("Content-Length: 1\r\nExpect: 100-continue\r\n\r\n").readline()
    large = b"a" * (posts.MOST_BYTES + 1)
    assert "limit of 10" in server.post(iter([large]))[1]["error"]
    assert server.post(gzip.compress(large), Content_Encoding="gzip")[0] == 413
    assert server.source.backlog == 0
    assert server.post(large[1:])[0] == 200


@pytest.mark.slow
def test_stalled_clients_hold_up_no_one_and_are_dropped(listen, monkeypatch):
    server = listen()
    for stalled in ("Content-Le", "Content-Length: 9\r\n\r\nhalf") * 50:
        server.begin(stalled)
    assert server.post("a")[0] == 200
    monkeypatch.setattr(posts, "_STALL_SECONDS", 0.05)
    assert b" 408 " in server.begin("Content-Length: 9\r\n\r\nhalf").readline()
    assert list(server.flush().values()) == ["a"]


@pytest.mark.slow
def test_nothing_is_acknowledged_while_intake_is_paused(listen, monkeypatch):
    def refusal():
        status, reply, headers = server.post("refused")
        assert (status, headers["Retry-After"]) == (503, "2")
        return reply["error"]

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    server = listen()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert "No space left" in refusal() and "No space left" in server.posts.trouble
    server.status.paused = "the flush failed."
    assert "the flush failed" in refusal()
    server.status.paused = ""
    monkeypatch.setattr(incoming, "LARGEST_FLUSH", 1)
    assert server.post("a")[0] == 200 and not server.posts.trouble
    assert "faster than it is committed" in refusal()
    server.flush()
    assert server.post("b")[0] == 200
    server.posts.close()
    assert "stopping" in refusal()
    assert sorted(server.flush().values()) == ["a", "b"]


@pytest.mark.slow
def test_a_token_is_required_if_there_is_one_and_of_any_web_page(listen):
    server = listen(token=SECRET)
    wrong = "", SECRET, f"Basic {SECRET}", "Bearer", "Bearer é", f"Bearer {SECRET}x"
    assert {server.post("a", Authorization=given)[0] for given in wrong} == {401}
    assert listen().post("a", Origin="http://localhost")[0] == 403
    assert server.post("b", Authorization=f"bearer {SECRET}")[0] == 200
    assert list(server.flush().values()) == ["b"]


def test_only_loopback_does_without_a_token(monkeypatch):
    monkeypatch.delenv(posts.TOKEN, raising=False)
    assert [posts.token_for(host) for host in ("127.0.0.1", "::1", "localhost")] == [""] * 3
    for host in ("0.0.0.0", "::", "", "name.invalid"):
        with pytest.raises(posts.TokenloomError, match=posts.TOKEN):
            posts.token_for(host)


@pytest.mark.parametrize(
    ("words", "message"), [([], "there is no SOURCE"), (["--listen"], "--listen needs a --port")]
)
def test_a_command_without_a_way_in_is_refused(tmp_path, capsys, words, message):
    assert main(["stream", f"--out={tmp_path}/out", *words]) == 2
    assert message in capsys.readouterr().err


def test_files_and_messages_count_together_towards_the_first_commit(watched, inbox, write_jsonl):
    stream = watched(augment=["ngram"], copies=1)
    write_jsonl(inbox / "a.jsonl", ["file " * 1200])
    with pytest.raises(NotYet):
        stream.flush()
    stream.watch.incoming.keep([Message("1", b"post " * 1200)])
    stream.flush()
    assert stream.writer.head.summary()["documents_kept"] == 2
    assert (stream.watch.backlog, stream.watch.due(at_once=True)) == (0, [])


def test_a_batch_may_shrink_or_go_while_it_waits_or_arrive_during_a_flush(writer, texts_of):
    one = writer()
    source = ReceivedMessages(None, one, one.settings)
    for name in "abc":
        source.incoming.keep([Message(name + end, (name + end).encode()) for end in "12"])
    shrunk, emptied, gone = due = source.due()
    one.storage.write(shrunk.name, messages._encode(messages.messages_of(shrunk)[:1]))
    one.storage.write(emptied.name, messages._encode([]))
    one.storage.delete(gone.name)
    source.incoming.keep([Message("d", b"late")])
    source.flush(one, due)
    assert texts_of(one.head) == ["a1"]
    source.flush(one, source.due())
    assert (texts_of(one.head), one.storage.names("incoming")) == (["a1", "late"], [])


@pytest.mark.slow
def test_each_posted_document_lands_once_across_a_kill(
    serve, inbox, until, texts_of, write_jsonl, monkeypatch
):
    def send(client):
        sent = []
        while not done.is_set():
            texts = [f"{client} {len(sent)} {n}" for n in range(3)]
            headers = {"Idempotency_Key": texts[0], "Authorization": f"Bearer {SECRET}"}
            while not acknowledged(json.dumps(texts), headers):
                assert not failed.wait(0.05)
            sent += texts
        return sent

    def acknowledged(body, headers):
        with contextlib.suppress(OSError, http.client.HTTPException):
            return post(address, body, **headers)[0] == 200

    monkeypatch.setenv(posts.TOKEN, SECRET)
    done, failed = threading.Event(), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    first = serve("--listen", f"--port={address[1]}")
    until(first.healthy)
    with ThreadPoolExecutor() as pool:
        try:
            clients = [pool.submit(send, client) for client in range(3)]
            until(lambda: first.log.count(" kept") >= 2)
            first.stop(signal.SIGKILL)
            write_jsonl(inbox / "a.jsonl", ["from a file"])
            second = serve(inbox, "--listen", f"--port={address[1]}", "--flush-every=3600")
            until(lambda: " kept" in second.log)
            done.set()
            sent = [text for client in clients for text in client.result()]
        finally:
            failed.set()
            done.set()
    assert post(address, "no token")[0] == 401
    second.stop()  # which commits what waits

    dataset = Dataset.open(second.out)
    assert texts_of(dataset) == sorted([*sent, "from a file"])
    dataset.verify()
    stored = b"".join(path.read_bytes() for path in second.out.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and SECRET not in first.log + second.log
