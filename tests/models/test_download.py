import dataclasses
import hashlib
import os
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.models.networks import HEADER, load, write_cfg, write_weights
from tunefarm.cli.models import download_progress
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.model import ModelSpec
from tunefarm.models import keep_model, load_model
from tunefarm.models.darknet.catalog import BUILT_INS
from tunefarm.models.darknet.reader import build_network


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        etag, body = f'"{hashlib.sha256(site.body).hexdigest()}"', site.body
        status, start = site.status, 0
        if self.headers["If-None-Match"] == etag:
            status, body = 304, b""
        elif site.ranges and self.headers["If-Range"] == etag:
            status, start = 206, int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        sent = body[start:][: site.cut_after]
        site.replies.append((status, len(sent)))
        self.send_response(status)
        self.send_header("ETag", etag)
        if site.states_length:
            self.send_header("Content-Length", str(len(body) - start))
        if status == 206:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        self.wfile.write(sent)

    def log_message(self, *_):
        pass


class Site(HTTPServer):
    status, ranges, states_length, cut_after = 200, True, True, None

    def __init__(self, cfg):
        super().__init__(("127.0.0.1", 0), Handler)
        weights = write_weights(cfg)
        self.cfg, self.body, self.model, self.replies = cfg, weights.read_bytes(), load(cfg), []
        self.url = f"http://127.0.0.1:{self.server_port}/net.weights"
        weights.unlink()

    def handle_error(self, *_):
        """A client that refuses the file hangs up early."""

    def gives_the_model(self, suffix=""):
        return load(self.cfg, weights=self.url + suffix) == self.model

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = Site(write_cfg(tmp_path, "[connected] output=400"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop()


def test_download_reports_progress_and_is_cached(site, tmp_path):
    spec, seen, size = ModelSpec(str(site.cfg), site.url), [], len(site.body)
    assert load_model(spec, progress=lambda *counts: seen.append(counts)) == site.model
    assert len(seen) > 1
    assert seen[-1] == (size, size)
    kept = keep_model(spec, tmp_path / "job")
    assert site.replies == [(200, size), (304, 0)]
    site.stop()
    assert site.gives_the_model()
    assert load_model(kept, base=tmp_path / "job") == site.model


def test_a_cached_copy_whose_server_is_away_is_used_with_its_date(site, tmp_path, caplog):
    assert site.gives_the_model("?signature=secret") and site.gives_the_model("?signature=secret")
    assert not caplog.messages
    (cached,) = tmp_path.glob("cache/**/*.weights")
    assert cached.parent.stat().st_mode & 0o077 == 0
    os.utime(cached, (0, datetime(2024, 3, 9, 12, 30).timestamp()))
    site.stop()
    assert site.gives_the_model("?signature=secret")
    (warning,) = caplog.messages
    assert warning.startswith(f"warning: {site.url} cannot be reached") and "on 2024-03-09 at 12:30" in warning


def test_progress_bar_shows_only_for_a_download(site, capsys):
    for shown in (True, False):
        with download_progress() as progress:
            load_model(ModelSpec(str(site.cfg), site.url), progress=progress)
        printed = capsys.readouterr()
        assert (printed.out, "Downloading" in printed.err) == ("", shown)


def test_new_weights_at_the_same_url_are_noticed(site):
    assert site.gives_the_model()
    site.body = HEADER + bytes(len(site.body) - 20)
    assert not site.gives_the_model()


def test_broken_download_goes_on_where_it_stopped(site):
    site.cut_after = 2**17
    assert site.gives_the_model()
    assert [status for status, _ in site.replies] == [200, 206, 206, 206, 206]
    assert sum(size for _, size in site.replies) < len(site.body) + 10


@pytest.mark.parametrize("changes", [False, True])
def test_download_starts_over_if_the_server_cannot_resume_or_the_file_changed(site, changes):
    whole = site.body
    site.cut_after, site.ranges, site.body = 2**17, False, bytes(len(whole)) if changes else whole
    with pytest.raises(TunefarmError, match="Run the command again"):
        site.gives_the_model()
    site.cut_after, site.ranges, site.body = None, changes, whole
    assert site.gives_the_model()


def test_checksum(site):
    with pytest.raises(InputError, match="64 hexadecimal digits"):
        site.gives_the_model("#md5=12")
    digest = hashlib.sha256(site.body).hexdigest()
    with pytest.raises(InputError, match=f"SHA-256 {digest}, not 0000"):
        site.gives_the_model("#sha256=" + "0" * 64)
    assert site.gives_the_model(f"#sha256={digest.upper()}")
    assert site.gives_the_model(f"#sha256={digest}")
    assert len(site.replies) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"status": 404}, "answered 404"),
        ({"body": b"<html>Sign in</html>"}, "has 20 bytes, but .* needs 616,020. It is a web page"),
        ({"body": bytes(10**6)}, "has 1,000,000 bytes, but .* needs 616,020"),
        ({"body": bytes(10**6), "states_length": False}, "more than the 616,020 bytes"),
        ({"cut_after": 100, "states_length": False}, "has 100 bytes, .* cut short"),
    ],
)
def test_wrong_file_is_refused_and_not_cached(site, tmp_path, changes, message):
    vars(site).update(changes)
    with pytest.raises(InputError, match=rf"net\.weights .*{message}"):
        site.gives_the_model("?signature=secret")
    assert not [path for path in tmp_path.glob("cache/**/*") if path.suffix in (".weights", ".part")]


def test_built_in_downloads_only_when_asked(site, monkeypatch):
    built_in = dataclasses.replace(BUILT_INS["yolov4-tiny"], weights_url=site.url)
    monkeypatch.setitem(BUILT_INS, built_in.name, built_in)
    site.body = bytes(build_network("net", built_in.sections(), {}).layout.file_bytes)
    assert not load(built_in.name).has_weights
    assert not site.replies
    assert load(built_in.name, weights="published").has_weights
