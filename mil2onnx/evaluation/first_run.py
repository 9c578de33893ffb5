"""Compares a model's first run on a provider with the CPU, and remembers the verdict."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from mil2onnx.errors import Mil2OnnxError, Mil2OnnxWarning, RunError, printable
from mil2onnx.evaluation import divergence, rankings
from mil2onnx.evaluation.comparison import HALF_PRECISION_DB, SAME_PRECISION_DB, Comparison
from mil2onnx.evaluation.sides import Side, with_state
from mil2onnx.mil.types import Array
from mil2onnx.placement.views import NodeView
from mil2onnx.runtime import cache
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.entries import Findings
from mil2onnx.runtime.providers import Provider, ProviderError, RunSettings
from mil2onnx.runtime.runnable import Runnable
from mil2onnx.runtime.state_buffers import StateBuffers

_VERDICT = "verdict.json"
# Where two of their operands are nearly tied, a rounding error changes the results of these altogether.
_DECISIONS = frozenset(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual If Less LessOrEqual NonMaxSuppression NonZero
    QuantizeLinear Round Sign TopK""".split()  # noqa: SIM905
)


class DisagreementError(ProviderError):
    """The provider ran the model, and gave other numbers than the CPU."""


class FirstRunCheck:
    """For one model and its options, on one provider and device. A remembered fault raises at once."""

    def __init__(self, model: Runnable, function: str, provider: Provider, settings: RunSettings) -> None:
        self._model, self._provider, self._settings = model, provider, settings
        self._slot = model.slot_for(provider, (_VERDICT, function, provider.fingerprint(settings)))
        found = self._slot.find() if self._slot else None
        self.is_due = found is None
        if found and (fault := json.loads((found[0].folder / _VERDICT).read_bytes())):
            raise self._disagreement(
                f"{fault}; found on an earlier run, which 'mil2onnx cache clear' forgets"
            )

    def run(self, engine: Engine, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        """One call, which leaves the state as it was unless its results are good."""
        before = state.arrays()  # Of every function that shares it.
        own_state = {port.name: before[port.name] for port in engine.interface.states}
        outputs = engine.run(feeds, state)
        try:
            self._judge(
                Side(engine.file, self._provider, self._settings, own_state, engine=engine),
                feeds,
                with_state(outputs, state),
            )
        except BaseException:
            state.restore(before)
            raise
        return outputs

    def _judge(self, ours: Side, feeds: Mapping[str, Array], results: Mapping[str, Array]) -> None:
        try:
            fault = _fault(self._model, ours, feeds, results)
        except (ProviderError, RunError):
            raise
        except Mil2OnnxError as error:
            raise Mil2OnnxError(
                f"cannot compare the first run with the CPU: {error} (--no-check runs without that)"
            ) from error
        self._model.release_reference()
        # Results that are empty or all zeros prove little, so the next session checks again.
        if fault or any(np.count_nonzero(array) for array in results.values()):
            self._remember(fault)
        if fault:
            raise self._disagreement(fault)

    def _remember(self, fault: str | None) -> None:
        def store(folder: Path) -> Findings:
            (folder / _VERDICT).write_text(json.dumps(fault), encoding="ascii")
            return Findings(digests=self._model.digests, ops=[], notices=[])

        try:
            if self._slot:
                self._slot.fill(store)
        except cache.CacheError as error:
            warnings.warn(f"{error}: {cache.CURE}", Mil2OnnxWarning, stacklevel=2)

    def _disagreement(self, fault: str) -> DisagreementError:
        what = f"the {self._provider.name} provider disagrees with the CPU"
        return DisagreementError(f"{what}: {fault}; --no-check would run it all the same")


def _fault(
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


def _decides(node: NodeView) -> bool:
    truncates = node.op == "Cast" and "float" in node.data.dtype and "float" not in node.result.dtype
    return truncates or node.op in _DECISIONS


def _described(comparison: Comparison, floor: float) -> str:
    how = comparison.note or f"{comparison.snr_db:.1f} dB, against a floor of {floor:g}"
    return f"'{printable(comparison.name)}' differs ({how})"
