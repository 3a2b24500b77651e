"""Device classes, and the boards that have been seen."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, func, select, update
from sqlalchemy.dialects.sqlite import insert

from tunefarm.core.address import DEFAULT_TRACKER
from tunefarm.core.device import Device
from tunefarm.core.records import BoardStatus
from tunefarm.core.runner import Board
from tunefarm.store.database import Database
from tunefarm.store.events import log_event
from tunefarm.store.ownership import is_owned
from tunefarm.store.schema import boards, devices, jobs, trials

_DEVICE = TypeAdapter(Device)


@dataclass(frozen=True)
class Sighting:
    """A board as it was last seen, and where to look for it."""

    identity: str
    key: str | None
    address: str
    state: str
    last_seen_at: float
    job_runs: bool
    """Whether the job that last met it has a process."""
    trackers: frozenset[str]
    """Those of all jobs with its key, removed ones too."""
    is_dialled: bool
    """Whether jobs reach it by its address, with no tracker."""

    @property
    def is_held(self) -> bool:
        return self.job_runs and self.state == "working"


def decode_device(stored: dict[str, Any]) -> Device:
    return _DEVICE.validate_python(stored)


def add_device(connection: Connection, device: Device) -> None:
    connection.execute(insert(devices).values(key=device.key, description=asdict(device)).on_conflict_do_nothing())


def note_board(
    database: Database, job_id: int, key: str | None, board: Board, state: str, event: tuple[str, str] | None = None
) -> None:
    """Records a board's state. The message of an event, given as (kind, message), is its last fault unless it works."""
    values: dict[str, Any] = {
        "name": board.name,
        "key": key,
        "address": board.address,
        "kind": board.kind,
        "device": board.device.key,
        "job_id": job_id,
        "state": state,
        "last_seen_at": time.time(),
    }
    if event and state != "working":
        values["last_fault"] = event[1]
    statement = insert(boards).values(identity=board.identity, **values)
    # Letting go of a board must not overwrite the next job's claim to it.
    condition = boards.c.job_id == job_id if state == "idle" else None
    with database.writing() as connection:
        add_device(connection, board.device)
        connection.execute(statement.on_conflict_do_update(index_elements=["identity"], set_=values, where=condition))
        if event:
            log_event(database, job_id, *event, board=board.identity)


def list_boards(database: Database, newer_states: Mapping[Sighting, str] | None = None) -> list[BoardStatus]:
    states = {board.identity: state for board, state in (newer_states or {}).items()}
    recent = (
        select(func.count())
        .where(trials.c.board == boards.c.identity, trials.c.measured_at > time.time() - 3600)
        .scalar_subquery()
    )
    query = (
        select(boards, devices.c.description, jobs.c.folder, recent.label("recent"))
        .join(devices, devices.c.key == boards.c.device)
        .outerjoin(jobs, jobs.c.id == boards.c.job_id)
        .order_by(boards.c.key, boards.c.name)
    )
    with database.reading() as connection:
        rows = connection.execute(query).all()
    found = []
    for row in rows:
        device = decode_device(row.description)
        abandoned = row.state == "working" and not is_owned(database.folder / row.folder)
        found.append(
            BoardStatus(
                name=row.name,
                key=row.key,
                address=row.address,
                kind=row.kind,
                device=device.label,
                simulated=device.simulated,
                state=states.get(row.identity, "idle" if abandoned else row.state),
                temp_c=row.temp_c,
                trials_per_hour=row.recent,
                last_fault=row.last_fault,
                last_seen_at=row.last_seen_at,
            )
        )
    return found


def sightings(database: Database) -> list[Sighting]:
    """Every board, the one seen last first."""
    query = select(boards, jobs.c.folder).outerjoin(jobs, jobs.c.id == boards.c.job_id)
    with database.reading() as connection:
        rows = connection.execute(query.order_by(boards.c.last_seen_at.desc())).all()
        settings = connection.execute(select(jobs.c.settings)).scalars().all()
    dialled = {one.get("server_address") for one in settings}
    return [
        Sighting(
            identity=row.identity,
            key=row.key,
            address=row.address,
            state=row.state,
            last_seen_at=row.last_seen_at,
            job_runs=bool(row.folder) and is_owned(database.folder / row.folder),
            trackers=frozenset(
                one.get("tracker") or str(DEFAULT_TRACKER) for one in settings if one.get("key") == row.key
            ),
            is_dialled=row.key is None and row.address in dialled,
        )
        for row in rows
    ]


def note_states(database: Database, states: Mapping[Sighting, str]) -> None:
    """It leaves alone a board that a job has met meanwhile."""
    for board, state in states.items():
        unchanged = (boards.c.identity == board.identity) & (boards.c.last_seen_at == board.last_seen_at)
        with database.writing() as connection:
            connection.execute(update(boards).where(unchanged).values(state=state))
