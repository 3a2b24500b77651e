"""Options that several commands share. `tunefarm.core.config` resolves the ones left out."""

from pathlib import Path
from typing import Annotated

import typer

Results = Annotated[
    Path | None,
    typer.Option("--results", metavar="DIR", help="The results folder. Default: TUNEFARM_RESULTS, else ./results."),
]
Tracker = Annotated[
    str | None,
    typer.Option(
        "--tracker",
        metavar="HOST:PORT",
        help="TVM's RPC tracker. Default: TVM_TRACKER_HOST and TVM_TRACKER_PORT, else 127.0.0.1:9190.",
    ),
]
Key = Annotated[str | None, typer.Option("--key", help="The key that the boards register under.")]
ServerAddress = Annotated[
    str | None, typer.Option("--server-address", metavar="HOST:PORT", help="One board, with no tracker.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="A job's name or id.")]
