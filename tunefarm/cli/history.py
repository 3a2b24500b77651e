"""`history export` and `history import`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunefarm.cli.farms import Server, open_farm, server_url
from tunefarm.cli.foreground import accept_ctrl_c, drive_here, follow, last_event
from tunefarm.cli.jobs import submit_here
from tunefarm.cli.models import download_progress
from tunefarm.cli.options import JobName, Key, Results, ServerAddress, Tracker, TrustStockServers
from tunefarm.cli.text import milliseconds, plain, say, write_file
from tunefarm.core.errors import InputError, TunefarmError
from tunefarm.core.folders import METASCHEDULE_RECORDS
from tunefarm.core.staging import is_stream

if TYPE_CHECKING:
    from tunefarm.core.records import JobStatus
    from tunefarm.farm.jobs.job_file import JobFile
    from tunefarm.farm.jobs.shared_history import SharedHistory

commands = typer.Typer()
history = typer.Typer(help="Share a job's trials: as one file, or as MetaSchedule's database.", no_args_is_help=True)
commands.add_typer(history, name="history")

_FOLDER_TOP = 4
Weights = Annotated[str | None, typer.Option(metavar="FILE|URL", help="The model's weights.")]


def _write_folder(job: str, folder: Path, top: int, weights: str | None, results: Path | None, url: str | None) -> int:
    from tunefarm.core.config import results_folder
    from tunefarm.daemon.client import RemoteFarm
    from tunefarm.farm.jobs.interchange import check_empty, export_history, new_folder
    from tunefarm.store.database import Database
    from tunefarm.store.jobs import find_job

    if not url:
        with Database(results_folder(results), "read") as database, download_progress() as progress:
            return export_history(database, find_job(database, job), folder, top, weights, progress)
    check_empty(folder)
    with RemoteFarm(url) as farm, download_progress() as progress:
        files = farm.metaschedule(job, top, weights, progress)
    with new_folder(folder) as draft:
        for name, content in files.items():
            (draft / name).write_bytes(content)
    return len(files.get(METASCHEDULE_RECORDS, b"").splitlines())


@history.command("export")
def export(
    job: JobName,
    output: Annotated[
        Path,
        typer.Option("-o", "--output", metavar="FILE.json|DIR", help="A file to share, or a folder for MetaSchedule."),
    ],
    top: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Of each task. Default: all in a file, 4 in a folder.")
    ] = None,
    weights: Weights = None,
    results: Results = None,
    server: Server = None,
) -> None:
    """Write a job's verified trials, for a colleague or for MetaSchedule."""
    from tunefarm.device.onboard.members import PARAMS
    from tunefarm.report.data.quantities import counted

    as_file = is_stream(output) or (output.suffix.lower() == ".json" and not output.is_dir())
    if as_file and weights:
        raise InputError("A shared file holds no weights. Leave --weights out.")
    with open_farm(results, server, "read") as farm:
        status, shared = farm.status(job), farm.history(job, top) if as_file else None
    if shared:
        write_file(output, shared.encode(), "Choose another -o.")
        count = sum(map(len, shared.trials.values()))
    else:
        count = _write_folder(job, output, top or _FOLDER_TOP, weights, results, server_url(results, server))
        if not (output / PARAMS).exists():
            say(f"warning: The job has no weights, so there is no {PARAMS}. Give them with --weights.")
    if status.simulated:
        say("warning: These timings are simulated, and mean nothing for a real board.")
    written = f"Wrote {counted(count, 'record')} to {output}."
    if is_stream(output):
        say(written)
    else:
        print(plain(written))


def _new_job(shared: "SharedHistory", model: str | None, flags: dict[str, Any]) -> "JobFile":
    from tunefarm.farm.jobs.job_file import state_job
    from tunefarm.models.darknet.catalog import BUILT_INS

    if not model and shared.model not in BUILT_INS:
        raise InputError(f"The history does not hold its model ({shared.model or 'unnamed'}). Give that with --model.")
    stated = shared.job_fields() | ({"key": None} if flags.get("server_address") else {})
    return state_job(model or shared.model, {**stated, **flags, "trials": 0})


def _import_here(job: "str | JobFile", shared: "SharedHistory", results: Path | None) -> "JobStatus":
    from tunefarm.core.config import results_folder
    from tunefarm.daemon.farms import LocalFarm
    from tunefarm.farm.jobs.control import resume
    from tunefarm.farm.jobs.interchange import suggestions_for
    from tunefarm.farm.jobs.job_file import settle
    from tunefarm.store.database import Database
    from tunefarm.store.jobs import find_job

    if not isinstance(job, str):
        return submit_here([settle(job, job.tracker)], results, shared=shared)[0]
    with Database(results_folder(results)) as database:
        found = find_job(database, job)
        after_event = last_event(LocalFarm(database), job)
        suggestions = suggestions_for(database, found, shared)
        begin = partial(resume, database, found, {}, foreground=True, suggestions=suggestions)
        return drive_here(database, begin, after_event)


def _import_there(job: "str | JobFile", shared: "SharedHistory", top: int, url: str) -> "JobStatus":
    from tunefarm.daemon.client import RemoteFarm

    with RemoteFarm(url) as farm:
        if isinstance(job, str):
            after_event = last_event(farm, job)
            return follow(farm, farm.import_history(job, shared, top).name, after_event)
        with download_progress() as progress:
            status = farm.submit(job, progress, shared, top)
        return follow(farm, status.name)


@history.command("import")
def import_(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[JOB] FILE|DIR", help="What `history export` wrote. Without JOB, it makes a new job."),
    ],
    top: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Of each task. Default: 1 from a file, 4 from a folder.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="FILE", help="Your copy of the model, unless built in.")] = None,
    weights: Weights = None,
    samples: Annotated[str | None, typer.Option(metavar="FOLDER", help="As for submit, in float16.")] = None,
    name: Annotated[str | None, typer.Option(help="The new job's name.")] = None,
    key: Key = None,
    tracker: Tracker = None,
    server_address: ServerAddress = None,
    trust_stock_servers: TrustStockServers = None,
    results: Results = None,
    server: Server = None,
) -> None:
    """Check and time the best shared trials on your own board, with no search."""
    accept_ctrl_c()
    from tunefarm.farm.jobs.interchange import read_history

    given: dict[str, Any] = {"weights": weights, "samples": samples, "name": name}
    given |= {"key": key, "tracker": tracker, "server_address": server_address}
    given |= {"trust_stock_servers": trust_stock_servers}
    flags = {field: value for field, value in given.items() if value is not None}
    if len(words) > 2 or (len(words) == 2 and (flags or model)):
        raise InputError("Give a job and a history; or only a history, with the options of a new job.")
    source = Path(words[-1])
    top = top or (_FOLDER_TOP if source.is_dir() else 1)
    shared = read_history(source).best(top)
    job = words[0] if len(words) == 2 else _new_job(shared, model, flags)
    url = server_url(results, server)
    status = _import_there(job, shared, top, url) if url else _import_here(job, shared, results)
    if status.state == "failed":
        raise TunefarmError(status.reason)
    if shared.device and status.device and shared.device != status.device:
        say(f"note: The trials are from a {shared.device}. More trials may do better on a {status.device}.")
    simulated = " (simulated)" if status.simulated else ""
    print(
        plain(f"{status.name} is {status.state}; its kernels sum to {milliseconds(status.latency_ms)} ms{simulated}.")
    )
