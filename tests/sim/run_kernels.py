"""`run_kernels.py FOLDER` runs each NAME.so on NAME.npy with the board's runtime, and writes NAME.out.npy."""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

folder = Path(sys.argv[1])
runtime = ctypes.CDLL(str(folder / "runtime"))
runtime.tunefarm_error.restype = ctypes.c_char_p


def call(name, *arguments):
    if runtime[name](*(ctypes.c_size_t(item) if isinstance(item, int) else item for item in arguments)):
        sys.exit(runtime.tunefarm_error().decode())


def opened(name, *arguments):
    handle = ctypes.c_void_p()
    call(name, *arguments, ctypes.byref(handle))
    return handle


for path in folder.glob("*.so"):
    data, image = np.load(path.with_suffix(".npy")), path.read_bytes()
    kernel = opened("tf_library_kernel", opened("tf_library_open", image, len(image)), path.stem.encode())
    described = json.dumps({"shape": data.shape, "dtype": "float32"}).encode()
    tensors = [opened("tf_tensor_new", described, 1) for _ in range(2)]
    call("tf_tensor_write", tensors[0], data.tobytes(), data.nbytes)
    call("tf_kernel_run", kernel, (ctypes.c_void_p * 2)(*tensors), 2, 1, ctypes.byref(ctypes.c_double()))
    call("tf_tensor_read", tensors[1], data.ctypes, data.nbytes)
    np.save(path.with_suffix(".out.npy"), data)
