import platform

import pytest

from tests.compiler.devices import INT8_CPUS
from tests.compiler.variants.stand_ins import FLAGS, Board


@pytest.fixture(scope="module")
def board(request, tmp_path_factory):
    if platform.machine() != "x86_64":
        pytest.skip("the stand-ins are for an x86 machine")
    is_arm = INT8_CPUS[request.param].cpu.triple.startswith("aarch64")
    if not is_arm and "avx2" not in FLAGS:
        pytest.skip("needs AVX2")
    launcher = request.getfixturevalue("qemu_aarch64") if is_arm else []
    return Board(request.param, tmp_path_factory.mktemp("board"), launcher)
