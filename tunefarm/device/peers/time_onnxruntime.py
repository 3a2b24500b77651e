"""Times model.onnx in ONNX Runtime, with its CUDA provider where it has one and the board's GPU is wanted."""

import json
import statistics
import sys
import time
from typing import Any, Dict, List

TYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def runs_ms(session: Any, binding: Any, span_s: float) -> List[float]:
    samples_ms: List[float] = []
    ends_at = time.perf_counter() + span_s
    while len(samples_ms) < 2 or time.perf_counter() < ends_at:
        started = time.perf_counter()
        session.run_with_iobinding(binding)
        samples_ms.append(1000 * (time.perf_counter() - started))
    return samples_ms


def measure(on_gpu: bool, threads: int, warm_s: float, timed_s: float) -> Dict[str, Any]:
    try:
        import numpy
        import onnxruntime
    except ImportError as error:
        return {"reason": f"the agent's Python cannot import it ({error})"}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    providers = [CUDA, CPU] if on_gpu and CUDA in onnxruntime.get_available_providers() else [CPU]
    started = time.perf_counter()
    session = onnxruntime.InferenceSession("model.onnx", options, providers=providers)
    build_s = time.perf_counter() - started
    place = "cuda" if CUDA in session.get_providers() else "cpu"
    # As for the other engines, the tensors are in place beforehand and copies are not counted.
    binding, inputs = session.io_binding(), []
    for port in session.get_inputs():
        values = numpy.random.RandomState(0).random_sample(port.shape)
        inputs.append(numpy.asarray(values, TYPES.get(port.type, port.type[len("tensor(") : -1])))
        binding.bind_cpu_input(port.name, inputs[-1])
    for port in session.get_outputs():
        binding.bind_output(port.name, place)
    runs_ms(session, binding, 0)
    print("Starting inference")
    runs_ms(session, binding, warm_s)
    median_ms = statistics.median(runs_ms(session, binding, timed_s))
    return {"version": onnxruntime.__version__, "place": place, "build_s": build_s, "median_ms": median_ms}


if __name__ == "__main__":
    print("tunefarm result:", json.dumps(measure(**json.loads(sys.argv[1]))))
