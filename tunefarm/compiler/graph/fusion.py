"""Which nodes share a kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tunefarm.compiler.graph.definition import Conv, Join, Node, Operator
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.operators import ELEMENTWISE, halves, is_step, keeps_order, recognise

RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_CHEAP = ELEMENTWISE | {"Concat", "Erf", "Pow", "Slice", "Sqrt", "Transpose"}
_LONGEST_GROUP = 16
TO_LAST = (0, 2, 3, 1)
TO_FIRST = (0, 3, 1, 2)


@dataclass(frozen=True)
class Group:
    members: tuple[int, ...]
    """Indices of nodes, in order. Only the last one's results are used outside the group."""
    operator: Operator | None = None
    result: str = ""
    steps: tuple[Node, ...] = ()

    @property
    def on_images(self) -> bool:
        """Whether its kernels can read and write either layout."""
        return self.operator is not None and not (isinstance(self.operator, Conv) and self.operator.matrix)


def fuse(network: Network) -> list[Group]:
    """Every node in exactly one group, the groups in an order in which they can run."""
    return _Fuser(network).groups()


def turns_image(node: Node, network: Network, order: tuple[int, ...]) -> bool:
    is_transpose = node.op == "Transpose" and network.is_image(node.inputs[0])
    return is_transpose and tuple(node.attributes.get("perm", ())) == order


class _Fuser:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.operators = [recognise(node, network) for node in network.nodes]
        self.taken: set[int] = set()

    def groups(self) -> list[Group]:
        found = []
        for index in range(len(self.network.nodes)):
            if index not in self.taken and not self._feeds_concat(index):
                found.append(self._native(index) if self.operators[index] else self._generic(index))
                self.taken.update(found[-1].members)
        return sorted(found, key=lambda group: group.members[-1])

    def _only_consumer(self, index: int) -> int | None:
        name = self.network.nodes[index].outputs[0]
        consumers = self.network.consumers[name]
        return consumers[0] if len(consumers) == 1 and name not in self.network.outputs else None

    def _feeds_concat(self, index: int) -> bool:
        nodes, consumer = self.network.nodes, self._only_consumer(index)
        if consumer is None or nodes[index].op not in ("Resize", "Slice") or nodes[consumer].op != "Concat":
            return False
        return bool(self.operators[index] and self.operators[consumer])

    def _grow(self, first: int, accepts: Callable[[int], bool]) -> list[int]:
        """The longest run of accepted consumers after which no value but the last is needed elsewhere."""
        network, members, closed = self.network, [first], 1
        while len(members) < _LONGEST_GROUP:
            values = [name for index in members for name in network.nodes[index].outputs if name]
            waiting = {index for name in values for index in network.consumers[name]}.difference(members)
            if not waiting or min(waiting) in self.taken or not accepts(min(waiting)):
                break
            members.append(min(waiting))
            if len(waiting) == 1 and not set(values).intersection(network.outputs):
                closed = len(members)
        return members[:closed]

    def _native(self, first: int) -> Group:
        network, operator = self.network, self.operators[first]
        head = network.nodes[first]
        shape, matrix = network.shape(head.outputs[0]), isinstance(operator, Conv) and operator.matrix
        members = self._grow(first, lambda index: is_step(network.nodes[index], network, shape, matrix=matrix))
        steps = tuple(network.nodes[index] for index in members[1:])
        if isinstance(operator, Join) and head.op in ELEMENTWISE:
            return Group(tuple(members), operator, operator.pieces[0].source, (head, *steps))
        if isinstance(operator, Join):
            operator, folded = self._fold_pieces(operator)
            members = [*folded, *members]
        elif isinstance(operator, Conv) and not (matrix or operator.depthwise):
            pool = self._only_consumer(members[-1])
            if pool is not None and halves(self.operators[pool]) and all(map(keeps_order, steps)):
                operator, members = replace(operator, pooled=True), [*members, pool]
        return Group(tuple(members), operator, head.outputs[0], steps)

    def _fold_pieces(self, join: Join) -> tuple[Join, list[int]]:
        pieces, folded = [], set()
        for piece in join.pieces:
            producer = self.network.producer.get(piece.source)
            inner = self.operators[producer] if producer is not None and self._feeds_concat(producer) else None
            if producer is not None and isinstance(inner, Join):
                folded.add(producer)
            pieces.append(inner.pieces[0] if isinstance(inner, Join) else piece)
        return Join(tuple(pieces)), sorted(folded)

    def _generic(self, first: int) -> Group:
        if self._may_be_free(first):
            return Group((first,))
        return Group(tuple(self._grow(first, self._is_cheap)))

    def _may_be_free(self, index: int) -> bool:
        node = self.network.nodes[index]
        return node.op in RESHAPES or any(turns_image(node, self.network, order) for order in (TO_LAST, TO_FIRST))

    def _is_cheap(self, index: int) -> bool:
        return self.network.nodes[index].op in _CHEAP and not self.operators[index] and not self._may_be_free(index)
