"""Single records of a job, each of which replaces the last of its kind, such as its profile."""

from collections.abc import Mapping
from typing import Any, Literal

from sqlalchemy import insert, select

from tunefarm.store.database import Database
from tunefarm.store.schema import measurements

Kind = Literal["profile", "comparison", "last_phase", "shared_winners", "removal"]


def keep_measurement(database: Database, job_id: int, kind: Kind, figures: Mapping[str, Any] | None) -> None:
    with database.writing() as connection:
        connection.execute(
            insert(measurements).prefix_with("OR REPLACE").values(job_id=job_id, kind=kind, figures=figures)
        )


def kept_measurement(database: Database, job_id: int, kind: Kind) -> dict[str, Any] | None:
    query = select(measurements.c.figures).where(measurements.c.job_id == job_id, measurements.c.kind == kind)
    with database.reading() as connection:
        figures: dict[str, Any] | None = connection.execute(query).scalar()
    return figures
