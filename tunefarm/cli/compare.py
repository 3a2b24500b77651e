"""`tunefarm compare`: a job's model against TensorRT and ONNX Runtime, on one board."""

from dataclasses import asdict
from typing import Annotated

import typer

from tunefarm.cli import options
from tunefarm.cli.farms import server_url
from tunefarm.cli.text import one_line, plain, print_json, print_table, say
from tunefarm.core.errors import InputError


def compare(
    job: options.JobName,
    key: options.Key = None,
    tracker: options.Tracker = None,
    server_address: options.ServerAddress = None,
    trust_stock_servers: options.TrustStockServers = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Only stop a TensorRT build that was left running.")] = False,
    as_json: options.Json = False,
    results: options.Results = None,
) -> None:
    """Time the tuned model, its defaults, TensorRT and ONNX Runtime in turn, on one of the job's boards or of --key."""
    from tunefarm.core.config import results_folder
    from tunefarm.farm.compare.race import compare_job, stop_build
    from tunefarm.report.data import comparison
    from tunefarm.store.database import Database
    from tunefarm.store.jobs import find_job

    if server_url(results, None):
        raise InputError(
            "TUNEFARM_SERVER is set, but `compare` cannot work through a daemon. "
            "Run it on the daemon's machine, with its folder as --results."
        )
    with Database(results_folder(results), "write") as database:
        found = find_job(database, job)
        if not (key or server_address):
            key, server_address = found.settings.key, found.settings.server_address
        tracker = tracker or (found.settings.tracker if key else None)
        place = options.place(key, tracker, server_address, trust_stock_servers)
        if cancel:
            say(stop_build(found, place, say))
            return
        result = compare_job(database, found, place, say)
    if as_json:
        print_json([asdict(row) for row in result.rows])
    else:
        print(one_line(f"{found.name} on {result.board}, {result.device}"))
        print_table(comparison.HEADERS, map(comparison.cells, result.rows), comparison.HEADERS[2:])
        notes = [f"{row.engine} {row.precision}: {row.note}" for row in result.rows if row.note]
        print("", *map(one_line, notes), "", *map(plain, comparison.sentences(result)), sep="\n")
    if result.rows[0].median_ms is None:
        raise typer.Exit(1)
