"""Makes a model int8 for OpenVINO, by NNCF. It runs in the environment that has those two.

    python -m benchmarks.nncf_int8 MODEL.onnx SAMPLES.npy OUT.xml [INPUTS.npy OUTPUTS.npz]

The arrays hold inputs, joined along the batch. For timing, the recipe is NNCF's default. With INPUTS.npy, it is the
one that NNCF advises for accuracy (`MIXED`), and the outputs for those inputs are written too.
"""

import os
import sys

import numpy as np


def main(source: str, samples: str, written: str, inputs: str = "", outputs: str = "") -> None:
    # Both report to their makers, unless they are told that this is a build server, and cannot find the module for it.
    os.environ.update(NNCF_CI="1", CI="true")
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import nncf
    import openvino

    core = openvino.Core()
    model = core.read_model(source)

    def batches(path: str) -> list[np.ndarray]:
        joined = np.load(path)
        return np.split(joined, len(joined) // model.input().shape[0])

    calibrating = batches(samples)
    preset = nncf.QuantizationPreset.MIXED if inputs else None
    quantised = nncf.quantize(model, nncf.Dataset(calibrating), preset=preset, subset_size=len(calibrating))
    openvino.save_model(quantised, written, compress_to_fp16=False)
    if inputs:
        compiled = core.compile_model(quantised, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        np.savez(outputs, *map(np.stack, zip(*(compiled(each).to_tuple() for each in batches(inputs)), strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
