"""`.mlpackage` folders and bare `.mlmodel` files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.keys import within_key_limit
from mil2onnx.mil.model import Model, ProgramStage, Stage
from mil2onnx.readers import classic, description, schema
from mil2onnx.readers.folder import Folder, read_file
from mil2onnx.readers.network import NETWORK_TYPES, NetworkStage
from mil2onnx.readers.program_proto import read_program
from mil2onnx.readers.refusals import refusal
from mil2onnx.readers.suppression_model import SuppressionStage
from mil2onnx.readers.weight_choice import WeightChoice


@dataclass(frozen=True)
class _Origin:
    """The file that holds a model, and where the model's other files come from."""

    filename: str
    folder: Folder
    weights: WeightChoice


def _program_stage(model: Any, origin: _Origin) -> Stage:
    program = read_program(model.mlProgram, origin.filename)
    weights = origin.weights.for_program(program, origin.folder)
    return ProgramStage(program, weights, description.from_proto(model.description))


# What makes a stage of a `Model` message, by the model's type.
_STAGES: dict[str, Callable[[Any, _Origin], Stage]] = {
    "mlProgram": _program_stage,
    **dict.fromkeys(NETWORK_TYPES, lambda model, origin: NetworkStage(model, origin.filename)),
    "nonMaximumSuppression": lambda model, origin: SuppressionStage(model),
    **dict.fromkeys(classic.TYPES, lambda model, origin: classic.ClassicStage(model, origin.filename)),
}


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
    if others := [kind for kind in kinds if kind not in _STAGES]:
        raise refusal(str(root if root != path.parent else path), others)
    origin = _Origin(path.name, Folder(path.parent, root), weights)
    stages = within_key_limit(_STAGES[kind](part, origin) for part, kind in zip(parts, kinds))
    return Model(stages, description.from_proto(proto.description), is_pipeline=parts[0] is not proto)


def _parts(proto: Any) -> Iterator[Any]:
    """The models that a pipeline runs, nested pipelines flattened; any other model is its one part."""
    kind = proto.WhichOneof("Type") or ""
    if not kind.startswith("pipeline"):
        yield proto
        return
    for model in (proto if kind == "pipeline" else getattr(proto, kind)).pipeline.models:
        yield from _parts(model)
