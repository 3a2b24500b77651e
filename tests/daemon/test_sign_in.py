"""Who gets into the daemon, and what a stranger at its address learns."""

import json
import os
import socket
import stat
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests
from fastapi.testclient import TestClient

from tests.cli.harness import queue_job
from tests.rig.processes import eventually, free_port
from tunefarm.boards.session.token import load_token
from tunefarm.core.config import DaemonConfig, FarmConfig
from tunefarm.daemon import handshake
from tunefarm.daemon.access import CODE_LIFE_S, Access
from tunefarm.daemon.api import application
from tunefarm.daemon.client import RemoteFarm
from tunefarm.daemon.guard import Guard
from tunefarm.daemon.service import serve

TOKEN = "a-token-for-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def client(database, access=None, max_upload_mb=1, **options):
    guard = Guard(application(database, DaemonConfig()), access or Access(TOKEN), max_upload_mb)
    return TestClient(guard, base_url="http://127.0.0.1:8190", **options)


@contextmanager
def daemon(results, **settings):
    """A daemon in a thread of this process. Gives its URL."""
    said = []
    stop = threading.Event()
    config = FarmConfig(daemon=DaemonConfig(**{"port": 0, **settings}))
    thread = threading.Thread(target=serve, args=(results, config, stop, said.append, True))
    thread.start()
    try:
        yield eventually(lambda: said, "the daemon to listen")[0].split()[2]
    finally:
        stop.set()
        thread.join()


def test_by_default_a_stranger_is_refused_and_the_user_is_not(run, here):
    with daemon(here / "results") as url:
        for path in ("/", "/api/v1/jobs", "/api/v1/health", "/openapi.json", "/dashboard/jobs/1/time.png"):
            assert requests.get(url + path, timeout=60).status_code == 401
        assert run("status", "--json", "--server", url).json == []
        name, value = run("sign-in", "--header", "--server", url).out.strip().split(": ")
        assert load_token() not in value
        for headers in ({name: value}, {"Authorization": f"Bearer {load_token()}"}):
            assert requests.get(f"{url}/api/v1/jobs", headers=headers, timeout=60).json() == []


def test_commands_find_the_configs_token_and_port_and_outlast_a_restart(run, here):
    port = free_port()
    Path("secret").write_text(TOKEN)
    Path("tunefarm.toml").write_text(f'[daemon]\nport = {port}\ntoken_file = "secret"\n')
    with RemoteFarm(f"localhost:{port}") as farm:
        with daemon(here / "results", port=port, token_file="secret") as url:
            assert "No jobs yet" in requests.get(run("sign-in").out.strip(), timeout=60).text
            old_key = farm.session_key()
        with daemon(here / "results", port=port, token_file="secret"):
            assert farm.statuses() == []
            for refused in (old_key, load_token()):
                assert requests.get(url, headers={"Authorization": f"Bearer {refused}"}, timeout=60).status_code == 401


class _Impostor(BaseHTTPRequestHandler):
    """Answers like a daemon, but for the token."""

    def do_GET(self):
        self.server.heard.append(f"{self.requestline} {self.headers}")
        body = json.dumps({"session": "0" * 32, "uid": 0, "proof": "0" * 64}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def test_what_cannot_prove_the_token_gets_neither_it_nor_a_model(run):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Impostor) as server:
        server.heard = []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        refusal = run("submit", "net.cfg", "--server", f"127.0.0.1:{server.server_port}", status=1).err
        server.shutdown()
    (heard,) = server.heard
    assert "not a tunefarm daemon" in refusal
    assert load_token() not in heard and "Authorization" not in heard and heard.startswith("GET /api/v1/handshake")


def test_a_port_that_another_user_listens_on_is_sent_nothing(run, here, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert handshake.port_owners(listener.getsockname()[1]) == {os.geteuid()}
    monkeypatch.setattr(handshake, "port_owners", lambda _: {os.geteuid() + 1})
    with daemon(here / "results") as url:
        assert "Another user of this machine" in run("submit", "net.cfg", "--server", url, status=1).err
    assert run("status", "--json").json == []


def test_a_log_file_is_closed_to_other_users_and_the_journal_gets_no_link(here):
    log = here / "daemon.log"
    log.touch(0o644)
    journal = {"JOURNAL_STREAM": f"{log.stat().st_dev}:{log.stat().st_ino}"}
    command = [sys.executable, "-m", "tunefarm", "daemon", "--port", "0"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, env=os.environ | journal) as process:
        try:
            eventually(lambda: "tunefarm sign-in" in log.read_text(), "the daemon to start")
        finally:
            process.kill()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600
    assert "code=" not in log.read_text()
    assert load_token() not in log.read_text()


def test_a_link_works_once_and_not_for_long():
    now = [0.0]
    access = Access(TOKEN, lambda: now[0])
    prompt, late = access.new_code(), access.new_code()
    assert [access.redeem(prompt), access.redeem(prompt), access.redeem("")] == [True, False, False]
    now[0] = CODE_LIFE_S + 1
    assert not access.redeem(late)


def test_the_cookie_shows_pages_and_opens_nothing_of_the_api(database):
    queue_job(database)
    access = Access(TOKEN)
    browser = client(database, access)
    link = f"/?code={access.new_code()}"
    assert browser.get(link, headers={"Sec-Purpose": "prefetch"}).status_code == 401
    first = browser.get(link)
    assert access.key in first.text and TOKEN not in first.text + str(first.headers)
    assert first.headers["Set-Cookie"].endswith("HttpOnly; SameSite=Lax")
    for page in ("/", link, "/dashboard/jobs/job"):
        again = browser.get(page)
        assert again.status_code == 200 and access.key not in again.text
    for method, path in (("GET", "jobs/job/bundle"), ("POST", "jobs/job/cancel"), ("POST", "sign-in-code")):
        for headers in ({}, {"Authorization": f"Bearer {access.cookie}"}):
            assert browser.request(method, f"/api/v1/{path}", headers=headers).status_code == 401


@pytest.mark.parametrize("path", ["/api/v1/jobs", "/", "/openapi.json"])
def test_the_token_guards_every_route(database, path):
    api = client(database)
    for offered in ("", "Bearer", "Bearer wrong", "Basic ?", f"Other {TOKEN}", b"Bearer \xff"):
        assert api.get(path, headers={"Authorization": offered}).status_code == 401
    assert api.get(path, headers=BEARER).status_code == 200
    assert api.get(path, auth=("anyone", TOKEN)).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.com"},
        {"Origin": "http://127.0.0.1:8888"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_origin_cannot_drive_or_read_it(database, headers):
    queue_job(database)
    api = client(database, headers=BEARER)
    assert api.post("/api/v1/jobs/job/cancel", headers=headers).status_code == 403
    assert api.get("/", headers=headers).status_code == 403
    own = {"Origin": "http://127.0.0.1:8190", "Sec-Fetch-Site": "same-origin"}
    assert api.post("/api/v1/jobs/job/pause", headers=own).json()["state"] == "paused"


def test_a_link_from_elsewhere_opens_the_dashboard_and_nothing_more(database):
    api = client(database, headers={**BEARER, "Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})
    page = api.get("/")
    assert (page.status_code, page.headers["X-Frame-Options"]) == (200, "DENY")
    assert api.get("/api/v1/jobs/job/bundle").status_code == 403


def test_an_upload_over_the_limit_is_refused_whether_or_not_it_states_its_length(database):
    api = client(database, headers=BEARER)
    stated = api.build_request("POST", "/api/v1/jobs", files={"model": ("net.cfg", bytes(2 << 20))})
    headers = {"Content-Type": stated.headers["Content-Type"]}
    for response in (api.send(stated), api.post("/api/v1/jobs", content=iter([stated.read()]), headers=headers)):
        assert response.status_code == 413
        assert "1 MB" in response.json()["detail"]
