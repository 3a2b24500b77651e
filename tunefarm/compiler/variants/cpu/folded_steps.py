"""A quantised task's elementwise steps on a CPU, with all that is the same for each pixel of a channel folded together.

A Dequantise, a Clip and a Quantise become one multiply-add and two bounds. Their constants read no pixel, so LLVM
works them out before the loops over the pixels.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, mul

from tvm import tirx

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.integers import DEQUANTISE, QUANTISE
from tunefarm.compiler.loops import rough
from tunefarm.compiler.loops.kernel_body import KernelBody
from tunefarm.compiler.loops.nest import ZERO, Expr, number
from tunefarm.compiler.loops.vectors import converted, held, in_scratch, intrinsic, lanes_of, ramp
from tunefarm.compiler.variants.cpu import packing
from tunefarm.core.precision import INT8

_LOWEST, _HIGHEST = -128, 127
_ROUNDER = 1.5 * 2**23
"""Added to a float, it leaves the nearest whole number."""
_ROUNDING_FEATURES = frozenset({"+sse4.2", "+avx", "+avx2", "+avx512f"})
_ROUGH = {"Sigmoid": rough.SIGMOID, "Silu": rough.SILU, "Mish": rough.MISH, "Gelu": rough.GELU}

Spread = Callable[[Expr], Expr]
"""From a constant, which is a number or has a lane for each channel, to a vector with a lane for each result."""


def _either(combine: Callable[[Expr, Expr], Expr], one: Expr, other: Expr) -> Expr:
    return other if one is None else one if other is None else combine(one, other)


@dataclass(frozen=True)
class Linear:
    """A sum of vectors, each times a constant, plus a constant, within bounds. A constant that is None does nothing."""

    terms: tuple[tuple[Expr, Expr], ...] = ()
    offset: Expr = None
    low: Expr = None
    high: Expr = None
    """It is applied last."""
    is_code: bool = False
    """It has still to be saturated and rounded."""

    @staticmethod
    def of(vector: Expr) -> "Linear":
        return Linear(((vector, None),))

    @property
    def is_plain(self) -> bool:
        return self.low is None and self.high is None and not self.is_code

    def times(self, factor: Expr) -> "Linear":
        """If there are bounds, the factor must be positive."""
        terms = tuple((vector, _either(mul, scale, factor)) for vector, scale in self.terms)
        offset, low, high = (None if each is None else each * factor for each in (self.offset, self.low, self.high))
        return Linear(terms, offset, low, high)

    def plus(self, amount: Expr) -> "Linear":
        low, high = (None if bound is None else bound + amount for bound in (self.low, self.high))
        return Linear(self.terms, _either(add, self.offset, amount), low, high)

    def added(self, other: "Linear") -> "Linear":
        """Both must be plain."""
        return Linear(self.terms + other.terms, _either(add, self.offset, other.offset))

    def within(self, low: Expr, high: Expr) -> "Linear":
        raised = None if self.high is None else _either(tirx.max, self.high, low)
        return Linear(self.terms, self.offset, _either(tirx.max, self.low, low), _either(tirx.min, raised, high))


def _whole_activations(steps: Sequence[Node]) -> list[Node]:
    """With a SiLU or a Mish that is spelt out as one step."""
    makers = {step.outputs[0]: step for step in steps}

    def made_by(name: str, *ops: str) -> str:
        for op in ops:
            name = makers[name].inputs[0] if name in makers and makers[name].op == op else ""
        return name

    def whole(step: Node) -> Node:
        for x, gate in (step.inputs, step.inputs[::-1]) if step.op == "Mul" else ():
            for op, spelt in (("Silu", ("Sigmoid",)), ("Mish", ("Tanh", "Softplus"))):
                if made_by(gate, *spelt) == x:
                    return Node(op, (x,), step.outputs)
        return step

    kept = [whole(steps[-1])]
    for step in reversed(steps[:-1]):
        if any(step.outputs[0] in later.inputs for later in kept):
            kept.insert(0, whole(step))
    return kept


class FoldedSteps:
    def __init__(self, body: KernelBody, spread: Spread) -> None:
        self._body, self._spread = body, spread
        self._hold = partial(held, body.nest)
        self._on_arm64 = body.device.cpu.triple.startswith("aarch64")

    def run(self, values: dict[str, Linear]) -> Linear:
        """`values` has the operator's result and all else that the steps read."""
        definition = self._body.definition
        result = values[definition.result]
        makes_codes = definition.outputs[0].format == INT8
        for step in _whole_activations(definition.steps) if makes_codes and definition.steps else definition.steps:
            operands = [values.get(name, Linear()) for name in step.inputs]
            result = self._folded(step, operands, makes_codes) or self._unfolded(step, operands)
            values[step.outputs[0]] = result
        return result

    def _folded(self, step: Node, operands: list[Linear], roughly: bool) -> Linear | None:
        x, *others = operands
        if roughly and (function := _ROUGH.get(step.op)):
            return self._roughly(rough.TANH_GELU if step.attributes.get("approximate") == "tanh" else function, x)
        if step.op in ("Add", "Sum"):
            return reduce(Linear.added, map(self._plain, operands))
        if step.op == "Mul" and not x.terms:
            x, others = others[0], [x]
        if not x.terms or any(each.terms or not each.is_plain for each in others):
            return None
        constants = [each.offset for each in others]
        if step.op == "Mul":
            return self._plain(x).times(constants[0])
        if step.op not in (DEQUANTISE, QUANTISE, "Relu", "Clip"):
            return None
        x = self._plain(x) if x.is_code else x
        if step.op in ("Relu", "Clip"):
            return x.within(ZERO, None) if step.op == "Relu" else x.within(*(*constants, None, None)[:2])
        return replace(x.times(constants[0]).plus(constants[1]), is_code=step.op == QUANTISE)

    def _roughly(self, function: rough.Activation, x: Linear) -> Linear:
        argument = self.floats(self._plain(x).times(number(function.before)))
        result = function.compute(rough.Rough(self._body.nest, self._nearest), argument)
        return Linear.of(self._hold(result)).times(number(function.after))

    def _nearest(self, x: Expr) -> Expr:
        """The whole numbers nearest to small floats."""
        if self._on_arm64 or _ROUNDING_FEATURES.intersection(self._body.device.cpu.mattr):
            return intrinsic("roundeven", "float32", x)
        return self._hold(self._hold(x + number(_ROUNDER)) - number(_ROUNDER))

    def _unfolded(self, step: Node, operands: list[Linear]) -> Linear:
        nest = self._body.nest
        named = {name: each for name, each in zip(step.inputs, operands, strict=True) if name}
        lanes = lanes_of(self._spread(ZERO))
        buffers = {name: in_scratch(nest, self.floats(each)) for name, each in named.items()}
        result = nest.scratch("result", lanes)
        with nest.vector(lanes) as lane:
            values = {name: buffer[lane] for name, buffer in buffers.items()}
            nest.store(result, lane, self._body.elementwise.run([step], values))
        return Linear.of(result[ramp(0, lanes)])

    def _plain(self, value: Linear) -> Linear:
        return value if value.is_plain else Linear.of(self._hold(self.floats(value)))

    def floats(self, value: Linear) -> Expr:
        if value.is_code:
            return self._nearest(self.floats(value.within(number(_LOWEST), number(_HIGHEST))))
        total = None if value.offset is None else self._spread(value.offset)
        for vector, scale in value.terms:
            if scale is None or total is None:
                total = _either(add, vector if scale is None else vector * self._spread(scale), total)
            else:
                # Left to itself, TVM would fuse a product within the offset instead.
                total = intrinsic("fmuladd", "float32", vector, self._spread(scale), total)
        for bound, compare, name in ((value.low, tirx.max, "maxnum"), (value.high, tirx.min, "minnum")):
            if bound is not None:
                # Each CPU has one instruction for only one of these two ways to treat a NaN.
                limit = self._spread(bound)
                total = intrinsic(name, "float32", total, limit) if self._on_arm64 else compare(total, limit)
        return total

    def codes(self, value: Linear, element: str) -> Expr:
        """As int8 or int16."""
        cpu, nest = self._body.device.cpu, self._body.nest
        if not value.is_code or not (self._on_arm64 or cpu.triple.startswith("x86")):
            return converted(converted(self.floats(value), "int32"), element)
        # Packing saturates at the ends of the element's own range.
        lowest = None if element == INT8.dtype else number(_LOWEST)
        if self._on_arm64:
            bounded = value.within(lowest, None if lowest is None else number(_HIGHEST))
            return packing.on_arm64(nest, self.floats(bounded), element)
        # All that is too large would be converted to the lowest integer. The lower bound can wait until it is packed.
        value = value.within(lowest, number(_HIGHEST))

        def packed(floats: Expr) -> Expr:
            return packing.on_x86(nest, cpu, intrinsic("lrint", "int32", floats), element)

        codes = packed(self.floats(replace(value, low=None)))
        return codes if value.low is None else tirx.max(codes, packed(self._spread(tirx.min(value.low, value.high))))
