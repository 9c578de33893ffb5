"""Converted models with inputs and expected outputs, written so that any runtime can run them.

A case's folder holds `model.onnx` and `job.json`: the inputs of each call, the outputs to fetch, and which
output feeds each state. A runner adds `result.json`, with each call's outputs or with an error.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import mil2onnx
from mil2onnx.evaluation.comparison import compare
from mil2onnx.interface import STATE_SUFFIX
from mil2onnx.mil.types import Array
from tests import detectors, examples, storage_forms
from tests.programs import Input, single_op, write_program

Arrays = Mapping[str, Array]

# The example programs hold scalars such as attention's scale in fp16, and PyTorch does not.
_PYTORCH_FLOOR_DB = 70
_NUMPY_FLOOR_DB = 100
_FAMILIES = {
    "fp16": "fp16 weights",
    "affine": "Affine weights",
    "blockwise": "Blockwise weights",
    "palette": "Palettes",
    "sparse": "Sparse weights",
    "joint": "Joint compression",
}


@dataclass(frozen=True)
class Outcome:
    snr_db: float = np.inf
    error: str | None = None  # What the runtime said as it refused the case.
    wrong: str | None = None  # An output that differs, with no error.


@dataclass(frozen=True)
class Case:
    row: str  # Of the table.
    folder: Path
    expected: Sequence[Arrays]  # For each call.
    floor_db: float

    @property
    def result_path(self) -> Path:
        return self.folder / "result.json"

    def convert_again(self, target: str) -> None:
        source = json.loads((self.folder / "job.json").read_text())["source"]
        mil2onnx.convert(source, self.folder / "model.onnx", target=target)

    def outcome(self) -> Outcome:
        result = json.loads(self.result_path.read_text())
        if "error" in result:
            return Outcome(error=" ".join(result["error"].split()))
        lowest = np.inf
        for outputs, expected in zip(result["calls"], self.expected, strict=True):
            for name, want in expected.items():
                got = np.array(outputs[name]["values"]).astype(want.dtype).reshape(outputs[name]["shape"])
                found = compare(name, got, want, self.floor_db)
                if not found.passed:
                    return Outcome(wrong=f"{name}: {found.note or f'{found.snr_db:.0f} dB'}")
                lowest = min(lowest, np.inf if found.snr_db is None else found.snr_db)
        return Outcome(lowest)


def write_job(source: Path, folder: Path, calls: Sequence[Arrays]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = mil2onnx.convert(source, folder / "model.onnx").path
    interface = mil2onnx.Session(path, "cpu").interface
    types = {port.name: port.dtype for port in (*interface.inputs, *interface.states)}
    state = {port.name: port.name + STATE_SUFFIX for port in interface.states}
    zeros = {port.name: np.zeros(port.shape) for port in interface.states}
    described = [
        {
            name: {"dtype": types[name], "shape": x.shape, "hex": x.astype(types[name]).tobytes().hex()}
            for name, x in call.items()
        }
        for call in ({**calls[0], **zeros}, *calls[1:])
    ]
    outputs = [port.name for port in interface.outputs] + list(state.values())
    job = {"source": str(source), "calls": described, "outputs": outputs, "state": state}
    (folder / "job.json").write_text(json.dumps(job))


def example_cases(top: Path) -> Iterator[Case]:
    for name in examples.ALL:
        inputs, expected = examples.case(name)
        write_job(examples.example(name), top / name, [inputs])
        yield Case(f"`{name}`", top / name, [expected], _PYTORCH_FLOOR_DB)


def decoding_case(folder: Path) -> Case:
    """The language model again, a token at a time, so that its state matters."""
    inputs, expected = examples.case("llm")
    calls = [
        {"input_ids": np.array([[token]]), "causal_mask": np.zeros((1, 1, 1, seen))}
        for seen, token in enumerate(inputs["input_ids"][0], 1)
    ]
    write_job(examples.example("llm"), folder, calls)
    steps = [{"logits": logits} for logits in np.split(expected["logits"], len(calls), axis=1)]
    return Case("`llm`", folder, steps, _PYTORCH_FLOOR_DB)


def storage_cases(top: Path) -> Iterator[Case]:
    for form in storage_forms.FORMS:
        for reader in storage_forms.READERS:
            function, weights, feeds, expected = storage_forms.stored_weight_program(form, reader)
            folder = top / f"{form}-{reader}"
            write_job(write_program(folder, [function], weights), folder, [feeds])
            yield Case(_FAMILIES[form.partition("-")[0]], folder, [{"out": expected}], _NUMPY_FLOOR_DB)


def suppression_stage_case(folder: Path, per_class: bool) -> Case:
    calls, expected = [], []
    for scores, boxes in map(detectors.scene, detectors.SCENES):
        kept = detectors.kept_by_stage(scores, boxes, per_class)
        calls.append({"scores": scores, "boxes": boxes})
        expected.append({"confidence": scores[kept], "coordinates": boxes[kept]})
    write_job(detectors.compiled_detector(folder, per_class, least=detectors.LEAST), folder, calls)
    return Case("Suppression", folder, expected, _NUMPY_FLOOR_DB)


def suppression_op_case(folder: Path, per_class: bool) -> Case:
    """The scenes are one batch."""
    scores, boxes = map(np.stack, zip(*map(detectors.scene, detectors.SCENES)))
    most = 30
    results = detectors.greedy_suppression(boxes, scores, detectors.IOU, detectors.LEAST, most, per_class)
    arguments = {
        "boxes": Input(boxes),
        "scores": Input(scores),
        "iou_threshold": detectors.IOU,
        "score_threshold": detectors.LEAST,
        "max_boxes": most,
        "per_class_suppression": per_class,
    }
    function, weights, feeds = single_op("non_maximum_suppression", results, arguments, "ios16")
    write_job(write_program(folder, [function], weights), folder, [feeds])
    return Case("Suppression", folder, [dict(zip(function.body.outputs, results))], _NUMPY_FLOOR_DB)


def all_cases(top: Path) -> list[Case]:
    cases = [*example_cases(top), decoding_case(top / "llm-decoding"), *storage_cases(top)]
    for name, per_class in (("all-classes", False), ("each-class", True)):
        cases.append(suppression_stage_case(top / f"suppression-stage-{name}", per_class))
        cases.append(suppression_op_case(top / f"suppression-op-{name}", per_class))
    return cases
