"""What a conversion tells the user about its weights, a better target, and options that did nothing."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from mil2onnx.errors import Mil2OnnxError, counted, listing, printable
from mil2onnx.graph.footprint import footprint
from mil2onnx.graph.nodes import F16, Graph, Node
from mil2onnx.limits import MIB, size_text
from mil2onnx.lowering.pipeline import Lowered
from mil2onnx.lowering.signature import model_inputs
from mil2onnx.mil.model import Model, uses_weight_file
from mil2onnx.options import ARCHITECTURES, DEFAULT_TARGET, Options
from mil2onnx.passes.integer_regions import is_layer
from mil2onnx.targets import Rewritten
from mil2onnx.targets.target import Storage

_NOTABLE_GROWTH = 1.1
_NOTABLE_SAVING = 2
NOTABLE_WEIGHT_BYTES = 1024 * MIB
_NOTABLE_LENGTH = 128  # Of a text model. From here on, most texts are mostly padding.

# Each option, and why a model might give the same graph without it.
_REASONS = {
    "io_type": "it has no fp16 or fp64 inputs or outputs",
    "int8_activations": "it has no fp32 linear layer with 4-bit weights, or with 8-bit ones in a decoder",
    "expand_weights": "its weights are stored dense anyway",
    "keep_compressed": "its weights stay as they are stored anyway",
}


def about_storage(result: Rewritten) -> list[str]:
    """Says how the weights are stored, if expanding them at load costs much and dense ones are larger."""
    if result.footprints is None:
        return []
    small, dense = result.footprints.compressed, result.footprints.dense
    if dense.file_bytes < _NOTABLE_GROWTH * small.file_bytes:
        return []
    if result.storage == Storage.COMPRESSED:
        return [
            f"the weights stay compressed, so loading them takes about {size_text(small.load_bytes)} of "
            f"memory; stored dense, in {size_text(dense.file_bytes)}, they take {size_text(dense.load_bytes)}"
        ]
    return [
        f"the weights are stored dense, in {size_text(dense.file_bytes)}, and load in about "
        f"{size_text(dense.load_bytes)} of memory; `keep_compressed` stores {size_text(small.file_bytes)}, "
        f"which take {size_text(small.load_bytes)} to load"
    ]


def about_the_cpu_target(
    options: Options, result: Rewritten, rewrite: Callable[[Options], Rewritten]
) -> list[str]:
    """Says so if the user chose no target, and that for the CPU would be much faster or smaller."""
    if "target" in options.given or options.is_for_running or options.target != DEFAULT_TARGET:
        return []
    ids = [port for port in result.interface.inputs if port.table_rows and not result.interface.states]
    length = max((size for port in ids for size in port.shape if isinstance(size, int)), default=0)
    if length < _NOTABLE_LENGTH and result.footprints is None:
        return []
    try:
        other = rewrite(replace(options, target="cpu")).graph
    except Mil2OnnxError:
        return []
    gains, ours, theirs = [], footprint(result.graph), footprint(other)
    if length >= _NOTABLE_LENGTH and _searches(other) > _searches(result.graph):
        gains.append(f"skips the padding of its {length} tokens, so a short text runs much faster")
    if ours.file_bytes > _NOTABLE_SAVING * theirs.file_bytes:
        gains.append(f"stores {size_text(theirs.file_bytes)}, and not {size_text(ours.file_bytes)}")
    elif ours.load_bytes > _NOTABLE_SAVING * theirs.load_bytes:
        gains.append(f"loads in about {size_text(theirs.load_bytes)}, and not {size_text(ours.load_bytes)}")
    return [f'for ONNX Runtime on a CPU or in a browser, `target="cpu"` {gain}' for gain in gains]


def about_expanded_weights(
    options: Options, lowered: Lowered, result: Rewritten, rewrite: Callable[[Options], Rewritten]
) -> list[str]:
    """Says what `quantize` would save, where a large compressed model is expanded to run on the CPU."""
    if options.target != "cpu" or options.quantize or options.is_plain or result.storage != Storage.EXPANDED:
        return []
    stored, expanded = footprint(lowered.graph).file_bytes, footprint(result.graph).file_bytes
    # Weights in fp16 double too, but their owner has not traded exactness for size.
    if expanded < max(NOTABLE_WEIGHT_BYTES, 3 * stored):
        return []
    rounded = footprint(rewrite(replace(options, quantize="int8")).graph).file_bytes
    if expanded < _NOTABLE_SAVING * rounded:
        return []
    return [
        f"its {size_text(stored)} of weights are expanded to {size_text(expanded)}; "
        f'`quantize="int8"` would keep them in {size_text(rounded)}, which is often faster but less exact'
    ]


def _searches(graph: Graph) -> int:
    """A graph that skips padding looks for the other tokens with NonZero."""
    return sum(node.op == "NonZero" for node in graph.walk())


def about_uncalibrated(graph: Graph, options: Options) -> list[str]:
    """Says what `quantize` leaves undone without samples."""
    if not options.quantize or options.calibrate:
        return []
    advice = "give `calibrate` some samples" + ("" if options.target == "cpu" else ", with the cpu target")
    return [*about_float_layers(graph, options), f"the error of `quantize` is not measured: {advice}"]


def about_float_layers(graph: Graph, options: Options) -> list[str]:
    """Counts the layers that `quantize` has left in floats."""
    layers = [node for node in graph.walk() if is_layer(node) and "." not in node.op]
    convolutions = {x.origin for x in layers if "Conv" in x.op or "conv" in x.origin.kind}
    counts = {
        "convolution": len(convolutions),
        "linear layer": len({x.origin for x in layers} - convolutions),
    }
    left = " and ".join(counted(count, thing) for thing, count in counts.items() if count)
    is_helped = convolutions and options.target == "cpu" and not options.calibrate
    advice = "; convolutions need samples of the inputs, from `calibrate`" if is_helped else ""
    return [f"`quantize` left {left} in floats{advice}"] if left else []


def about_calibration(rounded: Sequence[Node], worst: Sequence[Node], files: int) -> str:
    done = f"`calibrate` put {counted(len(rounded), 'convolution')} in 8 bits, from {counted(files, 'file')}"
    names = listing([printable(layer.origin.name) for layer in worst], 4)
    return f"{done}; too inexact in 8 bits: {names}" if worst else done


def about_other_functions(model: Model, options: Options) -> list[str]:
    """Names the functions that are left out, unless the user has chosen."""
    others = [name for name in model.functions if name != model.default_function]
    if options.function or options.all_functions or not others:
        return []
    return [
        f"the model also has {listing(others)}: choose a `function`, or take them all with `all_functions`"
    ]


def idle_options(
    options: Options,
    model: Model,
    lowered: Lowered,
    result: Rewritten,
    rewrite: Callable[[Options], Rewritten],
) -> list[str]:
    """A notice for each given option that left the `result` as it would have been."""
    reasons = dict(_idle_in_reading(options, model, lowered))
    for option, reason, otherwise in _alternatives(options):
        with suppress(Mil2OnnxError):  # If the model converts only with the option, it had an effect.
            if _outline(rewrite(otherwise).graph) == _outline(result.graph):
                reasons[option] = reason
    return [no_effect(option, reason) for option, reason in reasons.items()]


def no_effect(option: str, reason: str) -> str:
    return f"{option} has no effect on this model: {reason}"


def _idle_in_reading(options: Options, model: Model, lowered: Lowered) -> Iterator[tuple[str, str]]:
    tensors = (tensor for node in lowered.graph.walk() for tensor in (*node.operands, *node.outputs))
    # In fp32, small fp16 constants leave no trace in the graph.
    if (
        "precision" in options.given
        and options.precision == "source"
        and all(x.dtype != F16 for x in tensors)
    ):
        yield '`precision="source"`', "it has no fp16 values"
    functions = [(stage.weights, function) for stage in model.stages for function in stage.functions.values()]
    for name in options.given & {"weights", "synthetic_weights"}:
        if not any(uses_weight_file(*each) for each in functions):
            yield f"`{name}`", "it has no weight file"
    for each in model_inputs(model, lowered.interface.function, {}) if "shapes" in options.given else ():
        if options.shapes.get(each.port.name) == each.port.shape:
            yield f"`shapes` {printable(each.port.name)}", "that input has only one shape"


def _alternatives(options: Options) -> Iterator[tuple[str, str, Options]]:
    """For each given option that rules depend on: its name, why it may be idle, and the options less it."""
    # It implies `int8_activations`, so the two are weighed as one. `calibrate` comes later, and has its say.
    if "quantize" in options.given and not options.calibrate:
        reason = "it has no fp32 linear layer or embedding table of 32 by 32 weights or more"
        yield "`quantize`", reason, replace(options, quantize=None, int8_activations=False)
    for name, reason in _REASONS.items():
        if name in options.given and not (name == "int8_activations" and options.quantize):
            yield f"`{name}`", reason, replace(options, **{name: getattr(Options, name)})
    if "arch" in options.given:
        other = next(arch for arch in ARCHITECTURES if arch != options.arch)
        yield "`arch`", "no rewrite of it depends on the processor", replace(options, arch=other)
    for rule in options.without if "without" in options.given else ():
        others = [name for name in options.without if name != rule]
        yield f"`without` {rule}", "that rule does not change it", replace(options, without=others)


def _outline(graph: Graph) -> list[Hashable]:
    """The ops, their wiring and their small constants, without reading any weight."""
    numbers = {tensor: index for index, tensor in enumerate(graph.inputs)}
    outline: list[Hashable] = [tensor.dtype for tensor in graph.inputs]
    for node in graph.walk():
        attributes = {name: value for name, value in node.attributes.items() if not isinstance(value, Graph)}
        outline.append((node.op, repr(sorted(attributes.items()))))
        for tensor in (*node.operands, *node.outputs):
            value = tensor.load().tobytes() if tensor.load and tensor.has_at_most(8) else None
            outline.append((numbers.setdefault(tensor, len(numbers)), tensor.dtype, tensor.rank, value))
    return outline + [numbers.get(tensor) for tensor in graph.outputs]
