"""The tables as they are today. A change here needs a migration, and a new REVISION."""

from typing import Any

from sqlalchemy import (
    JSON,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

REVISION = "2"
APPLICATION_ID = int.from_bytes(b"tfrm")
REMOVED = "removed"
"""The state of a removed job's row. It keeps its id from being used again, and owns the trials that others need."""

metadata = MetaData()

devices = Table(
    "devices",
    metadata,
    Column("key", Text, primary_key=True),
    Column("description", JSON, nullable=False),
    # Releases 0.1 and 0.2 filled these two, and `reference_kernels`. Nothing reads them.
    Column("reference_hash", Text),
    Column("reference_ms", Double),
)

boards = Table(
    "boards",
    metadata,
    Column("identity", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("key", Text),
    Column("address", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("device", ForeignKey("devices.key"), nullable=False),
    Column("job_id", ForeignKey("jobs.id")),
    Column("state", Text, nullable=False),
    Column("temp_c", Double),
    Column("last_fault", Text),
    Column("last_seen_at", Double, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("state", Text, nullable=False),
    Column("reason", Text, nullable=False, default=""),
    Column("folder", Text, nullable=False),
    Column("model", JSON, nullable=False),
    Column("settings", JSON, nullable=False),
    Column("trials_budget", Integer, nullable=False),
    Column("device", ForeignKey("devices.key")),
    Column("target", JSON(none_as_null=True)),
    Column("created_at", Double, nullable=False),
    Column("heartbeat_at", Double),
    Column("elapsed_s", Double, nullable=False, default=0),
    Column("model_ms", Double),
    Column("rank_correlation", Double),
    Column("crashes", Integer, nullable=False, default=0),
    Column("revisions", JSON, nullable=False, server_default="{}"),
    Column("timing", JSON(none_as_null=True)),
    Column("wrong_output", Text),
)

plans = Table(
    "plans",
    metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("plan", Text, nullable=False),
)

tasks = Table(
    "tasks",
    metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("workload", Text, primary_key=True),
    Column("position", Integer, nullable=False),
    Column("name", Text, nullable=False),
    Column("weight", Integer, nullable=False),
    Column("flops", Integer, nullable=False),
    Column("definition", Text, nullable=False),
    Column("stopped", Text),
    Column("default_hash", Text),
)

results = Table(
    "results",
    metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("workload", Text, primary_key=True),
    Column("best_id", ForeignKey("trials.id"), nullable=False),
    Column("best_ms", Double, nullable=False),
    Column("default_id", ForeignKey("trials.id")),
    Column("default_ms", Double),
    Column("recent_gain", Double),
)

trials = Table(
    "trials",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job_id", ForeignKey("jobs.id"), nullable=False),
    Column("workload", Text, nullable=False),
    Column("device", ForeignKey("devices.key"), nullable=False),
    Column("board", ForeignKey("boards.identity")),
    Column("kind", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("measured_at", Double, nullable=False),
    Column("latency_ms", Double),
    Column("standing_ms", Double),
    Column("beaten", Boolean, nullable=False, default=False),
    Column("predicted_ms", Double),
    Column("schedule_hash", Text, nullable=False),
    Column("code_hash", Text),
    Column("variant", Text, nullable=False),
    Column("variant_hash", Text),
    Column("dtype", Text, nullable=False, default="float32"),
    Column("route", Text),
    Column("knobs", JSON, nullable=False),
    Column("error", Text),
    Column("samples_ms", JSON, nullable=False),
    Column("drift", Double, nullable=False),
    Column("phases_s", JSON, nullable=False),
    Column("sensors", JSON, nullable=False),
    Column("resources", JSON(none_as_null=True)),
    # Only format 1 filled these two. Dropping them would rewrite every trial.
    Column("feature_version", Integer, nullable=False, default=0),
    Column("features", LargeBinary, nullable=False, default=b""),
    Column("trace", LargeBinary),
    Column("revision", Integer, nullable=False, server_default="1"),
    Column("retriable", Boolean, nullable=False, server_default="0"),
    Index(
        "trials_once", "job_id", "workload", "device", "schedule_hash", unique=True, sqlite_where=text("NOT retriable")
    ),
    Index("trials_in_order", "job_id", "kind", "id"),
    Index("trials_by_task", "job_id", "workload", "kind", "device", "latency_ms", "variant", "revision"),
    Index("trials_by_standing", "workload", "device", "beaten", "standing_ms", "job_id"),
    Index("trials_by_schedule", "workload", "schedule_hash"),
    Index("trials_by_board", "board", "measured_at"),
)

retimings = Table(
    "retimings",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("trial_id", ForeignKey("trials.id"), nullable=False, index=True),
    Column("job_id", ForeignKey("jobs.id"), nullable=False),
    Column("board", ForeignKey("boards.identity"), nullable=False),
    Column("measured_at", Double, nullable=False),
    Column("samples_ms", JSON, nullable=False),
    Column("drift", Double, nullable=False),
)


def _code_columns() -> list[Column[Any]]:
    return [
        Column("name", Text, nullable=False),
        Column("host_object", LargeBinary, nullable=False),
        Column("format", Text),
        Column("code", LargeBinary),
        Column("source", Text),
        Column("functions", LargeBinary),
        Column("packings", JSON, nullable=False, server_default="{}"),
        Column("flops", Integer),
    ]


kernels = Table("kernels", metadata, Column("trial_id", ForeignKey("trials.id"), primary_key=True), *_code_columns())

reference_kernels = Table(
    "reference_kernels", metadata, Column("device", ForeignKey("devices.key"), primary_key=True), *_code_columns()
)

receipts = Table(
    "receipts",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("job_id", ForeignKey("jobs.id"), nullable=False),
)

measurements = Table(
    "measurements",
    metadata,
    Column("job_id", ForeignKey("jobs.id"), primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("figures", JSON, nullable=False),
)

suggestions = Table(
    "suggestions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job_id", ForeignKey("jobs.id"), nullable=False),
    Column("workload", Text, nullable=False),
    Column("variant", Text, nullable=False),
    Column("knobs", JSON, nullable=False),
)

events = Table(
    "events",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("job_id", ForeignKey("jobs.id"), index=True),
    Column("board", ForeignKey("boards.identity")),
    Column("at", Double, nullable=False),
    Column("kind", Text, nullable=False),
    Column("message", Text, nullable=False),
)
