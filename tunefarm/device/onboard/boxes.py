"""From a detector's raw outputs to boxes, by the C runtime's decoder."""

import ctypes
import json
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Sequence

import numpy as np

from .native import CBox, CPlanes

if TYPE_CHECKING:
    from numpy.typing import NDArray

    Array = NDArray[Any]


class Boxes(NamedTuple):
    """Best first."""

    corners: "Array"
    """A row a box: x1, y1, x2, y2, as fractions of the network's input."""
    scores: "Array"
    classes: "Array"


class Decoder:
    def __init__(self, runtime: ctypes.CDLL, heads: Sequence[Mapping[str, Any]], width: int, height: int) -> None:
        self._runtime, self._heads, self._size = runtime, heads, (width, height)
        self._heads_json = json.dumps(heads).encode()

    def boxes(self, outputs: Mapping[str, "Array"], min_score: float, max_overlap: float, max_boxes: int) -> Boxes:
        arrays = [np.ascontiguousarray(outputs[head["output"]], np.float32) for head in self._heads]
        planes = (CPlanes * len(arrays))(*[CPlanes(array.ctypes.data, *array.shape[1:]) for array in arrays])
        # There is at most a box for each value, however many the user allows.
        count = ctypes.c_size_t(min(max_boxes, sum(array.size for array in arrays)))
        found = (CBox * count.value)()
        limits = min_score, max_overlap, found, ctypes.byref(count)
        self._runtime.tf_find_boxes(self._heads_json, planes, *self._size, *limits)
        words = np.frombuffer(memoryview(found), np.float32).reshape(-1, len(CBox._fields_))[: count.value]
        return Boxes(words[:, :4], words[:, 4], words.view(np.int32)[:, 5])
