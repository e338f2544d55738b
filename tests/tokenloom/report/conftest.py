import html
import os
import re
import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def text_of():
    """What a page says, without its tags and with single spaces."""

    def text(page):
        body = re.sub("</?(bdi|mark)[^>]*>", "", page.partition("<body>")[2])
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())

    return text


@pytest.fixture
def browse(tmp_path):
    """Load a page in a real browser. Its DOM comes as stdout, and its console as stderr."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    flags = [
        "--headless",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-gpu",
        "--disable-quic",
        "--disable-sync",
        "--enable-logging=stderr",
        "--no-first-run",
        f"--user-data-dir={tmp_path / 'profile'}",
        # Its sandbox starts neither as root nor on GitHub's runners, which deny user namespaces.
        *(["--no-sandbox"] if os.geteuid() == 0 or "GITHUB_ACTIONS" in os.environ else []),
    ]

    def load(path):
        words = ["chromium", *flags, "--dump-dom", path.as_uri()]
        return subprocess.run(words, capture_output=True, encoding="utf-8", check=True, timeout=120)

    return load
