"""Judges whether a provider's results agree with the CPU's, near ties aside."""

from collections.abc import Mapping
from dataclasses import replace

from mil2onnx.errors import printable
from mil2onnx.evaluation import divergence, rankings
from mil2onnx.evaluation.comparison import HALF_PRECISION_DB, SAME_PRECISION_DB, Comparison
from mil2onnx.evaluation.sides import Side
from mil2onnx.mil.types import Array
from mil2onnx.placement.views import NodeView
from mil2onnx.runnable import Runnable

# Where two of their operands are nearly tied, a rounding error changes the results of these altogether.
_DECISIONS = frozenset(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual If Less LessOrEqual NonMaxSuppression NonZero
    QuantizeLinear Round Sign TopK""".split()  # noqa: SIM905
)
_AFTER_LOGARITHMS_DB = 20.0


def fault_of(
    model: Runnable, ours: Side, feeds: Mapping[str, Array], actual: Mapping[str, Array]
) -> str | None:
    """How `actual`, the results of `ours`, differs from the CPU's, if it does."""
    interface = ours.file.interface
    is_exact = interface.precision == "fp32" and not ours.provider.may_lower_precision
    floor = SAME_PRECISION_DB if is_exact else HALF_PRECISION_DB
    reference = Side.reference(model.reference_file(interface.function), ours.settings.threads)
    reference = replace(reference, state=ours.state)
    if drawn := reference.drawn_values(ours):  # Each provider has its own generator, so both get the CPU's.
        draws = reference.probe(feeds, drawn)
        ours, reference = ours.giving(draws), reference.giving(draws)
        actual = ours.run(feeds)
    wrong = divergence.differing(actual, reference.run(feeds), floor)
    if boxes := rankings.suppression_inputs(ours, reference):  # A detector may have found nothing to compare.
        wrong += divergence.differing(ours.probe(feeds, boxes), reference.probe(feeds, boxes), floor)
    if wrong and not is_exact and _is_only_small_logarithms(wrong, ours, reference, feeds, actual):
        return None

    excused: set[str] = set()
    for value in divergence.differing_values(ours, reference, feeds, floor) if wrong else ():
        if value.name in excused:
            continue
        if not _is_near_tie(value.name, ours, reference, feeds, floor):
            first = divergence.located(value, model, reference)
            op = printable(f"{first.op} '{first.name}' at {first.place}")
            return f"{_described(wrong[0], floor)}, and the first op to diverge is {op}"
        excused |= reference.following(value.name)
        if excused.issuperset(each.name for each in wrong):
            break
    return next((_described(each, floor) for each in wrong if each.name not in excused), None)


def _is_near_tie(name: str, ours: Side, reference: Side, feeds: Mapping[str, Array], floor: float) -> bool:
    """Whether a value comes from a decision that the CPU takes alike, given the provider's own operands."""
    steps, operands = reference.steps_to([name], set(reference.values_shared_with(ours)))
    if not any(map(_decides, steps)):
        return False
    seen = ours.probe(feeds, [name, *operands])
    decided = reference.giving({each: seen[each] for each in operands}).probe(feeds, [name])
    return not divergence.differing(seen, decided, floor)


def _is_only_small_logarithms(
    wrong: list[Comparison],
    ours: Side,
    reference: Side,
    feeds: Mapping[str, Array],
    actual: Mapping[str, Array],
) -> bool:
    """Whether the results are near, and agree once the CPU takes logarithms of the provider's own operands.

    In fp16 the quiet bins of a spectrogram have few digits or none. That is no error beside the loud bins,
    until a logarithm gives them all the same weight.
    """
    if any(each.note or (each.snr_db or 0) < _AFTER_LOGARITHMS_DB for each in wrong):
        return False
    shared = set(reference.values_shared_with(ours))
    _, operands = reference.steps_to(reference.first_after(lambda node: node.op == "Log", shared), shared)
    if not operands:
        return False
    seen = ours.probe(feeds, operands)
    if divergence.differing(seen, reference.probe(feeds, operands), HALF_PRECISION_DB):
        return False
    return not divergence.differing(actual, reference.giving(seen).run(feeds), HALF_PRECISION_DB)


def _decides(node: NodeView) -> bool:
    truncates = node.op == "Cast" and "float" in node.data.dtype and "float" not in node.result.dtype
    return truncates or node.op in _DECISIONS


def _described(comparison: Comparison, floor: float) -> str:
    how = comparison.note or f"{comparison.snr_db:.1f} dB, against a floor of {floor:g}"
    return f"'{printable(comparison.name)}' differs ({how})"
