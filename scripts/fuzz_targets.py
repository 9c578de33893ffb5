"""What the fuzzer tries its bytes on. Each reads them as a file of an example model, and lowers the model."""

import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mil2onnx.conversion import build
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.options import Options
from mil2onnx.readers.opening import open_model

MODELS = Path(__file__).parents[1] / "models"
FINDINGS = Path(__file__).parents[1] / "tests/fuzz_findings"


@dataclass(frozen=True)
class Target:
    model: str
    file: str
    synthetic_weights: bool = False

    def prepare(self, scratch: Path) -> Path:
        """A copy without metadata.json, which would be read in place of coremldata.bin."""
        ignored = shutil.ignore_patterns("metadata.json")
        return Path(shutil.copytree(MODELS / self.model, scratch / self.model, ignore=ignored))

    def attempt(self, model: Path, data: bytes) -> None:
        """Raises whatever is not a Mil2OnnxError."""
        (model / self.file).unlink(missing_ok=True)  # The last one may still be mapped.
        (model / self.file).write_bytes(data)
        options = Options(synthetic_weights=self.synthetic_weights)
        with (
            warnings.catch_warnings(action="ignore"),
            suppress(Mil2OnnxError),
            open_model(model, options) as opened,
        ):
            for function in opened.model.functions:
                build(opened.model, function, options)[1].to_metadata()


TARGETS = {
    "text": Target("joint.mlmodelc", "model.mil", synthetic_weights=True),
    "weights": Target("joint.mlmodelc", "weights/weight.bin"),
    "coremldata": Target("joint.mlmodelc", "coremldata.bin"),
    "package": Target("detector.mlpackage", "Data/com.apple.CoreML/model.mlmodel", synthetic_weights=True),
}
