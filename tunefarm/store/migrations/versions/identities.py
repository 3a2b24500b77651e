"""Format 2: variant revisions, stored plans, kept packings, and the results of finished jobs.

It only adds; no value of format 1 changes. What it needs to know of that release is written out here, since the rest
of tunefarm moves on.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    _add_columns()
    _add_tables()
    op.execute(f"UPDATE tasks SET default_hash = ({_OWN_DEFAULT})")
    # That release blamed a kernel for the host's faults in a build, and for the board's among the finalists.
    doubtful = "outcome = 'build_error' OR (outcome = 'ok' AND standing_ms IS NULL)"
    op.execute(f"UPDATE trials SET retriable = 1 WHERE {doubtful}")
    op.execute("UPDATE jobs SET wrong_output = reason WHERE state = 'failed' AND reason LIKE '%Do not deploy it%'")
    _fill_packings()
    _fill_results()
    _fill_receipts()


_OWN_DEFAULT = """
    SELECT schedule_hash FROM trials JOIN jobs ON jobs.id = trials.job_id AND jobs.device = trials.device
    WHERE job_id = tasks.job_id AND workload = tasks.workload AND kind = 'default'
"""


def _rows(query: str, **values: Any) -> list[Any]:
    return list(op.get_bind().execute(sa.text(query), values))


def _write(statement: str, **values: Any) -> None:
    op.get_bind().execute(sa.text(statement), values)


def _add_columns() -> None:
    op.add_column("jobs", sa.Column("revisions", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("jobs", sa.Column("timing", sa.JSON()))
    op.add_column("jobs", sa.Column("wrong_output", sa.Text()))
    op.add_column("tasks", sa.Column("default_hash", sa.Text()))
    op.add_column("trials", sa.Column("revision", sa.Integer(), nullable=False, server_default="1"))
    op.add_column("trials", sa.Column("retriable", sa.Boolean(), nullable=False, server_default="0"))
    op.add_column("kernels", sa.Column("packings", sa.JSON(), nullable=False, server_default="{}"))
    op.add_column("kernels", sa.Column("flops", sa.Integer()))
    op.drop_index("trials_once")
    once = ["job_id", "workload", "device", "schedule_hash"]
    op.create_index("trials_once", "trials", once, unique=True, sqlite_where=sa.text("NOT retriable"))
    op.drop_index("trials_by_task")
    by_task = ["job_id", "workload", "kind", "device", "latency_ms", "variant", "revision"]
    op.create_index("trials_by_task", "trials", by_task)
    op.create_index("trials_by_schedule", "trials", ["workload", "schedule_hash"])
    op.create_index("ix_retimings_trial_id", "retimings", ["trial_id"])


def _add_tables() -> None:
    op.create_table(
        "measurements",
        sa.Column("job_id", sa.Integer(), sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("figures", sa.JSON(), nullable=False),
    )
    op.create_table(
        "plans",
        sa.Column("job_id", sa.Integer(), sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("plan", sa.Text(), nullable=False),
    )
    op.create_table(
        "results",
        sa.Column("job_id", sa.Integer(), sa.ForeignKey("jobs.id"), primary_key=True),
        sa.Column("workload", sa.Text(), primary_key=True),
        sa.Column("best_id", sa.Integer(), sa.ForeignKey("trials.id"), nullable=False),
        sa.Column("best_ms", sa.Double(), nullable=False),
        sa.Column("default_id", sa.Integer(), sa.ForeignKey("trials.id")),
        sa.Column("default_ms", sa.Double()),
        sa.Column("recent_gain", sa.Double()),
    )
    op.create_table(
        "reference_kernels",
        sa.Column("device", sa.Text(), sa.ForeignKey("devices.key"), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("host_object", sa.LargeBinary(), nullable=False),
        sa.Column("format", sa.Text()),
        sa.Column("code", sa.LargeBinary()),
        sa.Column("source", sa.Text()),
        sa.Column("functions", sa.LargeBinary()),
        sa.Column("packings", sa.JSON(), nullable=False, server_default="{}"),
        sa.Column("flops", sa.Integer()),
    )
    op.create_table(
        "receipts",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("job_id", sa.Integer(), sa.ForeignKey("jobs.id"), nullable=False),
    )


_WINOGRAD_ROWS = {
    "2": ((1, 0, 0), (1 / 2, 1 / 2, 1 / 2), (1 / 2, -1 / 2, 1 / 2), (0, 0, 1)),
    "4": (
        (1 / 4, 0, 0),
        (-1 / 6, -1 / 6, -1 / 6),
        (-1 / 6, 1 / 6, -1 / 6),
        (1 / 24, 1 / 12, 1 / 6),
        (1 / 24, -1 / 12, 1 / 6),
        (0, 0, 1),
    ),
}


def packings(definition: str, variant: str, knobs: Mapping[str, int]) -> dict[str, Any]:
    """How revision 1 of each variant laid its weights out. Axes are (source axis, size, step)."""
    conv = json.loads(definition)["operator"]
    if conv is None or conv["kind"] != "conv":
        return {}
    groups, taps = conv["groups"], conv["window"]["kernel"][0] * conv["window"]["kernel"][1]
    filters, channels = conv["filters"] // groups, conv["channels"] // groups
    group, (filter_, channel), tap = 0, (2, 1) if conv["filters_last"] else (1, 2), 3
    shape = [groups, *((channels, filters) if conv["filters_last"] else (filters, channels)), taps]
    columns = knobs.get("columns", 1)
    width = columns * knobs.get("panels", knobs.get("threads_across", 1))
    if variant == "gpu_direct":
        width = -(-filters // columns) * columns
    panels, mix = (filter_, -(-filters // width), width), []
    if variant.endswith("depthwise"):
        axes = [(tap, taps, 1), (group, groups, 1)]
    elif "winograd" in variant:
        rows = _WINOGRAD_ROWS[variant[-1]]
        mix = [[float(a * b) for a in down for b in across] for down in rows for across in rows]
        points, depth = (tap, len(mix), 1), (channel, channels, 1)
        if variant.startswith("gpu"):
            axes = [points, panels, depth, (filter_, width, 1)]
        else:
            axes = [panels, points, (filter_, knobs["panels"], columns), depth, (filter_, columns, 1)]
    else:
        axes = [(group, groups, 1), panels, (tap, taps, 1), (channel, channels, 1), (filter_, width, 1)]
    listed = [{"size": size, "source_axis": source, "step": step} for source, size, step in axes]
    return {conv["weights"]: {"source_shape": shape, "axes": listed, "mix": mix}}


def _fill_packings() -> None:
    query = """
        SELECT trial_id, definition, variant, knobs FROM kernels
        JOIN trials ON trials.id = trial_id JOIN tasks USING (job_id, workload)
    """
    for trial_id, definition, variant, knobs in _rows(query):
        found = json.dumps(packings(definition, variant, json.loads(knobs)))
        _write("UPDATE kernels SET packings = :found WHERE trial_id = :id", found=found, id=trial_id)


_RIVALS = "workload = :workload AND device = :device AND (:history OR trials.job_id = :job)"
_STANDING = f"SELECT trials.id, standing_ms, code_hash FROM trials WHERE {_RIVALS} AND standing_ms IS NOT NULL"
_BEST_FIRST = "ORDER BY beaten, standing_ms LIMIT 1"
_EARLIER = "(trials.id < :recent OR kind != 'search' OR job_id != :job)"
_DEFAULT = f"""
    {_STANDING} AND schedule_hash = :default
    ORDER BY (SELECT max(id) FROM retimings WHERE trial_id = trials.id) DESC, job_id != :job LIMIT 1
"""


def _recent_gain(best_ms: float, scope: Mapping[str, Any]) -> float | None:
    before = _rows(f"{_STANDING} AND {_EARLIER} {_BEST_FIRST}", **scope)
    if scope["recent"] is None or not before:
        return None
    firsts = f"SELECT min(latency_ms), min(CASE WHEN {_EARLIER} THEN latency_ms END) FROM trials"
    ((first_ms, earlier_ms),) = _rows(f"{firsts} WHERE {_RIVALS} AND job_id = :job", **scope)
    return float(max(0.0, 1 - max(best_ms / before[0].standing_ms, first_ms / earlier_ms if earlier_ms else 0.0)))


def _fill_results() -> None:
    """A finished job keeps the winners and the figures that its own release would have given now."""
    for job in _rows("SELECT id, device, settings FROM jobs WHERE state = 'done' AND model_ms IS NOT NULL"):
        ids = _rows("SELECT id FROM trials WHERE job_id = :job AND kind = 'search' ORDER BY id DESC", job=job.id)
        recent = ids[len(ids) // 4 - 1].id if len(ids) >= 4 else None
        of_job = {"job": job.id, "device": job.device, "history": json.loads(job.settings)["history"], "recent": recent}
        for workload, default_hash in _rows("SELECT workload, default_hash FROM tasks WHERE job_id = :job", job=job.id):
            scope = {**of_job, "workload": workload, "default": default_hash}
            for best in _rows(f"{_STANDING} {_BEST_FIRST}", **scope):
                default = next(iter(_rows(_DEFAULT, **scope)), None)
                if default and default.code_hash == best.code_hash:
                    default = best
                _write(
                    "INSERT INTO results VALUES (:job, :workload, :best, :best_ms, :default_id, :default_ms, :gain)",
                    **scope,
                    best=best.id,
                    best_ms=best.standing_ms,
                    default_id=default and default.id,
                    default_ms=default and default.standing_ms,
                    gain=_recent_gain(best.standing_ms, scope),
                )


def _fill_receipts() -> None:
    """Format 1 remembered requests and deliveries only as sentences in the log."""
    for job_id, message in _rows("SELECT job_id, message FROM events WHERE kind = 'note' AND job_id IS NOT NULL"):
        request = re.fullmatch(r"The (\w+) came through the API, as request (.+)\.", message)
        if found := request or re.match(r"(Webhook) (\w+) \(", message):
            statement = "INSERT OR IGNORE INTO receipts VALUES (:kind, :key, :job)"
            _write(statement, kind=found[1].lower(), key=found[2], job=job_id)
