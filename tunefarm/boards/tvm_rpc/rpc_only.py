"""TVM's RPC code without its compiler, whose import costs seconds and hundreds of megabytes in each process.

Only for a process that needs no more of TVM: packages are put in place without running their `__init__`.
"""

import os
import sys
from importlib import import_module, util
from types import ModuleType


def _bare_package(name: str) -> ModuleType:
    spec = util.find_spec(name)
    if spec is None:
        raise ModuleNotFoundError(f"{name} is not installed")
    sys.modules[name] = util.module_from_spec(spec)
    return sys.modules[name]


def prepare_tracker_import() -> None:
    """The tracker is plain Python, and needs not even TVM's runtime."""
    for name in ("tvm", "tvm.support", "tvm.rpc"):
        _bare_package(name)


def import_rpc() -> None:
    import tvm_ffi

    vars(_bare_package("tvm"))["register_global_func"] = tvm_ffi.register_global_func
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"
    import_module("tvm.base")
    import_module("tvm.rpc")
