"""The first stage of a sound classifier from Create ML or Turi Create: VGGish's log-mel spectrogram."""

from dataclasses import replace
from typing import Any

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.model import Signature, Stage
from mil2onnx.mil.program import VGGISH_RATE, VGGISH_SPECTROGRAM, Operation
from mil2onnx.readers.one_op import OneOpStage, described_results, tensor_description

_TURI_CLASS = "TCSoundClassifierPreprocessing"  # Turi Create saves the stage as a custom model of this class.


def is_spectrogram(model: Any) -> bool:
    return bool(
        model.soundAnalysisPreprocessing.HasField("vggish") or model.customModel.className == _TURI_CLASS
    )


def spectrogram_stage(model: Any, filename: str) -> Stage:
    kind, about = model.WhichOneof("Type"), tensor_description(model.description)
    signature = about.signature("")
    if len(signature.inputs) != 1 or len(signature.outputs) != 1:
        raise Mil2OnnxError(f"{filename} ({kind}): it must have one input and one output")
    samples = replace(signature.inputs[0], sample_rate=VGGISH_RATE)
    about = replace(about, signatures={"": Signature([samples], signature.outputs)})
    operation = Operation(
        VGGISH_SPECTROGRAM, {"samples": (samples.name,)}, described_results(about), name=kind, place=filename
    )
    return OneOpStage("log-mel spectrogram", about, operation)
