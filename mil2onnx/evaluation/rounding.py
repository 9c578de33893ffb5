"""Tells a fault of ONNX Runtime's kernels from a difference that any fp32 arithmetic may have."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from mil2onnx.evaluation import divergence
from mil2onnx.evaluation.comparison import ONE_SIDED, SAME_PRECISION_DB, Comparison
from mil2onnx.evaluation.fp64.side import Fp64Side
from mil2onnx.evaluation.sides import Side
from mil2onnx.mil.types import Array
from mil2onnx.placement.views import NodeView

# Where their operands are nearly tied, a rounding error changes the results of these altogether.
_DECISIONS = frozenset(
    """ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod NonMaxSuppression
    NonZero Round Sign TopK""".split()  # noqa: SIM905
)
_MARGIN_DB = 20.0  # A kernel may err ten times as much as the noise that stands for a good one.


@dataclass(frozen=True)
class _Decisions:
    guided: Fp64Side  # It takes another side's decisions as they are.
    operands: dict[str, Array]  # What went into them on that side.


def _decisions_of(
    other: Side, exact: Fp64Side, shared: Collection[str], feeds: Mapping[str, Array], floor: float
) -> _Decisions | None:
    """The decisions of `other`, or None unless fp64 makes the same ones from that side's own operands."""
    sources = {name: exact.steps_to([name], shared)[1] for name in exact.first_after(_decides, shared)}
    operands = list(dict.fromkeys(name for names in sources.values() for name in names))
    seen = other.probe(feeds, list(dict.fromkeys([*sources, *operands]))) if sources else {}
    for name, own in sources.items():
        alone = replace(exact, given={**exact.given, **{each: seen[each] for each in own}})
        if divergence.differing(seen, alone.probe(feeds, [name]), floor):
            return None
    guided = replace(exact, given={**exact.given, **{name: seen[name] for name in sources}})
    return _Decisions(guided, {name: seen[name] for name in operands})


def with_ties_of(ours: Side, exact: Fp64Side, feeds: Mapping[str, Array], floor: float) -> Fp64Side | None:
    """The reference with its near ties broken as on our side. None if more than ties differ."""
    floor = max(floor, SAME_PRECISION_DB)
    found = _decisions_of(ours, exact, set(exact.values_shared_with(ours)), feeds, floor)
    if found is None or found.guided.given.keys() == exact.given.keys():
        return None
    differs = divergence.differing(found.operands, found.guided.probe(feeds, list(found.operands)), floor)
    return None if differs else found.guided


def is_only_rounding(exact: Fp64Side, feeds: Mapping[str, Array], floor: float) -> bool:
    """Whether near ties and ordinary rounding explain all that differs between ONNX Runtime and fp64.

    Both take the runtime's decisions, and must agree on what went into those and on the results. A value may
    still differ by as much as a little noise in each op moves it, as after a subtraction that cancels.
    """
    found = _decisions_of(exact.on_runtime, exact, exact.makers, feeds, floor)
    if found is None:
        return False
    guided, seen = found.guided, exact.on_runtime.run(feeds) | found.operands
    expected = guided.probe(feeds, list(seen))
    if not (wrong := divergence.differing(seen, expected, floor)):
        return True
    expected = {each.name: expected[each.name] for each in wrong}
    noisy = replace(guided, is_noisy=True).probe(feeds, list(expected))
    moved = {each.name: each for each in divergence.differing(noisy, expected, floor + _MARGIN_DB)}
    return all(each.name in moved and _snr(each) >= _snr(moved[each.name]) - _MARGIN_DB for each in wrong)


def _decides(node: NodeView) -> bool:
    widens = node.op == "Cast" and node.result.dtype in ("float32", "float64")
    return node.op in _DECISIONS and "float" in node.data.dtype and not widens


def _snr(comparison: Comparison) -> float:
    """A comparison's SNR in dB. Another shape, or a NaN on one side only, counts as the largest error."""
    return (
        -math.inf if comparison.snr_db is None or ONE_SIDED in (comparison.note or "") else comparison.snr_db
    )
