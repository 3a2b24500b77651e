"""`tunefarm detect`: boxes from a bundle, inferred here or on a board."""

import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunefarm.cli.options import Json, Key, ServerAddress, Tracker
from tunefarm.cli.options import place as named_place
from tunefarm.core.errors import BoardLost, InputError, TunefarmError
from tunefarm.device.onboard.detect_options import HELP, MAX_BOXES, MAX_OVERLAP, MIN_SCORE, DetectError, Options

if TYPE_CHECKING:
    from tunefarm.boards.session.connect import Place
    from tunefarm.core.arrays import Array
    from tunefarm.core.runner import Runner

commands = typer.Typer()

_LEASE_S = 600.0
_RENEW_BELOW_S = 120.0
_TRIES_A_FRAME = 3


@commands.command()
def detect(
    bundle: Annotated[Path, typer.Argument(metavar="DIR", help="A bundle of a Darknet detector.")],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=HELP["source"])],
    names: Annotated[str | None, typer.Option(metavar="FILE", help=HELP["names"])] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="PATH", help=HELP["output"])] = None,
    min_score: Annotated[float, typer.Option(help=HELP["min_score"])] = MIN_SCORE,
    max_overlap: Annotated[float, typer.Option(help=HELP["max_overlap"])] = MAX_OVERLAP,
    max_boxes: Annotated[int, typer.Option(help=HELP["max_boxes"])] = MAX_BOXES,
    letterbox: Annotated[bool | None, typer.Option("--letterbox/--stretch", help=HELP["letterbox"])] = None,
    frames: Annotated[int | None, typer.Option(help=HELP["frames"])] = None,
    key: Key = None,
    tracker: Tracker = None,
    server_address: ServerAddress = None,
    as_json: Json = False,
) -> None:
    """Find objects in an image, a folder, a video or a camera's frames. With --key, a board infers."""
    from tunefarm.bundle import Bundle, host_runtime, read_graph

    try:
        from tunefarm.device.onboard.detector import Detector
    except ImportError as error:
        raise TunefarmError(f"detect needs OpenCV ({error}). Install tunefarm's `detect` extra.") from error

    place = named_place(key, tracker, server_address)
    options = Options(source, names, output, min_score, max_overlap, max_boxes, letterbox, frames, as_json)
    try:
        detector = Detector(read_graph(bundle), options, host_runtime())
        if place:
            with closing(_BoardInference(place, bundle)) as board:
                detector.run(board.infer, lambda: board.simulated)
        else:
            with Bundle(bundle) as loaded:
                detector.run(loaded.run)
    except DetectError as error:
        raise InputError(str(error)) from error


class _BoardInference:
    """Runs a bundle on a leased board. A video can outlast a lease, or a board, so it takes another as needed."""

    def __init__(self, place: "Place", bundle: Path) -> None:
        self._place, self._bundle = place, bundle
        self._runner: Runner | None = None
        self.simulated = False

    def infer(self, inputs: Mapping[str, "Array"]) -> Mapping[str, "Array"]:
        for _ in range(_TRIES_A_FRAME - 1):
            try:
                return self._leased().run_bundle(self._bundle, inputs, 0).outputs
            except BoardLost as error:
                _say(f"{error} Trying the frame again.")
                self.close()
        return self._leased().run_bundle(self._bundle, inputs, 0).outputs

    def _leased(self) -> "Runner":
        from tunefarm.boards.session.connect import wait_for_board

        if self._runner and self._runner.lease_left_s() < _RENEW_BELOW_S:
            self.close()
        if self._runner is None:
            self._runner = wait_for_board(self._place, lease_s=_LEASE_S, say=_say)
            self.simulated |= self._runner.board.device.simulated
        return self._runner

    def close(self) -> None:
        if self._runner:
            self._runner.close()
        self._runner = None


def _say(message: str) -> None:
    print(message, file=sys.stderr)
