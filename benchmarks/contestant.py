"""One runtime with one model, in a process of its own. For each line read, it takes a turn and prints its time."""

import os
import sys
import time
from collections.abc import Callable

import numpy as np

_TIMED_RUNS = 2


def load(kind: str, path: str, image: np.ndarray) -> Callable[[], list[np.ndarray]]:
    if kind == "onnxruntime":
        from tunefarm.core.onnx_runtime import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return lambda: session.run(None, {session.get_inputs()[0].name: image})
    if kind == "openvino":
        # Importing OpenVINO reports to its makers, unless this module cannot be found.
        sys.modules["openvino_telemetry"] = None
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda: list(request.infer([image], share_inputs=True).values())
    if kind == "tunefarm":
        import tunefarm

        bundle = tunefarm.Bundle(path)
        return lambda: list(bundle.run({next(iter(bundle.inputs)): image}).values())
    os.environ["TVM_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    import tvm

    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu())["main"]
    tensor = tvm.runtime.tensor(image)

    def run() -> list[np.ndarray]:
        result = main(tensor)
        return [one.numpy() for one in ([result] if hasattr(result, "numpy") else result)]

    return run


def main(kind: str, path: str, inputs: str, outputs: str) -> None:
    run = load(kind, path, np.load(inputs))
    np.savez(outputs, *run())
    for _ in sys.stdin:
        run()  # It wakes the threads, and takes the caches back.
        started = time.perf_counter()
        for _ in range(_TIMED_RUNS):
            run()
        print((time.perf_counter() - started) * 1000 / _TIMED_RUNS, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
