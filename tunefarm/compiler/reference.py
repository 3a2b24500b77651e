"""Right answers from ONNX Runtime, which shares no code with our kernels."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from tunefarm.compiler.graph.check_inputs import task_inputs
from tunefarm.compiler.graph.definition import Definition, definition_of
from tunefarm.compiler.graph.integers import DEQUANTISE, QUANTISE
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.onnx_form import kernel_shape, to_onnx
from tunefarm.compiler.graph.operators import rounds_to_whole
from tunefarm.compiler.rounding.policies import POLICIES
from tunefarm.core.arrays import Array, make, relative_error, tolerance_of
from tunefarm.core.model import Model
from tunefarm.core.onnx_runtime import plain_session
from tunefarm.core.operands import TensorType
from tunefarm.core.precision import INT8, Precision
from tunefarm.core.program import SelfTest
from tunefarm.core.runner import Check, Checks, Expected
from tunefarm.core.tuning import Task

# fmt: off
_LONG_SUMS = frozenset({
    "CumSum", "GlobalAveragePool", "GroupNormalization", "InstanceNormalization", "LpNormalization",
    "MeanVarianceNormalization", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Softmax",
})
# fmt: on
"""On a large, flat input, ONNX Runtime's own float32 sums drift far beyond the tolerance."""
_FLIPPED_CODE = 0.01
"""About what one code moves a later result by on a check's inputs, as a share of the largest."""
_NEAR_TIE = 0.05
"""In codes. A CPU's rough activations are off by up to half of that, and float32's rounding by far less."""


def _run(serialised: bytes, inputs: Mapping[str, Array]) -> dict[str, Array]:
    session = plain_session(serialised)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))


def _in_float64(definition: Definition, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """By ONNX's own evaluator, which is numpy."""
    from onnx.reference import ReferenceEvaluator

    def wide(dtype: str) -> str:
        return "float64" if dtype.startswith("float") else dtype

    first, *rest = definition.nodes
    if first.op == "GroupNormalization":
        first = replace(first, attributes={**first.attributes, "stash_type": onnx.TensorProto.DOUBLE})
    widened = replace(
        definition,
        inputs=tuple(replace(each, dtype=wide(each.dtype)) for each in definition.inputs),
        constants=tuple(replace(each, dtype=wide(each.dtype)) for each in definition.constants),
        nodes=(first, *rest),
    )
    feeds = {name: values.astype(wide(values.dtype.name)) for name, values in inputs.items()}
    results = ReferenceEvaluator(to_onnx(widened)).run(None, feeds)
    return {each.name: np.asarray(result, each.dtype) for each, result in zip(definition.outputs, results, strict=True)}


def _task_outputs(definition: Definition, inputs: Mapping[str, Array], in_float64: bool) -> list[Array]:
    """Both in the kernel's layout."""
    feeds = {}
    for argument in definition.inputs:
        values, shape = inputs[argument.name], argument.shape
        if argument.format == INT8:
            values = INT8.narrow(values)
        if argument.channels_last:
            values = values.reshape(shape[0], *shape[2:], -1).transpose(0, 3, 1, 2)
            values = values[:, argument.before : argument.before + shape[1]]
        feeds[argument.name] = np.array(values.reshape(shape), argument.dtype, order="C")
    results = _in_float64(definition, feeds) if in_float64 else _run(to_onnx(definition).SerializeToString(), feeds)
    outputs = []
    for argument in definition.outputs:
        values = results[argument.name]
        if argument.channels_last:
            # A board sets every bit of an output first, so this also checks that the other channels are left alone.
            untouched = -1 if argument.format == INT8 else np.nan
            beside = ((0, 0), (0, 0), (0, 0), (argument.before, argument.after))
            values = np.pad(values.transpose(0, 2, 3, 1), beside, constant_values=untouched)
        outputs.append(np.array(values, argument.stored_as, order="C").reshape(kernel_shape(definition, argument)))
    return outputs


def _one_step(reference: Array) -> float:
    """The tolerance at which whole numbers may differ by one, and not by two."""
    return 1.5 / max(1.0, float(np.abs(reference.astype(np.float64)).max(initial=0)))


def _reads_own_codes(definition: Definition) -> bool:
    rounded: set[str] = set()
    for node in definition.nodes:
        if node.op == DEQUANTISE and node.inputs[0] in rounded:
            return True
        if node.op == QUANTISE or rounded.intersection(node.inputs):
            rounded.update(node.outputs)
    return False


def _flipped_codes(definition: Definition, inputs: Mapping[str, Array], outputs: Sequence[Array]) -> float:
    """How far the outputs move when every code near a tie is rounded up, or down. Later steps can magnify that."""
    zeros = {node.inputs[2] for node in definition.nodes if node.op == QUANTISE}.intersection(inputs)
    errors: list[float] = []
    for nudge in (_NEAR_TIE, -_NEAR_TIE):
        nudged = {**inputs, **{name: inputs[name] + nudge for name in zeros}}
        errors += map(relative_error, _task_outputs(definition, nudged, in_float64=False), outputs)
    return max(filter(math.isfinite, errors), default=0)


def _check(definition: Definition, flat: bool) -> Check:
    operands = task_inputs(definition, flat)
    inputs = {name: make(operand) for name, operand in operands.items()}
    drifts = flat and definition.nodes[0].op in _LONG_SUMS
    outputs = _task_outputs(definition, inputs, in_float64=drifts)
    types = tuple(TensorType(output.shape, output.dtype.name) for output in outputs)
    tolerance = tolerance_of(argument.stored_as for argument in (*definition.inputs, *definition.outputs))
    if any(rounds_to_whole(node) or node.op == QUANTISE for node in definition.nodes):
        tolerance = max([tolerance, *(_one_step(output) for output in outputs if output.dtype.kind in "iu")])
    if _reads_own_codes(definition):
        tolerance = max(tolerance, 1.5 * _flipped_codes(definition, inputs, outputs)) + _FLIPPED_CODE
    expected = tuple(Expected(output.tobytes()) for output in outputs)
    return Check(operands, types, expected, tolerance, definition.weight_format.dtype)


def checks_of(task: Task) -> Checks:
    return Checks(*(_check(definition_of(task), flat) for flat in (False, True)))


def model_outputs(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    return _run(model.onnx, inputs)


def selftest_of(
    model: Model, network: Network, precision: Precision = "float32", kept: Collection[str] = ()
) -> SelfTest:
    return POLICIES[precision].selftest(model, network, kept, partial(model_outputs, model))
