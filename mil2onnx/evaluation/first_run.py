"""Compares a model's first run on a provider with the CPU, and remembers the verdict."""

from collections.abc import Mapping

import numpy as np

from mil2onnx.errors import Mil2OnnxError, RunError
from mil2onnx.mil.types import Array
from mil2onnx.options import ProviderOptions
from mil2onnx.runnable import Runnable
from mil2onnx.runtime.engine import Engine
from mil2onnx.runtime.providers import Provider, ProviderError
from mil2onnx.runtime.state_buffers import StateBuffers


class DisagreementError(ProviderError):
    """The provider ran the model, and gave other numbers than the CPU."""


class FirstRunCheck:
    """The check of one function, on one provider and device. A remembered fault raises at once."""

    def __init__(self, model: Runnable, function: str, provider: Provider, settings: ProviderOptions) -> None:
        self._model, self._provider, self._settings = model, provider, settings
        self._question = "first run", function, provider.precision, provider.fingerprint(settings)
        verdict = model.recall(self._question)
        self.is_due = verdict is None
        if verdict and verdict.facts:
            raise self._disagreement(
                f"{verdict.facts}; found on an earlier run, which 'mil2onnx cache clear' forgets"
            )

    def run(self, engine: Engine, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        """Makes one call, which leaves the state as it was unless its results are good."""
        from mil2onnx.evaluation.agreement import fault_of  # It needs `onnx`, which later runs do without.
        from mil2onnx.evaluation.sides import Side, with_state

        before = state.arrays()  # The state of every function that shares it.
        own_state = {port.name: before[port.name] for port in engine.interface.states}
        ours = Side(engine.file, self._provider, self._settings, own_state, engine=engine)
        outputs = engine.run(feeds, state)
        try:
            results = with_state(outputs, state)
            fault = fault_of(self._model, ours, feeds, results)
            # Results that are empty or all zeros prove little, so the next session checks again.
            if fault or any(np.count_nonzero(array) for array in results.values()):
                self._model.remember(self._question, fault)
            if fault:
                raise self._disagreement(fault)
        except BaseException as error:
            state.restore(before)
            if isinstance(error, Mil2OnnxError) and not isinstance(error, ProviderError | RunError):
                problem = f"cannot compare the first run with the CPU: {error}"
                raise Mil2OnnxError(f"{problem} (`no_check` runs without that)") from error
            raise
        return outputs

    def _disagreement(self, fault: str) -> DisagreementError:
        what = f"the {self._provider.name} provider disagrees with the CPU"
        return DisagreementError(f"{what}: {fault}; `no_check` would run it all the same")
