"""Built-in pictures, on which a model's head and its ranges are checked when the user gives none.

Noise is no stand-in for a photograph: its values cancel in a model's sums, where a photograph's flat areas add up.
These are overlapping discs whose sizes follow a power law, which gives a photograph's edges, flat areas and spectrum.
"""

from dataclasses import asdict
from functools import cache

import numpy as np

from tunefarm.bundle import host_runtime
from tunefarm.core.arrays import Array, unit_values
from tunefarm.core.ends import Preprocessing
from tunefarm.device.onboard import Port
from tunefarm.device.onboard.pictures import Fit

_DISCS = 600
_LARGEST_RADIUS = 0.6
"""As a share of the longer side."""
_GRAIN = 0.04
_OVEREXPOSURE = 4
_CHECKS_A_SIDE = 8


def _photo(height: int, width: int, seed: int, saturation: float) -> Array:
    """From 0 to 1. It takes only arithmetic that is the same on every host."""
    side = max(height, width)
    rows = np.arange(height)[:, None] + 0.5
    columns = np.arange(width) + 0.5
    picture = np.full((height, width, 3), 0.5)
    discs = unit_values(seed, _DISCS * 7).astype(np.float64).reshape(_DISCS, 7)
    for rank, (x, y, brightness, slope, *tint) in enumerate(discs, 1):
        radius = _LARGEST_RADIUS * side / np.sqrt(rank) / np.sqrt(np.sqrt(rank))
        near_rows = slice(max(0, int(y * height - radius)), int(y * height + radius) + 1)
        near_columns = slice(max(0, int(x * width - radius)), int(x * width + radius) + 1)
        down = (rows[near_rows] - y * height) / radius
        across = (columns[near_columns] - x * width) / radius
        shade = brightness + 0.4 * (slope - 0.5) * (down + across)
        colours = shade[..., None] + saturation * (np.array(tint) - 0.5)
        inside = (down * down + across * across <= 1)[..., None]
        np.copyto(picture[near_rows, near_columns], colours, where=inside)
    grain = unit_values(seed + 1, height * width).reshape(height, width, 1) - 0.5
    return np.asarray(picture + _GRAIN * grain)


def _checks(height: int, width: int) -> Array:
    size = max(1, min(height, width) // _CHECKS_A_SIDE)
    return (np.arange(height)[:, None, None] // size + np.arange(width)[:, None] // size) % 2


@cache
def scenes(height: int, width: int) -> dict[str, Array]:
    """Pictures of BGR bytes, by name: first those like photographs, and then the extreme ones."""
    photo = _photo(height, width, seed=1, saturation=0.25)
    pictures = {
        "photo 1": photo,
        "photo 2": _photo(height, width, seed=3, saturation=0.9),
        "black": np.zeros(1),
        "white": np.ones(1),
        "glare": _OVEREXPOSURE * photo - 1,
        "checks": _checks(height, width),
    }
    as_bytes = {name: np.rint(255 * values.clip(0, 1)).astype(np.uint8) for name, values in pictures.items()}
    return {name: np.broadcast_to(values, (height, width, 3)).copy() for name, values in as_bytes.items()}


def as_input(pixels: Array, picture: Preprocessing, port: Port) -> Array:
    """A picture of BGR bytes as the model's input, by the runtime's own preprocessing."""
    return Fit(host_runtime(), asdict(picture), port, pixels.shape).prepare(pixels)
