"""Which of a model's tensors are stored in float16. docs/float16.md gives the rules and their reasons."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from tunefarm.compiler.graph.definition import Conv, definition_of
from tunefarm.compiler.graph.fusion import Group
from tunefarm.compiler.graph.network import PRODUCTS, Network
from tunefarm.compiler.graph.operators import RESHAPES
from tunefarm.compiler.graph.plan import Plan
from tunefarm.core.precision import Precision
from tunefarm.core.tuning import Task

_TOWARDS_A_ROOT = RESHAPES | {"Add", "Clip", "GlobalAveragePool", "Max", "ReduceMean", "ReduceSum"}


def _from_softmax(network: Network, name: str) -> bool:
    while (index := network.producer.get(name)) is not None:
        node = network.nodes[index]
        if node.op not in RESHAPES and node.op != "Transpose":
            return node.op == "Softmax"
        name = node.inputs[0]
    return False


def _before_a_layer(network: Network) -> set[str]:
    """The rest decode the last layers' results. Weights on a softmax are decoding too: they take a box's mean."""
    found: set[str] = set()
    for node in reversed(network.nodes):
        is_layer = node.op in PRODUCTS and not (
            node.inputs[1] in network.constants and _from_softmax(network, node.inputs[0])
        )
        if is_layer or found.intersection(node.outputs):
            found.update(node.inputs)
    return found


def _delicate(network: Network) -> set[str]:
    """What a softmax reads; and in a norm that is spelt out, everything from the squares to the root of their sum."""
    found = {node.inputs[0] for node in network.nodes if node.op in ("Softmax", "LogSoftmax")}
    sums: set[str] = set()
    for node in reversed(network.nodes):
        if node.op == "Sqrt":
            sums.add(node.inputs[0])
        elif node.op in _TOWARDS_A_ROOT and node.outputs[0] in sums:
            sums.update(node.inputs)
    return found | sums


def choose_halves(network: Network, groups: Sequence[Group], aliases: Plan, kept: Collection[str]) -> set[str]:
    """Weights, and tensors by the names that own their bytes. `kept` stay in float32, as do their readers' weights."""
    tensor, upstream = aliases.tensor, _before_a_layer(network)
    single = {tensor(name) for name in (*network.inputs, *network.outputs, *_delicate(network), *kept)}
    wanted, readers = set(), defaultdict(list)
    for group in (group for group in groups if group.operator):
        stored = *group.reads(network), *network.nodes[group.members[-1]].outputs
        wanted |= {name for name in stored if name in upstream}.difference(network.constants)
        if isinstance(conv := group.operator, Conv):
            readers[conv.weights].append(conv.source)
    halves = {
        tensor(name) for name in wanted if network.types[name].dtype == "float32" and not _from_softmax(network, name)
    }
    # A kernel with half weights may round its input to half as well.
    guarded = set(map(tensor, kept))
    for weights, sources in readers.items():
        if weights in upstream and not any(tensor(name) in guarded or _from_softmax(network, name) for name in sources):
            halves.add(weights)
    return halves - single


def precision_of(tasks: Iterable[Task]) -> Precision:
    return next((definition_of(task).precision for task in tasks), "float32")


def stored_in_half(tasks: Iterable[Task], plan: Plan) -> frozenset[str]:
    """The weights and tensors that a job's kernels take or give in float16: owners of bytes, and their parts."""
    definitions = {task.workload: definition_of(task) for task in tasks}
    found = set()
    for call in plan.calls:
        definition = definitions[call.workload]
        arguments = zip(call.inputs + call.outputs, definition.inputs + definition.outputs, strict=True)
        for name, argument in (pair for pair in arguments if pair[1].format.is_narrow):
            found |= {plan.tensor(name), name} if argument != argument.whole else {plan.tensor(name)}
    return frozenset(found)
