"""The PTX that NVRTC makes of every CUDA variant, against each task's reference."""

import random

import pytest

from tests.ptx.cases import CUDA_VARIANTS, PRECISIONS, TARGETS, Case, draw, examples_for
from tests.ptx.opcodes import Fault


def two_cases(name):
    """They differ in as many as they can of precision, NVRTC and board."""
    rng = random.Random(name)
    settings = [(precision, *target) for precision in PRECISIONS for target in TARGETS]
    offered = [each for each in settings if examples_for(name, *each[:2])]
    assert offered, f"{name} takes none of the example layers. Add one to LAYERS."
    rng.shuffle(offered)
    first = offered[0]
    second = max(offered, key=lambda other: sum(a != b for a, b in zip(first, other, strict=True)))
    for precision, device, nvrtc in (first, second):
        yield Case(*draw(name, examples_for(name, precision, device), device, rng), device, nvrtc)


@pytest.mark.parametrize("name", CUDA_VARIANTS)
def test_a_variant_is_right(interpreted, name):
    for case in two_cases(name):
        try:
            interpreted.verify(*case)
        except Fault as fault:
            pytest.fail(f"{case}: {fault}", pytrace=False)
