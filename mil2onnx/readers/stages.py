"""Makes a stage of any `Model` message but a pipeline's or an ML Program's, which need other files."""

from typing import Any

from mil2onnx.mil.model import Stage
from mil2onnx.readers import classic, custom, sound
from mil2onnx.readers.network import NETWORK_TYPES, NetworkStage
from mil2onnx.readers.one_op import tensor_description
from mil2onnx.readers.refusals import refused_stage
from mil2onnx.readers.suppression_model import SuppressionStage


def stage_of(model: Any, filename: str, source: str) -> Stage:
    """A message as a stage. `filename` is its ops' place, and `source` what a refusal calls the model."""
    kind = model.WhichOneof("Type")
    if kind in NETWORK_TYPES:
        return NetworkStage(model, filename)
    if kind in classic.TYPES:
        return classic.classic_stage(model, filename)
    if kind == "nonMaximumSuppression":
        return SuppressionStage(model)
    if kind == "customModel" and custom.is_registered(model.customModel.className):
        return custom.custom_stage(model, filename)
    if sound.is_spectrogram(model):
        return sound.spectrogram_stage(model, filename)
    return refused_stage(source, kind, tensor_description(model.description), getattr(model, kind))
