"""The raw outputs that `run` prints for a picture, where they are few enough."""

import math
from typing import Any, Dict, List, Mapping, Optional

from .terminal import plain_name

_MOST_PRINTED = 1000


def printable_outputs(outputs: Mapping[str, Any]) -> Dict[str, Optional[List[Any]]]:
    """Each array's values in a flat list, or None if they are too many. JSON has no NaN, so that is None too."""
    return {
        name: [value if math.isfinite(value) else None for value in array.ravel().tolist()]
        if array.size <= _MOST_PRINTED
        else None
        for name, array in outputs.items()
    }


def output_lines(printable: Mapping[str, Optional[List[Any]]]) -> List[str]:
    def text(values: Optional[List[Any]]) -> str:
        if values is None:
            return f"more than {_MOST_PRINTED:,} values; --outputs saves them"
        return " ".join("nan" if value is None else f"{value:.6g}" for value in values)

    return [f"{plain_name(name)}: {text(values)}" for name, values in printable.items()]
