"""`verify`: compares a conversion, on a provider, with something that does not share its rewrites."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mil2onnx.disk.staging import require_outside
from mil2onnx.errors import Mil2OnnxError, VerificationError, listing
from mil2onnx.evaluation import rankings, references, rounding
from mil2onnx.evaluation.cases import Case
from mil2onnx.evaluation.comparison import HALF_PRECISION_DB, SAME_PRECISION_DB, Comparison, compare
from mil2onnx.evaluation.converting import convert
from mil2onnx.evaluation.divergence import Divergence, first_divergence
from mil2onnx.evaluation.fp64.side import Fp64Side
from mil2onnx.evaluation.references import Reference
from mil2onnx.evaluation.sides import Side
from mil2onnx.interface import SYNTHETIC_WARNING
from mil2onnx.media import array_files
from mil2onnx.mil.types import Array
from mil2onnx.options import ENGINE_TARGETS, Options, PathLike, Progress, ProviderOptions
from mil2onnx.output.publishing import Report
from mil2onnx.runnable import OnnxModel, Runnable, SourceModel, open_runnable
from mil2onnx.runtime import providers, random_inputs
from mil2onnx.runtime.onnx_file import OnnxFile
from mil2onnx.sources import hub
from mil2onnx.sources.coremltools_objects import ModelSource, on_disk
from mil2onnx.sources.finding import is_onnx

QUANTIZED_DB = 15.0  # A cosine of 0.984.
_NAMED_REFERENCES = ("auto", "lowering", "coreml")


@dataclass(frozen=True, kw_only=True)
class Verification:
    passed: bool
    against: str
    reference_engine: str | None  # "numpy" or "onnxruntime". None for expected outputs and for Core ML.
    provider: str
    target: str | None
    precision: str | None
    min_snr: float
    outputs: list[Comparison]
    suppression_inputs: list[Comparison]  # What goes into a detector's suppression.
    values: int  # How many were compared, in all.
    first_divergence: Divergence | None
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class VerifiedReport(Report):
    verifications: list[Verification]  # One for each function.


def verify(
    source: "ModelSource | OnnxModel",
    ep: str,
    case: Case,
    keywords: Mapping[str, Any],
    expected: Mapping[str, Any] | PathLike | None,
    against: PathLike,
    min_snr: float | None,
    save_case: PathLike | None,
) -> Verification:
    against = os.fspath(against)
    if not (against in _NAMED_REFERENCES or hub.is_address(against) or os.path.lexists(against)):
        raise Mil2OnnxError(
            f"unknown reference {against!r} (give a model's path, or {listing(_NAMED_REFERENCES)})"
        )
    if expected is not None and against != "auto":
        raise Mil2OnnxError("`expected` and `against` exclude each other")
    options, settings = Options.from_keywords(keywords), ProviderOptions.from_keywords(keywords)
    provider = providers.candidates(ep, settings)[0]
    provider.require_present()
    with ExitStack() as stack:
        model = stack.enter_context(open_runnable(source, options, convert))
        interface = model.interface(provider)
        case = case.or_a_sample(interface, options)
        feeds, is_made_up, notes = case.call(interface)
        ours = Side(model.file_for(provider, feeds), provider, settings)
        stack.enter_context(random_inputs.advising(is_made_up))
        if expected is not None:
            reference = references.from_expected(expected)
        elif interface.target in ENGINE_TARGETS and not is_onnx(Path(against)):
            raise Mil2OnnxError(
                f"a file for {interface.target} has other inputs and outputs than its source: "
                "verify the source itself, or give `expected`"
            )
        elif against in _NAMED_REFERENCES:
            reference = references.from_source(model, against, ours, feeds)
        else:
            other = stack.enter_context(open_runnable(against, Options(), convert))
            reference = references.from_model(other, ours, feeds)
        if save_case is not None:
            _save_case(save_case, feeds, reference.outputs, model.paths)
        floor = _default_floor(ours, reference, options) if min_snr is None else min_snr
        result = _compared(model, ours, reference, feeds, floor)
        return replace(result, notes=notes + result.notes)


def convert_verified(
    source: ModelSource, options: Options, output: PathLike | None, progress: Progress
) -> VerifiedReport:
    """Converts a source, and publishes its files only after those very files have passed `verify`.

    They run on the provider that their target is for if it is present, and otherwise on the CPU.
    """
    options.require_plain_file("`verify`")
    provider = providers.for_target(options.target)
    results: list[Verification] = []

    def approve(paths: list[Path]) -> None:
        for file in map(OnnxFile.at, paths):
            case = Case().or_a_sample(file.interface, options)
            ours, (feeds, _, notes) = Side(file, provider, ProviderOptions()), case.call(file.interface)
            with random_inputs.advising(case.sample is None):
                reference = references.from_source(model, "auto", ours, feeds)
                result = _compared(model, ours, reference, feeds, _default_floor(ours, reference, options))
            results.append(replace(result, notes=notes + result.notes))
        if not all(result.passed for result in results):
            raise VerificationError(results)

    with SourceModel(on_disk(source), options, convert, progress) as model:
        return VerifiedReport(
            **vars(convert(model.opened, options, output, progress, approve)), verifications=results
        )


def _default_floor(ours: Side, reference: Reference, options: Options) -> float:
    if options.quantize:
        return QUANTIZED_DB
    if reference.side is None or options.int8_activations:
        return HALF_PRECISION_DB
    interfaces = [side.file.interface for side in (ours, reference.side)]
    both_fp32 = all(each.precision == "fp32" and not each.rounded_weights for each in interfaces)
    return SAME_PRECISION_DB if both_fp32 and not ours.provider.may_lower_precision else HALF_PRECISION_DB


def _compared(
    model: Runnable, ours: Side, reference: Reference, feeds: Mapping[str, Array], floor: float
) -> Verification:
    """The verdict, and after a failure its cause."""
    if reference.side and reference.side.given:  # The reference's random draws, which both sides must use.
        ours = ours.giving(reference.side.given)
    result, inner = _measured(model, ours, reference, feeds, floor)
    failed = [each.name for each in result.outputs + result.suppression_inputs if not each.passed]
    if not failed or inner is None:
        return result
    if isinstance(inner, Fp64Side):  # It does not round as any runtime does, which is not always a fault.

        def against(name: str, side: Side, note: str) -> Verification:
            other = Reference(name, side.run(feeds), side, [*reference.notes, note])
            return _measured(model, ours, other, feeds, floor)[0]

        note = f"fp64 differs in {listing(failed)}, but only by a near tie or by ordinary fp32 rounding"
        if (second := against(references.PLAIN_LOWERING, inner.on_runtime, note)).passed:
            if rounding.is_only_rounding(inner, feeds, floor):
                return second
            note = "ONNX Runtime gives the same for a simple conversion, so the error is in its kernels"
            result = replace(result, notes=[*result.notes, note])
        elif guided := rounding.with_ties_of(ours, inner, feeds, floor):
            note = f"{listing(failed)} depends on near ties, which the reference broke as the model did"
            if (second := against(reference.name, guided, note)).passed:
                return second
    if divergence := first_divergence(model, ours, inner, feeds, floor):
        return replace(result, first_divergence=divergence)
    return replace(result, notes=[*result.notes, "no op's result differs"])


def _measured(
    model: Runnable, ours: Side, reference: Reference, feeds: Mapping[str, Array], floor: float
) -> tuple[Verification, Side | None]:
    """The verdict without its cause, and the side with which values within the model can be compared."""
    interface, notes = ours.file.interface, _caveats(ours, reference)
    outputs = _compared_outputs(ours, reference.outputs, feeds, floor)
    outputs_pass = all(each.passed for each in outputs)

    # Inner values can be compared only with a file, and a source always gives one.
    inner, is_detector = reference.side, rankings.has_suppression(ours)
    if inner is None and isinstance(model, SourceModel) and (is_detector or not outputs_pass):
        inner = Side.reference(model.reference_file(interface.function), ours.settings.threads)
        notes.append(f"values within the model are compared with {references.PLAIN_LOWERING}")
    before_suppression = []
    if inner and (names := rankings.suppression_inputs(ours, inner)):
        actual, expected = ours.probe(feeds, names), inner.probe(feeds, names)
        before_suppression = [compare(name, actual[name], expected[name], floor) for name in names]

    agrees = outputs_pass and all(each.passed for each in before_suppression)
    values = sum(each.values for each in outputs + before_suppression)
    if agrees and not values:
        notes.append("every output is empty, so nothing was compared: give inputs that lead to a result")
    result = Verification(
        passed=agrees and values > 0,
        against=reference.name,
        reference_engine=reference.engine,
        provider=ours.provider.name,
        target=interface.target,
        precision=interface.precision,
        min_snr=floor,
        outputs=outputs,
        suppression_inputs=before_suppression,
        values=values,
        first_divergence=None,
        notes=notes,
    )
    return result, inner


def _compared_outputs(
    ours: Side, expected: Mapping[str, Array], feeds: Mapping[str, Array], floor: float
) -> list[Comparison]:
    actual = ours.run(feeds)
    if (unknown := sorted(expected.keys() - actual.keys())) or not expected:
        raise Mil2OnnxError(
            f"the expected outputs are {listing(unknown)}, but the model's are {listing(actual)}"
        )
    results = {
        name: compare(name, actual[name], expected[name], floor) for name in actual if name in expected
    }
    if not all(result.passed for result in results.values()):
        for name, array in rankings.in_matching_order(actual, expected, ours, feeds, floor).items():
            results[name] = compare(name, array, expected[name], floor)
            if not np.array_equal(array, actual[name]):
                results[name] = replace(results[name], note=results[name].note or "rows in another order")
    return list(results.values())


def _caveats(ours: Side, reference: Reference) -> list[str]:
    interface, notes = ours.file.interface, list(reference.notes)
    if interface.synthetic_weights:
        notes.append(SYNTHETIC_WARNING)
    if interface.precision == "source" and ours.provider.is_cpu:
        notes.append("the CPU provider computes fp16 in fp32, so an overflow elsewhere would not show")
    if reference.name in (references.PLAIN_LOWERING, references.FP64_LOWERING):
        notes.append("this checks the target, precision and provider, but is no comparison with Core ML")
    if skipped := [port.name for port in interface.outputs if port.name not in reference.outputs]:
        notes.append(f"not compared, as nothing was expected of them: {listing(skipped)}")
    return notes


def _save_case(
    prefix: PathLike, feeds: Mapping[str, Array], outputs: Mapping[str, Array], model: list[Path]
) -> None:
    paths = Path(f"{prefix}.inputs.npz"), Path(f"{prefix}.expected.npz")
    require_outside(model, *paths)
    for path, arrays in zip(paths, (feeds, outputs)):
        array_files.save_npz(path, arrays)
