"""`mil2onnx run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

import mil2onnx
from mil2onnx.errors import counted

from .inputs import input_options
from .options import FILE, PLACE, conversion_options, ep_option, provider_options
from .output import progress_bar, reporting, say, say_json, say_table, tell


@click.command()
@click.argument("model", type=PLACE)
@click.option("-o", "--output", type=FILE, help="Save the outputs as .npz, .npy, .json or .png.")
@click.option("--random-inputs", is_flag=True, help="Make up the inputs that are not given.")
@click.option("--load-state", type=FILE, help="Start from the state in this .npz, and not from zeros.")
@click.option("--save-state", type=FILE, help="Save the state after the run to this .npz.")
@ep_option
@click.option("--allow-fallback", is_flag=True, help="Run on the CPU if the provider is absent or fails.")
@click.option("--no-check", is_flag=True, help="Do not compare the first run on a provider with the CPU.")
@reporting
@input_options
@provider_options
@conversion_options
def run(
    model: str,
    output: Path | None,
    random_inputs: bool,
    load_state: Path | None,
    save_state: Path | None,
    ep: str,
    allow_fallback: bool,
    no_check: bool,
    inputs: dict[str, Any],
    seed: int,
    provider: dict[str, Any],
    conversion: dict[str, Any],
    as_json: bool,
) -> None:
    """Run an ONNX file, or a Core ML model, which is converted once and cached."""
    from mil2onnx.runtime.predictions import summarize
    from mil2onnx.runtime.random_inputs import advising

    with progress_bar() as progress:
        session = mil2onnx.Session(
            model,
            ep,
            allow_fallback=allow_fallback,
            no_check=no_check,
            progress=progress,
            **provider,
            **conversion,
        )
        if (load_state or save_state) and not session.interface.states:
            raise mil2onnx.Mil2OnnxError("this model has no state to load or save")
        if load_state:
            session.load_state(load_state)
        feeds = session.random_inputs(seed, inputs) if random_inputs else inputs
        with advising(len(feeds) > len(inputs)):
            outputs = session.run(feeds)
    saved = session.save_outputs(outputs, output) if output else []
    if save_state:
        session.save_state(save_state)
    result: dict[str, Any] = {
        "provider": session.provider,
        "precision": session.interface.precision,
        "placement": session.placement,
        "synthetic_weights": session.interface.synthetic_weights,
        "outputs": {name: summarize(array) for name, array in outputs.items()},
        "labels": session.top_labels(outputs),
        "detections": session.detections(outputs),
        "saved": saved,
    }
    where = ", ".join(f"{count} on {name}" for name, count in session.placement.items()) or "none reported"
    tell(f"ran on {session.provider} at {result['precision'] or 'its own'} precision; nodes: {where}")
    return say_json(result) if as_json else _print(result)


def _print(result: Mapping[str, Any]) -> None:
    for path in result["saved"]:
        say(f"saved {path}")
    for name, summary in () if result["saved"] else result["outputs"].items():
        statistics = [f"{key} {_number(summary[key])}" for key in ("min", "max", "mean") if key in summary]
        statistics += [
            f"{summary[key]} {kind}"
            for key, kind in (("nan_count", "NaN"), ("inf_count", "infinite"))
            if key in summary
        ]
        say(f"{name}: {summary['dtype']} {list(summary['shape'])}  {', '.join(statistics)}".rstrip())
        say(f"  first values: {', '.join(map(_number, summary['first_values']))}")
    if result["labels"]:
        say("top labels:")
        say_table([(f"{each.probability:.4f}", each.label) for each in result["labels"]])
    if (detections := result["detections"]) is not None:
        say(counted(len(detections), "detection"))
        say_table(
            [
                (
                    d.label,
                    f"{d.confidence:.3f}",
                    f"centre {d.x:.3f}, {d.y:.3f}",
                    f"size {d.width:.3f} x {d.height:.3f}",
                )
                for d in detections
            ]
        )


def _number(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)
