"""A STAND-IN for trtexec: it builds nothing and times nothing, and its figures are made up.

It refuses the flags that its release lacks. A `settings.json` beside it says which release it is and how it behaves.
"""

import json
import os
import sys
import time
from pathlib import Path

here = Path(sys.argv[0]).parent
settings = json.loads((here / "settings.json").read_text())
flags = dict(word.partition("=")[::2] for word in sys.argv[1:])
with (here / "calls.jsonl").open("a") as calls:
    print(json.dumps({"pid": os.getpid(), **flags}), file=calls)


def say(level, text):
    print(f"[01/01/2026-00:00:00] [{level}] {text}", flush=True)


def fail(text):
    say("E", text)
    sys.exit(1)


print(f"&&&& RUNNING TensorRT.trtexec [TensorRT v{settings['release']}] # trtexec", flush=True)
known = {
    "--help",
    "--onnx",
    "--saveEngine",
    "--loadEngine",
    "--warmUp",
    "--duration",
    "--useDLACore",
    "--allowGPUFallback",
}
known |= {"--workspace"} if settings["release"] < 100000 else set()
known |= {"--fp16", "--int8", "--useCudaGraph", "--noDataTransfers"} if settings["release"] < 110000 else set()
if unknown := set(flags) - known:
    fail(f"Unknown option: {unknown}")
if "--onnx" in flags:
    say("I", "[TRT] Trying <b>tactics</b>")
    while (here / "hold").exists():
        time.sleep(0.02)
    model = Path(flags["--onnx"]).read_bytes()
    half = "--fp16" in flags or b"graph_input_cast" in model
    if settings.get("refuses") == ("float16" if half else "float32"):
        fail('[TRT] ModelImporter.cpp:773: While parsing node number 3 [Mod -> "y"]:')
    if "--useDLACore" in flags:
        say("I", "[TRT] ---------- Layers Running on DLA ----------")
        say("I", "[TRT] [DlaLayer] {ForeignNode[Conv_0...Relu_1]}")
        say("I", "[TRT] ---------- Layers Running on GPU ----------")
        say("I", "[TRT] [GpuLayer] Softmax_2")
    Path(flags["--saveEngine"]).write_text(str(settings["ms"] / (2 if half else 1)))
    say("I", "Engine built in 61.5 sec.")
if "--loadEngine" in flags:
    ms = float(Path(flags["--loadEngine"]).read_text())
    say("I", "Starting inference")
    time.sleep(settings.get("busy_s", 0))
    for name, value in (("Latency", ms + 1), ("GPU Compute Time", ms)):
        say("I", f"{name}: min = {value / 2} ms, max = {value * 2} ms, mean = {value * 1.1} ms, median = {value} ms")
