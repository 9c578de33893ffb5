"""Finds a target by its name, and tunes a graph for it."""

import importlib
from dataclasses import dataclass, replace

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.graph.nodes import Graph
from mil2onnx.graph.rewrite import Rule, rewrite
from mil2onnx.interface import Interface
from mil2onnx.options import ALL_TARGETS, Options
from mil2onnx.targets.sweeps import sweeps_of
from mil2onnx.targets.target import Purpose, Target, Tuning


@dataclass(frozen=True, kw_only=True)
class RuleSummary:
    name: str
    purpose: str
    targets: list[str]
    summary: str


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
            raise Mil2OnnxError(f"--{option.replace('_', '-')} needs the {' or '.join(takers)} target")
    if unknown := set(options.without) - {rule.name for rule in all_rules()}:
        raise Mil2OnnxError(
            f"there is no rule {listing(sorted(unknown))} to switch off: 'mil2onnx rules' lists them"
        )


def require_plain_file(options: Options, what: str) -> None:
    if find(options.target).companions:
        raise Mil2OnnxError(
            f"{what} does not go with the {options.target} target, which is for another engine"
        )


def tune(
    graph: Graph, interface: Interface, options: Options, plain: bool = False
) -> tuple[Graph, Interface]:
    """A new graph for the target. `plain` leaves out every rewrite that is only there for speed."""
    tuning = Tuning(
        options=options, keeps_fp16=precision_of(options) == "source", has_state=bool(interface.states)
    )

    def wanted(rule: Rule, purpose: Purpose) -> bool:
        return rule.name not in options.without and not (plain and purpose == Purpose.SPEED)

    sweeps = [sweep.purposes() for sweep in sweeps_of(find(options.target)) if sweep.when(tuning)]
    graph = rewrite(graph, ([rule for rule in sweep if wanted(rule, sweep[rule])] for sweep in sweeps))
    return find(options.target).finish(graph, replace(interface, target=options.target))
