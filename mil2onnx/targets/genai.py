"""A folder that onnxruntime-genai loads, for a causal decoder in Apple's layout.

That engine feeds token ids and a mask of ones, and holds each layer's keys and values itself.
"""

import json
from dataclasses import replace
from typing import NoReturn

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.graph import dims
from mil2onnx.graph.graph_builder import GraphBuilder
from mil2onnx.graph.nodes import F32, I64, Graph, Node, Origin, Tensor
from mil2onnx.graph.rewrite import Rewriter, rule
from mil2onnx.interface import Interface, Port
from mil2onnx.options import Options
from mil2onnx.passes.cached_attention import GROUP_QUERY_ATTENTION, group_query_attention, with_layered_caches
from mil2onnx.sources.tokenizer import read_tokenizer
from mil2onnx.targets import cpu
from mil2onnx.targets.target import Purpose, Sweep

_PAST, _PRESENT = "past_key_values.%d.{}", "present.%d.{}"
_CACHE_OPERANDS = {"key": 3, "value": 4}  # Their indices among GroupQueryAttention's inputs.
_MASK_OPERAND = 10
_OTHER_LAYOUT = "its layers do not write to state[..., start:end, :] and then attend over state[..., :end, :]"


def _refuse(reason: str) -> NoReturn:
    raise Mil2OnnxError(f"the genai target takes a causal decoder in Apple's layout, but {reason}")


@rule(GROUP_QUERY_ATTENTION)
def causal_attention(b: Rewriter, node: Node) -> list[Tensor]:
    """Drops the mask that the model takes as an input, as the engine always decodes causally."""
    if None in b.users(node.output):  # A branch returns it where the layer reads its whole cache.
        _refuse(_OTHER_LAYOUT)
    mask = node.optional(_MASK_OPERAND)
    while mask and (step := mask.made_by("Cast", "Expand")):
        mask = step[0]
    if mask is None or mask.node or mask.is_constant:
        _refuse(f"the attention '{node.origin.name}' does not take its mask straight from an input")
    attributes = {name: value for name, value in node.attributes.items() if name != "causal"}
    results = [(y.dtype, y.shape) for y in node.outputs]
    return b.emit(node.op, node.inputs[:_MASK_OPERAND], attributes, results)


def _layers(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == GROUP_QUERY_ATTENTION]


def _checked_ports(graph: Graph, interface: Interface) -> tuple[Tensor, Tensor, Tensor]:
    """The token ids, the mask and the logits."""
    given, layers = graph.inputs[: len(interface.inputs)], _layers(graph)
    if not layers:
        _refuse(_OTHER_LAYOUT)
    if interface.whole_states:
        _refuse(f"it has other state: {listing(port.name for port in interface.whole_states)}")
    if len({(node[_CACHE_OPERANDS["key"]].shape, node.attributes["num_heads"]) for node in layers}) > 1:
        _refuse("its layers differ in their heads or the size of their caches")
    ids = [x for x in given if x.dtype.kind == "i" and x.rank == 2 and x.shape[0] == 1]
    masks = [x for x in given if x.is_float and x.rank == 4 and x.shape[:2] == (1, 1)]
    if (len(given), len(ids), len(masks)) != (2, 1, 1) or isinstance(ids[0].shape[1], int):
        _refuse("its inputs are not token ids of [1, any] and a mask of [1, 1, any, any]")
    if any(masks[0] in node.operands for node in graph.walk() if node.op != "Shape"):
        _refuse("something other than its attention reads the mask")
    logits = graph.outputs[0]
    if (
        len(interface.outputs) != 1
        or not logits.is_float
        or logits.rank not in (2, 3)
        or logits.shape[0] != 1
    ):
        _refuse("its one output is not logits of [1, tokens, vocabulary], or of [1, vocabulary] for the last")
    return ids[0], masks[0], logits


def _with_engines_ports(graph: Graph, interface: Interface) -> tuple[Graph, Interface]:
    graph, interface = with_layered_caches(graph, interface)
    ids, mask, logits = _checked_ports(graph, interface)
    new, total = ids.shape[1], mask.shape[3]
    before = GraphBuilder()
    before.origin = Origin("engine_inputs", "cast")
    inputs = [before.input(I64, (1, new)), before.input(I64, (1, total))]
    # Of the mask, only the shape is still read.
    stand_ins = {ids: before.cast(inputs[0], ids.dtype), mask: before.full([1, 1, new, total], 0, mask.dtype)}
    for node in graph.walk():
        node.inputs = [None if x is None else stand_ins.get(x, x) for x in node.inputs]
    after = GraphBuilder()
    after.origin = Origin("engine_logits", "cast")
    outputs = [after.cast(after.Unsqueeze(logits, [1]) if logits.rank == 2 else logits, F32)]
    positions = 1 if dims.high(outputs[0].shape[1]) == 1 else "new_tokens"
    nodes = (
        before.finish(inputs, list(stand_ins.values())).nodes + graph.nodes + after.finish([], outputs).nodes
    )

    input_ports = [
        Port(name="input_ids", dtype="int64", shape=(1, "new_tokens")),
        Port(name="attention_mask", dtype="int64", shape=(1, "all_tokens")),
    ]
    output_ports = [Port(name="logits", dtype="float32", shape=(1, positions, _fixed(logits.shape[-1])))]
    for index, layer in enumerate(_layers(graph)):
        for result, (kind, operand) in zip(layer.outputs[1:], _CACHE_OPERANDS.items()):
            _, heads, _, width = map(_fixed, result.shape)
            inputs.append(layer[operand])
            outputs.append(result)
            # The user of the engine chooses how long a cache is.
            for ports, name, rows in (
                (input_ports, _PAST, "past_rows"),
                (output_ports, _PRESENT, "present_rows"),
            ):
                ports.append(
                    Port(name=name.format(kind) % index, dtype="float32", shape=(1, heads, rows, width))
                )
    interface = replace(
        interface,
        inputs=tuple(input_ports),
        outputs=tuple(output_ports),
        states=(),
        state_writes=(),
        cache_layers=(),
        required_sizes={},
    )
    return Graph(inputs, nodes, outputs), interface


def _fixed(size: dims.Dim) -> int:
    return size if isinstance(size, int) else _refuse("the size of its vocabulary is flexible")


def _engine_files(graph: Graph, interface: Interface, options: Options) -> dict[str, bytes]:
    if options.tokenizer is None:
        raise Mil2OnnxError("the genai target needs `tokenizer`: the source model's hub name, or its folder")
    tokenizer, layers = read_tokenizer(options.tokenizer), _layers(graph)
    vocabulary = _fixed(graph.outputs[0].shape[2])
    tokenizer.require_fit(vocabulary)
    if "tokenizer_config.json" not in tokenizer.files:
        raise Mil2OnnxError(f"the genai target needs tokenizer_config.json, which {tokenizer.origin} lacks")
    if not tokenizer.special_ids("eos"):
        raise Mil2OnnxError("the tokenizer names no token that ends a text")
    _, key_heads, rows, width = map(_fixed, layers[0].outputs[1].shape)
    heads, ends = layers[0].attributes["num_heads"], tokenizer.special_ids("eos")
    context = int(min(rows, dims.high(graph.inputs[1].shape[1])))
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "head_size": width,
        "hidden_size": heads * width,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "num_hidden_layers": len(layers),
        "inputs": {"input_ids": "input_ids", "attention_mask": "attention_mask"}
        | {f"past_{kind}_names": _PAST.format(kind) for kind in _CACHE_OPERANDS},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": _PRESENT.format(kind) for kind in _CACHE_OPERANDS},
    }
    model = {
        "type": "decoder",
        "context_length": context,
        "vocab_size": vocabulary,
        "bos_token_id": (tokenizer.special_ids("bos") or ends)[0],
        "eos_token_id": ends,
        # The engine skips padding in a prompt. A batch of one has none, so this is an id that no token has.
        "pad_token_id": vocabulary,
        "decoder": decoder,
    }
    search = {"max_length": context, "do_sample": False, "past_present_share_buffer": True}
    return tokenizer.for_engines() | {
        "genai_config.json": json.dumps({"model": model, "search": search}, indent=2).encode()
    }


TARGET = replace(
    cpu.TARGET,
    on_caches=[
        Sweep(Purpose.EXPANSION, [group_query_attention]),
        Sweep(Purpose.EXPANSION, [causal_attention]),
    ],
    finish=_with_engines_ports,
    tunable=(),
    companions=_engine_files,
)
