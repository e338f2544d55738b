import contextlib
import http.client

import pytest

from tokenloom.pipeline.streaming.monitor import Monitor, Status


@pytest.mark.parametrize(
    ("route", "code", "text"),
    [
        ("/healthz?probe=1", 200, "ok, waiting: for text\n"),
        ("/metrics", 200, "tokenloom_backlog_bytes 14.0\n"),
        ("/", 404, "There are /healthz and /metrics"),
    ],
)
def test_a_route_answers_get_and_head_without_logging(route, code, text, capfd):
    status = Status(backlog=14, trouble="", waiting="for text")
    with Monitor("127.0.0.1", 0, status) as monitor, monitor.start():
        for method in ("GET", "HEAD"):
            with contextlib.closing(http.client.HTTPConnection(*monitor.server_address)) as client:
                client.request(method, route)
                response = client.getresponse()
                assert response.status == code
                assert response.getheader("Content-Type").startswith("text/plain")
                assert method == "HEAD" or text in response.read().decode()
    assert capfd.readouterr().err == ""
