"""Filling the templates with a job's results."""

import base64
import re
from datetime import UTC, datetime
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

from tunefarm.report.data import comparison, quantities, series, verdicts
from tunefarm.report.data.results import JobResults
from tunefarm.report.pages import findings

_EVENTS_SHOWN = 200


def _moment(at: float | datetime) -> str:
    """In this machine's time zone."""
    moment = datetime.fromtimestamp(at.timestamp() if isinstance(at, datetime) else at, UTC)
    return moment.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _with_commands(text: str) -> Markup:
    """Shows what is in backticks as code, which breaks only between its words. All of it stays text."""

    def code(command: str) -> Markup:
        words = (Markup("<span>{}</span>").format(word) for word in command.split(" "))
        return Markup("<code>{}</code>").format(Markup(" ").join(words))

    return Markup().join(code(part) if at % 2 else part for at, part in enumerate(re.split("`([^`]+)`", text)))


def environment(*loaders: jinja2.BaseLoader) -> jinja2.Environment:
    """Every template is escaped, whatever its name."""
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader([*loaders, jinja2.PackageLoader("tunefarm.report.pages")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        number=quantities.number,
        percent=quantities.percent,
        duration=quantities.duration,
        count="{:,}".format,
        counted=quantities.counted,
        moment=_moment,
        with_commands=_with_commands,
        improvement=verdicts.improvement,
        speed_up=verdicts.speed_up,
    )
    return templates


def _rows(table: pd.DataFrame) -> list[dict[Any, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _task_table(job: JobResults) -> pd.DataFrame:
    """Tasks that have no timing, or that the model does not run, come last and with no time."""
    kernels = series.kernels(job)
    others = job.tasks.drop(index=kernels.index).assign(share=float("nan"))
    return pd.concat([kernels, others])


def job_context(job: JobResults) -> dict[str, Any]:
    """What `job.html` shows. The page that includes it adds a macro `figure(name, alt)`."""
    return {
        "status": job.status,
        "status_at": job.read_at,
        "read_at": job.read_at,
        "compared": job.comparison,
        "comparison": comparison,
        "on_time": findings.on_time(job),
        "on_trust": findings.on_trust(job),
        "on_boards": findings.on_boards(job),
        "is_profiled": series.is_profiled(job),
        "tasks": _rows(_task_table(job)),
        "moving": {task.workload for task in verdicts.moving_tasks(job.status)},
        "failures": _rows(series.failures(job)),
        "boards": _rows(series.board_summary(job).reset_index(names="name")),
        "events": _rows(job.events.tail(_EVENTS_SHOWN)),
        "event_count": len(job.events),
    }


def report_page(job: JobResults) -> str:
    # Imported here so that a daemon loads matplotlib only when someone looks at a figure.
    from tunefarm.report.plots.figures import draw

    def figure_url(name: str, narrow: bool) -> str:
        return f"data:image/png;base64,{base64.b64encode(draw(job, name, narrow=narrow)).decode()}"

    return environment().get_template("report.html").render(job_context(job), figure_url=figure_url)
