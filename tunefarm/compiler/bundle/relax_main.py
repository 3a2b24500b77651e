"""The program as a Relax function, which makes a bundle's lib.so a model that stock TVM can run."""

from typing import Any

import tvm
from tvm import relax

from tunefarm.compiler.binary.codegen import serialise_vm
from tunefarm.core.device import Device
from tunefarm.core.program import Program, View


def _type(view: View) -> Any:
    return relax.TensorType(list(view.shape), view.dtype)


def relax_module(program: Program, params: list[View]) -> tvm.IRModule:
    builder = relax.BlockBuilder()
    given = [*program.inputs.values(), *params]
    arguments = [relax.Var(f"argument{index}", _type(view)) for index, view in enumerate(given)]
    made = {view.tensor: (view.shape, argument) for view, argument in zip(given, arguments, strict=True)}

    def seen_as(view: View) -> Any:
        shape, value = made[view.tensor]
        return value if tuple(shape) == tuple(view.shape) else builder.emit(relax.op.reshape(value, list(view.shape)))

    with builder.function("main", arguments):
        for call in program.calls:
            types = [_type(view) for view in call.outputs]
            inputs = relax.Tuple([seen_as(view) for view in call.inputs])
            result = builder.emit(relax.call_dps_packed(call.kernel, inputs, types if len(types) > 1 else types[0]))
            for index, view in enumerate(call.outputs):
                value = builder.emit(relax.TupleGetItem(result, index)) if len(types) > 1 else result
                made[view.tensor] = (view.shape, value)
        builder.emit_func_output(relax.Tuple([seen_as(view) for view in program.outputs.values()]))
    return builder.get()


def vm_executable(program: Program, params: list[View], device: Device) -> bytes:
    """`main` takes the inputs and then `params`, and returns a tuple of the outputs."""
    return serialise_vm(relax_module(program, params), device)
