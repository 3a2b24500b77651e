"""Times convolutions in cuDNN, through PyTorch: in true float32 or in float16, with cuDNN's own choice of algorithm."""

import json
import sys
from typing import Any, Callable, Dict, List

RUNS, SAMPLES = 10, 5
FIRST_CUDA_WITH_GRAPHS = 11


def has_graphs(torch: Any) -> bool:
    """PyTorch captures them from 1.10, and not with JetPack 4's CUDA."""
    return hasattr(torch.cuda, "graph") and int(torch.version.cuda.split(".")[0]) >= FIRST_CUDA_WITH_GRAPHS


def captured(torch: Any, launch: Callable[[], None]) -> Any:
    """The same launches as a CUDA graph. On a fast GPU, Python takes longer to ask for a convolution than it runs."""
    # cuDNN tries its algorithms in the first call, which a capture forbids. PyTorch wants that on a side stream.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        launch()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return graph


def conv_ms(torch: Any, conv: Dict[str, Any]) -> float:
    image = torch.rand(conv["batch"], conv["channels"], *conv["image"], device="cuda")
    weights = torch.rand(conv["filters"], conv["channels"] // conv["groups"], *conv["kernel"], device="cuda")
    if conv["precision"] == "float16":
        image = image.half().contiguous(memory_format=torch.channels_last)
        weights = weights.half().contiguous(memory_format=torch.channels_last)

    def launch() -> None:
        for _ in range(RUNS):
            torch.nn.functional.conv2d(
                image, weights, None, conv["stride"], conv["pad"], conv["dilation"], conv["groups"]
            )

    run = captured(torch, launch).replay if has_graphs(torch) else launch
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + SAMPLES)]
    # Nothing waits between the samples, so each is queued behind the one before. The first run is not timed.
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    samples_ms = [float(start.elapsed_time(end)) / RUNS for start, end in zip(marks, marks[1:])]
    return sorted(samples_ms)[SAMPLES // 2]


def measure(convs: List[Dict[str, Any]]) -> Dict[str, Any]:
    try:
        import torch
    except ImportError:
        return {"reason": "PyTorch is not installed"}
    cudnn = torch.backends.cudnn
    if not (torch.cuda.is_available() and cudnn.is_available()):
        return {"reason": "this PyTorch has no CUDA or no cuDNN"}
    cudnn.benchmark = True
    cudnn.allow_tf32 = False
    times_ms = [conv_ms(torch, conv) for conv in convs]
    return {"version": cudnn.version(), "pytorch": torch.__version__, "graph_launch": has_graphs(torch), "ms": times_ms}


if __name__ == "__main__":
    print("tunefarm result:", json.dumps(measure(json.loads(sys.argv[1]))))
