"""The known-answer task: one that always works, so that a failure on it is the board's or the builder's."""

from functools import cache

from tunefarm.compiler.graph.examples import Graph
from tunefarm.compiler.graph.partition import find_tasks
from tunefarm.core.tuning import Task


@cache
def known_answer_task() -> Task:
    """A convolution that is large enough to feel the clock, and small enough to time in a few milliseconds."""
    graph = Graph()
    (task,) = find_tasks(graph.model(graph.conv(graph.input(1, 64, 32, 32), 64, 64, bias=False)))
    return task
