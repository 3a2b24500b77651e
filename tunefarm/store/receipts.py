"""What has been done and must not be done again: API requests by their key, and webhook deliveries."""

from dataclasses import dataclass

from sqlalchemy import Connection, select
from sqlalchemy.dialects.sqlite import insert

from tunefarm.store.database import Database
from tunefarm.store.events import append_event
from tunefarm.store.schema import receipts


@dataclass(frozen=True)
class Receipt:
    """An API request's key. It is stored in the very transaction that does what the request asks."""

    verb: str
    key: str


def receipted_job(database: Database, kind: str, key: str) -> int | None:
    query = select(receipts.c.job_id).where(receipts.c.kind == kind, receipts.c.key == key)
    with database.reading() as connection:
        return connection.execute(query).scalar()


def _insert(connection: Connection, kind: str, key: str, job_id: int, note: str) -> None:
    connection.execute(insert(receipts).values(kind=kind, key=key, job_id=job_id).on_conflict_do_nothing())
    append_event(connection, job_id, "note", note)


def add_receipt(database: Database, kind: str, key: str, job_id: int, note: str) -> None:
    with database.writing() as connection:
        _insert(connection, kind, key, job_id, note)


def append_receipt(connection: Connection, receipt: Receipt | None, job_id: int) -> None:
    if receipt:
        note = f"The {receipt.verb} came through the API, as request {receipt.key}."
        _insert(connection, receipt.verb, receipt.key, job_id, note)
