"""Kept code: a kernel as it was measured, with the layout of its weights."""

from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, select
from sqlalchemy.dialects.sqlite import insert

from tunefarm.core.operands import Packing
from tunefarm.core.tuning import DeviceCode, KernelCode
from tunefarm.store.database import Database
from tunefarm.store.schema import kernels

_PACKINGS = TypeAdapter(dict[str, Packing])


def code_row(code: KernelCode) -> dict[str, Any]:
    packings = {name: asdict(packing) for name, packing in code.packings.items()}
    device = asdict(code.device) if code.device else {}
    return {"name": code.name, "host_object": code.host_object, "packings": packings, "flops": code.flops, **device}


def keep_code(connection: Connection, trial_id: int, code: KernelCode) -> None:
    """What is kept never changes, since finished jobs export it."""
    connection.execute(insert(kernels).values(trial_id=trial_id, **code_row(code)).on_conflict_do_nothing())


def kept_code(database: Database, trial_id: int) -> KernelCode | None:
    with database.reading() as connection:
        row = connection.execute(select(kernels).where(kernels.c.trial_id == trial_id)).first()
    if row is None:
        return None
    device = DeviceCode(row.format, row.code, row.source, row.functions) if row.format else None
    packings = _PACKINGS.validate_python(row.packings)
    return KernelCode(row.name, row.host_object, device, packings=packings, flops=row.flops)
