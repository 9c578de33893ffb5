"""Runs a model in Core ML itself, on a Mac that has coremltools."""

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.media import photo_inputs
from mil2onnx.mil.shapes import FlexibleShape
from mil2onnx.mil.types import Array
from mil2onnx.sources.opening import OpenModel


def obstacle(opened: OpenModel) -> str | None:
    """Why Core ML cannot run this model here, if it cannot."""
    if sys.platform != "darwin":
        return "Core ML runs only on macOS"
    if "coremltools" not in sys.modules and importlib.util.find_spec("coremltools") is None:
        return "coremltools is not installed"
    is_whole = opened.source.kind != "compiled" or (opened.source.path / "coremldata.bin").exists()
    if opened.source.kind == "text" or not is_whole or opened.weights.elsewhere or opened.weights.synthetic:
        return "Core ML needs the whole model with its own weights"
    return None


def predict(opened: OpenModel, interface: Interface, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Runs a model in Core ML on the CPU, where it is most exact. Outputs are in the ONNX model's form."""
    import coremltools

    kind = (
        coremltools.models.CompiledMLModel if opened.source.kind == "compiled" else coremltools.models.MLModel
    )
    function = {"function_name": interface.function} if len(opened.model.functions) > 1 else {}
    described = opened.model.description.signature(interface.function).inputs
    arrays = {feature.name for feature in described if feature.shape != FlexibleShape()}
    try:
        model = kind(str(opened.source.path), compute_units=coremltools.ComputeUnit.CPU_ONLY, **function)
        inputs = {x.name: _for_core_ml(feeds[x.name], x, x.name in arrays) for x in interface.inputs}
        outputs = model.predict(inputs, **({"state": model.make_state()} if interface.states else {}))
    except Exception as error:  # coremltools raises plain Exceptions.
        raise Mil2OnnxError(
            f"Core ML cannot run the model ({printable(str(error))}); "
            '`against="lowering"` compares without it'
        ) from error
    return {port.name: _from_core_ml(outputs[port.name], port, interface) for port in interface.outputs}


def _is_float_image(port: Port) -> bool:
    """Whether a port is GRAYSCALE_FLOAT16, which coremltools takes and gives in Pillow's mode F."""
    return port.color == "GRAY" and port.dtype == "float16"


def _for_core_ml(array: Array, port: Port, is_array: bool = True) -> Any:
    if _is_float_image(port):
        return Image.fromarray(array[0, 0].astype(np.float32))
    if port.color:
        return photo_inputs.to_image(array, port)
    if port.keys:
        is_present = ~np.isnan(array) if port.absent_is_nan else array != 0
        return {key: value for key, value, present in zip(port.keys, array.tolist(), is_present) if present}
    if is_array or port.dtype not in ("float64", "int64", "object"):
        return array
    if port.shape == (1,):
        return array.item()
    return array if port.dtype == "float64" else array.tolist()  # Only other types can be a sequence.


def _from_core_ml(value: Any, port: Port, interface: Interface) -> Array:
    if isinstance(value, dict) and port.keys:
        return np.array([value.get(key, np.nan if port.absent_is_nan else 0.0) for key in port.keys])
    if isinstance(value, dict):  # Nearest neighbours leave out the labels that get no vote.
        return np.array([[value.get(label, 0) for label in interface.labels]], port.dtype)
    if photo_inputs.is_image(value) and value.mode == "F":
        return np.asarray(value)[None, None]
    if photo_inputs.is_image(value):
        return photo_inputs.to_tensor(
            value, replace(port, shape=(1, "c", "h", "w"), flexible=FlexibleShape())
        )
    return np.array([value]) if np.isscalar(value) else np.asarray(value)
