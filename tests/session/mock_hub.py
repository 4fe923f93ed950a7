"""A mock of the Hugging Face Hub on the loopback address."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

MAIN = "2" * 40  # the commit of the main branch


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        repository, _, rest = self.path.partition("?")[0].partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = self.server.branches.get(revision, revision)
        self.server.asked.append(name)
        content = self.server.files.get((repository, commit, name))
        self.send_response(404 if content is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if content is None else {"ETag": hashlib.sha1(content).hexdigest()}
        for key, value in {**headers, "X-Repo-Commit": commit, "Content-Length": len(content or b"")}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.server.branches.update(self.server.pushes)
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(tmp_path, monkeypatch):
    """This process asks it in place of the Hub. Fill its `files`, by repository, commit and name."""
    constants = pytest.importorskip("huggingface_hub.constants")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.asked, server.pushes, server.branches, server.files = [], {}, {"main": MAIN}, {}
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
