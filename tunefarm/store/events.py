"""The log of what happened to jobs and boards."""

import time

from sqlalchemy import insert, select

from tunefarm.core.records import Event
from tunefarm.store.database import Database
from tunefarm.store.schema import boards, events, jobs


def log_event(database: Database, job_id: int | None, kind: str, message: str, board: str | None = None) -> None:
    values = {"job_id": job_id, "board": board, "kind": kind, "message": message}
    with database.writing() as connection:
        connection.execute(insert(events).values(**values, at=time.time()))


def note_once(database: Database, job_id: int, message: str, kind: str = "note") -> None:
    said = select(events.c.id).where(events.c.job_id == job_id, events.c.message == message)
    with database.writing() as connection:
        if not connection.execute(said).first():
            log_event(database, job_id, kind, message)


def list_events(
    database: Database, job_id: int | None = None, after_id: int = 0, last: int | None = None
) -> list[Event]:
    """Oldest first; with `last`, only that many of the newest."""
    query = (
        select(events.c.id, events.c.at, events.c.kind, events.c.message, jobs.c.name, boards.c.name)
        .outerjoin(jobs, jobs.c.id == events.c.job_id)
        .outerjoin(boards, boards.c.identity == events.c.board)
        .where(events.c.id > after_id)
        .order_by(events.c.id.desc())
        .limit(last)
    )
    if job_id is not None:
        query = query.where(events.c.job_id == job_id)
    with database.reading() as connection:
        return [Event(*row) for row in reversed(connection.execute(query).all())]
