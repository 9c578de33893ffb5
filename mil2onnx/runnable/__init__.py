"""Gives an ONNX file for each provider, whether the user named a file, a model in memory or a source."""

from pathlib import Path

from mil2onnx.options import Options, Progress, no_progress
from mil2onnx.runnable.base import Runnable
from mil2onnx.runnable.converted import ConvertedFile
from mil2onnx.runnable.in_memory import OnnxModel, in_scratch_file, is_onnx_model
from mil2onnx.runnable.source import Converter, SourceModel
from mil2onnx.sources.coremltools_objects import ModelSource, on_disk
from mil2onnx.sources.finding import onnx_path

__all__ = ["OnnxModel", "Runnable", "SourceModel", "open_runnable"]


def open_runnable(
    model: "ModelSource | OnnxModel",
    options: Options,
    convert: Converter,
    progress: Progress = no_progress,
    *,
    uses_cache: bool = False,
    weights_may_lack: bool = False,
) -> Runnable:
    """Opens any kind of model. `convert` makes a source's files, which may take running the model."""
    if is_onnx_model(model):
        return in_scratch_file(model, options)
    source = on_disk(model)
    if converted := onnx_path(Path(source)):
        return ConvertedFile(converted, options)
    uses_cache &= isinstance(source, Path)  # A saved specification is never in the same place again.
    return SourceModel(source, options, convert, progress, uses_cache, weights_may_lack)
