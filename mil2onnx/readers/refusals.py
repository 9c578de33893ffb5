"""One sentence for each kind of Core ML model that cannot convert."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError

_IN_THE_OS = {
    "visionFeaturePrint",
    "audioFeaturePrint",
    "soundAnalysisPreprocessing",
    "textClassifier",
    "wordTagger",
    "gazetteer",
    "wordEmbedding",
}
_REASONS = {
    "encrypted": "is encrypted, and only Core ML on an Apple device can unlock it: "
    "ask its author for a plain copy",
    "serializedModel": "is an encrypted or private Apple model (serializedModel): "
    "ask its author for a plain copy",
    "customModel": "holds a customModel, whose computation is code in the app and is not in the file",
    "linkedModel": "holds a linkedModel, which only names another model: convert that one",
    "bayesianProbitRegressor": "holds a bayesianProbitRegressor, whose formulas Apple does not publish",
    "classConfidenceThresholding": "holds a classConfidenceThresholding, which is not supported",
}


def refusal(name: str, kinds: Sequence[str]) -> Mil2OnnxError:
    """`kinds` are the model's type, or the types of the pipeline stages that we cannot convert."""
    kind = next((kind for kind in kinds if kind in _IN_THE_OS), kinds[0])
    if kind in _IN_THE_OS:
        return Mil2OnnxError(
            f"{name} is a Create ML model ({kind}) whose feature extractor lives in Apple's operating system "
            "and not in the file, so it runs only on Apple devices: "
            "train an open model on the same data instead"
        )
    # Every other type converts, except from the form that Apple's compiler gives it.
    compiled = f"holds a {kind} compiled to an undocumented form: convert the .mlmodel that it came from"
    return Mil2OnnxError(f"{name} {_REASONS.get(kind, compiled)}")
