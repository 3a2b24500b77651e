"""`history export` and `history import`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.foreground import accept_ctrl_c, drive_here, last_event
from tunefarm.cli.models import download_progress
from tunefarm.cli.options import JobName, Results
from tunefarm.cli.text import milliseconds, plain, say
from tunefarm.core.errors import TunefarmError

commands = typer.Typer()
history = typer.Typer(help="MetaSchedule's JSON database, out and in.", no_args_is_help=True)
commands.add_typer(history, name="history")

Top = Annotated[int, typer.Option(min=1, help="How many of each task's best records.")]


@history.command("export")
def export(
    job: JobName,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new or an empty folder.")],
    top: Top = 4,
    weights: Annotated[str | None, typer.Option(metavar="FILE|URL", help="In place of the job's own.")] = None,
    results: Results = None,
) -> None:
    """Write a job's best trials as MetaSchedule's database, with the module that it applies to."""
    from tunefarm.core.config import results_folder
    from tunefarm.farm.jobs.interchange import export_history
    from tunefarm.store.database import Database
    from tunefarm.store.jobs import find_job

    with Database(results_folder(results), "read") as database, download_progress() as progress:
        found = find_job(database, job)
        count = export_history(database, found, output, top, weights, progress)
    if found.device and found.device.simulated:
        say("warning: These timings are simulated, and mean nothing for a real board.")
    if not (output / "params.safetensors").exists():
        say("warning: The job has no weights, so there is no params.safetensors. Give them with --weights.")
    print(plain(f"Wrote {count} records to {output}."))


@history.command("import")
def import_(
    job: JobName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a MetaSchedule JSON database.")],
    top: Top = 4,
    results: Results = None,
) -> None:
    """Measure a database's best records on a job's board, outside its budget, and go on with the job."""
    accept_ctrl_c()
    from tunefarm.core.config import results_folder
    from tunefarm.daemon.farms import LocalFarm
    from tunefarm.farm.jobs.control import resume
    from tunefarm.farm.jobs.interchange import read_history
    from tunefarm.store.database import Database
    from tunefarm.store.jobs import find_job

    with Database(results_folder(results)) as database:
        found = find_job(database, job)
        imported = read_history(database, found, folder, top)
        say(f"Taking {len(imported.suggestions)} records; {imported.skipped} are failures or for other functions.")
        begin = partial(resume, database, found, {}, foreground=True, suggestions=imported.suggestions)
        status = drive_here(database, begin, last_event(LocalFarm(database), job))
    if status.state == "failed":
        raise TunefarmError(status.reason)
    simulated = " (simulated)" if status.simulated else ""
    print(
        plain(f"{status.name} is {status.state}; its kernels sum to {milliseconds(status.latency_ms)} ms{simulated}.")
    )
