"""The PTX of CUDA kernels on int8 codes, against the quantised graph in ONNX Runtime."""

import random
from dataclasses import replace

import pytest

from tests.compiler.variants.draws import as_parts, one_of_each_variant
from tests.ptx.gpu import NANO, NEW_NVRTC, OLD_NVRTC, ORIN, PLAIN_XAVIER, XAVIER, build_ptx
from tests.ptx.opcodes import Fault
from tests.ptx.test_planted_faults import planted
from tunefarm.compiler.graph.definition import definition_of
from tunefarm.compiler.graph.int8_examples import INT8_LAYERS, int8_layer_task
from tunefarm.compiler.reference import checks_of
from tunefarm.compiler.variants.registry import VARIANTS
from tunefarm.compiler.variants.space import space_for

TARGETS = [(ORIN, NEW_NVRTC), (XAVIER, OLD_NVRTC), (NANO, OLD_NVRTC), (ORIN, NEW_NVRTC), (PLAIN_XAVIER, OLD_NVRTC)]


def schedule(variant, *values):
    return VARIANTS[variant].schedule(dict(zip(VARIANTS[variant].knobs, values, strict=True)))


@pytest.mark.parametrize(("turn", "name"), list(enumerate(INT8_LAYERS)), ids=list(INT8_LAYERS))
def test_each_variant_is_right(interpreted, turn, name):
    """The boards take turns, and every other layer lies within wider images."""
    task, (device, nvrtc) = int8_layer_task(name), TARGETS[turn % len(TARGETS)]
    if turn % 2 and not definition_of(task).parts:
        task = as_parts(task)
    for each in one_of_each_variant(task, device, random.Random(name)):
        interpreted.verify(task, each, device, nvrtc)


ASYNC = schedule("gpu_mma_m16n8k32", 2, 8, 16, 4, 32, 2, 3, 1)
EXACT = {
    "copies of 8 bytes": ("narrow", ASYNC, ORIN),
    "copies of 16 bytes, and a split sum": ("deep", schedule("gpu_mma_m16n8k32", 2, 12, 8, 4, 64, 2, 2, 5), ORIN),
    "wmma, and a split sum": ("narrow", schedule("gpu_wmma_s8", 4, 8, 8, 8, 64, 1, 2, 2), XAVIER),
    "wmma of gathered codes": ("grouped and dilated", schedule("gpu_wmma_s8", 2, 4, 8, 4, 16, 0, 1, 1), XAVIER),
    "widened codes": ("narrow", schedule("gpu_staged", 4, 4, 8, 4, 8, 1, 2, 3), NANO),
    "widened single codes": ("strided", schedule("gpu_staged", 4, 4, 16, 2, 8, 0, 1, 1), NANO),
    "a tall window": ("tall depthwise", schedule("gpu_depthwise", 2, 32, 16), ORIN),
    "a long window": ("long depthwise", schedule("gpu_depthwise", 3, 32, 8), NANO),
}


@pytest.mark.parametrize("name", EXACT)
def test_with_no_exponential_every_code_is_the_references(interpreted, name):
    """A trial lets each be off by one, which a wrong rounding would pass."""
    layer, chosen, device = EXACT[name]
    task = int8_layer_task(layer)
    assert space_for(task, device).applies(chosen)
    build = build_ptx(task, chosen, device, NEW_NVRTC if device == ORIN else OLD_NVRTC)
    assert interpreted.run(build, checks_of(task).varied).error == 0


def test_planted_faults_in_the_rounding_the_padding_and_the_alignment_are_found(interpreted):
    task = int8_layer_task("narrow")
    build, check = build_ptx(task, ASYNC, ORIN), checks_of(task).varied
    assert interpreted.run(planted(build, r"cvt\.rni", "cvt.rzi"), check).error > 0
    padding = definition_of(task).operator.padding
    unpadded = {**check.inputs, padding: replace(check.inputs[padding], offset=0, spread=0)}
    assert interpreted.run(build, replace(check, inputs=unpadded)).error > 0.1
    with pytest.raises(Fault, match="misaligned access of 16 bytes"):
        interpreted.run(planted(build, r"(cp\.async\.ca.*), 8, 8;", r"\1, 16, 16;"), check)


def test_a_chain_needs_its_own_barriers(interpreted):
    task = int8_layer_task("inverted residual")
    build = build_ptx(task, space_for(task, ORIN).default(), ORIN)
    with pytest.raises(Fault, match=r"races|uninitialised"):
        interpreted.run(planted(build, r"bar\.sync\s+0;", ""), checks_of(task).varied)
