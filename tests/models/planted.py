"""Small detectors whose outputs hold two known boxes, in each of the forms that exporters write."""

import numpy as np
import onnx

from tunefarm.core.model import ModelSpec
from tunefarm.models import load_model
from tunefarm.models.ends import check_head

SIZE = (96, 128)
"""The input's height and width."""
OBJECTS = [(0, 0.9, [20, 16, 60, 72]), (1, 0.8, [70, 30, 120, 80])]
"""Each one's class, score and corners."""
GRID = np.float32(
    [(x, y, stride) for stride in (8, 16, 32) for y in range(SIZE[0] // stride) for x in range(SIZE[1] // stride)]
)
CELLS = len(GRID)
PETS = {"names": "{0: 'cat', 1: 'dog'}", "stride": "32"}
DETECT = PETS | {"task": "detect", "end2end": "False"}


def planted(form="centres", objectness=False, anchors=1, extras=0, on_grid=True):
    """A row a box. The boxes of no object lie on their cells, or else all in one place."""
    grid = np.concatenate([np.tile(GRID[GRID[:, 2] == stride], (anchors, 1)) for stride in (8, 16, 32)])
    cells, strides = grid[:, :2], grid[:, 2:]
    centres = (cells + 0.5) * strides if on_grid else np.full_like(cells, 4)
    sizes = np.full_like(centres, 8)
    scores = np.full((len(grid), 2), 0.001)
    for row, (class_id, score, corners) in zip((85, 107), OBJECTS, strict=True):
        centres[row] = np.add(corners[:2], corners[2:]) / 2
        sizes[row] = np.subtract(corners[2:], corners[:2])
        scores[row, class_id] = score
    boxes = {
        "centres": [centres, sizes],
        "corners": [centres - sizes / 2, centres + sizes / 2],
        "fractions": [centres / SIZE[::-1], sizes / SIZE[::-1]],
        "strides": [centres / strides, sizes / strides],
        "offsets": [centres / strides - cells, np.log(sizes / strides)],
    }[form]
    others = np.random.default_rng(0).normal(0, 9, (len(grid), extras))
    return np.hstack([*boxes, np.ones((len(grid), int(objectness))), scores, others], dtype=np.float32)


def end2end(count):
    rows = np.zeros((count, 6), np.float32)
    rows[:2] = [[*corners, score, class_id] for class_id, score, corners in OBJECTS]
    return rows


def write_model(path, body, constants, outputs, metadata=(), batch=1):
    """`body` is in ONNX's text form, and reads `images`."""
    ports = ", ".join(outputs)
    header = f'<ir_version: 8, opset_import: ["": 17]> m (float[{batch},3,{SIZE[0]},{SIZE[1]}] images) => ({ports})'
    model = onnx.parser.parse_model(f"{header} {{{body}}}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    onnx.helper.set_model_props(model, dict(metadata))
    onnx.save(model, path)
    return path


def write_planted(path, outputs, metadata=(), batch=1):
    """It gives these arrays for each picture of the batch, all but unchanged by the picture."""
    constants = {f"planted{at}": np.float32([array] * batch) for at, array in enumerate(outputs)}
    body = "mean = ReduceMean<keepdims=0>(images) trace = Mul(mean, tiny) "
    body += " ".join(f"output{at} = Add(trace, planted{at})" for at in range(len(outputs)))
    names = [f"output{at}" for at in range(len(outputs))]
    return write_model(path, body, {"tiny": np.array(1e-8, np.float32), **constants}, names, metadata, batch)


def submitted(path, **options):
    """The model, as `submit` loads and checks it."""
    spec = ModelSpec(str(path), **options)
    model = load_model(spec)
    check_head(model, spec)
    return model
