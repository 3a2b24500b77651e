"""`remove` and `prune`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.farms import Server, index_bytes, open_farm
from tunefarm.cli.options import JobName, Json, Results
from tunefarm.cli.text import one_line, plain, print_json, say
from tunefarm.core.errors import InputError


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count:,} bytes"


def _confirmed(job: str, results: Path | None, server: str | None) -> str:
    """The job's id, since its name could pass to another while the user thinks."""
    from tunefarm.report.data.quantities import counted

    with open_farm(results, server, "read") as farm:
        status = farm.status(job)
    say(f"Remove {status.name} ({status.state}, {counted(status.trials_done, 'trial')}) for good? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError(f"{status.name} was not removed. Answer y, or give --yes.")
    return str(status.id)


def remove(
    job: JobName,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Delete a job, with its files and its trials. Trials that other jobs rest on stay."""
    from tunefarm.report.data.quantities import counted

    chosen = job if yes else _confirmed(job, results, server)
    index_before = index_bytes(results, server)
    with open_farm(results, server, "tidy") as farm:
        removed = farm.remove(chosen)
    closed = max(0, index_before - index_bytes(results, server))
    removed = replace(removed, freed_bytes=removed.freed_bytes + closed)
    if as_json:
        print_json(asdict(removed))
        return
    print(
        plain(f"Removed {removed.name}, {counted(removed.trials_removed, 'trial')} and {_size(removed.freed_bytes)}.")
    )
    if removed.trials_kept:
        print(f"Kept {counted(removed.trials_kept, 'trial')} that other jobs rest on.")
    for path in removed.kept_paths:
        print(one_line(f"Kept {path}, which tunefarm did not make."))
    say("`tunefarm prune` shrinks the database.")


def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would delete and free.")] = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Free the room that no job needs. Every job exports as before."""
    index_before = 0 if dry_run else index_bytes(results, server)
    with open_farm(results, server, "read" if dry_run else "tidy") as farm:
        pruned = farm.prune(dry_run)
    closed = max(0, index_before - index_bytes(results, server))
    pruned = replace(pruned, freed_bytes=pruned.freed_bytes + closed, database_bytes=pruned.database_bytes + closed)
    if not pruned.compacted:
        say("A job is running, or a daemon on a full disk, so the database keeps its size. Prune again when none is.")
    if as_json:
        print_json(asdict(pruned))
        return
    for path in pruned.paths:
        print(one_line(f"{'Would delete' if dry_run else 'Deleted'} {path}"))
    print(
        f"{'Would free' if dry_run else 'Freed'} {_size(pruned.freed_bytes)}: {_size(pruned.database_bytes)} in the "
        f"database, {_size(pruned.copy_bytes)} of copies of models, and {_size(pruned.leftover_bytes)} of leftovers."
    )
