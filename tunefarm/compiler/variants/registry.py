"""Every variant, and the only place that names one. docs/new-variant.md says how to add or change one."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any

from tunefarm.compiler.graph.definition import Chain, Definition, Operator, Together, definition_of
from tunefarm.compiler.graph.forms.axes import Norm, Permute, Reduce, Scatter, Top
from tunefarm.compiler.graph.forms.head import Head
from tunefarm.compiler.graph.forms.images import Conv, Join, Pool
from tunefarm.compiler.graph.forms.products import Attention, BatchedProduct
from tunefarm.compiler.graph.forms.sampling import Resample, SampledSum
from tunefarm.compiler.graph.merges import source_of
from tunefarm.compiler.graph.sizes import is_planar, reads_codes
from tunefarm.compiler.variants.cpu.atoms import float_atom, product_atom, wide_atom
from tunefarm.compiler.variants.cpu.batched.space import Batched
from tunefarm.compiler.variants.cpu.chain.space import Chained
from tunefarm.compiler.variants.cpu.direct.space import Direct
from tunefarm.compiler.variants.cpu.head.space import Decoding
from tunefarm.compiler.variants.cpu.integer_chain.space import IntegerChain
from tunefarm.compiler.variants.cpu.integer_depthwise.space import IntegerDepthwise
from tunefarm.compiler.variants.cpu.integer_direct.space import IntegerDirect
from tunefarm.compiler.variants.cpu.integer_pool.space import IntegerPool
from tunefarm.compiler.variants.cpu.integer_winograd import methods
from tunefarm.compiler.variants.cpu.integer_winograd.space import IntegerWinograd, suits
from tunefarm.compiler.variants.cpu.mean.space import Mean, is_whole_mean
from tunefarm.compiler.variants.cpu.norm.space import Normalising
from tunefarm.compiler.variants.cpu.permute.space import Permuting
from tunefarm.compiler.variants.cpu.pieces.space import InPieces, IntegerInPieces
from tunefarm.compiler.variants.cpu.plain.space import Copy, Generic
from tunefarm.compiler.variants.cpu.reduce.space import Reducing
from tunefarm.compiler.variants.cpu.sample.space import ByRows, Sampling, is_resize
from tunefarm.compiler.variants.cpu.scatter.space import Updating
from tunefarm.compiler.variants.cpu.sliding.space import Sliding
from tunefarm.compiler.variants.cpu.together.space import Sharing
from tunefarm.compiler.variants.cpu.top.space import Ranking
from tunefarm.compiler.variants.cpu.winograd.space import Winograd
from tunefarm.compiler.variants.cuda.attention.space import GpuAttention, is_fused
from tunefarm.compiler.variants.cuda.batched.space import GpuBatched, atom_for
from tunefarm.compiler.variants.cuda.chain.space import GpuChained
from tunefarm.compiler.variants.cuda.codes import dot_cost
from tunefarm.compiler.variants.cuda.conv.space import GpuConv
from tunefarm.compiler.variants.cuda.direct.space import GpuDirect
from tunefarm.compiler.variants.cuda.head.space import GpuHead
from tunefarm.compiler.variants.cuda.held_norm.space import GpuHeldNorm, can_be_held
from tunefarm.compiler.variants.cuda.mma_chain.space import MmaChained, suits_chain
from tunefarm.compiler.variants.cuda.norm.space import GpuNorm
from tunefarm.compiler.variants.cuda.permute.space import GpuPermuting
from tunefarm.compiler.variants.cuda.plain.space import GpuCopy, GpuPlain
from tunefarm.compiler.variants.cuda.product.atoms import DP4A, FLOATS, HALF2, M8N8K4, M16N8K16, M16N8K32, WMMA_S8, Atom
from tunefarm.compiler.variants.cuda.product.tiling import Prefetch
from tunefarm.compiler.variants.cuda.reduce.space import GpuReducing
from tunefarm.compiler.variants.cuda.sample.space import GpuSampling
from tunefarm.compiler.variants.cuda.scatter.space import GpuUpdating
from tunefarm.compiler.variants.cuda.sliding.space import GpuSliding
from tunefarm.compiler.variants.cuda.together.space import GpuSharing
from tunefarm.compiler.variants.cuda.top.space import GpuRanking
from tunefarm.compiler.variants.cuda.winograd.space import FusedWinograd, GpuWinograd
from tunefarm.compiler.variants.variant import Knob, Traits, Variant
from tunefarm.core.device import Device
from tunefarm.core.errors import TunefarmError
from tunefarm.core.precision import FLOAT32, INT8
from tunefarm.core.tuning import Schedule, Task
from tunefarm.target.instructions import Instruction, multiplier_for
from tunefarm.target.limits import MAX_THREADS, multiprocessor

if TYPE_CHECKING:
    from tunefarm.compiler.loops.kernel import Kernel


def _conv(operator: Operator | None) -> bool:
    return isinstance(operator, Conv) and not operator.depthwise


def _whole_conv(operator: Operator | None) -> bool:
    return _conv(operator) and not _in_pieces(operator)


def _in_pieces(operator: Operator | None) -> bool:
    return isinstance(operator, Conv) and bool(operator.pieces)


def _conv3x3(operator: Operator | None) -> bool:
    if not isinstance(operator, Conv):
        return False
    window = operator.window
    plain = (window.kernel, window.stride, window.dilation, operator.groups) == ((3, 3), (1, 1), (1, 1), 1)
    return plain and operator.channels % FLOAT32.lanes == 0 and min(operator.channels, operator.filters) >= 8


def _depthwise(operator: Operator | None) -> bool:
    return isinstance(operator, Conv) and operator.depthwise


def _is(*kinds: type) -> Callable[[Operator | None], bool]:
    return lambda operator: isinstance(operator, kinds)


def _unfused(operator: Operator | None) -> bool:
    return isinstance(operator, BatchedProduct | Attention) and not is_fused(operator)


def _single(definition: Definition, _: Device) -> bool:
    return definition.weight_format == FLOAT32


def _floats(definition: Definition, _: Device) -> bool:
    return definition.weight_format != INT8


def _codes(definition: Definition, _: Device) -> bool:
    return definition.weight_format == INT8


def _of_floats(definition: Definition, _: Device) -> bool:
    return not reads_codes(definition)


def _of_adjacent_floats(definition: Definition, _: Device) -> bool:
    return not reads_codes(definition) and not is_planar(definition, source_of(definition))


def _of_codes(definition: Definition, _: Device) -> bool:
    return reads_codes(definition)


def _gives_planes(definition: Definition, _: Device) -> bool:
    return not definition.outputs[0].channels_last


def _offers(method: type[GpuConv], atom: Atom, definition: Definition, device: Device) -> bool:
    """Narrow weights get the fastest instruction that works for them, and float32's multiply-add if none does."""
    assert device.gpu is not None
    suits = method == GpuConv or _floats(definition, device)
    return suits and atom.instruction == multiplier_for(definition.weight_format, device.gpu)


def _suits_factors(atom: Atom, definition: Definition, device: Device) -> bool:
    assert device.gpu is not None
    return atom == atom_for(definition, device.gpu)


_SIZE, _SWITCH = Knob(), Knob(0, 1)
_TILE = {"rows": _SIZE, "columns": _SIZE}
_SHARED = {"parallel": _SWITCH}
_BLOCKED = {**_TILE, "block": _SIZE, "staged": _SWITCH, **_SHARED}
_FINISH = {"finish_vectors": Knob(1, 8, neutral=1)}
_SHORT_GELU = {"short_gelu": Knob(0, 1, neutral=0)}
_FETCHING = {"prefetch": Knob(0, 1, neutral=0)}
_DIRECT = {**_BLOCKED, "unroll": _SIZE, **_FINISH, **_SHORT_GELU}
_SHARES = {**_TILE, "block": _SIZE, "shares": _SIZE, "unroll": Knob(1, 8), **_SHARED}
_INTEGER_DIRECT = {**_SHARES, "widen": _SWITCH}
_WINOGRAD = {**_BLOCKED, "panels": _SIZE, "prefetch": _SWITCH}
_SLIDING = {"run": _SIZE, "lanes": _SIZE, "by_channel": _SWITCH, **_SHARED}
_DEPTHWISE = {**_SLIDING, **_FINISH, **_SHORT_GELU}
_BANDS = {"bands": _SIZE, "lanes": Knob(1, 256)}
_BY_ROWS = {"by_rows": Knob(0, 1, neutral=0)}
_GENERIC = {**_SHARED, "sum_outside": Knob(0, 1, neutral=0), "by_piece": Knob(0, 1, neutral=0)}
_THREADS = {"threads": Knob(most=MAX_THREADS)}
_LANES = {**_THREADS, "lanes": Knob(1, INT8.lanes, neutral=1)}
_RUNS = {"run": _SIZE, **_LANES}
_GPU_DIRECT = {**_TILE, **_THREADS, "unrolled": Knob(0, 1, neutral=0)}
_PRODUCT = {**_TILE, "threads_down": _SIZE, "threads_across": _SIZE, "step": _SIZE}
_PIPELINE = {"prefetch": Knob(0, max(Prefetch)), "stages": Knob(1, 6)}
_PRODUCT |= _PIPELINE
_ATTENTION = {"rows": _SIZE, "warps": _SIZE, "step": _SIZE, "width": _SIZE, **_PIPELINE}
_TEAMS = {**_THREADS, "team": _SIZE}
_CHAIN = {**_TILE, "expand_rows": _SIZE, "run": _SIZE}
_STRIPS = {"lanes": _SIZE, "by_channel": _SWITCH, "strips": _SIZE, "by_panel": _SWITCH}
_PANELS = {"run": _SIZE, "columns": _SIZE, **_STRIPS}
_VECTORS = {"lanes": Knob(1, 256), **_SHARED}
_EXPANDING = {**_CHAIN, "expand_columns": _SIZE, **_STRIPS}
_CPU_CHAIN = {**_EXPANDING, **_FINISH}
_INTEGER_CHAIN = {**_EXPANDING, "widen": _SWITCH}
_GPU_CHAIN = {**_CHAIN, "height": _SIZE, "width": _SIZE, "step": _SIZE, **_THREADS}
_SAMPLES = _is(Resample, SampledSum)
_MMA_CHAIN = {"height": _SIZE, "width": _SIZE, "run": _SIZE, "step": _SIZE, "panels": _SIZE, **_THREADS}
_METHODS = {
    GpuConv: (_conv, {**_PRODUCT, "split": Knob(1, 16)}, "cuda.conv.loops:kernel"),
    GpuWinograd: (_conv3x3, _PRODUCT, "cuda.winograd.loops:kernel"),
    FusedWinograd: (_conv3x3, _PRODUCT, "cuda.winograd.loops:fused_kernel"),
}
_ATOMS: dict[str, Atom] = {}


def _product(name: str, revision: int, method: type[GpuConv], atom: Atom, **fixed: Any) -> Variant:
    accepts, knobs, loops = _METHODS[method]
    if atom == HALF2:
        knobs = {**knobs, "interleave": _SWITCH}
    elif method == GpuWinograd:
        knobs = {**knobs, "copy_sums": Knob(0, 1, neutral=0)}
    _ATOMS[name] = atom
    choices = partial(method, atom=atom, **fixed)
    return Variant(name, revision, accepts, knobs, choices, loops, partial(_offers, method, atom))


def _attention(name: str, revision: int, atom: Atom) -> Variant:
    _ATOMS[name] = atom
    knobs = _ATTENTION if atom.warp else {**_ATTENTION, "team": _SIZE}
    choices, offered = partial(GpuAttention, atom=atom), partial(_suits_factors, atom)
    return Variant(name, revision, is_fused, knobs, choices, "cuda.attention.loops:kernel", offered)


def _batched_on_tensor_cores(name: str, revision: int, atom: Atom) -> Variant:
    _ATOMS[name] = atom
    choices, offered = partial(GpuBatched, atom=atom), partial(_suits_factors, atom)
    return Variant(name, revision, _is(BatchedProduct), _PRODUCT, choices, "cuda.batched.loops:kernel", offered)


def _chain(name: str, revision: int, atom: Atom) -> Variant:
    _ATOMS[name] = atom
    choices, offered = partial(MmaChained, atom=atom), partial(suits_chain, atom)
    return Variant(name, revision, _is(Chain), _MMA_CHAIN, choices, "cuda.mma_chain.loops:kernel", offered)


def _integer_winograd(name: str, revision: int, method: methods.Method) -> Variant:
    knobs, choices = {**_SHARES, "depth": _SIZE, "staged": _SWITCH}, partial(IntegerWinograd, method=method)
    return Variant(name, revision, partial(suits, method), knobs, choices, "cpu.integer_winograd.loops:kernel", _codes)


_ALL = (
    Variant("direct", 2, _whole_conv, _DIRECT | _FETCHING, Direct, "cpu.direct.loops:kernel", _floats),
    Variant("pieces", 1, _in_pieces, _DIRECT, InPieces, "cpu.pieces.loops:kernel", _floats),
    Variant(
        "integer_direct", 1, _whole_conv, _INTEGER_DIRECT, IntegerDirect, "cpu.integer_direct.loops:kernel", _codes
    ),
    Variant(
        "integer_pieces", 1, _in_pieces, _INTEGER_DIRECT, IntegerInPieces, "cpu.pieces.integer_loops:kernel", _codes
    ),
    Variant("winograd2", 2, _conv3x3, _WINOGRAD, partial(Winograd, size=2), "cpu.winograd.loops:kernel", _floats),
    Variant("winograd4", 2, _conv3x3, _WINOGRAD, partial(Winograd, size=4), "cpu.winograd.loops:kernel", _single),
    _integer_winograd("integer_winograd2", 1, methods.TWO),
    _integer_winograd("integer_winograd4", 1, methods.FOUR),
    _integer_winograd("integer_winograd_strided", 1, methods.STRIDED),
    Variant("depthwise", 2, _depthwise, _DEPTHWISE, Sliding, "cpu.sliding.loops:kernel", _floats),
    Variant(
        "integer_depthwise", 1, _depthwise, _PANELS, IntegerDepthwise, "cpu.integer_depthwise.loops:kernel", _codes
    ),
    Variant("pool", 2, _is(Pool), {**_SLIDING, **_BY_ROWS}, Sliding, "cpu.sliding.loops:kernel", _of_floats),
    Variant("integer_pool", 1, _is(Pool), _VECTORS, IntegerPool, "cpu.integer_pool.loops:kernel", _of_codes),
    Variant("mean", 1, is_whole_mean, _BANDS, Mean, "cpu.mean.loops:kernel", _of_adjacent_floats),
    Variant("copy", 2, _is(Join), _SHARED, Copy, "cpu.plain.loops:copy_kernel"),
    Variant("norm", 1, _is(Norm), _VECTORS, Normalising, "cpu.norm.loops:kernel"),
    Variant("batched", 2, _is(BatchedProduct, Attention), {**_TILE, **_SHARED}, Batched, "cpu.batched.loops:kernel"),
    Variant("chain", 1, _is(Chain), _CPU_CHAIN, Chained, "cpu.chain.loops:kernel", _floats),
    Variant("integer_chain", 1, _is(Chain), _INTEGER_CHAIN, IntegerChain, "cpu.integer_chain.loops:kernel", _codes),
    Variant("together", 1, _is(Together), {**_TILE, "block": _SIZE}, Sharing, "cpu.together.loops:kernel"),
    Variant("head", 1, _is(Head), {"pixels": _SIZE, **_SHARED}, Decoding, "cpu.head.loops:kernel"),
    Variant("sample", 1, _SAMPLES, {"columns": Knob(1, 256), **_SHARED}, Sampling, "cpu.sample.loops:kernel"),
    Variant(
        "resize", 1, is_resize, {"strips": _SIZE, **_SHARED}, ByRows, "cpu.sample.loops:rows_kernel", _gives_planes
    ),
    Variant("reduce", 1, _is(Reduce), {"lanes": Knob(1, 1024), **_SHARED}, Reducing, "cpu.reduce.loops:kernel"),
    Variant("top", 1, _is(Top), _SHARED, Ranking, "cpu.top.loops:kernel"),
    Variant("scatter", 1, _is(Scatter), _SHARED, Updating, "cpu.scatter.loops:kernel"),
    Variant("permute", 1, _is(Permute), {"block": _SIZE, **_SHARED}, Permuting, "cpu.permute.loops:kernel"),
    Variant("generic", 4, _is(NoneType), _GENERIC, Generic, "cpu.plain.loops:generic_kernel"),
    Variant("gpu_direct", 1, _whole_conv, _GPU_DIRECT, GpuDirect, "cuda.direct.loops:kernel"),
    _product("gpu_staged", 1, GpuConv, FLOATS),
    _product("gpu_staged_winograd2", 1, GpuWinograd, FLOATS),
    replace(_product("gpu_staged_winograd4", 1, GpuWinograd, FLOATS, size=4), offered=_single),
    replace(_product("gpu_fused_winograd", 1, FusedWinograd, FLOATS), offered=_single),
    _product("gpu_half2", 1, GpuConv, HALF2),
    _product("gpu_half2_winograd", 1, GpuWinograd, HALF2),
    _product("gpu_half2_fused_winograd", 1, FusedWinograd, HALF2),
    _product("gpu_mma_m8n8k4", 2, GpuConv, M8N8K4),
    _product("gpu_mma_m16n8k16", 2, GpuConv, M16N8K16),
    _product("gpu_dp4a", 2, GpuConv, DP4A),
    _product("gpu_wmma_s8", 2, GpuConv, WMMA_S8),
    _product("gpu_mma_m16n8k32", 2, GpuConv, M16N8K32),
    Variant("gpu_depthwise", 1, _depthwise, _RUNS, GpuSliding, "cuda.sliding.loops:kernel"),
    Variant("gpu_pool", 1, _is(Pool), {**_RUNS, **_BY_ROWS}, GpuSliding, "cuda.sliding.loops:kernel"),
    Variant("gpu_copy", 1, _is(Join), _LANES, GpuCopy, "cuda.plain.loops:copy_kernel"),
    Variant("gpu_norm", 1, _is(Norm), _TEAMS, GpuNorm, "cuda.norm.loops:kernel"),
    Variant("gpu_held_norm", 1, can_be_held, {**_TEAMS, "lanes": _SIZE}, GpuHeldNorm, "cuda.held_norm.loops:kernel"),
    Variant("gpu_batched", 4, _unfused, _PRODUCT, GpuBatched, "cuda.batched.loops:kernel"),
    _batched_on_tensor_cores("gpu_batched_mma_m8n8k4", 1, M8N8K4),
    _batched_on_tensor_cores("gpu_batched_mma_m16n8k16", 1, M16N8K16),
    _attention("gpu_attention", 1, FLOATS),
    _attention("gpu_attention_mma_m8n8k4", 1, M8N8K4),
    _attention("gpu_attention_mma_m16n8k16", 1, M16N8K16),
    Variant("gpu_chain", 1, _is(Chain), _GPU_CHAIN, GpuChained, "cuda.chain.loops:kernel"),
    _chain("gpu_chain_mma_m8n8k4", 1, M8N8K4),
    _chain("gpu_chain_mma_m16n8k16", 1, M16N8K16),
    _chain("gpu_chain_wmma_s8", 1, WMMA_S8),
    _chain("gpu_chain_mma_m16n8k32", 1, M16N8K32),
    Variant("gpu_together", 1, _is(Together), {**_TILE, **_THREADS}, GpuSharing, "cuda.together.loops:kernel"),
    Variant("gpu_head", 1, _is(Head), {"pixels": _SIZE, **_THREADS}, GpuHead, "cuda.head.loops:kernel"),
    Variant("gpu_sample", 1, _SAMPLES, {**_THREADS, "columns": _SIZE}, GpuSampling, "cuda.sample.loops:kernel"),
    Variant("gpu_reduce", 1, _is(Reduce), {**_THREADS, "team": _SIZE}, GpuReducing, "cuda.reduce.loops:kernel"),
    Variant("gpu_top", 1, _is(Top), _THREADS, GpuRanking, "cuda.top.loops:kernel"),
    Variant("gpu_scatter", 1, _is(Scatter), {**_THREADS, "owners": _SIZE}, GpuUpdating, "cuda.scatter.loops:kernel"),
    Variant("gpu_permute", 1, _is(Permute), {**_TILE, **_THREADS}, GpuPermuting, "cuda.permute.loops:kernel"),
    Variant(
        "gpu_generic",
        3,
        _is(NoneType),
        {**_THREADS, "by_warp": Knob(0, 1, neutral=0)},
        GpuPlain,
        "cuda.plain.loops:generic_kernel",
    ),
)
VARIANTS = {variant.name: variant for variant in _ALL}


def revisions() -> dict[str, int]:
    return {name: variant.revision for name, variant in VARIANTS.items()}


def variant_that_multiplies_by(instruction: Instruction | None) -> Variant:
    """The first, which is the implicit product."""
    return next(VARIANTS[name] for name, atom in _ATOMS.items() if atom.instruction == instruction)


def variants_for(definition: Definition, device: Device) -> list[Variant]:
    family = "cuda." if device.gpu else "cpu."
    own = (each for each in VARIANTS.values() if each.loops.startswith(family))
    return [each for each in own if each.accepts(definition.operator) and each.offered(definition, device)]


def _variant_of(schedule: Schedule, definition: Definition, device: Device) -> Variant | None:
    named = (schedule.variant, schedule.revision)
    return next((each for each in variants_for(definition, device) if (each.name, each.revision) == named), None)


def traits_of(task: Task, schedule: Schedule, device: Device) -> Traits | None:
    """None for a schedule that today's loops do not take."""
    definition = definition_of(task)
    if (variant := _variant_of(schedule, definition, device)) is None:
        return None
    choices, knobs = variant.choices(definition, definition.operator, device), variant.completed(schedule.knobs)
    return choices.estimate(knobs) if variant.in_range(knobs) and choices.is_legal(knobs) else None


def peak_multiple(variant: str, device: Device, of_codes: bool) -> float:
    """How many times the device's float32 peak a variant's instruction reaches, on floats or on int8 codes."""
    is_integer = variant in VARIANTS and VARIANTS[variant].offered is _codes
    if is_integer or (variant == "together" and of_codes):
        step = (wide_atom if "winograd" in variant else product_atom)(device.cpu)
        return step.lanes * step.depth / float_atom(device.cpu).lanes
    atom = _ATOMS.get(variant, DP4A if of_codes and device.gpu else FLOATS)
    if atom == DP4A and device.gpu:
        return max(1, atom.depth / dot_cost(device.gpu))
    if atom.per_cycle and device.gpu:
        return atom.per_cycle / multiprocessor(device.gpu.arch).cores
    return atom.inputs.lanes / FLOAT32.lanes


def real_flops(task: Task, schedule: Schedule, device: Device) -> int:
    traits = traits_of(task, schedule, device)
    return round(task.flops * traits.work) if traits else task.flops


def kernel_for(task: Task, schedule: Schedule, device: Device) -> "Kernel":
    """Imports TVM."""
    definition = definition_of(task)
    if (variant := _variant_of(schedule, definition, device)) is None:
        raise TunefarmError(
            f"This release has no revision {schedule.revision} of {schedule.variant} for {task.name} on "
            f"{device.label}. Resume the job, to tune it again."
        )
    loops = pkgutil.resolve_name(f"{__package__}.{variant.loops}")
    kernel: Kernel = loops(variant.choices(definition, definition.operator, device), variant.completed(schedule.knobs))
    return kernel
