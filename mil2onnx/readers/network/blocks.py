"""Steps as MIL blocks. A blob may be written many times, and each of its values gets a variable."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence, Set

from mil2onnx.mil.network import LOOP
from mil2onnx.mil.program import Block, Literal, Operand, Operation, Variable, literal
from mil2onnx.mil.types import DType, TensorType, Undeclared
from mil2onnx.readers.network.steps import BlobName, Step, written

BlobShapes = Mapping[str, Sequence[int | None]]
_UNSET = literal(0, DType.fp32)  # No blob has rank 0, so this stands for one that is not written yet.


def _needed_before(steps: Sequence[Step], needed_after: Iterable[BlobName] = ()) -> set[BlobName]:
    """The blobs whose values from before these steps may be read, in them or after them."""
    needed = set(needed_after)
    for step in reversed(steps):
        _note_step(step, needed)
    return needed


def _note_step(step: Step, needed: set[BlobName]) -> None:
    """Turns what is needed after a step into what is needed before it. A body may never run."""
    needed.difference_update(step.outputs)
    needed.update(step.reads(), *(_needed_before(body) for body in step.bodies))


class BlockWriter:
    def __init__(self, features: Iterable[str], blob_shapes: BlobShapes) -> None:
        # The names of `features` are kept for the function's inputs and outputs.
        self._taken, self._counts = set(features), Counter[str]()
        self._blob_shapes = blob_shapes
        self._values: ChainMap[BlobName, Operand] = ChainMap()

    def value(self, blob: BlobName | Literal) -> Operand:
        """What a blob holds at present."""
        return blob if isinstance(blob, Literal) else self._values.get(blob, _UNSET)

    def write(self, blob: BlobName, is_checked: bool = False) -> Variable:
        """A new variable, which the blob holds from here on."""
        name = wanted = blob if isinstance(blob, str) else blob.name
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}/{self._counts[wanted]}"
        self._taken.add(name)
        self._values[blob] = name
        shape = self._blob_shapes.get(wanted) if is_checked else None
        return Variable(name, Undeclared() if shape is None else TensorType(DType.fp32, tuple(shape)))

    def operations(self, steps: Sequence[Step], needed_after: Set[BlobName]) -> list[Operation]:
        needed, results = set(needed_after), {}
        for index, step in reversed(list(enumerate(steps))):
            if step.bodies:
                # A loop's next turn reads what this one leaves.
                again = {*step.reads(), *_needed_before(step.bodies[0])} if step.kind == LOOP else set()
                blobs = written(inner for body in step.bodies for inner in body)
                results[index] = [blob for blob in blobs if blob in needed or blob in again]
            _note_step(step, needed)
        operations = []
        for index, step in enumerate(steps):
            if step.kind is None:
                self._values[step.outputs[0]] = self.value(step.inputs["x"][0])
            else:
                operations.append(self._operation(step.kind, step, results.get(index, step.outputs)))
        return operations

    def _operation(self, kind: str, step: Step, results: list[BlobName]) -> Operation:
        inputs = dict(step.inputs)
        if step.kind == LOOP:
            (goes_on,) = step.inputs["blobs"]
            assert not isinstance(goes_on, Literal)
            results = list(dict.fromkeys([goes_on, *results]))
            inputs["blobs"] = list(results)
        arguments = {name: tuple(map(self.value, blobs)) for name, blobs in inputs.items()}
        blocks = [self._block(body, results if step.kind == LOOP else [], results) for body in step.bodies]
        return Operation(
            kind,
            arguments | step.constants,
            [self.write(blob, is_checked=not step.bodies) for blob in results],
            blocks,
            name=step.name,
            place=step.place,
            params=step.params,
        )

    def _block(self, steps: Sequence[Step], carried: list[BlobName], results: list[BlobName]) -> Block:
        self._values = self._values.new_child()
        inputs = [self.write(blob) for blob in carried]
        operations, outputs = self.operations(steps, set(results)), []
        for blob in results:
            value = self.value(blob)
            if not isinstance(value, str):  # A block gives variables only.
                operations.append(Operation("const", {"val": (value,)}, [self.write(blob)]))
            outputs.append(str(self.value(blob)))
        self._values = self._values.parents
        return Block(inputs, operations, outputs)
