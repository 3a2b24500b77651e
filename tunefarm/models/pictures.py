"""Pictures' files as a model's inputs. It needs OpenCV."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tunefarm.bundle import host_runtime
from tunefarm.core.arrays import Array
from tunefarm.core.ends import Preprocessing
from tunefarm.core.errors import InputError
from tunefarm.device.onboard import Port
from tunefarm.device.onboard.detect_options import DetectError
from tunefarm.device.onboard.images import read_image
from tunefarm.device.onboard.pictures import Fit
from tunefarm.device.onboard.sources import Folder


@dataclass(frozen=True)
class Picture:
    path: Path
    tensor: Array
    fit: Fit


def picture_paths(folder: Path) -> list[Path]:
    try:
        return [Path(path) for path in Folder(str(folder)).paths]
    except DetectError as error:
        raise InputError(f"{error} Give the folder that holds the pictures themselves.") from error


class PictureFiles:
    """Reads a picture at a time. Those that cannot be read are left out. `source` is what the user named."""

    def __init__(self, source: Path, paths: Sequence[Path], preprocessing: Preprocessing, port: Port) -> None:
        self._source, self._record, self._port = source, asdict(preprocessing), port
        self.paths = paths
        self.skipped: list[str] = []
        """Why each picture was left out, so far."""

    def __iter__(self) -> Iterator[Picture]:
        self.skipped.clear()
        fit = None
        for path in self.paths:
            try:
                pixels = read_image(str(path))
            except DetectError as error:
                self.skipped.append(str(error))
                continue
            if fit is None or fit.picture_shape != pixels.shape:
                fit = Fit(host_runtime(), self._record, self._port, pixels.shape)
            yield Picture(path, fit.prepare(pixels).copy(), fit)
        if fit is None:
            raise InputError("\n".join([f"No picture in {self._source} can be read:", *self.skipped]))
