"""What the fuzzer tries its bytes on. Each reads them as a file of an example model, and lowers the model."""

import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mil2onnx.build import rewrite
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.options import Options
from mil2onnx.sources.collection import members_of, unpacked_in_turn
from mil2onnx.sources.opening import open_model

MODELS = Path(__file__).parents[1] / "models"
FINDINGS = Path(__file__).parents[1] / "build/fuzz_findings"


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
        _convert_in_memory(model, self.synthetic_weights)


class ArchiveTarget:
    """The bytes are a zip, a tar or a compressed file."""

    def prepare(self, scratch: Path) -> Path:
        return scratch / "download"

    def attempt(self, file: Path, data: bytes) -> None:
        file.write_bytes(data)
        for member in unpacked_in_turn(members_of([str(file)])):
            _convert_in_memory(member.path, synthetic_weights=True)


class EspressoTarget:
    """The bytes are the files of a compiled network, with a mark between them. An empty one is absent."""

    WEIGHTS = "model.espresso.weights"
    FILES = (
        "model.espresso.net",
        "model.espresso.shape",
        WEIGHTS,
        "coremldata.bin",
        "model/coremldata.bin",
    )
    MARK = b"<NEXT FILE>"

    @classmethod
    def joined(cls, model: Path, has_weights: bool = True) -> bytes:
        kept = {
            name for name in cls.FILES if (model / name).exists() and (has_weights or name != cls.WEIGHTS)
        }
        return cls.MARK.join((model / name).read_bytes() if name in kept else b"" for name in cls.FILES)

    def prepare(self, scratch: Path) -> Path:
        return scratch / "network.mlmodelc"

    def attempt(self, model: Path, data: bytes) -> None:
        shutil.rmtree(model, ignore_errors=True)
        (model / "model").mkdir(parents=True)
        for name, contents in zip(self.FILES, data.split(self.MARK)):
            if contents:
                (model / name).write_bytes(contents)
        _convert_in_memory(model, synthetic_weights=not (model / self.WEIGHTS).exists())


class TreesTarget(EspressoTarget):
    """The same, for the files of a compiled tree ensemble."""

    FILES = ("coremldata.bin", "_B0000.DAT")


def _convert_in_memory(model: Path, synthetic_weights: bool) -> None:
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(Mil2OnnxError),
        open_model(model, Options(synthetic_weights=synthetic_weights)) as opened,
    ):
        for function in opened.model.functions:
            rewrite(opened, Options(function=function)).interface.to_metadata()


TARGETS = {
    "text": Target("joint.mlmodelc", "model.mil", synthetic_weights=True),
    "weights": Target("joint.mlmodelc", "weights/weight.bin"),
    "coremldata": Target("joint.mlmodelc", "coremldata.bin"),
    "archive": ArchiveTarget(),
    "network": Target("classifier.mlpackage", "Data/com.apple.CoreML/model.mlmodel"),
    "classic": Target("classifier.mlpackage", "Data/com.apple.CoreML/model.mlmodel"),
    "createml": Target("classifier.mlpackage", "Data/com.apple.CoreML/model.mlmodel"),
    "trees": TreesTarget(),
    "espresso": EspressoTarget(),
    "package": Target("detector.mlpackage", "Data/com.apple.CoreML/model.mlmodel", synthetic_weights=True),
}
