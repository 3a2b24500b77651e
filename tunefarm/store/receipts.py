"""What has been done and must not be done again: API requests by their key, and webhook deliveries."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.dialects.sqlite import insert

from tunefarm.store.database import Database
from tunefarm.store.events import log_event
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


def add_receipt(database: Database, kind: str, key: str, job_id: int, note: str) -> None:
    with database.writing() as connection:
        connection.execute(insert(receipts).values(kind=kind, key=key, job_id=job_id).on_conflict_do_nothing())
        log_event(database, job_id, "note", note)


def note_request(database: Database, receipt: Receipt | None, job_id: int) -> None:
    if receipt:
        note = f"The {receipt.verb} came through the API, as request {receipt.key}."
        add_receipt(database, receipt.verb, receipt.key, job_id, note)
