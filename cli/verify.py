"""`mil2onnx verify`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.display import counted
from mil2onnx.options import InputOptions, Options, ProviderOptions

from .options import FILE, PLACE, Command, ep_flag, flags_of, input_flags, with_flags
from .output import Verdict, reporting, say, say_json, say_table, say_verdict

if TYPE_CHECKING:
    from mil2onnx.evaluation.comparison import Comparison
    from mil2onnx.evaluation.verification import Verification


@click.command(cls=Command)
@click.argument("source", type=PLACE)
@click.option("--expected", type=FILE, help="Compare with the outputs in this .npz or JSON file.")
@click.option(
    "--against",
    metavar="auto|lowering|coreml|MODEL",
    default="auto",
    help="What to compare with; MODEL is another .onnx, or a source. Default: Core ML on a Mac "
    "with coremltools, otherwise a simple conversion (lowering), in fp64 if it is small enough.",
)
@click.option("--min-snr", type=float, metavar="DB", help="Default: 60 where both sides are fp32, else 35.")
@click.option(
    "--save-case", type=FILE, metavar="PREFIX", help="Save PREFIX.inputs.npz and PREFIX.expected.npz."
)
@reporting
@input_flags
@ep_flag
@flags_of(ProviderOptions, InputOptions, Options)
def verify(source: str, as_json: bool, **options: Any) -> None:
    """Check a conversion's numbers. Inputs that are not given are made up."""
    result = mil2onnx.verify(source, **options)
    say_json(result) if as_json else print_verification(result)
    if not result.passed:
        sys.exit(1)


def _cells(each: Comparison) -> list[str]:
    if each.passed and each.max_error == 0:
        return ["identical", "", "", each.note or ""]
    return [
        "" if each.snr_db is None else f"SNR {each.snr_db:.1f} dB",
        "" if each.cosine is None else f"cosine {each.cosine:.6f}",
        "" if each.max_error is None else f"largest error {each.max_error:.3g}",
        each.note or "",
    ]


def _print_comparisons(comparisons: list[Comparison]) -> None:
    verdicts = {True: Verdict("ok", True), False: Verdict("FAIL", False)}
    say_table([[verdicts[each.passed], each.name, *_cells(each)] for each in comparisons])


def print_verification(result: Verification) -> None:
    ours = f"target {result.target} at {result.precision} precision" if result.target else "the model"
    say(f"compared {ours} on {result.provider} against {result.against}")
    _print_comparisons(result.outputs)
    if result.suppression_inputs:
        say("before suppression:")
        _print_comparisons(result.suppression_inputs)
    if first := result.first_divergence:
        figures = ", ".join(filter(None, _cells(first.comparison)))
        say(f"first op to diverge: {first.op} '{first.name}' at {first.place} ({figures})")
    for note in result.notes:
        say(f"note: {with_flags(note)}")
    verdict = Verdict("passed" if result.passed else "FAILED", result.passed)
    needed = f"the least signal-to-noise ratio allowed is {result.min_snr:g} dB"
    say_verdict(verdict, f": {counted(result.values, 'value')} compared; {needed}")
