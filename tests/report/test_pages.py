"""The report and the dashboard, in a real browser."""

import re
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager

import pytest
import requests
from playwright.sync_api import expect

from tests.farm.conftest import network
from tests.report.histories import START, TRICKY, History, tricky
from tunefarm import Results
from tunefarm.boards.session.token import load_token
from tunefarm.core.model_timing import ModelTiming
from tunefarm.report.plots.figures import FIGURES

PATIENCE = {"timeout": 120_000}


@contextmanager
def daemon(results, page=None):
    """Gives its URL. The page follows the link that it prints."""
    command = [sys.executable, "-m", "tunefarm", "daemon", "--port", "0", "--results", results]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[2]
            if page:
                page.goto(re.search(r"http\S+", process.stdout.readline())[0])
            yield url
        finally:
            process.terminate()


def ask(url, method="GET", headers=None, **options):
    headers = {"Authorization": f"Bearer {load_token()}", **(headers or {})}
    return requests.request(method, url, headers=headers, timeout=60, **options)


def whole_figures(page):
    return page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length")


def places(page):
    """Where on the page the jobs' cards and buttons are."""
    place = "node => [node.offsetLeft, node.offsetTop, node.offsetWidth, node.offsetHeight]"
    return page.locator(".job, .controls button").evaluate_all(f"nodes => nodes.map({place})")


def test_the_report_opens_offline_and_keeps_names_as_text(cli, database, page, tmp_path):
    tricky(database)
    cli("report", TRICKY, "-o", tmp_path / "report.html", "--results", database.folder)
    page.context.set_offline(True)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator("h1").inner_text().split() == [*TRICKY.split(), "failed", "simulated"]
    assert f"has failed, so this page shows what there is so far. {TRICKY}" in page.locator(".notice").inner_text()
    assert page.locator("td").get_by_text(TRICKY, exact=True).count() == 7
    assert page.locator("img").count() == whole_figures(page) == len(FIGURES)
    assert [url for url in page.urls if not url.startswith("data:")] == [page.url]
    assert not page.errors


def test_the_dashboard_follows_the_store_and_says_when_it_cannot(database, page):
    with daemon(database.folder, page) as url:
        expect(page.get_by_text("No jobs yet")).to_be_visible()
        tricky(database)
        expect(page.locator("#job-1 h3 a")).to_have_text(TRICKY, **PATIENCE)
        expect(page.locator(".boards")).to_contain_text(TRICKY)
        expect(page.locator(".events")).to_contain_text("board lost")
        assert page.locator("#job-1 .curve .line").get_attribute("d") == "M0.0 100.0H0.0V100.0H100.0V100.0"
        assert page.locator("img").count() == 0

        page.locator("#job-1 h3 a").click()
        page.wait_for_url("**/jobs/1")
        expect(page.locator("img")).to_have_count(len(FIGURES), **PATIENCE)
        assert whole_figures(page) == len(FIGURES)
        assert not page.errors and all(asked.startswith((url, "data:")) for asked in page.urls)

        for path in ("jobs/9", "jobs/1/nothing.png", "layout.html"):
            assert ask(f"{url}/dashboard/{path}").status_code == 404
        for path, page_path in (("", ""), ("/", ""), ("/jobs/", ""), ("/jobs/1/", "dashboard/jobs/1")):
            assert ask(f"{url}/dashboard{path}").url == f"{url}/{page_path}"
        History(database, "no device", device=None).state(0, "paused")
        assert "Nothing has been measured." in ask(f"{url}/dashboard/jobs/2").text
    expect(page.locator("#offline")).to_contain_text("out of date", **PATIENCE)
    page.get_by_role("button", name="Dismiss").click()
    expect(page.locator("#offline")).to_be_hidden()


def test_plot_and_report_give_the_same_through_a_daemon(cli, database, tmp_path):
    for name in ("one", "two"):
        History(database, name).defaults().state(3, "done")
    with daemon(database.folder) as url:
        for place, where in (("here", ("--results", database.folder)), ("there", ("--server", url))):
            cli("plot", "one", "two", "-o", tmp_path / place, *where)
        cli("report", "two", "-o", tmp_path / "two.html", "--server", url)
        for query, status in (("job=three", 404), ("job=one&format=gif", 422), ("", 422)):
            assert ask(f"{url}/api/v1/figures?{query}").status_code == status
    here, there = ({path.name: path.read_bytes() for path in (tmp_path / each).iterdir()} for each in ("here", "there"))
    assert here == there and set(here) == {"comparison.png", "comparison-time.png"}
    assert (tmp_path / "two.html").read_text().count("<picture") == len(FIGURES)


def test_a_link_signs_a_browser_in_and_no_cookie_can_steer(cli, database, page):
    History(database).defaults().state(3, "paused")
    with daemon(database.folder) as url:
        assert page.goto(f"{url}/dashboard/jobs/1").status == 401
        command = page.locator("#signed-out code").first.inner_text()
        assert command == f"tunefarm sign-in --server {url}"
        page.goto(cli(*command.split()[1:]).stdout.strip())
        expect(page).to_have_url(f"{url}/")
        assert page.request.post(f"{url}/api/v1/jobs/1/cancel").status == 401
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("h3 .badge").first).to_have_text("cancelled", **PATIENCE)
        expect(page.get_by_role("button", name="Resume")).to_be_visible()
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("button", name="Remove").click()
        assert len(Results(database.folder).jobs()) == 1
        page.route("**/*.png*", lambda route: route.abort())
        page.locator("h3 a").click()
        page.wait_for_url("**/jobs/1")
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Remove").click()
        expect(page.get_by_text("No jobs yet")).to_be_visible(**PATIENCE)
        expect(page.locator("#outcome")).to_contain_text("Removed job.")


@pytest.fixture
def real_job(cli, tmp_path):
    (tmp_path / "first-look.cfg").write_text(network(depth=2))
    cli("submit", tmp_path / "first-look.cfg", "--trials", 0, "--results", tmp_path / "results", few_turns=True)
    return tmp_path / "results"


def test_a_real_job_is_watched_and_steered_from_the_dashboard(real_job, page):
    def state():
        return Results(real_job).job(1).status.state

    with daemon(real_job, page) as url:
        count, badge = page.locator(".trials-done"), page.locator("h3 .badge").first
        before = count.inner_text()
        ask(f"{url}/api/v1/jobs/1/resume", "POST", json={"settings": {"trials": 1000}}).raise_for_status()
        expect(count).not_to_have_text(before, **PATIENCE)
        assert int(count.inner_text()) > int(before)

        before = places(page)
        page.get_by_role("button", name="Pause").click()
        expect(badge).to_have_text("paused", **PATIENCE)
        assert places(page) == before
        assert state() == "paused"
        page.get_by_role("button", name="Resume").click()
        expect(badge).not_to_have_text("paused", **PATIENCE)
        page.once("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Cancel").click()
        expect(badge).to_have_text("cancelled", **PATIENCE)
        assert state() == "cancelled"

        page.once("dialog", lambda dialog: dialog.accept())
        with page.expect_download() as download:
            page.get_by_role("button", name="Download bundle").click()
        with tarfile.open(download.value.path()) as archive:
            assert "first-look/lib.so" in archive.getnames()
        expect(page.locator("#outcome")).to_contain_text("weights are random")
        assert not page.errors


def test_the_front_page_fits_a_phone_and_nothing_on_it_moves(database, page):
    first = History(database, "first").defaults()
    first.state(3, "paused", "Run `tunefarm agent --key <b>k</b> -o agent.py` there.")
    History(database, "second").defaults().finish(ModelTiming(18)).state(3, "done")
    page.set_viewport_size({"width": 390, "height": 800})
    with daemon(database.folder, page):
        assert page.locator("#job-1 code").inner_text() == "tunefarm agent --key <b>k</b> -o agent.py"
        resume = page.locator("#job-2").get_by_role("button", name="Resume")
        expect(resume).to_be_disabled()
        before = places(page)
        button = page.locator("#job-1 button").first
        button.focus()
        first.now_s = time.time() - START
        first.trial("a", 1, code_hash="faster")
        first.state(4, "failed", "A long reason. " * 40)
        expect(resume).to_be_enabled(**PATIENCE)
        expect(page.locator("#job-2")).to_contain_text("Better kernels have since been found")
        expect(page.locator("#job-1 .badge").first).to_have_text("failed", **PATIENCE)
        expect(button).to_be_focused()

        page.route("**/jobs/2/resume", lambda route: route.fulfill(status=409, json={"detail": "It cannot."}))
        page.once("dialog", lambda dialog: dialog.accept("1,000"))
        with page.expect_request("**/jobs/2/resume") as asked:
            page.locator("#job-2").get_by_role("button", name="Add trials").click()
        lifted = {"time_limit": None, "early_stopping": None, "trials_per_task": None, "until_converged": False}
        assert asked.value.post_data_json["settings"] == {"trials": 1000, **lifted}
        expect(page.locator("#outcome")).to_contain_text("It cannot.")
        assert places(page) == before

        History(database, "third").defaults().state(3, "done")
        expect(page.locator("h3 a")).to_have_text(["third", "second", "first"], **PATIENCE)
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_jobs_charts_fit_a_phone_and_finish_though_the_page_changes(database, page):
    history = History(database).defaults()
    history.state(3, "paused")
    page.set_viewport_size({"width": 390, "height": 800})
    held = []
    abandoned = []
    page.on("requestfailed", lambda request: abandoned.append(request.url))
    with daemon(database.folder, page) as url:
        page.route("**/progress.png*", lambda route: held.append(route), times=1)
        page.goto(f"{url}/dashboard/jobs/1", wait_until="domcontentloaded")
        history.state(4, "cancelled")
        expect(page.locator("h1 .badge").first).to_have_text("cancelled", **PATIENCE)
        assert sum(".png" in asked for asked in page.urls) == 1
        held[0].continue_()
        expect(page.locator("img")).to_have_count(len(FIGURES), **PATIENCE)
        assert not abandoned and page.locator("#offline").is_hidden()
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [900] * len(FIGURES)
        assert page.evaluate("[...document.querySelectorAll('img, td')].every(one => one.offsetWidth <= 348)")
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(one => one.scrollWidth <= 348)")
        assert page.evaluate("document.documentElement.scrollWidth") == 390

        assert page.goto(f"{url}/dashboard/jobs/9").status == 404
        expect(page.locator("h1")).to_have_text("No such job")
