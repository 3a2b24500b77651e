"""Pages, drawn on the server from the report's data code. A small script fetches them again and patches the view."""

import math
import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import jinja2
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from tunefarm.core.errors import UnknownJob
from tunefarm.core.records import ACTIVE_STATES, Job, JobState, JobStatus
from tunefarm.report.data.results import JobResults, Results
from tunefarm.report.data.sparkline import Sparkline, sparkline
from tunefarm.report.pages import render
from tunefarm.store.database import Database
from tunefarm.store.devices import list_boards
from tunefarm.store.events import list_events
from tunefarm.store.jobs import find_job, list_jobs
from tunefarm.store.measurements import kept_measurement
from tunefarm.store.status import job_status

_ENDED_JOBS_SHOWN = 10
_EVENTS_SHOWN = 20
_FIGURES_AGE_S = 60
_CURVE_GROWTH = 1.01
"""A curve is read again when its job's count of trials has grown by this factor."""
ASSETS = {"dashboard.js": "text/javascript", "dashboard.css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "Cache-Control": "no-store",
}
_TEMPLATES = render.environment(jinja2.PackageLoader("tunefarm.daemon.dashboard"))


def _render(name: str, media_type: str = "text/html", status_code: int = 200, **context: Any) -> Response:
    return Response(_TEMPLATES.get_template(name).render(context), status_code, _HEADERS, media_type)


def _root(request: Request) -> str:
    """The way to the front page. It is relative, since a proxy may add a prefix."""
    return "../" * (request.scope["path"].count("/") - 1) or "./"


def signed_out_page(request: Request, headers: Mapping[str, str]) -> Response:
    page = _render("signed_out.html", status_code=401, root=_root(request), url=str(request.base_url).rstrip("/"))
    page.headers.update(headers)
    return page


def _figures_version(status: JobStatus) -> str:
    """Changes when a job's figures are worth drawing again, which takes seconds of the host that builds."""
    if status.state in (JobState.RUNNING, JobState.WAITING):
        return f"{status.state}-{time.time() // _FIGURES_AGE_S:.0f}"
    return f"{status.state}-{status.trials_done}-{status.elapsed_s:.0f}"


@dataclass(frozen=True)
class _Offers:
    """What a job's buttons need to know beyond its status."""

    is_weightless: bool
    has_news: bool
    """Whether a finished job would take other kernels if it were resumed."""

    @classmethod
    def of(cls, job: Job, status: JobStatus) -> Self:
        is_weightless = not job.model.weights and not job.model.source.lower().endswith(".onnx")
        return cls(is_weightless, status.state == JobState.DONE and status.reason != job.reason)


class _Dashboard:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._reading = threading.Lock()
        self._snapshot = lru_cache(maxsize=2)(self._read)
        self._curve = lru_cache(maxsize=256)(self._read_curve)

    def _read(self, job_id: int, version: str) -> tuple[JobResults, dict[str, Any]]:
        job = Results(self._folder).job(job_id)
        return job, {**render.job_context(job), "version": version}

    def _read_curve(self, job_id: int, version: object) -> Sparkline | None:
        with Database(self._folder, "read") as database:
            return sparkline(database, find_job(database, job_id))

    def _job(self, name_or_id: str) -> tuple[JobResults, dict[str, Any]]:
        """A recent snapshot, and the job page's context, whose status is always current."""
        with Database(self._folder, "read") as database:
            job = find_job(database, name_or_id)
            status = job_status(database, job)
            compared_at = (kept_measurement(database, job.id, "comparison") or {}).get("measured_at", 0)
        with self._reading:
            snapshot, context = self._snapshot(job.id, f"{_figures_version(status)}-{compared_at:.0f}")
        return snapshot, {**context, "status": status, "status_at": time.time(), "offers": _Offers.of(job, status)}

    def overview(self, request: Request, every_job: bool = False) -> Response:
        with Database(self._folder, "read") as database:
            # Not by state, or a click on Pause would move another job's button under the pointer.
            jobs = sorted(list_jobs(database), key=lambda job: -job.id)
            older = [job.id for job in jobs if job.state not in (*ACTIVE_STATES, JobState.PAUSED)][_ENDED_JOBS_SHOWN:]
            shown = jobs if every_job else [job for job in jobs if job.id not in older]
            statuses = [job_status(database, job) for job in shown]
            boards, events = list_boards(database), list_events(database, last=_EVENTS_SHOWN)
        cards = []
        for job, status in zip(shown, statuses, strict=True):
            step = int(math.log(status.trials_done + 1, _CURVE_GROWTH))
            cards.append(
                (status, self._curve(job.id, (status.state, status.baseline_ms, step)), _Offers.of(job, status))
            )
        hidden = len(jobs) - len(shown)
        return _render(
            "overview.html",
            root="./",
            cards=cards,
            hidden=hidden,
            boards=boards,
            events=events,
            session_key=getattr(request.state, "session_key", None),
        )

    def job_page(self, job: str) -> Response:
        try:
            return _render("details.html", root="../../", **self._job(job)[1])
        except UnknownJob as error:
            return _render("missing.html", status_code=404, root="../../", what="job", reason=str(error))

    def figure(self, job: str, name: str, narrow: bool = False) -> Response:
        # Imported here so that a daemon loads matplotlib only when someone looks at a figure.
        from tunefarm.report.plots.figures import FIGURES, draw

        if name not in FIGURES:
            raise HTTPException(404, f"There is no such figure. The figures are: {', '.join(FIGURES)}.")
        return Response(draw(self._job(job)[0], name, narrow=narrow), media_type="image/png", headers=_HEADERS)


def _other_page(request: Request, rest: str = "") -> Response:
    """An asset, or the nearest page to what was typed."""
    if rest in ASSETS:
        return _render(rest, ASSETS[rest])
    if rest.strip("/") in ("", "jobs"):
        return RedirectResponse(_root(request))
    if job := re.fullmatch("jobs/([^/]+)/", rest):
        return RedirectResponse(f"../{quote(job[1], safe='')}")
    return _render("missing.html", status_code=404, root=_root(request), what="page", reason="")


def router(results: Path) -> APIRouter:
    dashboard, routes = _Dashboard(results), APIRouter(include_in_schema=False)
    routes.add_api_route("/", dashboard.overview)
    routes.add_api_route("/dashboard/jobs/{job}", dashboard.job_page)
    routes.add_api_route("/dashboard/jobs/{job}/{name}.png", dashboard.figure)
    routes.add_api_route("/dashboard", _other_page)
    routes.add_api_route("/dashboard/{rest:path}", _other_page)
    return routes
