"""`remove` and `prune`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.farms import Server, open_farm, server_url
from tunefarm.cli.options import JobName, Json, Results
from tunefarm.cli.text import plain, print_json, say
from tunefarm.core.errors import InputError

commands = typer.Typer()


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count:,} bytes"


def _index_bytes(results: Path | None, server: str | None) -> int:
    from tunefarm.core.config import results_folder
    from tunefarm.store.tidying import index_bytes

    return 0 if server_url(results, server) else index_bytes(results_folder(results))


@commands.command()
def remove(
    job: JobName,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Delete a job, with its files and its trials. Trials that other jobs rest on stay."""
    index_before = _index_bytes(results, server)
    with open_farm(results, server, "write") as farm:
        status = farm.status(job)
        if not yes:
            say(f"Remove {status.name} ({status.state}, {status.trials_done} trials) for good? [y/N]")
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise InputError(f"{status.name} was not removed. Answer y, or give --yes.")
        removed = farm.remove(str(status.id))
    closed = max(0, index_before - _index_bytes(results, server))
    removed = replace(removed, freed_bytes=removed.freed_bytes + closed)
    if as_json:
        print_json(asdict(removed))
        return
    kept = f" {removed.trials_kept} trials stay, since other jobs rest on them." if removed.trials_kept else ""
    print(plain(f"Removed {removed.name}, {removed.trials_removed} trials and {_size(removed.freed_bytes)}.{kept}"))
    say("`tunefarm prune` shrinks the database.")


@commands.command()
def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would free.")] = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Free the room that no job needs. Every job exports as before."""
    index_before = 0 if dry_run else _index_bytes(results, server)
    with open_farm(results, server, "write") as farm:
        pruned = farm.prune(dry_run)
    closed = max(0, index_before - _index_bytes(results, server))
    pruned = replace(pruned, freed_bytes=pruned.freed_bytes + closed, database_bytes=pruned.database_bytes + closed)
    if not pruned.compacted:
        say("A job is running, so the database keeps its size. Prune again when none is.")
    if as_json:
        print_json(asdict(pruned))
        return
    print(
        f"{'Would free' if dry_run else 'Freed'} {_size(pruned.freed_bytes)}: {_size(pruned.database_bytes)} in the "
        f"database, {_size(pruned.copy_bytes)} of copies of models, and {_size(pruned.leftover_bytes)} of leftovers."
    )
