"""Options that several commands share. `tunefarm.core.config` resolves the ones left out."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunefarm.core.errors import InputError

if TYPE_CHECKING:
    from tunefarm.boards.session.connect import Place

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
TrustStockServers = Annotated[
    bool | None,
    typer.Option(
        "--trust-stock-servers", help="Send your weights and pictures to stock TVM servers too. Anyone can pose as one."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="A job's name or id.")]
BundleFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A bundle, as `tunefarm export` writes it.")]


def _end(metavar: str, help_: str) -> Any:
    return typer.Option(metavar=metavar, help=help_, rich_help_panel="Pictures and answers", show_default=False)


Head = Annotated[str | None, _end("KIND", "yolov5 (also 6), yolov8 (also 11 and 26), end2end, yolox or classifier.")]
Mean = Annotated[str | None, _end("R,G,B", "Subtracted from a picture's values of 0 to 1.")]
Std = Annotated[str | None, _end("R,G,B", "Divides the values, after --mean.")]
Names = Annotated[str | None, _end("FILE", "A class name a line, or `coco`.")]

COMMAND_LEASE_S = 3600.0
"""Only a limit: the board is free again as soon as the command ends or dies."""


def place(
    key: str | None, tracker: str | None, server_address: str | None, trust_stock_servers: bool | None = None
) -> "Place | None":
    """None where the options name no board."""
    if not (key or server_address):
        if tracker:
            raise InputError("--tracker needs --key, which says which of its boards to use.")
        return None
    from tunefarm.boards.session.connect import Place

    return Place.named(key, tracker, server_address, trust_stock_servers)
