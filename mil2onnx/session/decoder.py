"""Runs a decoder's file in the form that is fastest for each call.

The file itself suits any call. Its faster forms are edits that are made as it is loaded:

- Attention that is told that it is causal skips the hidden scores, whose exponentials are slow on x86. That
  form runs until a mask shows a token a later one.
- On some processors 8-bit activations slow a prompt down. There, a second engine keeps a prompt's in fp32.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from mil2onnx.mil.types import Array
from mil2onnx.passes.block_matrix import IN_FP32, IN_INT8
from mil2onnx.passes.hidden_keys import AS_GOOD_AS_INFINITE
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.runtime.processor import has_slow_int8_products
from mil2onnx.runtime.providers import Provider, RunSettings

_MASK_OPERAND, _SINK_OPERAND = 10, 11  # Of GroupQueryAttention.
_NO_SINK = "mil2onnx.no_sink"
_LEAST_PROMPT = 64  # Tokens.


class Decoder:
    """For a file whose caches are in layers."""

    def __init__(self, file: OnnxFile, provider: Provider, settings: RunSettings) -> None:
        self._file, self._provider, self._settings = file, provider, settings
        layered = {layer.state for layer in file.interface.cache_layers}
        self._written_rows = {(w.start, w.end) for w in file.interface.state_writes if w.state in layered}
        graph = file.read().graph
        self._masks = _mask_inputs(graph)
        self._widens_prompts = has_slow_int8_products() and _rounds_activations(graph)
        self._is_causal = bool(self._masks)
        self._engines: dict[bool, Engine] = {}  # By whether the activations are widened.
        self._engine(widens=False)

    @property
    def engines(self) -> list[Engine]:
        return list(self._engines.values())

    def engine_for(self, feeds: Mapping[str, Array]) -> Engine:
        tokens = max((end.value(feeds) - start.value(feeds) for start, end in self._written_rows), default=0)
        if self._is_causal and tokens != 1 and not all(_is_causal(feeds[x], tokens) for x in self._masks):
            self._engines, self._is_causal = {}, False
        return self._engine(widens=self._widens_prompts and tokens >= _LEAST_PROMPT)

    def _engine(self, widens: bool) -> Engine:
        if widens not in self._engines:
            model = self._file.read()
            if self._is_causal:
                _make_causal(model.graph)
            if widens:
                _widen_activations(model.graph)
            settings = replace(self._settings, frees_cores=widens)
            self._engines[widens] = Engine(self._file.edited_to(model), self._provider, settings)
        return self._engines[widens]


def _is_causal(mask: Array, tokens: int) -> bool:
    """Whether the mask hides from each new token all those after it."""
    if mask.ndim < 2 or not 0 < tokens == mask.shape[-2] <= mask.shape[-1]:
        return False
    mask = mask.astype(np.float32)
    is_later = np.arange(tokens) > np.arange(tokens)[:, None]
    best_of_later = np.max(mask[..., -tokens:], -1, where=is_later, initial=-np.inf)
    return bool((best_of_later < mask.max(-1) - AS_GOOD_AS_INFINITE).all())


def _nodes(graph: onnx.GraphProto, op: str) -> list[onnx.NodeProto]:
    return [node for node in graph.node if node.op_type == op]


def _attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto:
    return next(each for each in node.attribute if each.name == name)


def _mask_inputs(graph: onnx.GraphProto) -> set[str]:
    """The inputs that the layers take their masks from. Empty unless each layer's is one, as it was given."""
    makers = {name: node for node in graph.node for name in node.output}
    sources = set()
    for layer in _nodes(graph, "GroupQueryAttention"):
        name = layer.input[_MASK_OPERAND] if len(layer.input) > _MASK_OPERAND else ""
        while (step := makers.get(name)) and _keeps_values(step):
            name = step.input[0]
        sources.add(name)
    required = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    return sources if sources <= required else set()


def _keeps_values(node: onnx.NodeProto) -> bool:
    widens = node.op_type == "Cast" and _attribute(node, "to").i == onnx.TensorProto.FLOAT
    return widens or node.op_type == "Expand"


def _make_causal(graph: onnx.GraphProto) -> None:
    """A sink of -inf changes no value, but keeps the op from its flash kernel, which is slower."""
    layers = _nodes(graph, "GroupQueryAttention")
    for heads in {_attribute(layer, "num_heads").i for layer in layers}:
        sink = np.full(heads, -np.inf, np.float32)
        graph.initializer.append(onnx.numpy_helper.from_array(sink, f"{_NO_SINK}_{heads}"))
    for layer in layers:
        _attribute(layer, "causal").i = 1
        layer.input.insert(_SINK_OPERAND, f"{_NO_SINK}_{_attribute(layer, 'num_heads').i}")


def _rounds_activations(graph: onnx.GraphProto) -> bool:
    """Only 4-bit weights count, as the 8-bit kernel has no fp32 form."""
    forms = {
        (_attribute(node, "bits").i, _attribute(node, "accuracy_level").i)
        for node in _nodes(graph, "MatMulNBits")
    }
    return forms == {(4, IN_INT8)}


def _widen_activations(graph: onnx.GraphProto) -> None:
    for node in _nodes(graph, "MatMulNBits"):
        _attribute(node, "accuracy_level").i = IN_FP32
