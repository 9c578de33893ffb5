"""`.mlpackage` folders and bare `.mlmodel` files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.keys import within_key_limit
from mil2onnx.mil.model import Model, ProgramStage, Stage
from mil2onnx.readers import description, schema
from mil2onnx.readers.folder import Folder, read_file
from mil2onnx.readers.program_proto import read_program
from mil2onnx.readers.stages import stage_of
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
    kinds = [part.WhichOneof("Type") for part in parts]
    if not kinds or None in kinds:
        raise Mil2OnnxError(f"{path} holds no model, or one of a type that is newer than this mil2onnx")

    def stage(part: Any) -> Stage:
        if not part.HasField("mlProgram"):
            return stage_of(part, path.name, str(root if root != path.parent else path))
        program = read_program(part.mlProgram, path.name)
        stored = weights.for_program(program, Folder(path.parent, root))
        return ProgramStage(program, stored, description.from_proto(part.description))

    stages = within_key_limit(map(stage, parts))
    return Model(stages, description.from_proto(proto.description), is_pipeline=parts[0] is not proto)


def _parts(proto: Any) -> Iterator[Any]:
    """The models that a pipeline runs, nested pipelines flattened; any other model is its one part."""
    kind = proto.WhichOneof("Type") or ""
    if not kind.startswith("pipeline"):
        yield proto
        return
    for model in (proto if kind == "pipeline" else getattr(proto, kind)).pipeline.models:
        yield from _parts(model)
