"""`verify`: compares a conversion, on a provider, with something that does not share its rewrites."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx import saving
from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.evaluation import apple, trial
from mil2onnx.evaluation.comparison import Comparison, compare
from mil2onnx.evaluation.divergence import Divergence, Side, first_divergence
from mil2onnx.interface import SYNTHETIC_WARNING, Interface
from mil2onnx.mil.model import Model
from mil2onnx.mil.types import Array
from mil2onnx.options import REFERENCES, PathLike, require_choice
from mil2onnx.output.staging import require_outside
from mil2onnx.readers.opening import open_model
from mil2onnx.readers.sources import local_path
from mil2onnx.runtime import files, providers, random_inputs

SAME_PRECISION_DB = 60.0
HALF_PRECISION_DB = 35.0  # Where either side may have rounded to fp16.
_LOWERING = "the plain fp32 lowering on the CPU"


@dataclass(frozen=True)
class Verification:
    passed: bool
    against: str
    provider: str
    target: str | None
    precision: str | None
    min_snr: float
    outputs: list[Comparison]
    first_divergence: Divergence | None
    notes: list[str]


def verify(
    source: PathLike,
    ep: str = "auto",
    *,
    inputs: Mapping[str, Any] | None = None,
    seed: int = 0,
    expected: Mapping[str, Any] | PathLike | None = None,
    against: str = "auto",
    min_snr: float | None = None,
    save_case: PathLike | None = None,
    ep_options: Mapping[str, str] | None = None,
    threads: int | None = None,
    device: int | None = None,
    compute_units: str | None = None,
    **options: Any,
) -> Verification:
    """Convert, run once and compare. Inputs that are not given are made up. The options are `convert`'s."""
    require_choice("reference", against, REFERENCES)
    if expected is not None and against != "auto":
        raise Mil2OnnxError("--expected and --against exclude each other")
    settings = providers.RunSettings(ep, ep_options or {}, threads, device, compute_units)
    provider = settings.candidates()[0]
    providers.require_present(provider)
    run = trial.plan(local_path(source), provider, options, inputs, seed)
    made_up = [p.name for p in run.interface.inputs if p.default is None and p.name not in (inputs or ())]
    notes = _caveats(run.interface, provider, made_up, seed)

    def outputs_of(side: Side) -> dict[str, Array]:
        with random_inputs.advising(bool(made_up)):
            return side.run(run.feeds)

    with ExitStack() as stack:
        opened = run.options and stack.enter_context(open_model(run.model, run.options))
        # With the runtime's own rewrites off too, the two sides share as little as they can.
        unoptimized = providers.RunSettings("cpu", threads=threads, optimizes=False)
        plain = opened and Side(stack.enter_context(run.onnx(plain=True)), "cpu", unoptimized)
        if expected is not None:
            reference, name = _expected_arrays(expected)
        elif not (opened and plain and run.options):
            raise Mil2OnnxError(f"{run.model} is converted already: verify its source, or give --expected")
        elif against != "lowering" and not (obstacle := apple.obstacle(opened, run.options)):
            reference, name = apple.predict(opened, run.interface, run.feeds), "Core ML on this Mac's CPU"
        elif against == "coreml":
            raise Mil2OnnxError(f"cannot compare with Core ML: {obstacle}")
        else:
            reference, name = outputs_of(plain), _LOWERING
            notes.append("this checks the target, precision and provider, and not our reading of the MIL ops")
        if save_case is not None:
            _save_case(save_case, run.feeds, reference, opened.paths if opened else [run.model])

        is_exact = (
            name == _LOWERING and run.interface.precision == "fp32" and not options.get("int8_activations")
        )
        floor = min_snr if min_snr is not None else SAME_PRECISION_DB if is_exact else HALF_PRECISION_DB
        ours = Side(stack.enter_context(run.onnx()), provider, settings)
        outputs = _compare_all(outputs_of(ours), reference, floor)
        if skipped := [port.name for port in run.interface.outputs if port.name not in reference]:
            notes.append(f"not compared, as nothing was expected of them: {listing(skipped)}")
        passed, divergence = all(each.passed for each in outputs), None
        if not passed and opened and plain:
            ops = _ops_by_result(opened.model, run.interface.function)
            divergence = first_divergence(ours, plain, run.feeds, ops, floor)
            notes += [f"no op's result differs from {_LOWERING}"] * (divergence is None)
    interface = run.interface
    return Verification(
        passed, name, provider, interface.target, interface.precision, floor, outputs, divergence, notes
    )


def _caveats(interface: Interface, provider: str, made_up: list[str], seed: int) -> list[str]:
    notes = [SYNTHETIC_WARNING] * interface.synthetic_weights
    if made_up:
        notes.append(f"made up from seed {seed}: {listing(made_up)}")
    if interface.precision == "source" and provider == "cpu":
        notes.append("the CPU provider computes fp16 in fp32, so an overflow elsewhere would not show")
    return notes


def _compare_all(
    actual: Mapping[str, Array], expected: Mapping[str, Array], floor: float
) -> list[Comparison]:
    if (unknown := sorted(expected.keys() - actual.keys())) or not expected:
        raise Mil2OnnxError(
            f"the expected outputs are {listing(unknown)}, but the model's are {listing(actual)}"
        )
    return [compare(name, actual[name], expected[name], floor) for name in actual if name in expected]


def _expected_arrays(expected: Mapping[str, Any] | PathLike) -> tuple[dict[str, Array], str]:
    is_given = isinstance(expected, Mapping)
    values = expected if isinstance(expected, Mapping) else files.read_arrays(Path(expected))
    try:
        arrays = {name: np.asarray(value) for name, value in values.items()}
    except ValueError:
        raise Mil2OnnxError("an expected output is not a regular array") from None
    return arrays, "the expected outputs" + ("" if is_given else f" in {expected}")


def _save_case(
    prefix: PathLike, feeds: Mapping[str, Array], outputs: Mapping[str, Array], model: list[Path]
) -> None:
    paths = Path(f"{prefix}.inputs.npz"), Path(f"{prefix}.expected.npz")
    require_outside(model, *paths)
    for path, arrays in zip(paths, (feeds, outputs)):
        saving.save_npz(path, arrays)


def _ops_by_result(model: Model, function: str) -> dict[str, tuple[str, str]]:
    functions = (each for _, each in model.steps(function))
    return {
        v.name: (op.kind, op.place) for each in functions for op in each.body.operations for v in op.outputs
    }
