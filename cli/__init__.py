"""The `mil2onnx` command. Each subcommand parses, calls the API and prints."""

import click

from mil2onnx.version import __version__

from .bench import bench
from .cache import cache
from .convert import convert
from .inspect import inspect
from .providers import providers
from .rules import rules
from .run import run
from .verify import verify


@click.group(
    commands=[convert, run, inspect, verify, bench, providers, rules, cache],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="mil2onnx")
def main() -> None:
    """Convert Core ML programs to ONNX, and run them."""
