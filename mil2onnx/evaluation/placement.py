"""Where a provider puts a model's nodes: seen if the provider is present, and forecast if not."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from mil2onnx.conversion import build
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.evaluation import trial
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.shapes import shape_text
from mil2onnx.output.export import to_proto
from mil2onnx.readers.opening import open_model
from mil2onnx.runtime import onnx_file, providers
from mil2onnx.runtime.engine import Engine
from mil2onnx.targets.forecast import CpuNode, Placement, forecast


def place(model: Path, ep: str, options: Mapping[str, Any], notices: list[str]) -> Placement:
    settings = providers.RunSettings(ep)
    ep = settings.candidates()[0]
    run = trial.plan(model, ep, options, None, 0)
    if run.options and ep == "coreml" and run.interface.is_flexible:
        shapes = ", ".join(f"{name} {shape_text(shape)}" for name, shape in run.options.shapes.items())
        notices.append(f"placed with the shapes pinned, as a run pins them: {shapes}")
    expected = forecast(_without_weights(run), ep)
    if ep not in providers.present():
        return expected
    try:
        with run.onnx() as path:
            groups = Engine(path, run.interface, ep, settings).groups
    except Mil2OnnxError as error:
        notices.append(f"only a forecast, as {error}")
        return expected
    reasons = {node.name: node.reason for node in expected.cpu_nodes}
    taken = [nodes for where, nodes in groups if where == ep]
    left = [node for where, nodes in groups if where != ep for node in nodes]
    return replace(
        expected,
        is_forecast=False,
        nodes=sum(map(len, taken)),
        # The others are handed single nodes, so only Core ML's groups are partitions.
        partitions=len(taken) if ep == "coreml" else expected.partitions,
        cpu_nodes=[CpuNode(name, op, reasons.get(name, "the runtime placed it there")) for name, op in left],
    )


def _without_weights(run: trial.Trial) -> onnx.ModelProto:
    def store(tensor: Tensor, proto: onnx.TensorProto) -> None:
        if tensor.items is not None and tensor.load:
            proto.raw_data = tensor.load().tobytes()

    if run.options is None:
        return onnx_file.read_onnx(run.model)
    with open_model(run.model, run.options) as opened:
        return to_proto(
            *build(opened.model, opened.model.choose_function(run.options.function), run.options), store
        )
