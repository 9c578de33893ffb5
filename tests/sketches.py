"""Programs written as Python expressions, which NumPy and PyTorch compute op by op as they are written."""

import tempfile
from pathlib import Path

import numpy as np

from mil2onnx.mil.program import Block
from mil2onnx.mil.types import DType
from tests.differential.case import Case
from tests.differential.draft import RUNS
from tests.differential.operands import Generator
from tests.differential.worker import write_model
from tests.programs import Converted, assert_close, normal, type_of

_PLAIN = {"strides": [1, 1], "dilations": [1, 1], "groups": 1, "pad_type": "valid"}


class Sketch(Generator):
    """Two sketches with the same layers in the same order have the same weights."""

    def __init__(self, float_type=DType.fp32):
        super().__init__(0)
        self.keep_to_patterns()
        self.float_type, self._layers = float_type, 0

    def given(self, *arrays):
        """An input, with one value for all runs or one for each."""
        dtype = self.float_type if arrays[0].dtype.kind == "f" else type_of(arrays[0]).dtype
        return self.feed(arrays * (RUNS // len(arrays)), dtype)

    def weights(self, *shape):
        self._layers += 1
        return normal(*shape, seed=self._layers).astype(float) / shape[-1] ** 0.5

    def dense(self, x, width):
        return self.linear(x, weight=self.weights(width, x.shape[-1]), bias=self.weights(width))

    def pointwise(self, x, width):
        weight = self.weights(width, x.shape[1])[..., None, None]
        return self.conv(x, weight=weight, bias=self.weights(width), **_PLAIN)

    def case(self, *outputs, flexibility="tight ranges"):
        body = Block([], self.operations, [y.name for y in outputs])
        return Case(self.feeds, body, tuple(range(RUNS)), {"precision": "fp32"}, flexibility)

    def write(self, folder, *outputs, **declared):
        write_model(Path(folder), self.case(*outputs, **declared).files())
        return Path(folder, "random.mlmodelc")

    def converted(self, *outputs, **options):
        with tempfile.TemporaryDirectory() as folder:
            return Converted(self.write(folder, *outputs), **options)

    def check(self, converted, *outputs, tolerance=1e-4):
        """That a conversion gives this sketch's values. It may be that of another with the same inputs."""
        names = [each.name for each in converted.session.get_inputs()]
        for run in range(RUNS):
            results = converted.run(**{name: feed.arrays[run] for name, feed in zip(names, self.feeds)})
            for got, y in zip(results, outputs, strict=True):
                assert_close(got, np.asarray(y.arrays[run], y.dtype.numpy), tolerance)

    def checked(self, *outputs, **options):
        converted = self.converted(*outputs, **{"target": "cpu"} | options)
        self.check(converted, *outputs)
        return converted


def encoder_layer(g, x, masked, heads=2):
    """As BERT has it. `masked` takes the scores."""
    batch, _, width = x.shape
    batch = g.size_of(x, 0) if isinstance(batch, tuple) else batch
    query, key, value = (
        g.swapped(g.reshape(g.dense(x, width), shape=g.vector([batch, -1, heads, width // heads])), 1, 2)
        for _ in range(3)
    )
    weights = g.softmax(masked(g.matmul(query, y=key, transpose_y=True) * 0.5), axis=-1)
    mixed = g.reshape(g.swapped(g.matmul(weights, y=value), 1, 2), shape=g.vector([batch, -1, width]))
    return g.layer_norm(x + g.dense(mixed, width), axes=[-1], epsilon=1e-5)


def rows_computed(converted, **feeds):
    """How many tokens each layer norm gets in one call."""
    model = converted.model
    norms = [node.output[0] for node in model.graph.node if node.op_type == "LayerNormalization"]
    for name in set(norms) - {each.name for each in model.graph.output}:
        model.graph.output.add(name=name)
    converted._session = None
    return [y.shape[-2] for y in converted.session.run(norms, feeds)]
