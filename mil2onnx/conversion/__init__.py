"""`convert`, and the one object for a source that serves every command."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mil2onnx.arguments import checked
from mil2onnx.conversion.for_running import RunnableConversion
from mil2onnx.conversion.source import Conversion
from mil2onnx.errors import Mil2OnnxWarning
from mil2onnx.options import DEFAULT_TARGET, OptionKeywords, PathLike, Progress
from mil2onnx.output.publishing import Report
from mil2onnx.runtime.in_memory import ModelInMemory, OnnxModel, is_onnx_model
from mil2onnx.runtime.runnable import ConvertedFile, Runnable
from mil2onnx.sources.coremltools_objects import ModelSource, on_disk
from mil2onnx.sources.finding import is_onnx

if TYPE_CHECKING:
    import onnx_ir

__all__ = ["Conversion", "RunnableConversion", "convert", "open_runnable", "to_model"]


@checked
def convert(
    source: ModelSource,
    output: PathLike | None = None,
    *,
    target: str = DEFAULT_TARGET,
    precision: str | None = None,
    function: str | None = None,
    all_functions: bool = False,
    shapes: Mapping[str, Sequence[int]] | None = None,
    batch: int | str | None = None,
    outputs: Mapping[str, str] | Sequence[str] = (),
    io_type: str | None = None,
    default: Mapping[str, float] | None = None,
    weights: PathLike | None = None,
    synthetic_weights: bool = False,
    external_data: bool | None = None,
    expand_weights: bool = False,
    keep_compressed: bool = False,
    quantize: str | None = None,
    arch: str | None = None,
    int8_activations: bool = False,
    without: Sequence[str] = (),
    tune: bool = False,
    tokenizer: PathLike | None = None,
    progress: Progress | None = None,
) -> Report:
    """Convert a Core ML model to a checked ONNX file. The options are those of `mil2onnx convert`."""
    keywords = OptionKeywords(
        target=target,
        precision=precision,
        function=function,
        shapes=shapes,
        batch=batch,
        outputs=outputs,
        io_type=io_type,
        default=default,
        weights=weights,
        synthetic_weights=synthetic_weights,
        external_data=external_data,
        expand_weights=expand_weights,
        keep_compressed=keep_compressed,
        quantize=quantize,
        arch=arch,
        int8_activations=int8_activations,
        without=without,
        tune=tune,
        tokenizer=tokenizer,
    )
    with closing(Conversion(source, keywords, progress=progress)) as conversion:
        return conversion.write(output, conversion.options(), all_functions)


@checked
def to_model(
    source: ModelSource, *, progress: Progress | None = None, **options: Unpack[OptionKeywords]
) -> "onnx_ir.Model":
    """Convert a Core ML model to a checked ONNX model in memory. The options are `convert`'s.

    Large weights are read from the source when they are used. Notices are given as warnings.
    """
    conversion = Conversion(source, options, progress=progress)
    try:
        model, notices = conversion.in_memory(conversion.options())
    except BaseException:
        conversion.close()
        raise
    for notice in notices:
        warnings.warn(notice, Mil2OnnxWarning, stacklevel=3)
    return model


def open_runnable(
    model: "ModelSource | OnnxModel",
    keywords: OptionKeywords,
    *,
    progress: Progress | None = None,
    uses_cache: bool = False,
    weights_may_lack: bool = False,
) -> Runnable:
    """What a command that takes either a source or an ONNX model works on."""
    if is_onnx_model(model):
        return ModelInMemory(model, keywords)
    source = on_disk(model)
    if is_onnx(Path(source)):
        return ConvertedFile(Path(source), keywords)
    uses_cache &= isinstance(source, Path)  # A saved specification is never in the same place again.
    return RunnableConversion(
        source, keywords, progress=progress, uses_cache=uses_cache, weights_may_lack=weights_may_lack
    )
