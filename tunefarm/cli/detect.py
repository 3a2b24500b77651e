"""`detect` and `classify`: a bundle's answers for pictures, inferred here or on a board."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tunefarm.cli.options import Boards, Json
from tunefarm.cli.text import say
from tunefarm.core.errors import TunefarmError
from tunefarm.device.onboard.detect_options import HELP, MAX_BOXES, MAX_OVERLAP, MIN_SCORE, TOP, Options


def detect(
    bundle: Annotated[Path, typer.Argument(metavar="DIR", help="A bundle of a detector.")],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=HELP["source"])],
    names: Annotated[str | None, typer.Option(metavar="FILE", help=HELP["names"])] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", metavar="PATH", help=HELP["output"])] = None,
    min_score: Annotated[float, typer.Option(help=HELP["min_score"])] = MIN_SCORE,
    max_overlap: Annotated[float, typer.Option(help=HELP["max_overlap"])] = MAX_OVERLAP,
    max_boxes: Annotated[int, typer.Option(help=HELP["max_boxes"])] = MAX_BOXES,
    letterbox: Annotated[bool | None, typer.Option("--letterbox/--stretch", help=HELP["letterbox"])] = None,
    frames: Annotated[int | None, typer.Option(help=HELP["frames"])] = None,
    place: Boards = None,
    as_json: Json = False,
) -> None:
    """Find objects in an image, a folder, a video or a camera's frames. With --key, a board infers."""
    options = Options(source, names, output, min_score, max_overlap, max_boxes, letterbox, frames, as_json)
    _answer(bundle, options, place)


def classify(
    bundle: Annotated[Path, typer.Argument(metavar="DIR", help="A bundle of a classifier.")],
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=HELP["source"])],
    top: Annotated[int, typer.Option(metavar="N", help=HELP["top"])] = TOP,
    names: Annotated[str | None, typer.Option(metavar="FILE", help=HELP["names"])] = None,
    frames: Annotated[int | None, typer.Option(help=HELP["frames"])] = None,
    place: Boards = None,
    as_json: Json = False,
) -> None:
    """Name what an image, a folder, a video or a camera's frames show. With --key, a board infers."""
    options = Options(source, names, frames=frames, as_json=as_json, top=top)
    _answer(bundle, options, place)


def _answer(bundle: Path, options: Options, place: Boards) -> None:
    from tunefarm.bundle import host_runtime, loaded_here, our_errors, read_graph

    try:
        from tunefarm.device.onboard.detector import Detector
    except ImportError as error:
        raise TunefarmError(f"Pictures need OpenCV ({error}). Install tunefarm's `detect` extra.") from error

    with our_errors():
        detector = Detector(read_graph(bundle), options, host_runtime())
        if place:
            from tunefarm.boards.session.inference import BoardInference
            from tunefarm.device.onboard.pictures import as_arrays

            with closing(BoardInference(place, bundle, say)) as board:
                detector.run(as_arrays(board.infer), lambda: board.simulated)
        else:
            with loaded_here(bundle) as loaded:
                detector.run(loaded.prepare)
