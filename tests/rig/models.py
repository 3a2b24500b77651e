"""Darknet models with weights, an input, and the outputs that a bundle must give for it."""

import struct
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunefarm.core.arrays import TOLERANCES, relative_error
from tunefarm.core.model import ModelSpec
from tunefarm.core.onnx_runtime import plain_session
from tunefarm.models import load_model
from tunefarm.models.darknet.catalog import BUILT_INS
from tunefarm.models.darknet.cfg import read_cfg
from tunefarm.models.darknet.reader import build_network
from tunefarm.models.darknet.weights import stand_in

SMALL_CFG = Path(__file__).with_name("small.cfg")


@dataclass(frozen=True)
class Case:
    source: str
    weights: Path
    image: np.ndarray
    darknet_outputs: Path | None = None

    def check(self, outputs):
        """Against ONNX Runtime's outputs, and against Darknet's own where there are any."""
        model = load_model(ModelSpec(self.source, weights=str(self.weights)))
        references = [plain_session(model.onnx).run(None, {"input": self.image})]
        if self.darknet_outputs:
            with np.load(self.darknet_outputs) as stored:
                references.append([stored[name] for name in sorted(stored.files)])
        for reference in references:
            for output, wanted in zip(outputs, reference, strict=True):
                assert relative_error(output, wanted) <= TOLERANCES["float32"]


def seeded_case(source, folder):
    """For a built-in model or a cfg. Its weights differ from those of a job that was given none."""
    sections = BUILT_INS[source].sections() if source in BUILT_INS else read_cfg(Path(source))
    network = build_network("seeded", sections, {})
    values = np.zeros(network.layout.count, "<f4")

    def draw(slot):
        drawn = stand_in(replace(slot, start=slot.start + 1))
        values[slot.start : slot.start + drawn.size] = drawn.ravel()
        return drawn

    network.model(draw)
    weights = folder / "seeded.weights"
    weights.write_bytes(struct.pack("<3iq", 0, 2, 0, 0) + values.tobytes())
    return Case(source, weights, np.random.default_rng(0).random(network.input.shape, np.float32))
