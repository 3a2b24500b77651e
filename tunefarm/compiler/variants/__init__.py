"""The ways to compute a task. Each has a `space.py`, which needs no TVM, and a `loops.py`. `registry.py` names them."""
