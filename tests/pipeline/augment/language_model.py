"""A mock of an OpenAI-compatible server, on loopback."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(text, finish_reason="stop"):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


class Model:
    """Answers with the text in capitals and the request's number, so that no answer comes twice.

    `reply(text, number)` may return a status, a body and perhaps headers instead. `texts` has what
    followed the prompt's first paragraph in each request.
    """

    def __init__(self, url):
        self.url, self.spec = url, f"rewrite:url={url},model=tiny:1b"
        self.texts, self.bodies, self.keys, self.paths = [], [], [], []
        self.reply = lambda text, number: None
        self.at_once = self.most_at_once = 0
        self.lock = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server.model
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][0]["content"].partition("\n\n")[2]
        with model.lock:
            model.texts.append(text)
            model.bodies.append(body)
            model.keys.append(self.headers["Authorization"])
            model.paths.append(self.path)
            number = len(model.texts)
            model.at_once += 1
            model.most_at_once = max(model.most_at_once, model.at_once)
        status, said, *headers = model.reply(text, number) or completion(
            f"{text.upper()} #{number}"
        )
        with model.lock:
            model.at_once -= 1
        with contextlib.suppress(OSError):  # the client may have given up
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(said).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(64)
        server.model = Model(f"http://127.0.0.1:{server.server_port}/v1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.model
        finally:
            server.shutdown()
