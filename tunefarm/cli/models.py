"""`tunefarm models`, and the progress bar for downloads of weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tunefarm.cli.options import Json
from tunefarm.cli.text import print_json


def models(as_json: Json = False) -> None:
    """List the built-in models."""
    from tunefarm.models.darknet.catalog import BUILT_INS
    from tunefarm.models.darknet.reader import build_network
    from tunefarm.models.limits import shape_text
    from tunefarm.models.options import PUBLISHED

    networks = [(build_network(name, model.sections(), {}), model.weights_url) for name, model in BUILT_INS.items()]
    if as_json:
        rows = [
            {
                "name": network.name,
                "input_shape": network.input.shape,
                "classes": network.heads[0].classes,
                "layers": len(network.layers),
                "weights_bytes": network.layout.file_bytes,
                "weights_url": url,
            }
            for network, url in networks
        ]
        print_json(rows)
        return
    print(f"{'NAME':12} {'INPUT':12} {'CLASSES':>7} {'LAYERS':>6}  PUBLISHED WEIGHTS")
    for network, url in networks:
        print(
            f"{network.name:12} {shape_text(network.input.shape):12} {network.heads[0].classes:7} "
            f"{len(network.layers):6}  {network.layout.file_bytes / 1e6:3.0f} MB  {url}"
        )
    print(f"\n--classes and --input-shape adapt them. --weights {PUBLISHED} downloads the weights, trained on COCO.")


@contextmanager
def download_progress() -> Iterator[Callable[[int, int | None], None]]:
    """Gives a `progress` for the model readers. It shows nothing unless they download something."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    bar = Progress("Downloading weights", *columns, console=Console(stderr=True), redirect_stdout=False)
    task = bar.add_task("weights", total=None)

    def show(done_bytes: int, total_bytes: int | None) -> None:
        bar.update(task, completed=done_bytes, total=total_bytes)
        bar.start()
        if done_bytes == total_bytes:
            bar.stop()

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
