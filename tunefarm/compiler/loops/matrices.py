"""The operands and results of a batched product, where they lie."""

from tunefarm.compiler.graph.definition import BatchedProduct, Matrices
from tunefarm.compiler.loops.kernel_body import KernelBody, unravel
from tunefarm.compiler.loops.nest import Expr, load, number


def index_in(matrices: Matrices, product: BatchedProduct, batch: Expr, row: Expr, column: Expr) -> Expr:
    place = (*unravel(batch, *product.shape[:-2]), row, column)
    return sum((at * step for at, step in zip(place, matrices.steps, strict=True)), matrices.first)


def finished(body: KernelBody, product: BatchedProduct, total: Expr, batch: Expr, row: Expr, column: Expr) -> Expr:
    value = total if product.scale == 1 else total * number(product.scale)
    for factor in product.factors:
        amount = load(body.buffers[factor.source], 0)
        # The reciprocal is the same for every result, so the compiler works it out once.
        value = value * (number(1) / amount if factor.divides else amount)
    if product.bias is None:
        return value
    return value + load(body.buffers[product.bias.source], index_in(product.bias, product, batch, row, column))
