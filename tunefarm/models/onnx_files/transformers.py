"""Attention and rotary embeddings, spelt out in the operators that have kernels."""

import math

import numpy as np

from tunefarm.models.graph import attribute
from tunefarm.models.onnx_files.spelling import Spelling

_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)


def attention(new: Spelling) -> None:
    """In the form that becomes one kernel: a product, its scale, one bias, a softmax and a second product."""
    node = new.node
    query = _by_heads(new, new.input(0), "q_num_heads")
    key = _after_past(new, _by_heads(new, new.input(1), "kv_num_heads"), new.input(4))
    value = _after_past(new, _by_heads(new, new.input(2), "kv_num_heads"), new.input(5))
    batch, heads, queries, depth = new.shape(query)
    _, groups, keys, _ = new.shape(key)

    def grouped(x: str) -> str:
        """With the heads that share their keys along an axis of their own, over which the keys broadcast."""
        if groups in (1, heads):
            return x
        outer, own_heads, *matrix = (1,) * (4 - len(new.shape(x))) + new.shape(x)
        return new.op("Reshape", x, [outer, min(groups, own_heads), -1, *matrix])

    def ungrouped(x: str) -> str:
        return new.op("Reshape", x, [batch, heads, queries, -1])

    products = new.op("MatMul", grouped(query), grouped(new.op("Transpose", key, perm=(0, 1, 3, 2))))
    scores = new.op("Mul", products, new.floats(attribute(node, "scale", 1 / math.sqrt(depth))))
    capped = scores
    if (cap := attribute(node, "softcap", 0)) > 0:
        capped = new.op("Mul", new.op("Tanh", new.op("Div", scores, new.floats(cap))), new.floats(cap))
    bias = _bias(new, queries, keys)
    safe_bias, attends = _without_empty_rows(new, bias) if bias else ("", "")
    shares = new.op("Softmax", new.op("Add", capped, grouped(safe_bias)) if bias else capped, axis=-1)
    mixed = ungrouped(new.op("MatMul", shares, grouped(value)))
    if attends:
        mixed = new.op("Mul", mixed, attends)
    if len(new.shape(new.input(0))) == 3:
        mixed = new.op("Reshape", new.op("Transpose", mixed, perm=_SWAP_HEADS_AND_TOKENS), [batch, queries, -1])
    for position, result in enumerate((mixed, key, value)):
        new.give(position, result)
    # Nodes that no output needs are dropped later.
    mode = attribute(node, "qk_matmul_output_mode", 0)
    stage = ungrouped((scores, capped, capped, shares)[mode])
    if mode == 2 and bias:
        # ONNX Runtime gives the lowest float for a hidden score.
        stage = new.op("Max", new.op("Add", stage, bias), new.floats(np.finfo(new.dtype(stage)).min))
    if mode == 3 and attends:
        stage = new.op("Mul", stage, attends)
    new.give(3, stage)


def _by_heads(new: Spelling, x: str, count: str) -> str:
    """As (batch, head, token, depth). `count` is the attribute that says how many heads a 3-D tensor has."""
    if len(new.shape(x)) == 4:
        return x
    apart = new.op("Reshape", x, [*new.shape(x)[:2], attribute(new.node, count), -1])
    return new.op("Transpose", apart, perm=_SWAP_HEADS_AND_TOKENS)


def _after_past(new: Spelling, x: str, past: str) -> str:
    return new.op("Concat", past, x, axis=2) if past else x


def _bias(new: Spelling, queries: int, keys: int) -> str:
    """What is added to the scores, which is minus infinity where a query may not see a key. Empty for nothing."""
    bias = new.input(3)
    hidden = new.floats(-np.inf)
    if bias and new.dtype(bias).kind == "b":
        bias = new.op("Where", bias, new.floats(0), hidden)
    if bias and new.shape(bias)[-1] < keys:
        bias = new.op("Pad", bias, [0, keys - new.shape(bias)[-1]], hidden, [-1])
    for visible in _visible(new, queries, keys):
        bias = new.op("Where", visible, bias or new.floats(0), hidden)
    return bias


def _visible(new: Spelling, queries: int, keys: int) -> list[str]:
    """The conditions on which a query sees a key, beside the mask."""
    found = []
    places = np.arange(keys)
    past = new.shape(new.input(4))[2] if new.input(4) else 0
    own_places = new.op("Add", np.arange(queries)[:, None], past)
    if new.input(6):
        lengths = new.op("Reshape", new.input(6), [-1, 1, 1, 1])
        found.append(new.op("Less", places, lengths))
        own_places = new.op("Add", own_places, new.op("Sub", lengths, queries))
    ahead = 0 if attribute(new.node, "is_causal") else attribute(new.node, "right_window_size", -1)
    if ahead >= 0:
        found.append(new.op("LessOrEqual", places - ahead, own_places))
    if (behind := attribute(new.node, "left_window_size", -1)) >= 0:
        found.append(new.op("GreaterOrEqual", places + behind, own_places))
    return found


def _without_empty_rows(new: Spelling, bias: str) -> tuple[str, str]:
    """A bias that gives no NaN for a query that sees no key, and the factor that makes its result zero, if needed."""
    sees = new.op("Where", new.op("Greater", bias, new.floats(-np.inf)), new.floats(1), new.floats(0))
    attends = new.op("ReduceMax", sees, [-1])
    if (known := new.value(attends)) is not None and known.all():
        return bias, ""
    return new.op("Where", new.op("Greater", attends, new.floats(0)), bias, new.floats(0)), attends


def rotary_embedding(new: Spelling) -> None:
    """Each pair (a, b) of a head's values becomes (a, b) × cos + (b, a) × (-sin, sin)."""
    node = new.node
    x = new.input(0)
    shape = new.shape(x)
    heads_axis = 1
    if len(shape) == 3:
        x = new.op("Reshape", x, [*shape[:2], attribute(node, "num_heads"), -1])
        heads_axis = 2
    *outer, depth = new.shape(x)
    turned = attribute(node, "rotary_embedding_dim") or depth
    pair_axis = 4 if attribute(node, "interleaved") else 3
    part = x if turned == depth else new.op("Slice", x, [0], [turned], [3])
    pairs = new.op("Reshape", part, [*outer, -1, 2] if pair_axis == 4 else [*outer, 2, -1])
    swapped = new.op("Slice", pairs, [1], [-3], [pair_axis], [-1])

    def by_token(cache: str) -> str:
        rows = new.op("Gather", cache, new.input(3)) if new.input(3) else cache
        return new.op("Unsqueeze", rows, [heads_axis, pair_axis])

    signs = new.floats([-1, 1] if pair_axis == 4 else [[-1], [1]])
    straight = new.op("Mul", pairs, by_token(new.input(1)))
    sines = new.op("Mul", by_token(new.input(2)), signs)
    result = new.op("Reshape", new.op("Add", straight, new.op("Mul", swapped, sines)), [*outer, turned])
    if turned < depth:
        result = new.op("Concat", result, new.op("Slice", x, [turned], [depth], [3]), axis=3)
    new.give(0, new.op("Reshape", result, shape))
