"""Runs an ONNX model that is in memory, from a temporary file, as one protobuf could hold only 2 GB."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from mil2onnx import limits
from mil2onnx.disk.held_folders import scratch_folder
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.onnx_format.messages import GraphProto, ModelProto, TensorProto, all_nodes
from mil2onnx.options import Options
from mil2onnx.runnable.converted import ConvertedFile, require_no_options
from mil2onnx.runtime.onnx_file import weight_sizes

if TYPE_CHECKING:
    import onnx_ir
    from typing_extensions import TypeIs


OnnxModel: TypeAlias = "ModelProto | onnx_ir.Model"
_NAME = "the model in memory"


def is_onnx_model(value: object) -> TypeIs[OnnxModel]:
    ir = sys.modules.get("onnx_ir")  # It is slow to import, and whoever has such a model has imported it.
    return isinstance(value, ModelProto) or (ir is not None and isinstance(value, ir.Model))


def in_scratch_file(model: OnnxModel, options: Options) -> ConvertedFile:
    """Saves the model as it is now. Later edits do not reach that file."""
    require_no_options(_NAME, options)
    with system_errors():
        scratch = scratch_folder()
        try:
            _save(model, scratch.path / "in-memory.onnx")
            return ConvertedFile(scratch.path / "in-memory.onnx", options, scratch)
        except BaseException:
            scratch.release()  # Or the error's traceback would keep the folder held.
            raise


def _save(model: OnnxModel, path: Path) -> None:
    if isinstance(model, ModelProto):
        if not model.HasField("graph") or not model.opset_import:
            raise Mil2OnnxError(f"{_NAME} has no graph, or no opset")
        if any(tensor.data_location == TensorProto.EXTERNAL for tensor in _tensors(model.graph)):
            raise Mil2OnnxError(f"{_NAME} lacks its external weights: load it with them, or give its path")
        if sum(weight_sizes(model).values()) <= limits.ONNX_FILE_WEIGHTS:
            path.write_bytes(model.SerializeToString())
            return
    _save_streaming(model, path)


def _tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in all_nodes(graph) for attribute in node.attribute):
        yield from (attribute.t, *attribute.g.initializer)


def _save_streaming(model: OnnxModel, path: Path) -> None:
    """Saves one weight at a time."""
    import onnx_ir as ir

    try:
        saved: Any = ir.serde.deserialize_model(model) if isinstance(model, ModelProto) else model
        ir.save(saved, path, external_data=f"{path.name}.data", size_threshold_bytes=limits.INLINE_TENSOR + 1)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Mil2OnnxError(f"onnx_ir cannot save {_NAME}: {printable(str(error))}") from error
