"""Makes the example models, with inputs and PyTorch's outputs for each.

pip install . -r models/requirements.txt && python -m models.make_examples
python -m scripts.bundle_examples
"""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
import soundfile
import torch
from PIL import Image

from mil2onnx.options import Options
from mil2onnx.sources.opening import open_model
from models import architectures
from models.printer import print_program

HERE = Path(__file__).parent
COLORS = ["red", "green", "blue"]


def export(
    name: str,
    kind: type[torch.nn.Module],
    feeds: dict[str, Any],
    inputs: list[Any],
    outputs: Sequence[str],
    **options: Any,
) -> Any:
    torch.manual_seed(0)
    module = kind().half().float().eval()
    example = tuple(torch.from_numpy(value) for value in feeds.values())
    with torch.no_grad():
        results = module(*example)
        traced = torch.jit.trace(module, example, check_trace=False)
    results = results if isinstance(results, tuple) else (results,)
    (HERE / "cases").mkdir(exist_ok=True)
    np.savez_compressed(HERE / "cases" / f"{name}.inputs.npz", **feeds)
    np.savez_compressed(
        HERE / "cases" / f"{name}.expected.npz", **{k: v.numpy() for k, v in zip(outputs, results)}
    )
    if "classifier_config" not in options:
        options["outputs"] = [ct.TensorType(output, dtype=np.float32) for output in outputs]
    options.setdefault("minimum_deployment_target", ct.target.iOS18)
    model = ct.convert(traced, inputs=inputs, skip_model_load=True, **options)
    model.author, model.license = "The mil2onnx contributors", "MIT"
    return model


def save_package(model: Any, name: str) -> None:
    shutil.rmtree(HERE / f"{name}.mlpackage", ignore_errors=True)
    model.save(str(HERE / f"{name}.mlpackage"))


def save_compiled(model: Any, name: str) -> None:
    """Apple's compiler runs only on a Mac, so the text comes from our own printer."""
    folder = HERE / f"{name}.mlmodelc"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(model.weights_dir, folder / "weights")
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/model.mlpackage")
        with open_model(scratch, Options()) as opened:
            (stage,) = opened.model.stages
    signature = stage.description.signature("main")
    shapes = {f.name: f.shape for f in signature.inputs if f.shape.ranges or f.shape.enumerated}
    stage.program.functions["main"].flexible_shapes = shapes
    (folder / "model.mil").write_text(print_program(stage.program), encoding="utf-8")
    schema = [{"name": feature.name, "type": "MultiArray"} for feature in signature.inputs]
    metadata = [{"author": model.author, "license": model.license, "inputSchema": schema}]
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2), encoding="utf-8")


def tensor(name: str, shape: Any, dtype: Any = np.float32) -> Any:
    return ct.TensorType(name, shape, dtype)


def make_compiled(rng: np.random.Generator) -> None:
    def floats(*shape: int) -> Any:
        return rng.standard_normal(shape).astype(np.float32)

    def size(most: int, default: int = 1) -> Any:
        return ct.RangeDim(1, most, default)

    ids = np.array([[5, 17, 42, 8, 99, 3, 0, 0]], np.int32)
    lengths = ct.EnumeratedShapes([(1, 8), (1, 16), (1, 32)])
    examples: list[tuple[Any, ...]] = [
        (
            "embedder",
            architectures.Embedder,
            {"input_ids": ids},
            [tensor("input_ids", lengths, np.int32)],
            ["embedding"],
            17,
        ),
        (
            "tagger",
            architectures.Tagger,
            {"input_ids": ids, "attention_mask": (ids != 0).astype(np.int32)},
            [tensor(name, (1, 8), np.int32) for name in ("input_ids", "attention_mask")],
            ["logits"],
            18,
        ),
        (
            "prologue",
            architectures.Prologue,
            {"input_ids": ids[:, :4], "length": np.array([9], np.int32)},
            [tensor("input_ids", (1, 4), np.int32), tensor("length", (1,), np.int32)],
            ["x", "rotation", "mask"],
            16,
        ),
        (
            "joint",
            architectures.Joint,
            {"frames": floats(2, 7, 24), "tokens": floats(2, 3, 12)},
            [
                tensor("frames", (size(8), size(64), size(24))),
                tensor("tokens", (size(8), size(64), size(12))),
            ],
            ["scores"],
            15,
        ),
        (
            "decoder",
            architectures.Decoder,
            {"features": floats(1, 18, 11), "style": floats(1, 8)},
            [tensor("features", (1, 18, size(512, 20))), tensor("style", (1, 8))],
            ["audio"],
            18,
        ),
    ]
    for *example, ios in examples:
        save_compiled(export(*example, minimum_deployment_target=getattr(ct.target, f"iOS{ios}")), example[0])


def make_classifier(picture: Any) -> None:
    inputs, config = [ct.ImageType("image", picture.shape)], ct.ClassifierConfig(COLORS)
    model = export(
        "classifier",
        architectures.Classifier,
        {"image": picture},
        inputs,
        ["classLabel_probs"],
        classifier_config=config,
    )
    save_package(model, "classifier")


def make_detector(picture: Any) -> None:
    """A pipeline that ends as YOLO's exports do."""
    inputs = [ct.ImageType("image", picture.shape)]
    network = export("detector", architectures.Detector, {"image": picture}, inputs, ["scores", "boxes"])
    # PyTorch has only the network's outputs. The two squares in the picture are the pipeline's.
    confidence = np.array([[255, 0, 0], [0, 0, 200]], np.float32) / 256
    coordinates = np.array([[8, 8, 8, 8], [24, 20, 8, 8]], np.float32) / 32
    np.savez_compressed(HERE / "cases/detector.expected.npz", confidence=confidence, coordinates=coordinates)

    first, stage = network.get_spec(), ct.proto.Model_pb2.Model(specificationVersion=5)
    stage.description.input.extend(first.description.output)
    for name, columns in (("confidence", 3), ("coordinates", 4)):
        array = stage.description.output.add(name=name).type.multiArrayType
        array.dataType = first.description.output[0].type.multiArrayType.dataType
        array.shapeRange.sizeRanges.add(lowerBound=0, upperBound=-1)
        array.shapeRange.sizeRanges.add(lowerBound=columns, upperBound=columns)
    suppression = stage.nonMaximumSuppression
    suppression.confidenceInputFeatureName, suppression.coordinatesInputFeatureName = "scores", "boxes"
    suppression.confidenceOutputFeatureName, suppression.coordinatesOutputFeatureName = (
        "confidence",
        "coordinates",
    )
    suppression.iouThresholdInputFeatureName = "iouThreshold"
    suppression.confidenceThresholdInputFeatureName = "confidenceThreshold"
    suppression.iouThreshold, suppression.confidenceThreshold, suppression.pickTop.perClass = 0.3, 0.55, True
    suppression.stringClassLabels.vector.extend(COLORS)

    whole = ct.proto.Model_pb2.Model(specificationVersion=first.specificationVersion)
    whole.description.input.extend(first.description.input)
    for name in ("iouThreshold", "confidenceThreshold"):
        whole.description.input.add(name=name).type.doubleType.SetInParent()
    whole.description.output.extend(stage.description.output)
    whole.pipeline.models.extend([first, stage])
    save_package(ct.models.MLModel(whole, weights_dir=network.weights_dir, skip_model_load=True), "detector")


def make_voice_detector() -> None:
    audio = np.sin(np.arange(512, dtype=np.float32))[None] / 8
    feeds = {"audio": audio, "level": np.zeros(1, np.float32)}
    inputs = [tensor(name, value.shape) for name, value in feeds.items()]
    save_package(export("vad", architectures.VoiceDetector, feeds, inputs, ["speech", "new_level"]), "vad")


def make_samples() -> None:
    """Stand-ins for photos, a video and a recording, in which the tiny models have something to find."""
    folder = HERE / "samples"
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    for name, size, squares in (
        ("tall", (240, 320), {"lime": (80, 200)}),
        ("wide", (320, 240), {"red": (40, 40), "blue": (200, 120)}),
    ):
        photo = Image.new("RGB", size)
        for color, (left, top) in squares.items():
            photo.paste(color, (left, top, left + 80, top + 80))
        photo.save(folder / "photos" / f"{name}.png")
    first, *rest = frames = [Image.new("RGB", (320, 240)) for _ in range(3)]
    for frame, left in zip(frames, (40, 200)):
        frame.paste("red", (left, 40, left + 80, 120))
    first.save(folder / "moving.gif", save_all=True, append_images=rest, duration=500)
    seconds = np.arange(11025) / 22050
    hum = np.sin(2 * np.pi * 220 * seconds) / 4 * (abs(seconds - 0.2) < 0.1)
    soundfile.write(folder / "hum.flac", hum, 22050)


def make_language_model() -> None:
    kind = architectures.LanguageModel
    mask = np.triu(np.full((1, 1, 6, 6), -np.inf, np.float32), 1)
    feeds = {"input_ids": np.array([[4, 8, 15, 16, 23, 42]], np.int32), "causal_mask": mask}
    new, seen = ct.RangeDim(1, kind.CONTEXT), ct.RangeDim(1, kind.CONTEXT)
    inputs = [tensor("input_ids", (1, new), np.int32), tensor("causal_mask", (1, 1, new, seen), np.float16)]
    cache = ct.TensorType(shape=kind().keys.shape, dtype=np.float16)
    model = export(
        "llm", kind, feeds, inputs, ["logits"], states=[ct.StateType(cache, n) for n in ("keys", "values")]
    )
    compress = ct.optimize.coreml
    int4 = compress.OpLinearQuantizerConfig(
        dtype="int4", granularity="per_block", block_size=16, weight_threshold=0
    )
    config = compress.OptimizationConfig(op_type_configs={"linear": int4})
    save_package(compress.linear_quantize_weights(model, config), "llm")


def main() -> None:
    make_compiled(np.random.default_rng(0))
    picture = np.zeros((1, 3, 32, 32), np.float32)
    picture[0, 0, 4:12, 4:12], picture[0, 2, 16:24, 20:28] = 255, 200
    make_classifier(picture)
    make_detector(picture)
    make_voice_detector()
    make_language_model()
    make_samples()


if __name__ == "__main__":
    main()
