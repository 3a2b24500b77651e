"""Files that another tool has quantised, as quantised models with the files' own scales."""

from tunefarm.compiler.int8.qdq.lowering import Lowering, is_quantised, lower_qdq

__all__ = ["Lowering", "is_quantised", "lower_qdq"]
