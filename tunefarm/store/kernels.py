"""Kept code: a kernel as it was measured, with the layout of its weights."""

from dataclasses import asdict
from functools import cache
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import Connection, Row, select
from sqlalchemy.dialects.sqlite import insert

from tunefarm.core.operands import Packing
from tunefarm.core.tuning import DeviceCode, KernelCode
from tunefarm.store.database import Database
from tunefarm.store.schema import kernels


@cache
def _packings() -> TypeAdapter[dict[str, Packing]]:
    return TypeAdapter(dict[str, Packing])


def code_row(code: KernelCode) -> dict[str, Any]:
    packings = {name: asdict(packing) for name, packing in code.packings.items()}
    device = asdict(code.device) if code.device else {}
    return {"name": code.name, "host_object": code.host_object, "packings": packings, "flops": code.flops, **device}


def decode_code(row: Row[Any]) -> KernelCode:
    device = DeviceCode(row.format, row.code, row.source, row.functions) if row.format else None
    return KernelCode(
        row.name, row.host_object, device, packings=_packings().validate_python(row.packings), flops=row.flops
    )


def keep_code(connection: Connection, trial_id: int, code: KernelCode) -> None:
    """What is kept never changes, since finished jobs export it."""
    connection.execute(insert(kernels).values(trial_id=trial_id, **code_row(code)).on_conflict_do_nothing())


def kept_code(database: Database, trial_id: int) -> KernelCode | None:
    with database.reading() as connection:
        row = connection.execute(select(kernels).where(kernels.c.trial_id == trial_id)).first()
    return decode_code(row) if row else None
