"""Tells a fault of ONNX Runtime's kernels from a difference that any fp32 arithmetic may have."""

import math
from collections.abc import Mapping
from dataclasses import replace

from mil2onnx.evaluation import divergence
from mil2onnx.evaluation.comparison import ONE_SIDED, Comparison
from mil2onnx.evaluation.fp64.side import Fp64Side
from mil2onnx.mil.types import Array
from mil2onnx.placement.views import NodeView

# Where their operands are nearly tied, a rounding error changes the results of these altogether.
_DECISIONS = frozenset(
    """ArgMax ArgMin Cast Ceil Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod NonMaxSuppression
    NonZero Round Sign TopK""".split()  # noqa: SIM905
)
_MARGIN_DB = 20.0  # A kernel may err ten times as much as the noise that stands for a good one.


def is_only_rounding(exact: Fp64Side, feeds: Mapping[str, Array], floor: float) -> bool:
    """Whether near ties and ordinary rounding explain all that differs between ONNX Runtime and fp64.

    Both take the runtime's decisions, and must agree on what went into those and on the results. A value may
    still differ by as much as a little noise in each op moves it, as after a subtraction that cancels.
    """
    runtime = exact.on_runtime
    decisions = list(filter(_decides, runtime.nodes))
    decided = [value.name for node in decisions for value in node.outputs]
    operands = [name for node in decisions for name in node.reads if name in runtime.makers]
    results = runtime.run(feeds)
    seen = results | (runtime.probe(feeds, list(dict.fromkeys(decided + operands))) if decided else {})

    for node in decisions:
        alone = replace(exact, given={name: seen[name] for name in node.reads if name in seen})
        if divergence.differing(seen, alone.probe(feeds, [value.name for value in node.outputs]), floor):
            return False

    guided = replace(exact, given={**exact.given, **{name: seen[name] for name in decided}})
    expected = guided.probe(feeds, [*results, *operands])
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
    """Another shape, or a NaN on one side only, counts as the largest error."""
    return (
        -math.inf if comparison.snr_db is None or ONE_SIDED in (comparison.note or "") else comparison.snr_db
    )
