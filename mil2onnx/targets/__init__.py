"""Finds a target by its name, and rewrites a graph for it."""

import importlib
from dataclasses import dataclass, replace

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.graph import dims
from mil2onnx.graph.footprint import Footprint, byte_size, footprint
from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import Rule, rewrite
from mil2onnx.interface import Interface
from mil2onnx.options import ALL_TARGETS, Options
from mil2onnx.passes.size_checks import with_size_checks
from mil2onnx.targets.sweeps import sweeps_of
from mil2onnx.targets.target import Purpose, Storage, SweepContext, Target

# ONNX Runtime keeps the copies of weights that it makes as it loads. Beyond this much, a file avoids them.
MOST_COPIED_BYTES = 512 * limits.MIB


@dataclass(frozen=True, kw_only=True)
class RuleSummary:
    name: str
    purpose: str
    targets: list[str]
    summary: str


@dataclass(frozen=True, kw_only=True)
class Footprints:
    compressed: Footprint
    dense: Footprint


@dataclass(frozen=True)
class Rewritten:
    graph: Graph
    interface: Interface
    storage: Storage
    footprints: Footprints | None = None  # Only where expanding at load costs enough to weigh the two.


def find(name: str) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{name}").TARGET
    return target


def precision_of(options: Options) -> str:
    return options.precision or find(options.target).precision


def all_rules() -> list[RuleSummary]:
    """Every rule that can be switched off, with the targets that have it."""
    found: dict[str, RuleSummary] = {}
    for name in ALL_TARGETS:
        for sweep in sweeps_of(find(name)):
            for rule, purpose in sweep.purposes().items():
                if purpose == Purpose.EXPANSION:
                    continue
                blank = RuleSummary(name=rule.name, purpose=purpose, targets=[], summary=rule.summary)
                if name not in found.setdefault(rule.name, blank).targets:
                    found[rule.name].targets.append(name)
    return list(found.values())


def check_options(options: Options) -> None:
    for option in dict.fromkeys(option for name in ALL_TARGETS for option in find(name).own_options):
        takers = [name for name in ALL_TARGETS if option in find(name).own_options]
        if getattr(options, option) and options.target not in takers:
            raise Mil2OnnxError(f"`{option}` needs the {' or '.join(takers)} target")
    if unknown := set(options.without) - {rule.name for rule in all_rules()}:
        raise Mil2OnnxError(
            f"there is no rule {listing(sorted(unknown))} to switch off: 'mil2onnx rules' lists them"
        )


def rewrite_for_target(graph: Graph, interface: Interface, options: Options) -> Rewritten:
    """A new graph for the target, with its weights stored in the way that suits their size."""
    is_run = options.is_for_running or options.calibrate is not None
    if options.expand_weights or (is_run and not options.keep_compressed):
        return _rewritten(graph, interface, options, Storage.EXPANDED)
    compressed = _rewritten(graph, interface, options, Storage.COMPRESSED)
    if footprint(compressed.graph).expansion_bytes <= MOST_COPIED_BYTES:
        return compressed
    dense = _rewritten(graph, interface, options, Storage.DENSE)
    sizes = Footprints(compressed=footprint(compressed.graph), dense=footprint(dense.graph))
    fits = options.external_data is not False or sizes.dense.file_bytes <= limits.ONNX_FILE_WEIGHTS
    is_better = sizes.dense.load_bytes < sizes.compressed.load_bytes
    chosen = dense if fits and is_better and not options.keep_compressed else compressed
    return replace(chosen, footprints=sizes)


def footprints(graph: Graph, interface: Interface, options: Options) -> Footprints:
    compressed, dense = (
        footprint(_rewritten(graph, interface, replace(options, expand_weights=False), storage).graph)
        for storage in (Storage.COMPRESSED, Storage.DENSE)
    )
    return Footprints(compressed=compressed, dense=dense)


def _is_large(graph: Graph) -> bool:
    weights = {node[1] for node in graph.walk() if node.op in ("Conv", "Linear") and node[1].is_constant}
    return sum(byte_size(x) for x in weights if dims.static(x.shape) is not None) > MOST_COPIED_BYTES


def _rewritten(graph: Graph, interface: Interface, options: Options, storage: Storage) -> Rewritten:
    context = SweepContext(
        options=options,
        keeps_fp16=precision_of(options) == "source",
        has_state=bool(interface.states),
        storage=storage,
        is_large=_is_large(graph),
    )

    def wanted(rule: Rule, purpose: Purpose) -> bool:
        return rule.name not in options.without and not (options.is_plain and purpose == Purpose.SPEED)

    rounds = storage == Storage.DENSE and any(node.attributes.get("declared_half") for node in graph.walk())
    interface = replace(interface, target=options.target, rounded_weights=rounds)
    sweeps = [sweep.purposes() for sweep in sweeps_of(find(options.target)) if sweep.when(context)]
    graph = rewrite(graph, ([rule for rule in sweep if wanted(rule, sweep[rule])] for sweep in sweeps))
    graph, interface = find(options.target).finish(graph, interface)
    if not options.is_for_running:  # A session checks the sizes itself.
        graph = with_size_checks(graph, interface)
    return Rewritten(find(options.target).fenced(graph, interface), interface, storage)
