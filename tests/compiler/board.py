"""Runs builds on the board's runtime, as the agent does. As a program, it does so for a file of them."""

import ctypes
import dataclasses
import json
import pickle
import sys
from pathlib import Path

from tunefarm.core.runner import Timing
from tunefarm.device.onboard.native import new, number, open_runtime


class Loaded:
    def __init__(self, runtime, build, check):
        self.runtime = runtime
        self.library = new(runtime.tf_library_open, build.library, len(build.library))
        self.kernel = new(runtime.tf_library_kernel, self.library, build.code.name.encode())
        request = check.request(build, Timing(), 0)
        recipes = [json.dumps(dataclasses.asdict(each)).encode() for each in (*request.inputs, *request.outputs)]
        self.tensors = [new(runtime.tf_tensor_new, recipe, build.code.device is not None) for recipe in recipes]
        for tensor, recipe in zip(self.tensors[: len(request.inputs)], recipes, strict=False):
            runtime.tf_tensor_fill(tensor, recipe)
        self.outputs = self.tensors[len(request.inputs) :]

    def run_ms(self, runs=1):
        tensors = (ctypes.c_void_p * len(self.tensors))(*self.tensors)
        return number(self.runtime.tf_kernel_run, self.kernel, tensors, len(tensors), runs) / runs

    def error(self, expected):
        runtime = self.runtime
        for tensor in self.outputs:
            runtime.tf_tensor_poison(tensor)
        self.run_ms()
        pairs = zip(self.outputs, expected, strict=True)
        return max(number(runtime.tf_tensor_compare, got, want.data, len(want.data)) for got, want in pairs)

    def close(self):
        for tensor in self.tensors:
            self.runtime.tf_tensor_free(tensor)
        self.runtime.tf_library_close(self.library)


def error_of(runtime, build, check):
    loaded = Loaded(runtime, build, check)
    try:
        return loaded.error(check.expected)
    finally:
        loaded.close()


if __name__ == "__main__":
    runtime = open_runtime(sys.argv[1])
    print(json.dumps([error_of(runtime, *case) for case in pickle.loads(Path(sys.argv[2]).read_bytes())]))
