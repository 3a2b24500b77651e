"""Convolution on a GPU as an implicit matrix product."""

from tunefarm.compiler.loops.kernel import Kernel
from tunefarm.compiler.loops.kernel_body import KernelBody, digits
from tunefarm.compiler.loops.nest import Expr
from tunefarm.compiler.variants.cuda.conv_matrix import ConvMatrix
from tunefarm.compiler.variants.cuda.gemm.product import Product, multiply
from tunefarm.compiler.variants.cuda.gemm.space import GpuGemm, Tiling
from tunefarm.compiler.variants.variant import Knobs


def kernel(choices: GpuGemm, knobs: Knobs) -> Kernel:
    body, conv = KernelBody(choices.definition, choices.device), choices.operator
    matrix, step_size = ConvMatrix(body, conv), knobs["step"]

    def left_at(group: Expr, row: Expr, step: Expr, depth: Expr) -> tuple[Expr, Expr]:
        if matrix.channels % step_size:
            return matrix.at(group, row, *digits(step * step_size + depth, conv.window.taps, matrix.channels))
        # A step lies within one tap, so the whole block shares the division.
        tap, part = digits(step, conv.window.taps, matrix.channels // step_size)
        return matrix.at(group, row, tap, part * step_size + depth)

    tiling = Tiling(choices.shape, knobs)
    multiply(
        body.nest, Product(matrix.source.buffer, left_at, body.pack_panels(conv, tiling.width), matrix.put), tiling
    )
    return body.kernel()
