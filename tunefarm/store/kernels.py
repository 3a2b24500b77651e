"""Kept code: a kernel as it was measured, with the layout of its weights."""

from dataclasses import asdict, fields
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, select
from sqlalchemy.dialects.sqlite import insert

from tunefarm.core.operands import Packing
from tunefarm.core.tuning import DeviceCode, KernelCode
from tunefarm.store.database import Database
from tunefarm.store.schema import kernels

_PACKINGS = TypeAdapter(dict[str, Packing])
_PACKING_FIELDS = {field.name for field in fields(Packing)}


def code_row(code: KernelCode) -> dict[str, Any]:
    packings = {name: asdict(packing) for name, packing in code.packings.items()}
    device = asdict(code.device) if code.device else {}
    return {"name": code.name, "host_object": code.host_object, "packings": packings, "flops": code.flops, **device}


def keep_code(connection: Connection, trial_id: int, code: KernelCode) -> None:
    """What is kept never changes, since finished jobs export it."""
    connection.execute(insert(kernels).values(trial_id=trial_id, **code_row(code)).on_conflict_do_nothing())


def _can_pack(stored: dict[str, Any]) -> bool:
    return {name for name, value in stored.items() if value} <= _PACKING_FIELDS


def kept_code(database: Database, trial_id: int) -> KernelCode | None:
    """None also for code that needs a layout which this release cannot make, since it would misread its weights."""
    with database.reading() as connection:
        row = connection.execute(select(kernels).where(kernels.c.trial_id == trial_id)).first()
    if row is None or not all(map(_can_pack, row.packings.values())):
        return None
    device = DeviceCode(row.format, row.code, row.source, row.functions) if row.format else None
    packings = _PACKINGS.validate_python(row.packings)
    return KernelCode(row.name, row.host_object, device, packings=packings, flops=row.flops)
