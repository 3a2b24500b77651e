"""Makes a model int8 for OpenVINO, by NNCF's default recipe. It runs in the environment that has those two.

python -m benchmarks.nncf_int8 MODEL.onnx INPUT.npy OUT.xml
"""

import os
import sys

import numpy as np


def main(model: str, inputs: str, written: str) -> None:
    # Both report to their makers, unless they are told that this is a build server, and cannot find the module for it.
    os.environ.update(NNCF_CI="1", CI="true")
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import nncf
    import openvino

    quantised = nncf.quantize(openvino.Core().read_model(model), nncf.Dataset([np.load(inputs)]), subset_size=1)
    openvino.save_model(quantised, written, compress_to_fp16=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
