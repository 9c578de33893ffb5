"""Runs an ONNX model that is in memory, from a temporary file, as one protobuf could hold only 2 GB."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable, system_errors
from mil2onnx.options import OptionKeywords
from mil2onnx.output.writer import INLINE_TENSOR
from mil2onnx.runtime import entries
from mil2onnx.runtime.onnx_file import all_nodes, weight_sizes
from mil2onnx.runtime.runnable import ConvertedFile, require_no_options

if TYPE_CHECKING:
    import onnx_ir
    from typing_extensions import TypeIs

    from mil2onnx.runtime.providers import Provider

OnnxModel: TypeAlias = "onnx.ModelProto | onnx_ir.Model"
_NAME = "the model in memory"


def is_onnx_model(value: object) -> TypeIs[OnnxModel]:
    ir = sys.modules.get("onnx_ir")  # It is slow to import, and whoever has such a model has imported it.
    return isinstance(value, onnx.ModelProto) or (ir is not None and isinstance(value, ir.Model))


class ModelInMemory(ConvertedFile):
    """The model as it is now. Later edits do not reach it."""

    def __init__(self, model: OnnxModel, keywords: OptionKeywords) -> None:
        require_no_options(_NAME, keywords)
        with system_errors():
            self._lease = entries.temporary()
            path = self._lease.folder / "in-memory.onnx"
            try:
                _save(model, path)
                super().__init__(path, keywords)
            except BaseException:
                self._lease.release()  # The traceback would keep it.
                raise

    def slot_for(self, provider: Provider, question: object) -> None:
        return None

    def close(self) -> None:
        self._lease.release()


def _save(model: OnnxModel, path: Path) -> None:
    if isinstance(model, onnx.ModelProto):
        if not model.HasField("graph") or not model.opset_import:
            raise Mil2OnnxError(f"{_NAME} has no graph, or no opset")
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in _tensors(model.graph)):
            raise Mil2OnnxError(f"{_NAME} lacks its external weights: load it with them, or give its path")
        if sum(weight_sizes(model).values()) <= limits.ONNX_FILE_WEIGHTS:
            path.write_bytes(model.SerializeToString())
            return
    _save_streaming(model, path)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for attribute in (attribute for node in all_nodes(graph) for attribute in node.attribute):
        yield from (attribute.t, *attribute.g.initializer)


def _save_streaming(model: OnnxModel, path: Path) -> None:
    """One weight at a time."""
    import onnx_ir as ir

    try:
        saved: Any = ir.serde.deserialize_model(model) if isinstance(model, onnx.ModelProto) else model
        ir.save(saved, path, external_data=f"{path.name}.data", size_threshold_bytes=INLINE_TENSOR + 1)
    except (RuntimeError, TypeError, ValueError) as error:
        raise Mil2OnnxError(f"onnx_ir cannot save {_NAME}: {printable(str(error))}") from error
