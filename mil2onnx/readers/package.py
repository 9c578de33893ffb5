"""`.mlpackage` folders and bare `.mlmodel` files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Model, ProgramStage, Stage
from mil2onnx.readers import description, schema
from mil2onnx.readers.folder import Folder, read_file
from mil2onnx.readers.program_proto import read_program
from mil2onnx.readers.refusals import not_a_program
from mil2onnx.readers.suppression_model import SuppressionStage
from mil2onnx.readers.weight_choice import WeightChoice


def specification_path(package: Folder) -> Path:
    manifest = package.read_json("Manifest.json")
    try:
        relative = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
    except (LookupError, TypeError):
        relative = None
    if not isinstance(relative, str):
        raise Mil2OnnxError(
            f"{package.path / 'Manifest.json'} is broken: it does not name the root model's path"
        )
    return package.child("Data").locate(relative)


def read_specification(path: Path, root: Path, weights: WeightChoice) -> Model:
    proto = schema.parse("Model", read_file(path, limits.PROTOBUF_BYTES), str(path))
    parts = list(_parts(proto))
    kinds = [part.WhichOneof("kind") for part in parts]
    if not kinds or None in kinds:
        raise Mil2OnnxError(f"{path} holds no model, or one of a type that is newer than this mil2onnx")
    if others := [kind for kind in kinds if kind not in ("mlProgram", "nonMaximumSuppression")]:
        raise not_a_program(str(root if root != path.parent else path), others)
    stages: list[Stage] = []
    for part, kind in zip(parts, kinds):
        if kind == "mlProgram":
            program = read_program(part.mlProgram, path.name)
            source = weights.for_program(program, Folder(path.parent, root))
            stages.append(ProgramStage(program, source, description.from_proto(part.description)))
        else:
            stages.append(SuppressionStage(part))
    return Model(stages, description.from_proto(proto.description), is_pipeline=parts[0] is not proto)


def _parts(proto: Any) -> Iterator[Any]:
    """The models that a pipeline runs, nested pipelines flattened; any other model is its one part."""
    kind = proto.WhichOneof("kind") or ""
    if not kind.startswith("pipeline"):
        yield proto
        return
    for model in (proto if kind == "pipeline" else getattr(proto, kind)).pipeline.models:
        yield from _parts(model)
