"""Which weights a program gets: its own, some from elsewhere, or stand-ins."""

import gc
import sys
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path

from mil2onnx.disk.snapshot import Snapshot
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Weights
from mil2onnx.mil.program import Program
from mil2onnx.readers.folder import Folder
from mil2onnx.readers.synthetic import SyntheticWeights
from mil2onnx.readers.weights import StoredWeights


@dataclass(frozen=True, kw_only=True)
class WeightChoice:
    elsewhere: Path | None = None
    synthetic: bool = False
    may_lack: bool = False  # If so, stand-ins replace weights that cannot be read, and `problems` says why.
    opened: dict[Path, Snapshot] = field(default_factory=dict)  # Weight files, as they were when mapped.
    problems: list[str] = field(default_factory=list)
    in_use: list[StoredWeights] = field(default_factory=list)

    def stored(self, folder: Folder) -> StoredWeights:
        self.in_use.append(StoredWeights(folder, self.elsewhere, self.opened))
        return self.in_use[-1]

    def release(self) -> None:
        """Unmaps the weight files, as Windows cannot delete or replace one that is mapped."""
        mappings = [mapping for weights in self.in_use for mapping in weights.release()]
        if any(mapping() is not None for mapping in mappings):
            _forget_locals(sys.exception())
            gc.collect()  # A graph has cycles. This is slow, but few graphs hold a view.

    def for_program(self, program: Program, folder: Folder) -> Weights:
        if self.synthetic:
            return SyntheticWeights(program)
        weights = self.stored(folder)
        if self.may_lack:
            try:
                for function in program.functions.values():
                    for blob in function.body.blobs():
                        weights.open(blob)
            except Mil2OnnxError as error:
                self.problems.append(str(error))
                return SyntheticWeights(program)
        return weights

    def for_stage(self, name: str) -> "WeightChoice":
        """The choice for one stage of a compiled pipeline, which has its weights in a folder of its own."""
        if self.elsewhere and (self.elsewhere / name).is_dir():
            return replace(self, elsewhere=self.elsewhere / name)
        return self


def _forget_locals(error: BaseException | None) -> None:
    """Clears the local variables that an error's traceback keeps alive, as they may map weight files."""
    if isinstance(error, Mil2OnnxError | KeyboardInterrupt):
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
