"""Each call's time inside the whole model, from the C runtime. The agent's file holds this module too."""

import ctypes
from typing import Any, Callable, Dict


class CallProfile(ctypes.Structure):
    _fields_ = (("ms", ctypes.c_double), ("launches", ctypes.c_uint64), ("scratch_bytes", ctypes.c_uint64))


def time_calls(
    runtime: ctypes.CDLL, bundle: ctypes.c_void_p, rounds: int, check: Callable[[int], object]
) -> Dict[str, Any]:
    """`check` takes the runtime's status."""
    runtime.tf_bundle_call_count.restype = ctypes.c_size_t
    calls, whole_ms = (CallProfile * runtime.tf_bundle_call_count(bundle))(), ctypes.c_double()
    check(runtime.tf_bundle_profile(bundle, ctypes.c_size_t(rounds), calls, ctypes.byref(whole_ms)))
    listed = [{"ms": call.ms, "launches": call.launches, "scratch_bytes": call.scratch_bytes} for call in calls]
    graph_launch = bool(runtime.tf_bundle_has_graph(bundle))
    return {"median_ms": whole_ms.value, "graph_launch": graph_launch, "calls": listed}
