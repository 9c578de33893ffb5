"""A case that is written as a NeuralNetwork, with `layers` in place of the program's ops."""

from dataclasses import dataclass

import numpy as np

from mil2onnx.mil.program import Literal
from mil2onnx.mil.types import DType
from tests import networks
from tests.differential.case import Case
from tests.differential.layers import IMAGE_LAYERS, ND_LAYERS, Blob, Layer
from tests.differential.reference import InvalidError, require


def _arguments(operation, interpreter):
    def operand(given):
        if isinstance(given, Literal):
            return given.data.item() if given.data.dtype == object else given.data
        array = interpreter.values[given]
        return array if given in interpreter.constants else Blob(given, array.shape, array.dtype)

    return {
        name: list(map(operand, given)) if name == "values" else operand(given[0])
        for name, given in operation.arguments.items()
    }


@dataclass(frozen=True)
class NetworkCase(Case):
    """In the exact mapping of shapes. Every blob is fp32, and a scalar is a vector of one."""

    FLOAT_TYPES = (DType.fp32,)
    TABLES = (IMAGE_LAYERS, ND_LAYERS)

    @classmethod
    def require_holds(cls, operation, interpreter):
        require(all(variable.type.dtype != DType.fp16 for variable in operation.outputs))
        if not operation.kind.startswith("const"):
            cls._layer(operation, interpreter)

    @classmethod
    def _layer(cls, operation, interpreter):
        """Where an old layer and a new one both do the job, the number in the result's name chooses."""
        forms = [table[operation.kind] for table in cls.TABLES if operation.kind in table]
        for form in forms[::-1] if forms and int(operation.outputs[0].name[1:]) % 2 else forms:
            try:
                return form(**_arguments(operation, interpreter))
            except InvalidError:
                continue
        raise InvalidError

    def is_valid(self):
        return bool(self.feeds) and super().is_valid() and bool(self._layers())

    def onnx_dtype(self, name):
        return DType.fp32

    def onnx_feeds(self, run):
        return {name: self._as_input(array) for name, array in super().onnx_feeds(run).items()}

    def onnx_outputs(self, interpreter):
        return {name: self._as_blob(array) for name, array in super().onnx_outputs(interpreter).items()}

    def files(self):
        inputs = {feed.variable.name: self._input_type(feed) for feed in self.feeds}
        model = networks.network(
            self._layers(), inputs, " ".join(self.outputs), rank5=ND_LAYERS not in self.TABLES
        )
        return {"random.mlmodel": model.SerializeToString()}

    def text(self, weights=None):
        return f"{super().text(weights)}as the layers {', '.join(layer.name for layer in self._layers())}\n"

    def _as_input(self, array):
        return np.atleast_1d(array)

    def _as_blob(self, array):
        return np.atleast_1d(array)

    def _constant(self, array):
        return Layer("loadConstantND", shape=np.atleast_1d(array).shape, data=networks.floats(array))

    def _input_type(self, feed):
        shapes = [self._as_input(feed.arrays[run]).shape for run in self.runs]
        if len(set(shapes)) == 1:
            return networks.array(*shapes[0])
        flexible = self._flexible_shape(shapes)
        if flexible.enumerated:
            return networks.array(
                *shapes[0], enumeratedShapes={"shapes": [{"shape": each} for each in shapes]}
            )
        return networks.flexible(*((low, high or -1) for low, high in flexible.ranges))

    def _layers(self):
        interpreter, messages = self.exact[self.runs[0]], []

        def written(source, names=None):
            """Writes what gives a blob, after what gives its inputs, and returns its name."""
            if isinstance(source, Blob):
                return source.name
            layer = source if isinstance(source, Layer) else self._constant(np.asarray(source, np.float32))
            inputs = " ".join(map(written, layer.inputs))
            names = names or f"t{len(messages)}"
            messages.append(networks.layer(layer.kind, inputs, names, **layer.fields))
            messages[-1].name = f"{layer.kind}_{len(messages)}"
            return names

        for operation in self.body.operations:
            names = " ".join(variable.name for variable in operation.outputs)
            if names not in interpreter.constants:
                written(self._layer(operation, interpreter), names)
            elif names in self.outputs:
                written(interpreter.values[names], names)
        return messages


@dataclass(frozen=True)
class ImageNetworkCase(NetworkCase):
    """In the rank-5 mapping, which only the older layers go with. The program's values are [1, C, H, W]."""

    TABLES = (IMAGE_LAYERS,)

    def is_valid(self):
        interpreter = self.exact[self.runs[0]]
        blobs = (self.shapes.keys() - interpreter.constants) | set(self.outputs)
        are_images = all(len(shape) == 4 and shape[0] == 1 for name in blobs for shape in self.shapes[name])
        return are_images and super().is_valid()

    def _as_input(self, array):
        return array[0]

    def _as_blob(self, array):
        return array[None]

    def _constant(self, array):
        require(array.ndim < 4 or len(array) == 1)
        return Layer("loadConstant", shape=(1, 1, 1, *array.shape)[-3:], data=networks.floats(array))
