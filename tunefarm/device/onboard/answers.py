"""What a model says of a picture. It needs no numpy."""

from typing import TYPE_CHECKING, Any, NamedTuple, Optional, Sequence, Tuple, Union

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]
else:
    Array = Any


class Detection(NamedTuple):
    label: str
    class_id: int
    score: float
    box: Sequence[float]
    """x1, y1, x2, y2 in the picture's pixels."""
    keypoints: Optional[Sequence[Tuple[float, float, float]]] = None
    """For a pose model: x and y in pixels, and a confidence."""
    mask: Any = None
    """For a segmentation model: a bool array of the box's pixels, whose first is at int(x1), int(y1)."""


class Classification(NamedTuple):
    label: str
    class_id: int
    score: float


Answer = Union[Detection, Classification]
