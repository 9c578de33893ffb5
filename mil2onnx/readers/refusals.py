"""One sentence for each kind of Core ML model that is not an ML Program."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError

_REEXPORT = "export it again from its source with coremltools.convert(..., convert_to='mlprogram')"
_IN_THE_OS = {
    "visionFeaturePrint",
    "audioFeaturePrint",
    "soundAnalysisPreprocessing",
    "textClassifier",
    "wordTagger",
    "gazetteer",
    "wordEmbedding",
}


def not_a_program(name: str, kinds: Sequence[str]) -> Mil2OnnxError:
    """`kinds` are the model's type, or the types of the pipeline stages that we cannot convert."""
    kind = next((kind for kind in kinds if kind in _IN_THE_OS), kinds[0])
    if kind in _IN_THE_OS:
        what = (
            f"is a Create ML model ({kind}) whose feature extractor lives in Apple's operating system and "
            "not in the file, so it runs only on Apple devices: train an open model on the same data instead"
        )
    elif kind == "espresso":
        what = (
            "is a compiled NeuralNetwork (Espresso), not an ML Program: "
            f"{_REEXPORT}, or try onnxmltools on the .mlmodel that it was compiled from"
        )
    elif kind.startswith("neuralNetwork"):
        what = (
            f"is a NeuralNetwork, Core ML's older format, not an ML Program: {_REEXPORT}, or try onnxmltools"
        )
    elif kind == "encrypted":
        what = (
            "is encrypted, and only Core ML on an Apple device can unlock it: ask its author for a plain copy"
        )
    elif kind == "serializedModel":
        what = "is an encrypted or private Apple model (serializedModel): ask its author for an ML Program"
    else:
        what = f"is a Core ML {kind}, not an ML Program: try onnxmltools, or its source's ONNX export"
    return Mil2OnnxError(f"{name} {what}")
