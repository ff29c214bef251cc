import email
import json
import socket
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from leaderboard.remote import client
from leaderboard.row import Case, Row


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """A home of its own, and no address but a loopback port that this fixture holds and never answers."""
    home = tmp_path / "home"
    home.mkdir()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setattr(client, "DEFAULT_URL", url)
        for name, value in {"POPCORN_API_URL": url, "no_proxy": "*", "HOME": home, "XDG_CONFIG_HOME": home}.items():
            monkeypatch.setenv(name, str(value))
        yield home


@pytest.fixture
def make_row():
    def make_row(*times_us, **fields):
        cases = [
            Case(name=f"B{n}", spec={"bs": n}, mean_us=time, roofline_us=10.0) for n, time in enumerate(times_us, 1)
        ]
        usual = dict(name="kernel.py", problem="moe", suite="contest", mode="leaderboard", device="H100")
        return Row(**usual | {"benchmarks": cases} | fields)

    return make_row


@pytest.fixture
def project(tmp_path):
    """Writes files, given as name: text, and returns the path of their submission.py."""

    def project(files):
        for name, text in files.items():
            path = tmp_path / "project" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text), encoding="utf-8")
        return tmp_path / "project" / "submission.py"

    return project


class Handler(BaseHTTPRequestHandler):
    """Answers each route from its list of replies in `server.replies`, and repeats the last one.

    A reply is (status, JSON or bytes), a function of the requests so far that gives one, or None to hang up.
    """

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = SimpleNamespace(method=self.command, path=self.path, login=self.headers.get("X-Popcorn-Cli-Id"))
        if body:
            form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
            (part,) = form.get_payload()
            assert part.get_param("name", header="content-disposition") == "file"
            request.name, request.file = part.get_filename(), part.get_payload(decode=True)
            self.server.uploads.append(request)
        self.server.requests.append(request)
        replies = self.server.replies.get(self.path.partition("?")[0], [(404, {"detail": "Not Found"})])
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        if reply is not None:
            status, content = reply(self.server.uploads) if callable(reply) else reply
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_GET = do_POST = answer

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.requests, server.uploads = {}, [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("POPCORN_API_URL", f"http://127.0.0.1:{server.server_port}/")
        yield server
        server.shutdown()
