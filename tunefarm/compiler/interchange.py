"""MetaSchedule's JSON database, out and in. docs/history.md describes the files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import tvm
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.tune_context import _normalize_mod

from tunefarm.compiler.binary.codegen import target_for
from tunefarm.compiler.bundle.relax_main import relax_module
from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.variants.registry import kernel_for
from tunefarm.core.device import Device
from tunefarm.core.errors import InputError
from tunefarm.core.folders import METASCHEDULE_RECORDS, METASCHEDULE_WORKLOADS
from tunefarm.core.program import Program
from tunefarm.core.tuning import Schedule, Task

_LABEL = "tunefarm.schedule"
_FORMAT = 1
_FAILED_S = 1e9
"""MetaSchedule stores a failure as a run of 1e10 s."""


def _labelled(task: Task, schedule: Schedule, kernel: Kernel) -> Any:
    """The label is how a record is known again when it is imported."""
    label = {"format": _FORMAT, "workload": task.workload, "variant": schedule.variant, "knobs": dict(schedule.knobs)}
    label["revision"] = schedule.revision
    return kernel.function.with_attr(_LABEL, json.dumps(label, sort_keys=True)).with_attr("global_symbol", task.kernel)


def write_database(folder: Path, records: Sequence[tuple[Task, Schedule, float]], device: Device) -> None:
    """Each record is a task, a schedule and its latency in milliseconds."""
    database = meta_schedule.database.JSONDatabase(work_dir=str(folder))
    for task, schedule, latency_ms in records:
        kernel = kernel_for(task, schedule, device)
        function = _labelled(task, schedule, kernel)
        workload = database.commit_workload(_normalize_mod(function))
        arguments = meta_schedule.arg_info.ArgInfo.from_prim_func(function)
        database.commit_tuning_record(
            meta_schedule.database.TuningRecord(
                kernel.scheduled().trace, workload, [latency_ms / 1000], target_for(device), arguments
            )
        )


def write_module(
    folder: Path, program: Program, chosen: Mapping[Task, Schedule], device: Device, with_params: bool
) -> None:
    """The model with its kernels unscheduled, for stock TVM to apply the database to."""
    module = relax_module(program)
    for task, schedule in chosen.items():
        module[task.kernel] = _labelled(task, schedule, kernel_for(task, schedule, device))
    (folder / "module.json").write_text(tvm.ir.save_json(module))
    (folder / "target.json").write_text(str(target_for(device)))
    if with_params:
        numbered = {f"{place:05}": np.asarray(one, order="C") for place, one in enumerate(program.params.values())}
        safetensors.numpy.save_file(numbered, folder / "params.safetensors")


def _lines(path: Path) -> list[tuple[int, Any]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} cannot be read: {getattr(error, 'strerror', 'it is not UTF-8 text')}. "
            f"Give the folder that holds {METASCHEDULE_WORKLOADS} and {METASCHEDULE_RECORDS}."
        ) from error
    parsed = []
    for number, line in enumerate(lines, start=1):
        try:
            parsed += [(number, json.loads(line))] if line.strip() else []
        except ValueError as error:
            raise InputError(f"{path}, line {number}, is not JSON. The file may have been cut short.") from error
    return parsed


def _label(workload: Any) -> tuple[str, Schedule] | None:
    module = meta_schedule.database.Workload.from_json(workload).mod
    if (text := module["main"].attrs.get(_LABEL)) is None:
        return None
    label = json.loads(str(text))
    if label["format"] != _FORMAT:
        raise ValueError("a newer tunefarm wrote it")
    knobs = {str(name): int(value) for name, value in label["knobs"].items()}
    return label["workload"], Schedule(label["variant"], knobs, int(label.get("revision", 1)))


def read_database(folder: Path) -> tuple[list[tuple[str, Schedule, float]], int]:
    """The (workload, schedule, seconds) of each successful record of ours, and the number of other records."""
    labels = []
    for number, workload in _lines(folder / METASCHEDULE_WORKLOADS):
        try:
            labels.append(_label(workload))
        except Exception as error:  # TVM's reader raises every kind.
            cause = str(error).strip().splitlines()[-1][:200]
            raise InputError(
                f"{folder / METASCHEDULE_WORKLOADS}, line {number}, is not a workload of this TVM: {cause}"
            ) from error
    found, records = [], _lines(folder / METASCHEDULE_RECORDS)
    for number, record in records:
        try:
            index, (_, run_secs, *_) = record
            label, seconds = labels[index], float(np.mean(run_secs or [_FAILED_S]))
        except (ValueError, TypeError, IndexError) as error:
            raise InputError(
                f"{folder / METASCHEDULE_RECORDS}, line {number}, is not a record of these workloads."
            ) from error
        if label and seconds < _FAILED_S:
            found.append((label[0], label[1], seconds))
    return found, len(records) - len(found)
