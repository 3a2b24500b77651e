"""The program as a Relax function, which makes a bundle's lib.so a model that stock TVM can run."""

from typing import Any

import tvm
from tvm import relax

from tunefarm.core.program import Program, View


def relax_module(program: Program) -> tvm.IRModule:
    """`main` takes the inputs and then the parameters, and returns a tuple of the outputs."""
    builder = relax.BlockBuilder()
    weights = [View(name, array.shape, array.dtype.name) for name, array in program.params.items()]
    given = [*program.inputs.values(), *weights]
    types = [relax.TensorType(list(view.shape), view.dtype) for view in given]
    arguments = [relax.Var(f"argument{index}", kind) for index, kind in enumerate(types)]
    made = {view.tensor: (view.shape, argument) for view, argument in zip(given, arguments, strict=True)}

    def seen_as(view: View) -> Any:
        shape, value = made[view.tensor]
        return value if tuple(shape) == tuple(view.shape) else builder.emit(relax.op.reshape(value, list(view.shape)))

    with builder.function("main", arguments, pure=False):
        for call in program.calls:
            # Several calls may each write some channels of one tensor.
            for view in (view for view in call.outputs if view.tensor not in made):
                room = relax.op.builtin.alloc_tensor(relax.ShapeExpr(list(view.shape)), view.dtype, 0)
                made[view.tensor] = (view.shape, builder.emit(room))
            tensors = [seen_as(view) for view in (*call.inputs, *call.outputs)]
            builder.emit(relax.Call(relax.ExternFunc(call.kernel), tensors, ty_args=[relax.TupleType([])]))
        builder.emit_func_output(relax.Tuple([seen_as(view) for view in program.outputs.values()]))
    return builder.get()
