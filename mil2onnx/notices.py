"""What a conversion tells the user about how weights are stored, and about options that did nothing."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.graph.nodes import F16, Graph
from mil2onnx.limits import size_text
from mil2onnx.lowering.pipeline import Lowered
from mil2onnx.lowering.signature import model_inputs
from mil2onnx.mil.model import Model
from mil2onnx.options import ARCHITECTURES, OptionKeywords, Options, flag_of
from mil2onnx.targets import Tuned
from mil2onnx.targets.target import Storage

_NOTABLE_GROWTH = 1.1

# Each flag, and why a model might give the same graph without it.
_FLAGS = {
    "int8_activations": "it has no fp32 linear layer with 4-bit weights, or with 8-bit ones in a decoder",
    "expand_weights": "its weights are stored dense anyway",
    "keep_compressed": "its weights stay as they are stored anyway",
}


def about_storage(tuned: Tuned) -> list[str]:
    """Nothing unless expanding the weights at load would cost much, and dense ones are larger."""
    if tuned.footprints is None:
        return []
    small, dense = tuned.footprints.compressed, tuned.footprints.dense
    if dense.file_bytes < _NOTABLE_GROWTH * small.file_bytes:
        return []
    if tuned.storage == Storage.COMPRESSED:
        return [
            f"the weights stay compressed, so loading them takes about {size_text(small.load_bytes)} of "
            f"memory; stored dense, in {size_text(dense.file_bytes)}, they take {size_text(dense.load_bytes)}"
        ]
    return [
        f"the weights are stored dense, in {size_text(dense.file_bytes)}, and load in about "
        f"{size_text(dense.load_bytes)} of memory; --keep-compressed stores {size_text(small.file_bytes)}, "
        f"which take {size_text(small.load_bytes)} to load"
    ]


def idle_options(
    given: OptionKeywords,
    options: Options,
    model: Model,
    lowered: Lowered,
    graph: Graph,
    tune: Callable[[Options], Graph],
) -> list[str]:
    """A notice for each given option that left `graph` as it would have been. `tune` makes such graphs."""
    reasons = dict(_idle_in_reading(given, options, model, lowered))
    for flag, reason, otherwise in _alternatives(given, options):
        with suppress(Mil2OnnxError):  # If the model converts only with the option, it had an effect.
            if _outline(tune(otherwise)) == _outline(graph):
                reasons[flag] = reason
    return [no_effect(flag, reason) for flag, reason in reasons.items()]


def no_effect(flag: str, reason: str) -> str:
    return f"{flag} has no effect on this model: {reason}"


def _idle_in_reading(
    given: OptionKeywords, options: Options, model: Model, lowered: Lowered
) -> Iterator[tuple[str, str]]:
    tensors = [tensor for node in lowered.graph.walk() for tensor in (*node.operands, *node.outputs)]
    # In fp32, small fp16 constants leave no trace in the graph.
    if (
        given.get("precision")
        and options.precision == "source"
        and all(tensor.dtype != F16 for tensor in tensors)
    ):
        yield "--precision source", "it has no fp16 values"
    functions = [function for stage in model.stages for function in stage.functions.values()]
    for name in ("weights", "synthetic_weights"):
        if given.get(name) and not any(True for function in functions for _ in function.body.blobs()):
            yield flag_of(name), "it has no weight file"
    if pinned := given.get("shapes"):
        for each in model_inputs(model, model.choose_function(options.function), {}):
            if each.port.name in pinned and tuple(pinned[each.port.name]) == each.port.shape:
                yield f"--shape {each.port.name}", "that input has only one shape"


def _alternatives(given: OptionKeywords, options: Options) -> Iterator[tuple[str, str, Options]]:
    """For each given option that rules depend on: its flag, why it may be idle, and the options less it."""
    if options.quantize:  # It implies --int8-activations, so the two are weighed as one.
        reason = "it has no fp32 linear layer or embedding table of 32 by 32 weights or more"
        yield "--quantize", reason, replace(options, quantize=None, int8_activations=False)
    for name, reason in _FLAGS.items():
        if given.get(name) and not (name == "int8_activations" and options.quantize):
            yield flag_of(name), reason, replace(options, **{name: getattr(Options, name)})
    if options.io_type:
        yield "--io-type", "it has no fp16 or fp64 inputs or outputs", replace(options, io_type=None)
    if given.get("arch"):
        other = next(arch for arch in ARCHITECTURES if arch != options.arch)
        yield "--arch", "no rewrite of it depends on the processor", replace(options, arch=other)
    for rule in Options.from_keywords(given).without:
        others = [name for name in options.without if name != rule]
        yield f"--without {rule}", "that rule does not change it", replace(options, without=others)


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
