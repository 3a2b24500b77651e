"""TVM's RPC package without its compiler, whose import costs seconds and hundreds of megabytes in each process."""

import os
import sys
from importlib import import_module, util


def import_rpc() -> None:
    """Puts the `tvm` package in place without running its `__init__`. Only for a process that needs no more of TVM."""
    import tvm_ffi

    spec = util.find_spec("tvm")
    if spec is None:
        raise ModuleNotFoundError("apache-tvm is not installed")
    package = sys.modules["tvm"] = util.module_from_spec(spec)
    vars(package)["register_global_func"] = tvm_ffi.register_global_func
    os.environ["TVM_USE_RUNTIME_LIB"] = "1"
    import_module("tvm.base")
    import_module("tvm.rpc")
