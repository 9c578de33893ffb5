"""One sentence for each kind of Core ML model that cannot convert."""

from typing import Any

from mil2onnx.errors import Mil2OnnxError, counted, printable
from mil2onnx.mil.model import Description, Stage
from mil2onnx.mil.opaque import OPAQUE_PREFIX, Opaque
from mil2onnx.mil.program import Arguments, Operation, literal
from mil2onnx.mil.types import DType
from mil2onnx.readers.custom import op_kind
from mil2onnx.readers.one_op import OneOpStage, described_results
from mil2onnx.readers.text_classifier import maximum_entropy_size

_EXTRACTORS = ("visionFeaturePrint", "audioFeaturePrint")
_TEXT_MODELS = ("textClassifier", "wordTagger", "gazetteer", "wordEmbedding")
_REASONS = {
    "serializedModel": "is an encrypted or private Apple model (serializedModel): "
    "ask its author for a plain copy",
    "linkedModel": "holds a linkedModel, which only names another model: convert that one",
    "bayesianProbitRegressor": "holds a bayesianProbitRegressor, whose formulas Apple does not publish",
    "classConfidenceThresholding": "holds a classConfidenceThresholding, which is not supported",
    "soundAnalysisPreprocessing": "holds a soundAnalysisPreprocessing of another kind than VGGish's",
}


def encrypted(source: str) -> Mil2OnnxError:
    return Mil2OnnxError(
        f"{source} is encrypted, and only Core ML on an Apple device can unlock it: "
        "ask its author for a plain copy"
    )


def refused_stage(source: str, kind: str, about: Description, params: Any = None) -> Stage:
    """A stage that is refused if a conversion needs it. `params` is None where the compiler dropped them."""
    arguments: Arguments = {"inputs": tuple(feature.name for feature in about.signature("").inputs)}
    if kind == "textClassifier" and params is not None:
        arguments["classes"] = (literal(list(params.stringClassLabels.vector), DType.string),)
    opaque = Opaque(f"{source} {_reason(kind, params)}", len(_stored(params)))
    operation = Operation(OPAQUE_PREFIX + kind, arguments, described_results(about), params=opaque)
    return OneOpStage(kind, about, operation)


def _stored(params: Any) -> bytes:
    """What a model for text has learnt."""
    return bytes(getattr(params, "modelParameterData", b""))


def _reason(kind: str, params: Any) -> str:
    if kind in _EXTRACTORS:
        return (
            f"is a Create ML model whose feature extractor ({kind}) lives in Apple's operating system "
            "and not in the file"
        )
    if kind == "textClassifier" and (size := maximum_entropy_size(_stored(params))):
        return (
            f"is a Create ML textClassifier (maximum entropy) with {counted(size.weights, 'weight')} for "
            f"{counted(size.words, 'word')}. They are in the file, but Apple's operating system splits "
            "the text into words and scores them, by rules that are not published: "
            "train an open model on the same data instead"
        )
    if kind in _TEXT_MODELS:
        return (
            f"is a Create ML model ({kind}) that Apple's operating system runs, by rules that are not "
            "published: train an open model on the same data instead"
        )
    if kind == "customModel" and params is not None:
        return (
            f"holds a customModel of the class '{printable(params.className)}', which is code in the app "
            f"and not in the file: mil2onnx.lowers('{printable(op_kind(params.className))}') can register "
            "a lowering for it"
        )
    compiled = f"holds a {kind} compiled to an undocumented form: convert the .mlmodel that it came from"
    return _REASONS.get(kind, compiled)
