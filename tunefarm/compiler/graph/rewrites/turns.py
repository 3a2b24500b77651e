"""Transposes between images and tokens, as the two that are free where the image is channels-last."""

import math
from collections.abc import Iterator

from tunefarm.compiler.graph.definition import Node
from tunefarm.compiler.graph.fusion import Fuser
from tunefarm.compiler.graph.network import Network
from tunefarm.compiler.graph.operators import RESHAPES, TO_FIRST, TO_LAST, turns_image
from tunefarm.compiler.graph.rewrites.draft import Draft, Shape, before_reshapes
from tunefarm.compiler.graph.strides import Strided, dense, inverse_order, order_of


def with_free_turns(network: Network) -> Network:
    """Respells the transposes from images to tokens and back. One that moves nothing at all becomes a reshape."""
    transposes = [index for index, node in enumerate(network.nodes) if _may_be_freed(node, network)]
    if not transposes:
        return network
    draft = Draft(network)
    groups = Fuser(network).groups()
    in_kernels = {index for group in groups if group.operator for index in group.members}
    on_images = {index for group in groups if group.on_images for index in group.members}
    first_nodes = {group.members[0] for group in groups}

    def may_be_channels_last(image: str) -> bool:
        maker = network.producer.get(image)
        return maker is not None and (maker in on_images or turns_image(network.nodes[maker], network, [TO_FIRST]))

    for index in transposes:
        node = network.nodes[index]
        if index in in_kernels:
            continue
        (source,), (result,), order = node.inputs, node.outputs, order_of(node, network)
        before, after, image = network.shape(source), network.shape(result), before_reshapes(source, network)
        if index in first_nodes and _is_dense(dense(source, before).permuted(order)):
            draft.replace(index, draft.reshaped(source, after, result))
        elif turns_image(node, network):
            continue
        elif may_be_channels_last(image) and _turns_to_last(network.shape(image), before, order):
            draft.replace(index, draft.as_tokens(image, after, result))
        else:
            for reader in _reshapes_to_images(node, network, on_images):
                (made,) = network.nodes[reader].outputs
                draft.replace(reader, draft.as_image(source, network.shape(made), made))
    return draft.finished()


def _reshapes_to_images(transpose: Node, network: Network, on_images: set[int]) -> Iterator[int]:
    """The reshapes of its result that a layer reads as an image, whose channels-last form is the transpose's input."""
    (result,) = transpose.outputs
    undone = inverse_order(order_of(transpose, network))
    for reader in network.consumers[result]:
        node = network.nodes[reader]
        image = node.outputs[0]
        is_read = node.op in RESHAPES and network.is_image(image) and on_images.intersection(network.consumers[image])
        if is_read and _turns_to_last(network.shape(image), network.shape(result), undone):
            yield reader


def _may_be_freed(node: Node, network: Network) -> bool:
    """A turn of an image is free already wherever it can be, unless it moves nothing."""
    if node.op != "Transpose" or not math.prod(shape := network.shape(node.inputs[0])):
        return False
    return not turns_image(node, network) or _is_dense(dense("", shape).permuted(order_of(node, network)))


def _turns_to_last(image: Shape, reshaped: Shape, order: list[int]) -> bool:
    """Whether that reshape and then that transpose put an image's elements in channels-last order."""
    stored = dense("", tuple(image[axis] for axis in TO_LAST)).permuted(list(TO_FIRST))
    view = stored.reshaped(reshaped)
    return view is not None and _is_dense(view.permuted(order))


def _is_dense(view: Strided) -> bool:
    axes = zip(view.shape, view.steps, dense("", view.shape).steps, strict=True)
    return all(size == 1 or step == wanted for size, step, wanted in axes)
