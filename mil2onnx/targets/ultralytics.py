"""A file that Ultralytics' `YOLO(path)` takes for one of its own exports.

That loader feeds one RGB picture of 0 to 1, takes the outputs by their order, and learns what they mean from
the metadata. It checks none of this, so a model is refused unless it is known to fit.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import F32, Graph, Origin, Tensor
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.metadata import BOX_TASKS, DETR_HEAD, class_names, literal
from mil2onnx.targets import portable

_BOX_COLUMNS = 4
_ROW_COLUMNS = 6  # An end-to-end row starts with a box, its score and its class.
_ROWS = 300  # The loader's default `max_det`, and what its own exports with suppression give.
_USUAL_STRIDE = 32


@dataclass(frozen=True, kw_only=True)
class _Head:
    """The outputs in the loader's order, and what it must be told about them."""

    task: str
    outputs: list[Tensor]
    names: list[str]
    is_end_to_end: bool = False  # Whether the loader has no suppression left to do.
    more_keys: Mapping[str, object] = field(default_factory=dict)


def _refuse(reason: str) -> NoReturn:
    raise Mil2OnnxError(f"the ultralytics target takes an image classifier or a YOLO export, but {reason}")


def _picture(interface: Interface) -> tuple[Port, tuple[int, ...]]:
    """The one input that must be given, and its shape."""
    needed = [port for port in interface.inputs if port.default is None]
    if len(needed) != 1 or interface.states:
        _refuse(
            f"it needs {listing(port.name for port in (*needed, *interface.states))}, and not one picture"
        )
    (port,), arguments = needed, literal(interface.user_metadata, "args", dict) or {}
    name = printable(port.name)
    # A dynamic export takes a plain tensor, which is RGB of 0 to 1 already.
    is_picture = not port.float_pixels if port.color else arguments.get("dynamic") is True
    if not is_picture or len(port.shape) != 4:
        _refuse(f"its input '{name}' is not an 8-bit image, so the scale of its pixels is unknown")
    shape = tuple(size for size in port.shape if isinstance(size, int))
    if len(shape) != 4:
        _refuse(f"the loader would not keep to the sizes that '{name}' takes: give it one with `shapes`")
    return port, shape


def _fed_by_loader(graph: Graph, interface: Interface, picture: Port, shape: tuple[int, ...]) -> Graph:
    """The graph with the loader's one input. Optional inputs become constants."""
    b = GraphBuilder()
    b.origin = Origin("loader_input", "mul")
    given = b.input(F32, shape)
    pixels = b.Mul(given, 255.0) if picture.color else given
    if picture.color == "BGR":
        pixels = b.Gather(pixels, [2, 1, 0], axis=1)
    stand_ins = {}
    for tensor, port in zip(graph.inputs, interface.inputs):
        if port is picture:
            stand_ins[tensor] = b.cast(pixels, tensor.dtype)
        elif dims.static(tensor.shape) is None:
            _refuse(f"its optional input '{printable(port.name)}' has no fixed shape")
        else:
            stand_ins[tensor] = b.full(tensor.shape, port.default, tensor.dtype)
    for node in graph.walk():
        node.inputs = [None if x is None else stand_ins.get(x, x) for x in node.inputs]
        for subgraph in node.subgraphs:
            subgraph.outputs = [stand_ins.get(x, x) for x in subgraph.outputs]
    nodes = b.finish([given], list(stand_ins.values())).nodes + graph.nodes
    return Graph([given], nodes, [stand_ins.get(x, x) for x in graph.outputs])


def _head(b: GraphBuilder, graph: Graph, interface: Interface) -> _Head:
    by_role = {port.role: tensor for port, tensor in zip(interface.outputs, graph.outputs)}
    task = interface.user_metadata.get("task")
    if "confidence" in by_role and "coordinates" in by_role:
        return _suppressed(b, by_role["confidence"], by_role["coordinates"], graph, interface)
    if "probabilities" in by_role:
        return _classifier(by_role["probabilities"], list(map(str, interface.labels)), graph)
    if task is None:
        _refuse("its metadata has no 'task', so what its outputs mean is unknown")
    if task not in ("classify", *BOX_TASKS):
        _refuse(f"its task is '{printable(task)}', and not one of classify, {listing(BOX_TASKS)}")
    if not (names := class_names(interface.user_metadata)):
        _refuse("its metadata has no 'names' for its classes")
    if len(graph.outputs) != (2 if task == "segment" else 1):
        _refuse(f"the outputs {listing(port.name for port in interface.outputs)} are not those of '{task}'")
    if task == "classify":
        return _classifier(graph.outputs[0], names, graph)
    return _boxes(task, names, graph, interface)


def _classifier(scores: Tensor, names: list[str], graph: Graph) -> _Head:
    if scores.shape != (graph.inputs[0].shape[0], len(names)):
        _refuse(f"its scores, {scores}, are not a row for each picture with one for each class")
    return _Head(task="classify", outputs=[scores], names=names)


def _suppressed(b: GraphBuilder, scores: Tensor, boxes: Tensor, graph: Graph, interface: Interface) -> _Head:
    """What a suppression stage keeps, as end-to-end rows: corners in pixels, the score and the class."""
    batch, _, height, width = graph.inputs[0].shape
    # The stage itself takes boxes in any unit. Ultralytics and Create ML both describe theirs so.
    described = next(port.description for port in interface.outputs if port.role == "coordinates")
    if "relative to" not in described and interface.user_metadata.get("task") != "detect":
        _refuse("it does not say that its boxes are relative to the picture's size")
    if batch != 1 or scores.rank != 2:
        _refuse("a suppression stage takes one picture at a time")
    labels, stated = list(map(str, interface.labels)), class_names(interface.user_metadata)
    # Ultralytics pads the stage's classes with some that score 0, and leaves those out of the metadata.
    names = stated if stated and labels[: len(stated)] in (stated, []) else labels
    if not names:
        _refuse("it has no names for its classes")
    scores = b.cast(scores, F32)
    centres, sizes = b.split(b.Mul(b.cast(boxes, F32), [width, height, width, height]), [2, 2], 1)
    reach = b.Mul(sizes, 0.5)
    best, label = b.ReduceMax(scores, [1], keepdims=1), b.cast(b.ArgMax(scores, axis=1, keepdims=1), F32)
    rows = b.Concat(b.Sub(centres, reach), b.Add(centres, reach), best, label, axis=1)
    # The loader stacks the results of several pictures, so each needs as many rows. It drops those of zeros.
    rows = b.slice(b.Concat(rows, b.full([_ROWS, _ROW_COLUMNS], 0, F32), axis=0), 0, 0, _ROWS)
    return _Head(
        task="detect", outputs=[b.reshape(rows, [1, _ROWS, _ROW_COLUMNS])], names=names, is_end_to_end=True
    )


def _boxes(task: str, names: list[str], graph: Graph, interface: Interface) -> _Head:
    """A detector's head: raw, with a column for each anchor, or end-to-end, with a row for each object."""
    outputs = sorted(graph.outputs, key=lambda tensor: tensor.rank)  # A segmenter's prototypes come last.
    boxes, more_keys = outputs[0], dict[str, object]()
    if [tensor.rank for tensor in outputs] != [3, 4][: len(outputs)] or boxes.shape[0] != graph.inputs[
        0
    ].shape[0]:
        _refuse(f"its outputs, {listing(map(str, outputs))}, do not have the shapes of '{task}'")
    extra: dims.Dim = 1 if task == "obb" else 0  # Numbers for each box, beside its place and its class.
    if task == "segment":
        extra = outputs[1].shape[1]
    elif task == "pose":
        points = literal(interface.user_metadata, "kpt_shape", list) or []
        if list(map(type, points)) != [int, int]:
            _refuse("its metadata has no 'kpt_shape' for its keypoints")
        extra, more_keys = math.prod(points), {"kpt_shape": points, **_keypoint_names(interface)}

    may_be_raw = boxes.shape[1] == _BOX_COLUMNS + len(names) + extra and boxes.shape[2] != _ROW_COLUMNS
    may_be_rows = boxes.shape[2] == _ROW_COLUMNS + extra
    if not (may_be_raw or may_be_rows):
        _refuse(f"its output, {boxes}, is neither a raw nor an end-to-end head for {len(names)} classes")
    if interface.user_metadata.get("head") == DETR_HEAD:
        more_keys["head"] = DETR_HEAD  # The loader then takes the boxes as relative centres and sizes.
    elif any(node.op == "GridSample" for node in graph.walk()):
        _refuse("it samples as RT-DETR does, and its metadata does not say how that gives its boxes")
    is_said_to_be_rows = literal(interface.user_metadata, "end2end", bool) or (
        literal(interface.user_metadata, "args", dict) or {}
    ).get("nms")
    is_end_to_end = may_be_rows and (not may_be_raw or bool(is_said_to_be_rows))
    return _Head(task=task, outputs=outputs, names=names, is_end_to_end=is_end_to_end, more_keys=more_keys)


def _keypoint_names(interface: Interface) -> dict[str, object]:
    stated = literal(interface.user_metadata, "kpt_names", dict) or {}
    names = {k: list(map(str, v)) for k, v in stated.items() if isinstance(k, int) and isinstance(v, list)}
    return {"kpt_names": names} if names else {}


def _loader_keys(head: _Head, shape: tuple[int, ...], interface: Interface) -> dict[str, str]:
    """The loader's metadata. Some loaders pass it to `eval`, so it is written anew from plain values."""
    batch, channels, height, width = shape
    keys = {
        "task": head.task,
        "names": dict(enumerate(head.names)),
        "batch": batch,
        "channels": channels,
        "imgsz": [height, width],
        # The loader rounds the picture's size up to a multiple of this.
        "stride": math.gcd(literal(interface.user_metadata, "stride", int) or _USUAL_STRIDE, height, width),
        "end2end": head.is_end_to_end,
        "args": {"batch": batch, "dynamic": False, "nms": head.is_end_to_end},
        **head.more_keys,
    }
    return {key: str(value) for key, value in keys.items()}


def _with_loaders_ports(graph: Graph, interface: Interface) -> tuple[Graph, Interface]:
    picture, shape = _picture(interface)
    graph = _fed_by_loader(graph, interface, picture, shape)
    b = GraphBuilder()
    b.origin = Origin("loader_output", "cast")
    head = _head(b, graph, interface)
    outputs = [b.cast(tensor, F32) for tensor in head.outputs]
    graph = Graph(graph.inputs, graph.nodes + b.finish([], outputs).nodes, outputs)
    graph.prune()
    output_ports = [
        Port(
            name=f"output{index}",
            dtype="float32",
            shape=tuple(n if isinstance(n, int) else f"output{index}_dim{i}" for i, n in enumerate(y.shape)),
        )
        for index, y in enumerate(outputs)
    ]
    return graph, replace(
        interface,
        # It has no colour, as an image in our metadata is one of 0 to 255.
        inputs=(Port(name="images", dtype="float32", shape=shape, description="Pixels of 0 to 1"),),
        outputs=tuple(output_ports),
        required_sizes={},
        about={**interface.about, **_loader_keys(head, shape, interface)},
    )


TARGET = replace(
    portable.TARGET,
    finish=_with_loaders_ports,
    inline_weight_bytes=limits.ONNX_FILE_WEIGHTS,
)
