"""`frames.py BUNDLE IMAGE IMAGE` uses a bundle over watched_driver.c, and prints each step's calls and results."""

import array
import ctypes
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

folder, *images = sys.argv[1:]
sys.path.insert(0, folder)
from tunefarm_board import Bundle, Tensor  # noqa: E402
from tunefarm_board.native import time_calls  # noqa: E402

take_calls = ctypes.CDLL("libcuda.so.1").take_calls
take_calls.restype = ctypes.c_char_p
steps = {}


def note(step, result=None):
    steps[step] = {
        "calls": [name for name in take_calls().decode().split() if not name.startswith("cuCtxP")],
        "result": result,
    }


def frame(bundle, image):
    port = bundle.inputs["input"]
    (output,) = bundle.run_tensors({"input": Tensor(port.shape, port.dtype, Path(image).read_bytes())}).values()
    return array.array("f", output.data).tolist()


first = Bundle(folder)
note("load")
note("first image", frame(first, images[0]))
note("second image", frame(first, images[1]))
note("timed", first.benchmark(3))
note("boxes", [first.boxes(0.01), first.boxes(0.01)])
note("profile", time_calls(first.runtime, first._handle, 1))

second = Bundle(folder)
note("interleaved", [frame(second, images[0]), frame(first, images[1]), frame(second, images[1])])
with ThreadPoolExecutor(1) as other:
    first.close()
    note("one freed")
    note("other thread", other.submit(frame, second, images[0]).result())
with ThreadPoolExecutor(1) as third:
    third.submit(second.close).result()
note("both freed")
print(json.dumps(steps))
