"""Restores a tree ensemble's specification from the table that Apple's compiler makes of it.

The table, `_B0000.DAT`, has a record for each branch, tree by tree and in preorder. Leaves have no records,
and their values lie apart.

Apple does not publish the layout. This follows the notes in apple-cross-toolchain/rules_applecross, whose
authors compiled 714 ensembles with Xcode and matched every file. The boosted trees in
mark-watson/swift-coreml-wisconsin_data_predict_with_model give the same probabilities from their compiled
form as from their source, bit for bit, on 2,000 random rows. That pair has one output.
"""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.readers import schema
from mil2onnx.readers.coremldata import CompiledData
from mil2onnx.readers.espresso.records import Cursor
from mil2onnx.readers.folder import Folder

TYPES = ("treeEnsembleClassifier", "treeEnsembleRegressor")
_SINGLE, _ONE_OF_MANY, _SPARSE, _DENSE = 3, 4, 5, 6  # How the leaves' values are laid out.
_DOUBLES = 8  # Added to that number.
_LEAF = 6  # In Apple's TreeNodeBehavior.
# By the table's family of comparisons: the behaviours that a record's comparison bits choose from.
_BEHAVIOURS = {0: (0, 3), 1: (0, 3), 2: (1, 2), 3: (1, 2), 4: (0, 1, 2, 3, 4, 5)}
_FLAG_BITS = 3  # Whether the true child is a leaf, whether the false one is, and where NaN goes.

_Leaf = list[tuple[int, float]]  # The outputs that it adds to, and what it adds.


class _Layout(NamedTuple):
    """The layout of a record, which is a tag and a threshold. Widths are in bits.

    From its lowest bit, the tag has a feature, flags and a comparison. Its highest bits say where the
    children are.
    """

    record_bytes: int
    feature_width: int
    flags_and_comparison_width: int
    child_width: int
    output_width: int
    family: int


class _UnknownLayoutError(Exception):
    pass


def tree_specification(folder: Folder, compiled: CompiledData) -> Any:
    """The `Model` message that the folder was compiled from, but for the numbers of its nodes."""
    model = schema.message_class("Model")(description=compiled.description_message)
    params = getattr(model, compiled.kind)
    trailer = Cursor(compiled.rest, str(folder.path / "coremldata.bin"))
    _, name, _ = trailer.count(), trailer.text(), trailer.count()
    if compiled.kind == "treeEnsembleClassifier":
        if strings := [trailer.text() for _ in range(trailer.count())]:
            params.stringClassLabels.vector.extend(strings)
        else:
            params.int64ClassLabels.vector.extend([trailer.integer() for _ in range(trailer.count())])
    table = folder.read(name, limits.TREE_TABLE_BYTES)
    try:
        _read_table(Cursor(table, str(folder.locate(name))), params)
    except _UnknownLayoutError:
        raise Mil2OnnxError(
            f"{folder.locate(name)} is damaged, or in a layout that this mil2onnx does not know: "
            "convert the .mlmodel that it came from"
        ) from None
    return model


def _require(condition: object) -> None:
    if not condition:
        raise _UnknownLayoutError


def _read_table(table: Cursor, params: Any) -> None:
    _, form, output_count = table.count(), table.count(), table.count()
    number_type = "<d" if form & _DOUBLES else "<f"
    ensemble = params.treeEnsemble
    ensemble.numPredictionDimensions = output_count
    ensemble.basePredictionValue.extend(np.frombuffer(table.take(8 * output_count), "<d").tolist())
    layout = _Layout(*struct.unpack("<4xH3B2xBxB2x", table.take(16)))
    table.take(16)
    records, roots, outputs = _padded(table, table.count()), _packed(table), _packed(table)
    values = np.frombuffer(_padded(table, table.count() * struct.calcsize(number_type)), number_type)
    _packed(table)  # Where each tree's values start, which their order also tells.
    transform = int.from_bytes(table.take(4), "little")
    _require(output_count and transform < 4)
    params.postEvaluationTransform = transform

    leaves = _leaves(form & ~_DOUBLES, values.tolist(), outputs, output_count, layout)
    branches = list(_branches(records, layout, number_type))
    _require(roots == sorted(set(roots)) and roots[:1] == ([0] if branches else []))
    for tree, (start, end) in enumerate(zip(roots, [*roots[1:], len(branches)])):
        _require(start < end)
        _add_tree(ensemble.nodes, tree, branches[start:end], leaves)
    _require(next(leaves, None) is None)
    if form & _DOUBLES:
        # Trees of one leaf were added to the base, and may have held the only number that is no fp32.
        # This leaf adds nothing that counts, and keeps the comparisons in doubles.
        _add_leaf(ensemble.nodes, len(roots), 0, [(0, math.ulp(0))])


def _padded(table: Cursor, size: int) -> memoryview:
    return table.take(size + -size % 8)[:size]


def _packed(table: Cursor) -> list[int]:
    """Reads a list of integers of any one width, packed from the lowest bit."""
    width, count = struct.unpack("<4xIQ", table.take(16))
    words = table.count()
    if not count:
        return []
    _require(table.count() == words and 1 <= width <= 32 and count * width <= 64 * words)
    bits = np.unpackbits(
        np.frombuffer(table.take(8 * words), np.uint8), count=count * width, bitorder="little"
    )
    return list((bits.reshape(count, width) @ (1 << np.arange(width, dtype=np.int64))).tolist())


def _leaves(
    form: int, values: list[float], outputs: list[int], output_count: int, layout: _Layout
) -> Iterator[_Leaf]:
    """The leaves, in the order in which the records mention them."""
    if form in (_SINGLE, _DENSE):
        _require(len(values) % output_count == 0 and (form == _DENSE or output_count == 1))
        for start in range(0, len(values), output_count):
            yield list(enumerate(values[start : start + output_count]))
        return
    _require(form in (_ONE_OF_MANY, _SPARSE) and len(outputs) == len(values))
    if form == _ONE_OF_MANY:
        yield from ([entry] for entry in zip(outputs, values))
        return
    _require(layout.output_width)
    leaf = []
    for marked, value in zip(outputs, values):
        is_last, output = divmod(marked, 1 << (layout.output_width - 1))
        leaf.append((output, value))
        if is_last:
            yield leaf
            leaf = []


class _Branch(NamedTuple):
    fields: dict[str, Any]  # Of its TreeNode.
    true_is_leaf: bool
    false_is_leaf: bool
    false_offset: int  # From this record to the false child's, if neither child is a leaf.


def _branches(records: memoryview, layout: _Layout, number_type: str) -> Iterator[_Branch]:
    size = layout.record_bytes
    tag_bytes, comparison_width = (
        size - struct.calcsize(number_type),
        layout.flags_and_comparison_width - _FLAG_BITS,
    )
    _require(tag_bytes > 0 and len(records) % size == 0 and layout.family in _BEHAVIOURS)
    _require(comparison_width > 0 and sum(layout[1:4]) <= 8 * tag_bytes)
    behaviours = _BEHAVIOURS[layout.family]
    for start in range(0, len(records) - size, size):  # The last record is empty.
        tag = int.from_bytes(records[start : start + tag_bytes], "little")
        flags, feature = divmod(tag, 1 << layout.feature_width)
        comparison = (flags >> _FLAG_BITS) % (1 << comparison_width)
        _require(comparison < len(behaviours) and feature <= limits.DIMENSION)
        fields = {
            "nodeBehavior": behaviours[comparison],
            "branchFeatureIndex": feature,
            "branchFeatureValue": struct.unpack_from(number_type, records, start + tag_bytes)[0],
            "missingValueTracksTrueChild": bool(flags & 4),
        }
        yield _Branch(fields, bool(flags & 1), bool(flags & 2), tag >> (8 * tag_bytes - layout.child_width))


def _add_tree(nodes: Any, tree: int, branches: list[_Branch], leaves: Iterator[_Leaf]) -> None:
    """Adds a tree's nodes. A branch has the number of its record, and the leaves have those after."""
    unused = len(branches)
    for number, branch in enumerate(branches):
        _require(branch.false_is_leaf or not branch.true_is_leaf)  # The compiler swaps a lone true leaf.
        children = []
        for is_leaf, offset in ((branch.true_is_leaf, 1), (branch.false_is_leaf, branch.false_offset)):
            if is_leaf:
                _add_leaf(nodes, tree, unused, next(leaves, []))
                children.append(unused)
                unused += 1
            else:
                _require(number + offset < len(branches))
                children.append(number + offset)
        nodes.add(
            treeId=tree,
            nodeId=number,
            trueChildNodeId=children[0],
            falseChildNodeId=children[1],
            **branch.fields,
        )


def _add_leaf(nodes: Any, tree: int, number: int, leaf: _Leaf) -> None:
    _require(leaf)
    entries = [{"evaluationIndex": output, "evaluationValue": value} for output, value in leaf]
    nodes.add(treeId=tree, nodeId=number, nodeBehavior=_LEAF, evaluationInfo=entries)
