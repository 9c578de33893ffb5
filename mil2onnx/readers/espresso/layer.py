"""An Espresso layer while it is translated into NeuralNetwork layers, and which function does that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mil2onnx.errors import Mil2OnnxError, counted
from mil2onnx.readers.espresso.blobs import FULL_RANK, Blobs, BlobShape
from mil2onnx.readers.espresso.records import Record
from mil2onnx.readers.espresso.weights import WeightBlobs

Translation: TypeAlias = Callable[["Layer"], None]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*types: str) -> Callable[[Translation], Translation]:
    """Registers a function that adds the NeuralNetwork layers which these Espresso types stand for."""

    def register(function: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(types, function))
        return function

    return register


class Value(NamedTuple):
    """A blob of the translated network."""

    name: str
    rank: int


class Layer(Record):
    """The keys of one layer. `values` starts as its inputs, and each added layer replaces them."""

    def __init__(self, entry: Any, network: Any, weights: WeightBlobs, blobs: Blobs) -> None:
        super().__init__(entry, "a layer")
        self.type, self.name, self.tops = self.text("type"), self.text("name"), self.text("top").split(",")
        self.bottoms = self.text("bottom").split(",") if self.text("bottom") else []
        self.weights, self.blobs = weights, blobs
        self.named_blobs = Record(self.take("weights", {}), "a layer's weights")
        self.values = [Value(name, blobs.rank(name)) for name in self.bottoms]
        self._network, self._steps = network, 0
        self._last_added: Any = None
        # Hints only say which of Apple's processors suits the layer.
        self.ignore("debug_info", *(key for key in self if key.startswith("hint_")))

    def translate(self) -> None:
        if self.type not in TRANSLATIONS:
            raise Mil2OnnxError("this type of layer is not understood")
        self.blobs.require([*self.bottoms, *self.tops])
        if not self.bottoms and self.type != "load_constant":
            raise Mil2OnnxError("it has no input")
        if not self.blobs.dynamic.isdisjoint(self.bottoms):
            self.blobs.dynamic.update(self.tops)
        TRANSLATIONS[self.type](self)
        attributes = Record(self.take("attributes", {}), "attributes")
        attributes.ignore("is_output", "basic_block_head")
        for record in (self, self.named_blobs, attributes):
            record.require_all_read()
        self._name_results()

    @property
    def rank(self) -> int:
        return max(value.rank for value in self.values)

    @property
    def input_shape(self) -> BlobShape:
        return self.blobs.shape(self.bottoms[0])

    @property
    def output_shape(self) -> BlobShape:
        return self.blobs.shape(self.tops[0])

    @property
    def axis_count(self) -> int:
        """The rank by which the first input's axes are numbered."""
        return self.blobs.axis_count(self.bottoms[0])

    def axis(self, key: str, count: int | None = None) -> int:
        """The axis that a key names, counted from the end, so that leading axes of 1 do not matter."""
        axis, count = self.integer(key, least=-FULL_RANK), count or self.axis_count
        if not -count <= axis < count:
            raise Mil2OnnxError(f"{key} {axis} is out of range for rank {count}")
        return axis if axis < 0 else axis - count

    def require_inputs(self, *counts: int) -> None:
        if len(self.bottoms) not in counts:
            raise Mil2OnnxError(f"it is not understood with {counted(len(self.bottoms), 'input')}")

    def add(self, kind: str, *, rank: int | None = None, results: int = 1, **fields: Any) -> Any:
        """Appends a NeuralNetwork layer that reads `values`, and gives its parameters.

        `rank` is that of its results, if it is not the highest of its inputs'.
        """
        rank = self.rank if rank is None else max(rank, 1)
        if rank > FULL_RANK:
            raise Mil2OnnxError(f"its result would have rank {rank}, and a blob has {FULL_RANK} axes at most")
        outputs = [Value(self._new_name(), rank) for _ in range(results)]
        self._last_added = self._append(kind, self.values, outputs, **fields)
        self.values = outputs
        return getattr(self._last_added, kind)

    def widen(self, rank: int) -> None:
        """Gives the values leading axes of 1, up to at least this rank."""
        self.values = [self._with_rank(value, max(value.rank, rank)) for value in self.values]

    def use_exact_ranks(self) -> None:
        """Gives each input the rank that Espresso takes it to have."""
        ranks = (min(self.blobs.axis_count(name), FULL_RANK) for name in self.bottoms)
        self.values = [self._with_rank(value, rank) for value, rank in zip(self.values, ranks)]

    def _new_name(self) -> str:
        """No blob's name has a comma, so this clashes with none."""
        self._steps += 1
        return f"{self.tops[0]},{self._steps}"

    def _append(self, kind: str, inputs: Sequence[Value], outputs: Sequence[Value], **fields: Any) -> Any:
        names = {"input": [each.name for each in inputs], "output": [each.name for each in outputs]}
        return self._network.layers.add(name=self.name, **names, **{kind: fields})

    def _with_rank(self, value: Value, rank: int, name: str | None = None) -> Value:
        if rank == value.rank:
            return value
        result, axes = Value(name or self._new_name(), rank), range(abs(rank - value.rank))
        self._append("expandDims" if rank > value.rank else "squeeze", [value], [result], axes=axes)
        return result

    def _name_results(self) -> None:
        """Makes the last values the layer's own outputs, with the ranks that the file states."""
        if len(self.values) != len(self.tops):
            raise Mil2OnnxError(f"it is not understood with {counted(len(self.tops), 'output')}")
        for index, (value, top) in enumerate(zip(self.values, self.tops)):
            stated = None if top in self.blobs.dynamic else self.blobs.stated_ranks.get(top)
            self.blobs.ranks[top] = rank = min(stated or value.rank, FULL_RANK)
            if rank == value.rank:
                self._last_added.output[index] = top
            else:
                self._with_rank(value, rank, top)
