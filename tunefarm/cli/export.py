"""`export`."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from tunefarm.cli.farms import Server, open_farm
from tunefarm.cli.flags import Given, flags_of
from tunefarm.cli.models import download_progress
from tunefarm.cli.options import JobName, Json, Results
from tunefarm.cli.progress import showing_steps
from tunefarm.cli.text import milliseconds, plain, print_json, print_table, ratio, say
from tunefarm.core.errors import InputError

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz")


def _print_kernels(graph: Mapping[str, Any]) -> None:
    from tunefarm.core.model_timing import ModelTiming
    from tunefarm.report.data.verdicts import speed_up_in_full, whole_model

    kernels = graph["kernels"]

    def total_ms(field: str) -> float | None:
        known = all(kernel[field] for kernel in kernels)
        return sum(kernel["calls"] * kernel[field] for kernel in kernels) if known else None

    rows = [
        (
            *(each[name] for name in ("task", "variant", "trial_id", "calls")),
            milliseconds(each["default_ms"]),
            milliseconds(each["latency_ms"]),
            ratio(each["default_ms"], each["latency_ms"]),
        )
        for each in kernels
    ]
    sums = milliseconds(total_ms("default_ms")), milliseconds(total_ms("latency_ms"))
    rows.append(("sum of all kernels", "", "", len(graph["calls"]), *sums, ""))
    numbers = ("trial", "calls", "default ms", "tuned ms", "ratio")
    print_table(("kernel (simulated)" if graph["simulated"] else "kernel", "variant", *numbers), rows, numbers)
    if graph.get("timing"):
        timing = ModelTiming(**graph["timing"])
        simulated = ", simulated" if graph["simulated"] else ""
        print(f"The whole model took {whole_model(timing)}{simulated}. {speed_up_in_full(timing)}")


def export(
    job: JobName,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A folder, or a .tar.gz file.")],
    flags: Annotated[Given, flags_of("tunefarm.farm.jobs.options:ExportOptions")],
    as_archive: Annotated[bool, typer.Option("--archive", help="Also pack the bundle as DIR.tar.gz.")] = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Write a job's bundle. While the job runs, it takes the best verified trials so far."""
    from tunefarm.bundle import read_graph
    from tunefarm.compiler.bundle import archive
    from tunefarm.core.byte_sizes import size_text
    from tunefarm.core.config import check
    from tunefarm.device.onboard.members import PARAMS
    from tunefarm.farm.jobs.options import ExportOptions

    options = check(ExportOptions, flags)
    if options.weights and options.random_weights:
        raise InputError("--weights and --random-weights both say which weights to take. Give one of them.")
    only_packed = output.name.endswith(_ARCHIVE_SUFFIXES)
    packed = output if only_packed else Path(f"{os.path.abspath(output)}.tar.gz") if as_archive else None
    if packed and (packed.is_dir() or (only_packed and not packed.parent.is_dir())):
        raise InputError(f"{packed} cannot be written: it is a folder, or its folder is missing. Choose another -o.")
    with tempfile.TemporaryDirectory() as scratch:
        # Absolute, since an export into the working directory replaces that directory.
        folder = Path(scratch, "bundle") if only_packed else output.absolute()
        with open_farm(results, server, "read") as farm, download_progress() as progress, showing_steps() as steps:
            warnings = farm.export(job, folder, options, progress, steps)
        graph = read_graph(folder)
        weights_bytes = (folder / PARAMS).stat().st_size
        if packed:
            archive(folder, packed)
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        marks = {name: graph[name] for name in ("simulated", "verified", "random_weights", "kernels")}
        places = {"folder": None if only_packed else str(output), "archive": packed and str(packed)}
        print_json(
            places | marks | {"weights_bytes": weights_bytes, "timing": graph.get("timing"), "warnings": warnings}
        )
        return
    _print_kernels(graph)
    print(f"The weights take {size_text(weights_bytes)}.")
    print(plain(f"Wrote {output}{f' and {packed}' if packed and not only_packed else ''}."))
