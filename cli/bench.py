"""`mil2onnx bench`."""

from typing import Any

import click

import mil2onnx
from mil2onnx.display import counted, shape_text, size_text
from mil2onnx.options import InputOptions, Options, ProviderOptions

from .options import PLACE, Command, eps_flag, flags_of, input_flags
from .output import progress_bar, reporting, say, say_json, say_table, tell

_LEAST_RUNS = {"min": 1, "p50": 1, "p90": 10, "p99": 100}  # With fewer, a percentile is only the slowest run.


@click.command(cls=Command)
@click.argument("model", type=PLACE)
@eps_flag("A provider to time; repeat it for several. Default: all that auto may take.")
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Default: 10, or more if 2 seconds allow.")
@click.option("--top", type=click.IntRange(0), metavar="N", help="How many slow ops and kinds. Default: 10.")
@reporting
@input_flags
@flags_of(InputOptions, ProviderOptions, Options)
def bench(model: str, as_json: bool, **options: Any) -> None:
    """Measure load time, latency and memory. Inputs that are not given are made up."""
    with progress_bar() as progress:
        results = mil2onnx.bench(model, progress=progress, **options)
    if results[0].synthetic_weights:
        tell("the weights are synthetic", "warning")
    if as_json:
        return say_json({"results": results})
    say("inputs: " + ", ".join(f"{name} {shape_text(shape)}" for name, shape in results[0].shapes.items()))
    latencies = [name for name, least in _LEAST_RUNS.items() if all(each.runs >= least for each in results)]
    columns = [
        {
            "provider": each.provider,
            "target": each.target or "unknown",
            "precision": each.precision or "its own",
            "nodes": ", ".join(f"{count} on {ep}" for ep, count in each.placement.items()),
            "load": f"{each.load_ms:.1f} ms",
            "first run": f"{each.first_run_ms:.2f} ms",
            **{name: f"{each.latency_ms[name]:.2f} ms" for name in latencies},
            "runs": each.runs,
            "peak memory": size_text(each.peak_memory),
        }
        for each in results
    ]
    say_table([[key, *(column[key] for column in columns)] for key in columns[0]], indent="")
    for each in filter(lambda result: result.slowest_ops, results):
        say()
        say(f"slowest kinds of op on {each.provider}:")
        say_table(
            [(f"{k.ms:.3f} ms", f"{k.share:.0%}", k.op, counted(k.count, "op")) for k in each.slowest_kinds]
        )
        say()
        say(f"slowest ops on {each.provider}:")
        say_table([(f"{op.ms:.3f} ms", f"{op.share:.0%}", op.op, op.name) for op in each.slowest_ops])
