"""Devices and small scheduled functions for these tests."""

import numpy as np
from tvm import s_tir, te

from tunefarm.core.device import Cpu, Device, Gpu
from tunefarm.sim.kernels import THIS_CPU

ARM = Cpu("aarch64-linux-gnu", "cortex-a57", 4, "2.27", ("+neon",))
HERE = Device("this machine", THIS_CPU)
SHAPE = (6, 256)


def jetson(route="source", arch="sm_53", cuda="10.2", cpu=ARM):
    return Device("Jetson Nano", cpu, Gpu(arch, 1, cuda, route))


def softmax(on_gpu, threads=64):
    """On a GPU: three kernels and two workspaces, with warp shuffles, shared memory and vectors."""
    data = te.placeholder(SHAPE, name="data")
    one, other = te.reduce_axis((0, SHAPE[1])), te.reduce_axis((0, SHAPE[1]))
    top = te.compute(SHAPE[:1], lambda row: te.max(data[row, one], axis=one), name="top")
    total = te.compute(SHAPE[:1], lambda row: te.sum(te.exp(data[row, other] - top[row]), axis=other), name="total")
    out = te.compute(SHAPE, lambda row, column: te.exp(data[row, column] - top[row]) * 0.1 / total[row], name="out")
    schedule = s_tir.Schedule(te.create_prim_func([data, out]))
    for name, lanes in (("top", threads), ("total", 16), ("out", 4)) if on_gpu else ():
        row, column = schedule.get_loops(schedule.get_sblock(name))
        outer, inner = schedule.split(column, [None, lanes])
        schedule.bind(row, "blockIdx.x")
        schedule.bind(outer if name == "out" else inner, "threadIdx.x")
        if name == "out":
            schedule.vectorize(inner)
    return schedule.mod["main"]


def softmax_of(data):
    raised = np.exp(data - data.max(axis=1, keepdims=True))
    return raised * 0.1 / raised.sum(axis=1, keepdims=True)


def elementwise(compute, shape=SHAPE, lanes=1):
    """`compute(data)` gives a tensor, which becomes one GPU kernel."""
    data = te.placeholder(shape, name="data")
    out = compute(data)
    schedule = s_tir.Schedule(te.create_prim_func([data, out]))
    *inlined, last = schedule.get_child_blocks(schedule.get_sblock("root"))
    for block in inlined:
        schedule.compute_inline(block)
    blocks, threads, vector = schedule.split(schedule.fuse(*schedule.get_loops(last)), [None, 32, lanes])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")
    schedule.vectorize(vector)
    return schedule.mod["main"]


def kernel_source(body, threads=32, name="k"):
    return (
        f'extern "C" __global__ void __launch_bounds__({threads}) {name}(float* __restrict__ a, int n) {{\n{body}\n}}\n'
    )
