"""From a model to its quantised model, whose operators are those of `graph/integers.py`."""
