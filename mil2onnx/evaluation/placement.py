"""Where a provider puts a model's nodes: seen if the provider is present, and forecast if not."""

from dataclasses import replace

import onnx

from mil2onnx import targets
from mil2onnx.build import rewrite
from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import Tensor
from mil2onnx.mil.shapes import shape_text
from mil2onnx.options import ProviderOptions
from mil2onnx.output.export import to_proto
from mil2onnx.output.writer import is_large, store_inline
from mil2onnx.placement.forecast import CpuNode, Placement, forecast
from mil2onnx.placement.optimiser import as_offered
from mil2onnx.placement.views import NodeView, running_nodes
from mil2onnx.runnable import Runnable, SourceModel
from mil2onnx.runnable.base import NEW_SHAPES
from mil2onnx.runtime import random_inputs
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import read_onnx
from mil2onnx.runtime.providers import Provider

_UNEXPLAINED = "the runtime placed it there"


def too_divided(placement: Placement, provider: Provider) -> str | None:
    """Why `auto` passes over a provider that would place a model so, if it does."""
    if provider.most_partitions is None or placement.partitions <= provider.most_partitions:
        return None
    return (
        f"the {provider.name} provider would run the model in {placement.partitions} partitions, "
        f"and auto takes it for at most {provider.most_partitions}"
    )


def place(model: Runnable, provider: Provider, notices: list[str]) -> Placement:
    placement = _placement(model, provider, notices)
    if problem := too_divided(placement, provider):
        notices.append(problem)
    return placement


def _placement(model: Runnable, provider: Provider, notices: list[str]) -> Placement:
    if not provider.has_forecast:
        provider.require_present()
        file = model.file_for(provider)
        return _observed_without_forecast(Engine(file, provider, ProviderOptions()))
    feeds = None
    if model.waits_for_inputs(provider) and model.interface(provider).outgrows_pinning:
        notices.append(
            f"{NEW_SHAPES}, so a run loads one flexible file, and auto passes over {provider.name}"
        )
    elif model.waits_for_inputs(provider):
        feeds = random_inputs.completed(model.interface(provider), None, seed=0)
        shapes = ", ".join(f"{name} {shape_text(array.shape)}" for name, array in feeds.items())
        notices.append(f"placed with the shapes pinned, as a run pins them: {shapes}")
    # A forecast needs no weights written.
    if isinstance(model, SourceModel) and not provider.is_present():
        rewritten = rewrite(model.opened, model.options_for(provider, feeds))
        proto = to_proto(rewritten.graph, rewritten.interface, _store_if_small)
        if provider.compiles_partitions:
            add_boxes_as_outputs(proto.graph)
        return forecast_for(proto, provider)
    file = model.file_for(provider, feeds)
    if provider.compiles_partitions:
        file = file.also_giving(add_boxes_as_outputs(file.read().graph))
    expected = forecast_for(file.read(), provider)
    if not provider.is_present():
        return expected
    try:
        return _observed(Engine(file, provider, ProviderOptions()), expected)
    except Mil2OnnxError as error:
        notices.append(f"only a forecast, as {error}")
        return expected


def forecast_for(model: onnx.ModelProto, provider: Provider) -> Placement:
    target = targets.find(provider.target)
    offered = as_offered(model, target.claimed_ops) if target.claimed_ops else model
    return forecast(offered, provider.name, target.objections)


def add_boxes_as_outputs(graph: onnx.GraphProto) -> list[str]:
    """Adds the last values before a suppression that have MIL names, and returns those names."""
    nodes = running_nodes(graph)
    needed = {name for node in nodes if node.op == "NonMaxSuppression" for name in node.reads}
    boxes = set()
    for node in reversed(nodes):
        names = needed.intersection(value.name for value in node.outputs)
        named = {name for name in names if "/" not in name}
        boxes |= named
        if names - named or (names and node.op == "Cast"):  # The check's reference may lack a cast.
            needed.update(node.reads)
    added = [info for info in graph.value_info if info.name in boxes]
    graph.output.extend(added)
    return [info.name for info in added]


def _store_if_small(tensor: Tensor, proto: onnx.TensorProto) -> None:
    if not is_large(tensor):
        store_inline(tensor, proto)


def _observed_without_forecast(engine: Engine) -> Placement:
    """The placement on a provider that has no forecast, with partitions counted from where nodes are."""
    left = {name for where, nodes in engine.groups if where != engine.provider.name for name, _ in nodes}

    def objections(nodes: list[NodeView]) -> list[str | None]:
        return [_UNEXPLAINED if node.name in left else None for node in nodes]

    return _observed(engine, forecast(read_onnx(engine.file.path), engine.provider.name, objections))


def _observed(engine: Engine, expected: Placement) -> Placement:
    """The placement that the runtime reports, with the forecast's reasons for the nodes left to the CPU."""
    if not engine.knows_placement:
        raise Mil2OnnxError("ONNX Runtime says where it puts each node only from 1.24 on")
    reasons = {node.name: node.reason for node in expected.cpu_nodes}
    taken = [nodes for where, nodes in engine.groups if where == engine.provider.name]
    left = [node for where, nodes in engine.groups if where != engine.provider.name for node in nodes]
    return replace(
        expected,
        is_forecast=False,
        nodes=sum(map(len, taken)),
        partitions=len(taken) if engine.provider.compiles_partitions else expected.partitions,
        cpu_nodes=[CpuNode(name, op, reasons.get(name, _UNEXPLAINED)) for name, op in left],
    )
