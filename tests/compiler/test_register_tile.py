"""A CPU's register tile multiplies matrices as its atom describes."""

import numpy as np
import tvm

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.nest import Nest, declare
from tunefarm.compiler.variants.cpu.atoms import Atom
from tunefarm.compiler.variants.cpu.register_tile import RegisterTile

ROWS, COLUMNS, DEPTH = 3, 6, 24


def test_a_tile_whose_last_vector_is_narrower_gives_the_product():
    atom = Atom(4, 1, "float32", "float32")
    nest = Nest()
    left = declare("left", [ROWS, DEPTH], atom.input)
    right = declare("right", [DEPTH, COLUMNS], atom.input)
    result = declare("result", [ROWS, COLUMNS], atom.accumulator)
    tile = RegisterTile(nest, atom, ROWS, COLUMNS)
    tile.add_product(lambda *at: left[at], lambda *at: right[at], DEPTH, unroll=2)
    for cell in tile.cells():
        nest.store(result, cell, tile.at(*cell))
    module = tvm.tirx.build(Kernel(nest.function([left, right, result]), {}, nest.apply).scheduled().mod, "llvm")

    # Their sums are exact in float32.
    random = np.random.default_rng(0)
    factors = [random.integers(-500, 500, shape) for shape in ((ROWS, DEPTH), (DEPTH, COLUMNS))]
    sums = tvm.runtime.tensor(np.ones((ROWS, COLUMNS), atom.accumulator))
    module["main"](*(tvm.runtime.tensor(each.astype(atom.input)) for each in factors), sums)
    assert np.array_equal(sums.numpy(), factors[0] @ factors[1])
