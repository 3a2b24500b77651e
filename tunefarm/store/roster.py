"""The boards that a key has had lately. A tracker forgets one that is switched off."""

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import select, update
from sqlalchemy.dialects.sqlite import insert

from tunefarm.core.device import Device
from tunefarm.core.runner import Board
from tunefarm.store.database import Database
from tunefarm.store.devices import add_device, decode_device
from tunefarm.store.schema import boards, devices

REMEMBERED_S = 30 * 86400


class KnownBoard(NamedTuple):
    identity: str
    name: str
    address: str
    kind: str
    last_seen_at: float
    device: Device


def known_boards(database: Database, key: str) -> list[KnownBoard]:
    query = (
        select(*boards.c["identity", "name", "address", "kind", "last_seen_at"], devices.c.description)
        .join(devices, devices.c.key == boards.c.device)
        .where(boards.c.key == key, boards.c.last_seen_at > time.time() - REMEMBERED_S)
    )
    with database.reading() as connection:
        return [
            KnownBoard(row.identity, row.name, row.address, row.kind, row.last_seen_at, decode_device(row.description))
            for row in connection.execute(query)
        ]


def forget_boards(database: Database, identities: Collection[str]) -> None:
    """Their rows stay, since trials name them. One that comes back gets its key again."""
    with database.writing() as connection:
        connection.execute(update(boards).where(boards.c.identity.in_(identities)).values(key=None, state="gone"))


def note_seen(database: Database, key: str, seen: Iterable[Board]) -> None:
    """Leaves what jobs know of each as it is."""
    with database.writing() as connection:
        for board in seen:
            add_device(connection, board.device)
            news = {"name": board.name, "key": key, "address": board.address, "last_seen_at": time.time()}
            row = insert(boards).values(
                identity=board.identity, kind=board.kind, device=board.device.key, state="idle", **news
            )
            connection.execute(row.on_conflict_do_update(index_elements=["identity"], set_=news))
