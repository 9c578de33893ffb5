"""The shapes and ranks of a compiled network's blobs.

A blob has the last `_rank` of the axes (seq, n, k, h, w). One that states no rank numbers its axes as if it
had four, as the shapes in Create ML's detectors show.

`model.espresso.shape` has only one set of sizes. So with flexible inputs, only ranks and the channels of
convolutions are checked against it, and after a reshape to a computed shape only ranks are.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.readers.espresso.records import Record

SHAPE_FILE = "model.espresso.shape"
FULL_RANK = 5
_RANK_IF_UNSTATED = 4


class BlobShape(NamedTuple):
    """A blob's five sizes. A blob of a lower rank has the last of these axes."""

    seq: int
    n: int
    k: int
    h: int
    w: int


class Blobs:
    """What the .shape file says of each blob, and the rank that the translated network gives it."""

    def __init__(self, file: Record) -> None:
        entries = file.take("layer_shapes")
        if not isinstance(entries, dict):
            raise Mil2OnnxError(f"{SHAPE_FILE} has no layer_shapes")
        self.shapes: dict[str, BlobShape] = {}
        self.stated_ranks: dict[str, int] = {}
        for name, entry in entries.items():
            record = Record(entry, f"a shape in {SHAPE_FILE}")
            self.shapes[name] = BlobShape(*(record.integer(axis, default=1) for axis in BlobShape._fields))
            if (rank := record.integer("_rank", least=-1)) > 0:
                self.stated_ranks[name] = rank
        self.ranks: dict[str, int] = {}
        self.constant_rank = FULL_RANK  # The rank of a constant that states none.
        self.are_flexible = False  # If so, other inputs change the sizes that the file has.
        self.dynamic: set[str] = set()  # These follow a shape that is computed, which the file cannot know.

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.shapes:
                raise Mil2OnnxError(f"the .shape file has no blob '{printable(name)}'")

    def shape(self, name: str) -> BlobShape:
        if name in self.dynamic:
            raise Mil2OnnxError("it is understood only with known sizes, and follows a dynamic reshape")
        return self.shapes[name]

    def rank(self, name: str) -> int:
        """The rank that the blob has in the translated network."""
        return self.ranks.get(name) or min(self.stated_ranks.get(name, FULL_RANK), FULL_RANK)

    def axis_count(self, name: str) -> int:
        """The rank by which Espresso numbers the blob's axes."""
        if name in self.dynamic:
            return self.rank(name)
        return self.stated_ranks.get(name, _RANK_IF_UNSTATED if self.shapes[name].seq == 1 else FULL_RANK)

    def expected_shape(self, name: str, has_fixed_channels: bool) -> tuple[int | None, ...]:
        """The shape that a layer's result is checked against. None stands for a size that may differ."""
        shape, rank = self.shapes[name], self.rank(name)
        if name in self.dynamic:
            return (None,) * rank
        if self.are_flexible:
            return (None, None, shape.k if has_fixed_channels else None, None, None)[-rank:]
        if any(size != 1 for size in shape[:-rank]):
            return shape  # No blob of a lower rank can pass.
        # A caller can ask for a sequence or a batch.
        return (*(None if size == 1 else size for size in shape[:2]), *shape[2:])[-rank:]
