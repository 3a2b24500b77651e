import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cli.harness import here, run
from tunefarm.store.database import Database

__all__ = ["here", "run"]


@pytest.fixture
def database(here):
    with Database(here / "results", "create") as database:
        yield database


class _Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    """A webhook's receiver: it keeps the `bodies`, and answers with its `status`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hook) as server:
        server.bodies, server.status, server.url = [], 200, f"http://127.0.0.1:{server.server_port}/secret"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
