"""The C runtime, through ctypes. Only the worker process loads it."""

import ctypes
from typing import Any, Dict, Tuple

NO_GPU = 4
NO_MEMORY = 5
COMPILE_FAILED = 6


class NativeError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class GpuRecord(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("arch", ctypes.c_int32),
        ("sms", ctypes.c_int32),
        ("driver_version", ctypes.c_int32),
    )


class PortRecord(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("rank", ctypes.c_size_t),
        ("bytes", ctypes.c_size_t),
    )


STATUS, POINTER, SIZE = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t

# The result's type, then the arguments'.
SIGNATURES: Dict[str, Tuple[Any, ...]] = {
    "tunefarm_error": (ctypes.c_char_p,),
    "tunefarm_load": (STATUS, POINTER, POINTER),
    "tunefarm_output": (ctypes.POINTER(PortRecord), POINTER, SIZE),
    "tunefarm_set_input": (STATUS, POINTER, POINTER, POINTER, SIZE),
    "tunefarm_run": (STATUS, POINTER, POINTER),
    "tunefarm_get_output": (STATUS, POINTER, POINTER, POINTER, SIZE),
    "tf_bundle_picture_error": (STATUS, POINTER, POINTER),
    "tf_bundle_time": (STATUS, POINTER, SIZE, POINTER),
    "tf_gpu_query": (STATUS, POINTER),
    "tf_thread_count": (ctypes.c_int32,),
    "tf_library_open": (STATUS, POINTER, SIZE, POINTER),
    "tf_library_close": (None, POINTER),
    "tf_library_kernel": (STATUS, POINTER, POINTER, POINTER),
    "tf_tensor_new": (STATUS, POINTER, ctypes.c_int32, POINTER),
    "tf_tensor_free": (None, POINTER),
    "tf_tensor_bytes": (SIZE, POINTER),
    "tf_tensor_fill": (STATUS, POINTER, POINTER),
    "tf_tensor_poison": (STATUS, POINTER),
    "tf_tensor_compare": (STATUS, POINTER, POINTER, SIZE, POINTER),
    "tf_kernel_run": (STATUS, POINTER, POINTER, SIZE, SIZE, POINTER),
}


class Runtime:
    def __init__(self, path: str) -> None:
        self.c = ctypes.CDLL(path)
        for name, types in SIGNATURES.items():
            function = getattr(self.c, name)
            function.restype, function.argtypes = types[0], types[1:]

    def check(self, status: int) -> None:
        if status:
            text = self.c.tunefarm_error().decode("utf-8", "replace")
            raise NativeError(status, text or "The kernel reported a failure and gave no reason.")

    def new(self, function: Any, *arguments: object) -> ctypes.c_void_p:
        """Calls a function whose last argument receives a handle."""
        handle = ctypes.c_void_p()
        self.check(function(*arguments, ctypes.byref(handle)))
        return handle

    def number(self, function: Any, *arguments: object) -> float:
        """Calls a function whose last argument receives a double."""
        value = ctypes.c_double()
        self.check(function(*arguments, ctypes.byref(value)))
        return value.value
