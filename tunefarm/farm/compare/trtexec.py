"""trtexec's arguments and its output, for TensorRT 8.0 to 11."""

import re

from tunefarm.device.peers import describe_status

Release = tuple[int, int]

MODEL, ENGINE = "model.onnx", "model.engine"
STRONGLY_TYPED = (11, 0)
"""From here on the model's own types decide, and by default CUDA graphs are on and copies are off."""
WITHOUT_DLA = ((11, 0), (11, 1))
_WHOLE_WORKSPACE = (8, 4)
"""Before this, the builder gets 16 MiB unless told, which rules out its faster kernels."""
_WORKSPACE_MIB = 1024
_PRECISION_FLAGS = {"float32": [], "float16": ["--fp16"], "int8": ["--int8", "--fp16"]}
"""With both, a layer that has no int8 kernel runs in float16, and not in float32."""
_DLA_CORE = "--useDLACore=0"
_REASON_LINES, _REASON_CHARS = 3, 500


def banner(output: str) -> str:
    """8.2.1 is `8201`, and 10.3.0 is `100300`."""
    found = re.search(r"\[TensorRT v(\d+)\]", output)
    return found[1] if found else ""


def release_of(output: str) -> Release | None:
    found = re.fullmatch(r"(?:(\d)(\d)|(\d\d)(\d\d))\d\d", banner(output))
    return (int(found[1] or found[3]), int(found[2] or found[4])) if found else None


def build_arguments(release: Release, precision: str, on_dla: bool = False) -> list[str]:
    workspace = [f"--workspace={_WORKSPACE_MIB}"] if release < _WHOLE_WORKSPACE else []
    types = _PRECISION_FLAGS[precision] if release < STRONGLY_TYPED else []
    place = [_DLA_CORE, "--allowGPUFallback"] if on_dla else []
    return [f"--onnx={MODEL}", f"--saveEngine={ENGINE}", *workspace, *types, *place]


def run_arguments(release: Release, warm_s: float, timed_s: int, on_dla: bool = False) -> list[str]:
    """As tunefarm's frames are timed: with no copies, and as one launch of a CUDA graph, which a DLA cannot join."""
    arguments = [f"--loadEngine={ENGINE}", f"--warmUp={round(1000 * warm_s)}", f"--duration={timed_s}"]
    if on_dla:
        arguments.append(_DLA_CORE)
    if release >= STRONGLY_TYPED:
        return arguments
    return [*arguments, *([] if on_dla else ["--useCudaGraph"]), "--noDataTransfers"]


def placement(output: str) -> str:
    """Where a build for the DLA put the layers. A long log comes without its middle, so they are not counted."""
    if re.search(r"Layers Running on DLA.*\n.*Layers Running on GPU|no layer in the network can run on DLA", output):
        return "Every layer fell back to the GPU"
    if re.search(r"\[GpuLayer\]|falling back to GPU|device type to GPU", output):
        return "Some layers fell back to the GPU"
    if "[DlaLayer]" in output and "Layers Running on GPU" in output:
        return "Every layer runs on the DLA"
    return "Its log does not say whether layers fell back to the GPU"


def median_ms(output: str) -> float | None:
    """Of the GPU's own time."""
    found = re.search(r"GPU Compute Time: min = .*?\bmedian = (\d+(?:\.\d+)?(?:e[+-]\d+)?) ms", output)
    return float(found[1]) or None if found else None


def build_s(output: str) -> float | None:
    found = re.search(r"Engine built in (\d+(?:\.\d+)?) sec", output)
    return float(found[1]) if found else None


def _message(line: str) -> str:
    return re.sub(r"^(?:\[[^\]]*\] ?)+", "", line).strip()


def last_message(output: str) -> str:
    return next((text[:_REASON_CHARS] for line in reversed(output.splitlines()) if (text := _message(line))), "")


def failure(status: int | None, output: str) -> str:
    """Its first errors say the most."""
    errors = [_message(line) for line in output.splitlines() if "[E]" in line and "---" not in line]
    said = " ".join(errors[:_REASON_LINES])[:_REASON_CHARS]
    if status == 0 and not said:
        return "it printed no GPU Compute Time"
    return ": ".join(filter(None, [describe_status(status), said or last_message(output)]))
