"""`submit`, `resume`, `pause` and `cancel`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunefarm.cli.farms import Server, open_farm, server_url
from tunefarm.cli.foreground import accept_ctrl_c, drive_all, drive_here, follow, follow_all, last_event, say_notes
from tunefarm.cli.models import download_progress
from tunefarm.cli.options import (
    Head,
    JobName,
    Json,
    Mean,
    Names,
    Results,
    ServerAddress,
    Std,
    Tracker,
    TrustStockServers,
)
from tunefarm.cli.results import print_summary
from tunefarm.cli.text import command, plain, print_json, say
from tunefarm.core.errors import TunefarmError
from tunefarm.report.data.quantities import counted

if TYPE_CHECKING:
    from tunefarm.core.records import Job, JobStatus
    from tunefarm.farm.jobs.job_file import Submission
    from tunefarm.farm.jobs.shared_history import SharedHistory

commands = typer.Typer()

_LIMITS = ("trials_per_task", "early_stopping", "time_limit", "hours", "builders", "max_weights")


def _option(panel: str, metavar: str, help_: str) -> Any:
    return typer.Option(metavar=metavar, help=help_, rich_help_panel=panel, show_default=False)


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A built-in name, a .cfg, an .onnx or a job .toml.")]
Name = Annotated[str | None, typer.Option("--name", help="The job's name. Default: made from the model's.")]
Keys = Annotated[
    list[str] | None, typer.Option("--key", help="The key that the boards register under. Repeat it for a job on each.")
]
Weights = Annotated[
    str | None, _option("Model", "FILE|URL", "Darknet weights, or 'published'. Only export needs them.")
]
InputShape = Annotated[list[str] | None, _option("Model", "[NAME=]SHAPE", "Such as 1x3x320x320; once an input.")]
OutputNames = Annotated[list[str] | None, _option("Model", "A,B", "Cut the graph at these tensors.")]
Classes = Annotated[int | None, _option("Model", "N", "The number of classes of a built-in detector.")]
Precision = Annotated[
    str | None, _option("Model", "float32|float16", "How weights and tensors are stored. Default: float32.")
]
Samples = Annotated[str | None, _option("Model", "FOLDER", "Pictures, to find the layers that float16 would harm.")]
MaxWeights = Annotated[
    str | None, _option("Target", "SIZE", "The most that the weights take, as 300MB. Default: a quarter of the memory.")
]
Board = Annotated[str | None, _option("Target", "PROFILE", "The board to expect, such as jetson-nano.")]
Arch = Annotated[str | None, _option("Target", "sm_NN", "The GPU to expect.")]
Trials = Annotated[int | None, _option("Budget", "N", "The job's total, over all tasks. A new job's default: 1000.")]
TrialsPerTask = Annotated[str | None, _option("Budget", "N", "The most that one task gets.")]
EarlyStopping = Annotated[str | None, _option("Budget", "N", "End a task after N of its trials bring no gain.")]
UntilConverged = Annotated[
    bool | None,
    typer.Option(
        "--until-converged/--no-until-converged",
        help="End early, once as many trials again should gain under 2%.",
        rich_help_panel="Budget",
    ),
]
TimeLimit = Annotated[str | None, _option("Budget", "90s|10m|2h", "The most time to spend tuning.")]
Seed = Annotated[int | None, _option("Budget", "N", "Seeds the search. Default: 0.")]
History = Annotated[
    bool | None,
    typer.Option("--history/--no-history", help="Use other jobs' trials. Default: yes.", rich_help_panel="Budget"),
]
Builders = Annotated[str | None, _option("Sharing", "N|tcp://HOST:PORT", "Local build processes, or a Dask scheduler.")]
Priority = Annotated[int | None, _option("Sharing", "1-10", "Its share of a contested key. A new job's default: 1.")]
Hours = Annotated[str | None, _option("Sharing", "22:00-07:00", "Use boards only between these hours, in local time.")]
BuildTimeout = Annotated[str | None, _option("Timing", "60s", "The longest that a build may take.")]
RunTimeout = Annotated[str | None, _option("Timing", "10s", "A candidate's time-out; slow tasks get more.")]
Repeats = Annotated[int | None, _option("Timing", "N", "Timing samples a candidate. Default: 3.")]
MinSampleMs = Annotated[float | None, _option("Timing", "MS", "The shortest sample. Default: 10.")]
Detach = Annotated[bool, typer.Option("--detach", help="Queue the job for a daemon, and return.")]
Retarget = Annotated[bool, typer.Option("--retarget", help="Move to a changed device, timing the best trials again.")]


def _settings(context: typer.Context) -> dict[str, Any]:
    """The options given that are a job file's fields, under the same names."""
    from tunefarm.farm.jobs.job_file import JobFile

    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    return {name: value for name, value in given.items() if name in JobFile.model_fields and name != "model"}


def _report(statuses: Sequence["JobStatus"], as_json: bool) -> None:
    if as_json:
        print_json([asdict(status) for status in statuses] if len(statuses) > 1 else asdict(statuses[0]))
    for status in statuses:
        if status.state == "queued" and not as_json:
            print(plain(f"Queued {status.name} (id {status.id}). Watch it with {command('status', status.name)}."))
        elif status.state != "failed" and not as_json:
            print_summary(status)
        if status.state == "done":
            say(f"Make its bundle with {command('export', status.name, '-o', 'DIR')}.")
    if failed := [f"Job {status.name} failed. {status.reason}" for status in statuses if status.state == "failed"]:
        raise TunefarmError(" ".join(failed))


def _mention_missing_daemon(status: "JobStatus", results: Path) -> None:
    from tunefarm.daemon.presence import daemon_runs

    if status.state == "queued" and not daemon_runs(results):
        say(f"No daemon is running on {results}. The job starts when `tunefarm daemon` does.")


def submit_here(
    submissions: Sequence["Submission"],
    results: Path | None,
    detach: bool = False,
    shared: "SharedHistory | None" = None,
) -> list["JobStatus"]:
    from tunefarm.core.config import results_folder
    from tunefarm.daemon.farms import LocalFarm
    from tunefarm.farm.jobs.submit import checked_name, create_job
    from tunefarm.store.database import Database
    from tunefarm.store.status import job_status

    with Database(results_folder(results), "create") as database:

        def create() -> list["Job"]:
            for name in filter(None, (one.name for one in submissions)):
                checked_name(database, name, "")
            with download_progress() as progress:
                return [
                    create_job(database, one.spec, one.settings, one.name, progress, not detach, one.samples, shared)
                    for one in submissions
                ]

        if not detach:
            return drive_all(database, create)
        statuses = [job_status(database, job) for job in create()]
        for status in statuses:
            say_notes(LocalFarm(database), status.name)
        _mention_missing_daemon(statuses[0], database.folder)
        return statuses


@commands.command()
def submit(
    context: typer.Context,
    model: Model,
    name: Name = None,
    key: Keys = None,
    tracker: Tracker = None,
    server_address: ServerAddress = None,
    trust_stock_servers: TrustStockServers = None,
    weights: Weights = None,
    input_shape: InputShape = None,
    output_names: OutputNames = None,
    classes: Classes = None,
    precision: Precision = None,
    samples: Samples = None,
    head: Head = None,
    mean: Mean = None,
    std: Std = None,
    names: Names = None,
    board: Board = None,
    arch: Arch = None,
    max_weights: MaxWeights = None,
    trials: Trials = None,
    trials_per_task: TrialsPerTask = None,
    early_stopping: EarlyStopping = None,
    until_converged: UntilConverged = None,
    time_limit: TimeLimit = None,
    seed: Seed = None,
    history: History = None,
    builders: Builders = None,
    priority: Priority = None,
    hours: Hours = None,
    build_timeout: BuildTimeout = None,
    run_timeout: RunTimeout = None,
    repeats: Repeats = None,
    min_sample_ms: MinSampleMs = None,
    detach: Detach = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Tune a model on the boards of a key, or without one for this machine. Ctrl-C pauses."""
    accept_ctrl_c()
    from tunefarm.farm.jobs.job_file import settle, state_jobs

    jobs = state_jobs(model, _settings(context), key or ())
    if url := server_url(results, server):
        from tunefarm.daemon.client import RemoteFarm

        with RemoteFarm(url) as farm:
            with download_progress() as progress:
                statuses = [farm.submit(job, progress) for job in jobs]
            for status in statuses if detach else ():
                say_notes(farm, status.name)
            _report(statuses if detach else follow_all(farm, [status.name for status in statuses]), as_json)
    else:
        _report(submit_here([settle(job, tracker) for job in jobs], results, detach), as_json)


def _resume_here(
    job: str, changes: Mapping[str, Any], retarget: bool, results: Path | None, detach: bool
) -> "JobStatus":
    from tunefarm.core.config import results_folder
    from tunefarm.daemon.farms import LocalFarm
    from tunefarm.farm.jobs import control
    from tunefarm.farm.jobs.job_file import settle_changes
    from tunefarm.store.database import Database
    from tunefarm.store.jobs import find_job

    with Database(results_folder(results)) as database:
        farm, found = LocalFarm(database), find_job(database, job)
        if detach:
            status = farm.resume(job, changes, retarget)
            _mention_missing_daemon(status, database.folder)
            return status
        settled = settle_changes(found.settings, changes)
        return drive_here(
            database,
            lambda: control.resume(database, found, settled, retarget, foreground=True),
            last_event(farm, job),
        )


@commands.command()
def resume(
    context: typer.Context,
    job: JobName,
    retarget: Retarget = False,
    key: Annotated[str | None, typer.Option("--key", help="Another key for the same kind of board.")] = None,
    tracker: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="The tracker, if it has moved.")] = None,
    server_address: ServerAddress = None,
    trust_stock_servers: TrustStockServers = None,
    distrust_stock_servers: Annotated[
        bool, typer.Option("--no-trust-stock-servers", help="Take that back, whatever the farm config says.")
    ] = False,
    max_weights: MaxWeights = None,
    trials: Trials = None,
    trials_per_task: TrialsPerTask = None,
    early_stopping: EarlyStopping = None,
    until_converged: UntilConverged = None,
    time_limit: TimeLimit = None,
    builders: Builders = None,
    priority: Priority = None,
    hours: Hours = None,
    build_timeout: BuildTimeout = None,
    run_timeout: RunTimeout = None,
    detach: Detach = False,
    as_json: Json = False,
    results: Results = None,
    server: Server = None,
) -> None:
    """Go on from a job's last stored trial. The options given replace the job's own; 'none' lifts a limit."""
    accept_ctrl_c()
    changes = _settings(context)
    changes |= {name: None for name in _LIMITS if changes.get(name) == "none"}
    if distrust_stock_servers:
        changes["trust_stock_servers"] = False
    if not server_url(results, server):
        _report([_resume_here(job, changes, retarget, results, detach)], as_json)
        return
    with open_farm(results, server, "write") as farm:
        after_event = last_event(farm, job)
        status = farm.resume(job, changes, retarget)
        _report([status if detach else follow(farm, status.name, after_event)], as_json)


def _print_state(status: "JobStatus") -> None:
    budget = counted(status.trials_budget, "trial")
    print(plain(f"{status.name} is {status.state} at {status.trials_done} of {budget}."))


@commands.command()
def pause(job: JobName, results: Results = None, server: Server = None) -> None:
    """Stop a job and free its boards, until it is resumed."""
    with open_farm(results, server, "write") as farm:
        status = farm.pause(job)
    _print_state(status)


@commands.command()
def cancel(job: JobName, results: Results = None, server: Server = None) -> None:
    """End a job. Its trials stay in the history, and it can still be exported."""
    with open_farm(results, server, "write") as farm:
        status = farm.cancel(job)
    _print_state(status)
