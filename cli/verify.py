"""`mil2onnx verify`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import click

import mil2onnx
from mil2onnx.options import REFERENCES

from .options import FILE, PLACE, conversion_options, ep_option, input_options, provider_options
from .output import reporting, say, say_json, say_table

if TYPE_CHECKING:
    from mil2onnx.evaluation.comparison import Comparison
    from mil2onnx.evaluation.verification import Verification


@click.command()
@click.argument("source", type=PLACE)
@click.option("--expected", type=FILE, help="Compare with the outputs in this .npz or JSON file.")
@click.option(
    "--against",
    type=click.Choice(REFERENCES),
    default="auto",
    help="Default: Core ML on a Mac with coremltools, otherwise the plain fp32 lowering.",
)
@click.option(
    "--min-snr", type=float, metavar="DB", help="Default: 60 at fp32 against the lowering, else 35."
)
@click.option(
    "--save-case", type=FILE, metavar="PREFIX", help="Save PREFIX.inputs.npz and PREFIX.expected.npz."
)
@ep_option
@reporting
@input_options
@provider_options
@conversion_options
def verify(
    source: str, provider: dict[str, Any], conversion: dict[str, Any], as_json: bool, **how: Any
) -> None:
    """Check a conversion's numbers. Inputs that are not given are made up."""
    result = mil2onnx.verify(source, **how, **provider, **conversion)
    say_json(result) if as_json else print_verification(result)
    if not result.passed:
        sys.exit(1)


def _cells(each: Comparison) -> list[str]:
    figures = (
        [] if each.snr_db is None else [f"SNR {each.snr_db:.1f} dB", f"largest error {each.max_error:.3g}"]
    )
    return [*(figures or ["", ""]), each.note or ""]


def print_verification(result: Verification) -> None:
    ours = f"target {result.target} at {result.precision} precision" if result.target else "the model"
    say(f"compared {ours} on {result.provider} against {result.against}")
    say_table([["ok" if each.passed else "FAIL", each.name, *_cells(each)] for each in result.outputs])
    if first := result.first_divergence:
        figures = ", ".join(filter(None, _cells(first.comparison)))
        say(f"first op to diverge: {first.op} '{first.name}' at {first.place} ({figures})")
    for note in result.notes:
        say(f"note: {note}")
    say(f"{'passed' if result.passed else 'FAILED'}, with a floor of {result.min_snr:g} dB")
