"""Carries the batch through a branch or a loop that all samples take alike."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from mil2onnx.batching.builder import BatchBuilder, starts_with_one
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.inference import TensorInfo
from mil2onnx.graph.nodes import Graph, Node, Tensor

WalkBlock: TypeAlias = Callable[[Graph], None]  # Defines the values of a block in the builder.

VARYING_CONDITION = "its condition differs between samples"


def carry_batch(b: BatchBuilder, node: Node, walk: WalkBlock) -> None:
    """Defines the node's results. Those that can stay shared do, so that a counter or a size still is."""
    rebuild = _branches if node.op == "If" else _loop
    varies = [False] * len(node.outputs)
    while (results := rebuild(b, node, walk, varies)) is None:
        pass
    for y, result, is_varying in zip(node.outputs, results, varies):
        b.define(y, result if is_varying else b.standing_for(y, result), is_varying)


def _mark_varying(b: BatchBuilder, values: Sequence[Tensor], varies: list[bool]) -> bool:
    """Marks the values that vary, and says whether any mark is new: the block must then be built again."""
    new = [index for index, x in enumerate(values) if b.varies(x) and not varies[index]]
    for index in new:
        varies[index] = True
    return bool(new)


def _at_block_edge(b: BatchBuilder, x: Tensor, like: Tensor, varies: bool) -> Tensor:
    """`x` in the form that `like` has at the edge of a block."""
    return b.view(x, stacked=not starts_with_one(like)) if varies else b.shared(x)


def _type(b: BatchBuilder, x: Tensor, varies: bool) -> TensorInfo:
    return x.dtype, b.batch_shape(x.shape, stacked=not starts_with_one(x)) if varies else x.shape


def _branches(b: BatchBuilder, node: Node, walk: WalkBlock, varies: list[bool]) -> list[Tensor] | None:
    """Builds an If for the batch. Returns None if more results vary than `varies` said."""
    branches = {}
    for name in ("then_branch", "else_branch"):
        block = node.attributes[name]
        with b.subgraph() as branches[name]:
            walk(block)
            if _mark_varying(b, block.outputs, varies):
                return None
            branches[name].outputs = [
                _at_block_edge(b, *each) for each in zip(block.outputs, node.outputs, varies)
            ]
    return b.emit(
        "If", [b.shared(node[0])], branches, [_type(b, *each) for each in zip(node.outputs, varies)]
    )


def _loop(b: BatchBuilder, node: Node, walk: WalkBlock, varies: list[bool]) -> list[Tensor] | None:
    """Builds a Loop for the batch. Returns None if more results vary than `varies` said.

    The results are the carried values, and then those that are collected from every turn.
    """
    block: Graph = node.attributes["body"]
    first, carried = [x for x in node.inputs[2:] if x is not None], block.inputs[2:]
    condition, *following = block.outputs
    count = len(carried)
    _mark_varying(b, first, varies)
    with b.subgraph() as body:
        for x, is_varying in zip(block.inputs, [False, False, *varies]):
            tensor = b.input(*_type(b, x, is_varying), x.name)
            b.define(x, tensor if is_varying else b.standing_for(x, tensor), is_varying)
            body.inputs.append(tensor)
        walk(block)
        if b.varies(condition):
            raise Mil2OnnxError(VARYING_CONDITION)
        if _mark_varying(b, following, varies):
            return None
        likes = [*carried, *following[count:]]
        body.outputs = [
            b.shared(condition),
            *(_at_block_edge(b, *each) for each in zip(following, likes, varies)),
        ]
    starts = {2 + index: _at_block_edge(b, *each) for index, each in enumerate(zip(first, carried, varies))}
    types = []
    for index, (y, like) in enumerate(zip(node.outputs, likes)):
        turns = y.shape[:1] if index >= count else ()
        own = y.shape[len(turns) :]
        shape = b.batch_shape(own, stacked=not starts_with_one(like)) if varies[index] else own
        types.append((y.dtype, (*turns, *shape)))
    results = list(b.emit("Loop", b.operands(node, starts), {"body": body}, types))
    for index, y in enumerate(node.outputs[count:], count):
        if varies[index]:  # The axis of the turns has come in front of the batch.
            results[index] = b.regroup(b.move_axis(results[index], 1, 0), (b.size, *y.shape))
    return results
