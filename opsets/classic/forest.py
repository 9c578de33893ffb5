"""A tree ensemble's nodes, checked and laid out as tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import F32, F64, I32
from mil2onnx.mil.enums import enum_name
from mil2onnx.mil.types import Array

from .values import zeros

# How a value can relate to a threshold. Each has a column in the table of successors.
EQUAL, LESS, GREATER, MISSING = RELATIONS = range(4)
_TRUE_FOR = {
    "BranchOnValueLessThanEqual": (LESS, EQUAL),
    "BranchOnValueLessThan": (LESS,),
    "BranchOnValueGreaterThanEqual": (GREATER, EQUAL),
    "BranchOnValueGreaterThan": (GREATER,),
    "BranchOnValueEqual": (EQUAL,),
    "BranchOnValueNotEqual": (LESS, GREATER),
}


@dataclass(frozen=True)
class Forest:
    """Trees as tables. Leaves are numbered first, and are their own successors, so a walk can stay there."""

    roots: Array
    depth: int  # The most branches on the way to a leaf.
    features: Array  # By node.
    thresholds: Array  # In the type that values are compared in.
    successors: Array  # By node and relation.
    outputs: Array  # By leaf: the outputs that it adds to, and then what it adds to each.
    values: Array


def read_forest(nodes: Sequence[Any], feature_count: float, output_count: int) -> Forest:
    leaves = [node for node in nodes if node.nodeBehavior == node.LeafNode]
    ordered = leaves + [node for node in nodes if node.nodeBehavior != node.LeafNode]
    numbers = {(node.treeId, node.nodeId): number for number, node in enumerate(ordered)}
    if len(numbers) < len(ordered):
        raise Mil2OnnxError("a tree has two nodes with one id")
    features, thresholds = np.zeros(len(ordered), I32), np.zeros(len(ordered), F64)
    successors = [[number] * len(RELATIONS) for number in range(len(leaves))]
    children: list[set[int]] = [set() for _ in leaves]
    for number, node in enumerate(ordered[len(leaves) :], len(leaves)):
        true = numbers.get((node.treeId, node.trueChildNodeId))
        false = numbers.get((node.treeId, node.falseChildNodeId))
        if true is None or false is None:
            raise Mil2OnnxError(f"node {node.nodeId} of tree {node.treeId} has a child that does not exist")
        if node.branchFeatureIndex >= feature_count:
            raise Mil2OnnxError(f"a node reads feature {node.branchFeatureIndex}, and there is no such input")
        features[number], thresholds[number] = node.branchFeatureIndex, node.branchFeatureValue
        holds = _true_relations(node)
        successors.append([true if relation in holds else false for relation in RELATIONS])
        children.append({true, false})
    roots, depth = _roots_and_depth([node.treeId for node in ordered], children)
    outputs, values = _leaf_tables(leaves, output_count)
    if _are_fp32(thresholds) and _are_fp32(values):
        # Apple's XGBoost converter rounds them so that Core ML compares in fp32, as XGBoost does.
        thresholds = thresholds.astype(F32)
    return Forest(
        np.array(roots, I32), depth, features, thresholds, np.array(successors, I32), outputs, values
    )


def _are_fp32(numbers: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(numbers.astype(F32), numbers, equal_nan=True)


def _true_relations(node: Any) -> tuple[int, ...]:
    behaviour = enum_name(node, "nodeBehavior")
    holds = _TRUE_FOR[behaviour]
    if math.isnan(node.branchFeatureValue):  # No number is less or greater, so each will count as equal.
        holds = (EQUAL,) if behaviour == "BranchOnValueNotEqual" else ()
    return (*holds, MISSING) if node.missingValueTracksTrueChild else holds


def _roots_and_depth(trees: Sequence[int], children: Sequence[set[int]]) -> tuple[list[int], int]:
    have_parents = set().union(*children)
    if len(have_parents) < sum(map(len, children)):
        raise Mil2OnnxError("a tree has a node with two parents")
    roots = sorted((n for n in range(len(trees)) if n not in have_parents), key=trees.__getitem__)
    level, levels, reached = roots, 0, 0
    while level:
        levels, reached = levels + 1, reached + len(level)
        level = [child for node in level for child in children[node]]
    if reached < len(trees) or len(roots) != len(set(trees)):
        raise Mil2OnnxError("a tree has a cycle, or more than one root")
    return roots, levels - 1


def _leaf_tables(leaves: Sequence[Any], output_count: int) -> tuple[Array, Array]:
    shape = len(leaves), max(1, *(len(leaf.evaluationInfo) for leaf in leaves))
    outputs, values = zeros(shape, I32), zeros(shape)
    for row, leaf in enumerate(leaves):
        for column, entry in enumerate(leaf.evaluationInfo):
            if entry.evaluationIndex >= output_count:
                raise Mil2OnnxError(f"a leaf adds to output {entry.evaluationIndex} of {output_count}")
            outputs[row, column], values[row, column] = entry.evaluationIndex, entry.evaluationValue
    return outputs, values
