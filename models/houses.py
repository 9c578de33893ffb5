"""Makes a tabular example: trees that price a house, with made-up splits, and a table for them.

pip install coremltools && python -m models.houses
"""

from pathlib import Path

import numpy as np
from coremltools.proto import Model_pb2

TOWNS = ["Bonn", "Malmö", "Oslo"]
# The range of each feature that the trees see. The last three are the town, one-hot.
RANGES = [(30, 200), (1, 7), (1900, 2020), (0, 1), (0, 1), (0, 1)]


def _describe(model, inputs: dict[str, str], output: str, size: int | None = None):
    """Gives a model its inputs, by name and type, and one output: a vector, or else a double."""
    model.specificationVersion = 1
    for name, kind in inputs.items():
        getattr(model.description.input.add(name=name).type, kind).SetInParent()
    result = model.description.output.add(name=output).type
    if size is None:
        result.doubleType.SetInParent()
    else:
        result.multiArrayType.dataType = result.multiArrayType.DOUBLE
        result.multiArrayType.shape.append(size)
    return model


def write_model(path: Path, trees: int, depth: int) -> Path:
    numbers = {"area": "doubleType", "rooms": "int64Type", "built": "int64Type"}
    model = _describe(Model_pb2.Model(), numbers | {"town": "stringType"}, "price")
    stages = model.pipeline.models
    encoder = _describe(stages.add(), {"town": "stringType"}, "towns", len(TOWNS))
    encoder.oneHotEncoder.stringCategories.vector.extend(TOWNS)
    vectorizer = _describe(stages.add(), numbers, "features", len(RANGES))
    vectorizer.description.input.append(encoder.description.output[0])
    for name, size in {"area": 1, "rooms": 1, "built": 1, "towns": len(TOWNS)}.items():
        vectorizer.featureVectorizer.inputList.add(inputColumn=name, inputDimensions=size)
    forest = _describe(stages.add(), {}, "price")
    forest.description.input.append(vectorizer.description.output[0])
    ensemble, random = forest.treeEnsembleRegressor.treeEnsemble, np.random.default_rng(0)
    ensemble.numPredictionDimensions = 1
    ensemble.basePredictionValue.append(100_000)
    for tree, place in np.ndindex(trees, 2 ** (depth + 1) - 1):
        node = ensemble.nodes.add(treeId=tree, nodeId=place)
        if place >= 2**depth - 1:
            node.nodeBehavior = node.LeafNode
            node.evaluationInfo.add(evaluationValue=random.uniform(0, 400_000 / trees))
        else:
            node.branchFeatureIndex = random.integers(len(RANGES))
            node.branchFeatureValue = random.uniform(*RANGES[node.branchFeatureIndex])
            node.trueChildNodeId, node.falseChildNodeId = 2 * place + 1, 2 * place + 2
    path.write_bytes(model.SerializeToString())
    return path


def write_table(path: Path, rows: int) -> Path:
    random = np.random.default_rng(1)
    area, rooms, built = (random.uniform(*each, rows) for each in RANGES[:3])
    lines = map("{},{:.1f},{:.0f},{:.0f}\n".format, random.choice(TOWNS, rows), area, rooms, built)
    path.write_text("town,area,rooms,built\n" + "".join(lines), encoding="utf-8")
    return path


if __name__ == "__main__":
    samples = Path(__file__).parent / "samples"
    write_model(samples / "houses.mlmodel", trees=4, depth=3)
    write_table(samples / "houses.csv", rows=4)
