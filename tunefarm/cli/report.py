"""`plot` and `report`: a job's figures as files, and as one page."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import JobName, Results
from tunefarm.core.errors import InputError

commands = typer.Typer()


class _Format(StrEnum):
    PNG = "png"
    SVG = "svg"


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        cause = f"{path.parent} is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{path} cannot be written: {cause}. Choose another place with -o.") from error
    print(path)


@commands.command()
def plot(
    jobs: Annotated[list[str], typer.Argument(metavar="JOB...", help="A job's name or id; several, to compare them.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where to write.")] = Path("plots"),
    file_format: Annotated[_Format, typer.Option("--format", case_sensitive=False)] = _Format.PNG,
    results: Results = None,
) -> None:
    """Draw a job's figures, or a comparison of several jobs."""
    from tunefarm.report import figures
    from tunefarm.report.results import Results

    found = [Results(results).job(job) for job in jobs]
    suffix: figures.Format = "svg" if file_format == _Format.SVG else "png"
    if len(found) > 1:
        _write(output / f"comparison.{suffix}", figures.draw_comparison(found, "trials", suffix))
        _write(output / f"comparison-time.{suffix}", figures.draw_comparison(found, "time", suffix))
        return
    for name in figures.FIGURES:
        _write(output / f"{name}.{suffix}", figures.draw(found[0], name, suffix))


@commands.command()
def report(
    job: JobName,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.html", help="Default: the job's name, with .html.")
    ] = None,
    results: Results = None,
) -> None:
    """Write a job's report: one HTML file that opens offline."""
    from tunefarm.report.pages import report_page
    from tunefarm.report.results import Results

    found = Results(results).job(job)
    _write(output or Path(f"{Path(found.status.name).name}.html"), report_page(found).encode())
