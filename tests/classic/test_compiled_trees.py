"""Tree ensembles in the table that Apple's compiler makes, against a walk of the trees that went in."""

import itertools
import struct

import numpy as np
import pytest

from mil2onnx import Mil2OnnxError
from scripts.fuzz_targets import TARGETS
from tests.classic.test_trees import COMPARISONS, branch, leaf, walked
from tests.examples import coremldata
from tests.specifications import BY_STRING, STRING, array, message, model, predictor

BEHAVIOURS = list(COMPARISONS)
OPPOSITE = {0: 3, 3: 0, 1: 2, 2: 1, 4: 5, 5: 4}
FAMILIES = {0: [0, 3], 2: [1, 2], 4: [0, 1, 2, 3, 4, 5]}
SINGLE, ONE_OF_MANY, SPARSE, DENSE = 3, 4, 5, 6


def random_tree(rng, tree, behaviours, outputs_of_leaf, node=1):
    if node > 15 or (node > 1 and rng.random() < 0.3):
        return [leaf(node, {output: rng.integers(1, 99) / 4 for output in outputs_of_leaf()}, tree)]
    test = rng.integers(3), float(rng.integers(3)), BEHAVIOURS[rng.choice(behaviours)], rng.random() < 0.5
    children = 2 * node, 2 * node + 1
    below = (random_tree(rng, tree, behaviours, outputs_of_leaf, child) for child in children)
    return [branch(node, *children, tree, *test), *itertools.chain(*below)]


def padded(data):
    return data + bytes(-len(data) % 8)


def packed(numbers, width):
    if not numbers:
        return struct.pack("<IIQQ", 0, 1, 0, 0)
    words = len(numbers) * width // 64 + 3
    bits = sum(number << index * width for index, number in enumerate(numbers))
    return struct.pack("<IIQQQ", 0, width, len(numbers), words, words) + bits.to_bytes(8 * words, "little")


def table(nodes, base, form, family, number="d", transform=0):
    """A record's tag has 3 bytes here: 3 bits for the feature, the flags, and 8 bits for the children."""
    by_id = {(node["treeId"], node["nodeId"]): node for node in nodes}
    records, roots, leaves = [], [], []

    def add(node):
        children = [by_id[node["treeId"], node[f"{side}ChildNodeId"]] for side in ("true", "false")]
        behaviour, missing = BEHAVIOURS.index(node["nodeBehavior"]), node["missingValueTracksTrueChild"]
        if "evaluationInfo" in children[0] and "evaluationInfo" not in children[1]:
            children, behaviour, missing = children[::-1], OPPOSITE[behaviour], not missing
        are_leaves = ["evaluationInfo" in child for child in children]
        flags = are_leaves[0] + 2 * are_leaves[1] + 4 * missing + 8 * FAMILIES[family].index(behaviour)
        records.append(record := [int(node["branchFeatureIndex"]) + (flags << 3), node["branchFeatureValue"]])
        leaves.extend(child["evaluationInfo"] for child in itertools.compress(children, are_leaves))
        place = len(records) - 1
        if not are_leaves[0]:
            add(children[0])
        if not are_leaves[1]:
            record[0] += len(records) - place << 16
            add(children[1])

    for tree in sorted({tree for tree, _ in by_id}):
        roots.append(len(records))
        add(by_id[tree, 1])
    values = [entry["evaluationValue"] for each in leaves for entry in each]
    last = 4 * (form == SPARSE)
    outputs = [int(x["evaluationIndex"]) + last * (x is each[-1]) for each in leaves for x in each]
    body = b"".join(tag.to_bytes(3, "little") + struct.pack(number, at) for tag, at in [*records, (0, 0)])
    layout = 3 + struct.calcsize(number), 3, 6 if family == 4 else 4, 8, 3, family
    return b"".join(
        [
            struct.pack(f"<3Q{len(base)}d", 0, form + 8 * (number == "d"), len(base), *base),
            struct.pack("<4xH3B2xBxB2x3Q", *layout, 0, len(base), len(body)),
            padded(body),
            packed(roots, 7),
            packed(outputs if form in (ONE_OF_MANY, SPARSE) else [], 3),
            struct.pack("<Q", len(values)) + padded(struct.pack(f"<{len(values)}{number}", *values)),
            packed([], 1) + struct.pack("<I", transform),
        ]
    )


def compiled(folder, data, outputs, labels=(), name="_B0000.DAT"):
    def text(word):
        return struct.pack("<Q", len(word)) + word.encode()

    description = message(model("identity", {"x": array(3)}, outputs)).description
    trailer = bytes(8) + text(name) + bytes(8)
    if labels:
        trailer += struct.pack("<Q", len(labels)) + b"".join(map(text, labels)) + bytes(8)
    (path := folder / "trees.mlmodelc").mkdir()
    (path / "coremldata.bin").write_bytes(coremldata(402 if labels else 302, description) + trailer)
    (path / "_B0000.DAT").write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("form", "family", "number"), [(SINGLE, 0, "d"), (ONE_OF_MANY, 2, "f"), (SPARSE, 4, "d"), (DENSE, 4, "f")]
)
def test_each_layout(form, family, number, tmp_path):
    rng, base = np.random.default_rng(form), [0.5] if form == SINGLE else [0.5, 1.5, 2.5]

    def outputs_of_leaf():
        count = {ONE_OF_MANY: 1, SPARSE: rng.integers(1, 3)}.get(form, len(base))
        return sorted(rng.choice(len(base), count, replace=False))

    nodes = [node for tree in range(4) for node in random_tree(rng, tree, FAMILIES[family], outputs_of_leaf)]
    predict = predictor(compiled(tmp_path, table(nodes, base, form, family, number), {"y": array(len(base))}))
    for x in itertools.product([0, 1, 1.5, 2, np.nan], repeat=3):
        np.testing.assert_array_equal(predict(x=x)["y"], walked(nodes, base, x))


STUMP = [branch(1, 2, 3, value=1.0), leaf(2, {0: -2.0}), leaf(3, {0: 2.0})]


@pytest.mark.parametrize(("number", "label"), [("d", "no"), ("f", "yes")])
def test_a_classifier_compares_in_the_type_of_its_table(number, label, tmp_path):
    data = table(STUMP, [0], SINGLE, 2, number, transform=2)
    predict = predictor(compiled(tmp_path, data, {"label": STRING, "p": BY_STRING}, ["no", "yes"]))
    assert predict(x=[1 - 1e-12, 0, 0])["label"] == [label]
    np.testing.assert_allclose(predict(x=[5, 0, 0])["p"], [1 / (1 + np.exp([2, -2]))])


def test_the_table_stays_inside(tmp_path):
    with pytest.raises(Mil2OnnxError, match="outside the model's folder"):
        predictor(compiled(tmp_path, b"", {"y": array(1)}, name="../_B0000.DAT"))


def test_a_damaged_table_raises_only_our_error(tmp_path):
    data = table(STUMP, [0, 0], SPARSE, 2)
    path = compiled(tmp_path, data[:-9], {"y": array(2)})
    with pytest.raises(Mil2OnnxError, match="_B0000.DAT is damaged"):
        predictor(path)
    target = TARGETS["trees"]
    start = target.joined(path).removesuffix(data[:-9])
    for index in range(0, len(data), 2):
        target.attempt(path, start + data[:index] + b"\xff" + data[index + 1 :])
