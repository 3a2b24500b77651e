"""The C runtime's functions, declared for ctypes. tunefarm.h says what they do."""

import ctypes
import json
import math
import os
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_void_p
from typing import Any, Dict, Iterator, List, Mapping, Tuple

from .members import RUNTIME, read_checked
from .peaks import SAMPLE_MS, SAMPLES, measure_peaks, probe_operand
from .tensors import BundleError, Port, RangeError, Tensor

_LAST_STATUS_OF_BAD_INPUT = 3
_OVERFLOW = 8
_ELF_MACHINES = {40: "arm", 62: "x86_64", 183: "aarch64"}
_opened: Dict[bytes, ctypes.CDLL] = {}
"""Bundles that carry the same runtime share one copy, and so one thread pool."""


class CPort(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("bytes", c_size_t),
    )


class CPicture(ctypes.Structure):
    _fields_ = (
        ("pixels", c_void_p),
        ("width", c_int32),
        ("height", c_int32),
        ("row_bytes", c_size_t),
        ("pixel_bytes", c_int32),
        ("on_gpu", c_int32),
    )


class CPlace(ctypes.Structure):
    _fields_ = tuple((name, c_int32) for name in ("left", "top", "width", "height"))


class COutput(ctypes.Structure):
    _fields_ = (("values", c_void_p), ("shape", c_size_t * 3), ("is_half", c_bool))


class CKeypoint(ctypes.Structure):
    _fields_ = (("x", c_float), ("y", c_float), ("confidence", c_float))


class CClass(ctypes.Structure):
    _fields_ = (("score", c_float), ("class_id", c_int32))


class CBox(ctypes.Structure):
    _fields_ = (*((name, c_float) for name in ("x1", "y1", "x2", "y2", "score")), ("class_id", c_int32))


_STATUS = object()
_SIGNATURES: Dict[str, Tuple[Any, List[Any]]] = {
    "tunefarm_error": (c_char_p, []),
    "tunefarm_load": (_STATUS, [c_char_p, POINTER(c_void_p)]),
    "tunefarm_free": (None, [c_void_p]),
    "tunefarm_input": (POINTER(CPort), [c_void_p, c_size_t]),
    "tunefarm_output": (POINTER(CPort), [c_void_p, c_size_t]),
    "tunefarm_set_input": (_STATUS, [c_void_p, c_char_p, c_void_p, c_size_t]),
    "tunefarm_set_picture": (_STATUS, [c_void_p, POINTER(CPicture), POINTER(CPlace)]),
    "tunefarm_run": (_STATUS, [c_void_p, POINTER(c_double)]),
    "tunefarm_get_output": (_STATUS, [c_void_p, c_char_p, c_void_p, c_size_t]),
    "tunefarm_boxes": (_STATUS, [c_void_p, c_float, c_float, POINTER(POINTER(CBox)), POINTER(c_size_t)]),
    "tf_fit_picture": (_STATUS, [c_char_p, c_char_p, POINTER(CPicture), c_void_p, POINTER(CPlace)]),
    "tf_bundle_fit_as": (_STATUS, [c_void_p, c_char_p]),
    "tf_bundle_picture_error": (_STATUS, [c_void_p, POINTER(c_double)]),
    "tf_decoder_new": (_STATUS, [c_char_p, c_size_t, c_size_t, POINTER(c_void_p)]),
    "tf_decoder_free": (None, [c_void_p]),
    "tf_decode_boxes": (
        _STATUS,
        [c_void_p, POINTER(COutput), c_float, c_float, c_size_t, POINTER(POINTER(CBox)), POINTER(c_size_t)],
    ),
    "tf_decode_keypoints": (_STATUS, [c_void_p, c_size_t, POINTER(POINTER(CKeypoint)), POINTER(c_size_t)]),
    "tf_decode_mask": (_STATUS, [c_void_p, c_size_t, POINTER(CBox), c_void_p, c_size_t, c_size_t]),
    "tf_decode_classes": (_STATUS, [c_void_p, POINTER(COutput), c_size_t, POINTER(POINTER(CClass)), POINTER(c_size_t)]),
    "tf_library_open": (_STATUS, [c_void_p, c_size_t, POINTER(c_void_p)]),
    "tf_library_close": (None, [c_void_p]),
    "tf_library_kernel": (_STATUS, [c_void_p, c_char_p, POINTER(c_void_p)]),
    "tf_kernel_run": (_STATUS, [c_void_p, POINTER(c_void_p), c_size_t, c_size_t, POINTER(c_double)]),
    "tf_bundle_time": (_STATUS, [c_void_p, c_size_t, POINTER(c_double)]),
    "tf_bundle_profile": (_STATUS, [c_void_p, c_size_t, c_void_p, POINTER(c_double)]),
    "tf_tensor_new": (_STATUS, [c_char_p, c_int32, POINTER(c_void_p)]),
    "tf_tensor_free": (None, [c_void_p]),
    "tf_tensor_fill": (_STATUS, [c_void_p, c_char_p]),
    "tf_tensor_write": (_STATUS, [c_void_p, c_void_p, c_size_t]),
    "tf_tensor_read": (_STATUS, [c_void_p, c_void_p, c_size_t]),
    "tf_tensor_compare": (_STATUS, [c_void_p, c_void_p, c_size_t, POINTER(c_double)]),
}


def open_runtime(path: str) -> ctypes.CDLL:
    """A function that returns a status raises BundleError instead."""
    try:
        runtime = ctypes.CDLL(path)
    except OSError as error:
        raise BundleError(f"The runtime cannot be loaded: {error}.", bad_input=False) from None

    def raise_failure(status: Any, *_: Any) -> Any:
        if status:
            message = runtime.tunefarm_error().decode("utf-8", "replace")
            if status == _OVERFLOW:
                raise RangeError(message)
            raise BundleError(message, bad_input=status <= _LAST_STATUS_OF_BAD_INPUT)

    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(runtime, name)
        function.argtypes = arguments
        if result is _STATUS:
            function.errcheck = raise_failure
        else:
            function.restype = result
    return runtime


def elf_machine(image: bytes) -> str:
    return _ELF_MACHINES.get(int.from_bytes(image[18:20], "little"), "unknown")


def runtime_of_bundle(folder: str, model: str) -> ctypes.CDLL:
    """The loader's own words for a library of another CPU are "No such file", so that case is told apart first."""
    image = read_checked(folder, RUNTIME)
    needed = elf_machine(image)
    with open("/proc/self/exe", "rb") as interpreter:
        present = elf_machine(interpreter.read(20))
    if needed != present:
        raise BundleError(
            f"{folder}: The bundle was built for {model}: it needs an {needed} CPU, and this machine's is {present}. "
            "Run it on such a board, or tune and export for this machine."
        )
    if image not in _opened:
        _opened[image] = open_runtime(os.path.abspath(os.path.join(folder, RUNTIME)))
    return _opened[image]


@contextmanager
def _c_tensor(runtime: ctypes.CDLL, kind: Mapping[str, Any], on_gpu: bool = False) -> Iterator[c_void_p]:
    handle = c_void_p()
    runtime.tf_tensor_new(json.dumps(kind).encode(), on_gpu, ctypes.byref(handle))
    try:
        yield handle
    finally:
        runtime.tf_tensor_free(handle)


def seeded_tensor(runtime: ctypes.CDLL, operand: Mapping[str, Any]) -> Tensor:
    with _c_tensor(runtime, operand) as handle:
        port = Port(tuple(operand["shape"]), operand["dtype"])
        data = ctypes.create_string_buffer(port.nbytes)
        runtime.tf_tensor_fill(handle, json.dumps(operand).encode())
        runtime.tf_tensor_read(handle, data, port.nbytes)
    return Tensor(port.shape, port.dtype, data.raw)


def relative_error(runtime: ctypes.CDLL, result: Tensor, reference: bytes) -> float:
    """The largest error, over the reference's largest magnitude."""
    error, data = c_double(), bytes(result.data)
    with _c_tensor(runtime, {"shape": result.shape, "dtype": result.dtype}) as handle:
        runtime.tf_tensor_write(handle, data, len(data))
        runtime.tf_tensor_compare(handle, reference, len(reference), ctypes.byref(error))
    return error.value


def peaks_here(runtime: ctypes.CDLL, probes: bytes, on_gpu: bool, most_bytes: int) -> Dict[str, Any]:
    library, kernel, elapsed_ms = c_void_p(), c_void_p(), c_double()

    def probe(name: str, read: int, written: int) -> float:
        runtime.tf_library_kernel(library, name.encode(), ctypes.byref(kernel))
        operand = probe_operand(read)
        with _c_tensor(runtime, operand, on_gpu) as source, _c_tensor(
            runtime, probe_operand(written), on_gpu
        ) as result:
            runtime.tf_tensor_fill(source, json.dumps(operand).encode())
            samples_ms, runs = [], 1
            # The first two only warm up, and find how many runs fill a sample.
            for _ in range(2 + SAMPLES):
                runtime.tf_kernel_run(kernel, (c_void_p * 2)(source, result), 2, runs, ctypes.byref(elapsed_ms))
                samples_ms.append(elapsed_ms.value / runs)
                runs = math.ceil(SAMPLE_MS / max(samples_ms[-1], 1e-4))
        return min(samples_ms[2:])

    runtime.tf_library_open(probes, len(probes), ctypes.byref(library))
    try:
        return measure_peaks(probe, most_bytes)
    finally:
        runtime.tf_library_close(library)
