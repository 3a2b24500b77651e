"""Three kernels that each meet one limit of a board. `tunefarm.device.onboard.peaks` chooses their sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.nest import ZERO, Buffer, Expr, Nest, declare
from tunefarm.core.device import Device
from tunefarm.core.precision import FLOAT32
from tunefarm.device.onboard import peaks
from tunefarm.target.limits import vector_unit

_THREADS = 256
_GPU_CHAINS = 8
_STEPS_UNROLLED = 32


@contextmanager
def _each_worker(nest: Nest, device: Device, elements: Expr, share: int) -> Iterator[tuple[Expr, Expr]]:
    """A job and a thread within it, where each thread has `share` of the elements. A CPU's job is one thread."""
    if device.gpu is None:
        with nest.loop(elements // share, "parallel") as job:
            yield job, 0
        return
    with nest.loop(elements // (share * _THREADS), "blockIdx.x") as job, nest.loop(_THREADS, "threadIdx.x") as thread:
        yield job, thread


def _multiply_add(nest: Nest, device: Device, source: Buffer, result: Buffer) -> None:
    """Enough chains that none waits for its last result, and few enough to stay in registers."""
    unit = vector_unit(device.cpu)
    chains, lanes, threads = (_GPU_CHAINS, 1, _THREADS) if device.gpu else (unit.registers * 3 // 4, unit.lanes, 1)
    half, quarter = tirx.const(0.5, "float32"), tirx.const(0.25, "float32")
    with _each_worker(nest, device, result.shape[0], chains * lanes) as (job, thread):
        sums = nest.scratch("sums", chains * lanes)

        def for_each(statement: Callable[[Expr, Expr], None]) -> None:
            with nest.unrolled(chains) as chain, nest.vector(lanes) as lane:
                statement(chain * lanes + lane, ((job * chains + chain) * threads + thread) * lanes + lane)

        unrolled = _STEPS_UNROLLED if device.gpu else 1
        for_each(lambda own, index: nest.store(sums, own, source[index]))
        with nest.loop(peaks.CHAIN_LENGTH // unrolled), nest.unrolled(unrolled):
            for_each(lambda own, _: nest.store(sums, own, sums[own] * half + quarter))
        for_each(lambda own, index: nest.store(result, index, sums[own]))


def _read(nest: Nest, device: Device, source: Buffer, result: Buffer) -> None:
    lanes, threads = (FLOAT32.lanes, _THREADS) if device.gpu else (vector_unit(device.cpu).lanes, 1)
    with _each_worker(nest, device, result.shape[0], lanes) as (job, thread), nest.vector(lanes) as lane:
        places = [((job * peaks.READ_FOLD + row) * threads + thread) * lanes + lane for row in range(peaks.READ_FOLD)]
        nest.store(result, (job * threads + thread) * lanes + lane, sum((source[place] for place in places), ZERO))


def _launch(nest: Nest, device: Device, source: Buffer, result: Buffer) -> None:
    share = 1 if device.gpu else peaks.LAUNCH_ELEMENTS // 16
    with _each_worker(nest, device, result.shape[0], share) as (job, thread):
        index = job * (_THREADS if device.gpu else share) + thread
        nest.store(result, index, source[index])


def probe_functions(device: Device) -> dict[str, tirx.PrimFunc]:
    """By name. Each takes an input and an output, of any size that is a multiple of its grain."""
    functions = {}
    for name, write in ((peaks.MULTIPLY_ADD, _multiply_add), (peaks.READ, _read), (peaks.LAUNCH, _launch)):
        nest = Nest()
        buffers = [declare(role, [tirx.Var(f"{role}_size", "int32")]) for role in ("source", "result")]
        write(nest, device, *buffers)
        functions[name] = Kernel(nest.function(buffers), {}, nest.apply).scheduled().mod["main"]
    return functions
