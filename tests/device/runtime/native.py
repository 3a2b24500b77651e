"""measure.h through ctypes."""

import ctypes
import json
from contextlib import contextmanager
from ctypes import byref, c_double, c_size_t, c_void_p
from dataclasses import asdict

import numpy as np


class Runtime:
    def __init__(self, path):
        self.c = ctypes.CDLL(str(path))
        self.c.tunefarm_error.restype = ctypes.c_char_p

    def call(self, name, *arguments):
        if getattr(self.c, name)(*arguments):
            raise RuntimeError(self.c.tunefarm_error().decode())

    @contextmanager
    def tensor(self, array):
        handle = c_void_p()
        kind = json.dumps({"shape": array.shape, "dtype": array.dtype.name}).encode()
        self.call("tf_tensor_new", kind, 0, byref(handle))
        self.call("tf_tensor_write", handle, array.tobytes(), c_size_t(array.nbytes))
        yield handle
        self.c.tf_tensor_free(handle)

    def read(self, handle, like):
        array = np.empty(like.shape, like.dtype)
        self.call("tf_tensor_read", handle, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        return array

    def make(self, operand):
        like = np.ones(operand.shape, operand.dtype)
        with self.tensor(like) as handle:
            self.call("tf_tensor_fill", handle, json.dumps(asdict(operand)).encode())
            return self.read(handle, like)

    def compare(self, handle, reference):
        error = c_double()
        self.call("tf_tensor_compare", handle, reference.tobytes(), c_size_t(reference.nbytes), byref(error))
        return error.value

    @contextmanager
    def kernel(self, image, name):
        """Gives a function of tensors that runs the kernel."""
        library, kernel = c_void_p(), c_void_p()
        self.call("tf_library_open", image, c_size_t(len(image)), byref(library))
        self.call("tf_library_kernel", library, name.encode(), byref(kernel))

        def run(*tensors, runs=1):
            array = (c_void_p * len(tensors))(*tensors)
            self.call("tf_kernel_run", kernel, array, c_size_t(len(tensors)), c_size_t(runs), None)

        yield run
        self.c.tf_library_close(library)
