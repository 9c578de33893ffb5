"""The `mil2onnx` command. Each subcommand parses, calls the API and prints."""

import io
import sys
from contextlib import suppress
from typing import Any

import click

from mil2onnx import __version__

from .bench import bench
from .cache import cache
from .chat import chat
from .convert import convert
from .inspect import inspect
from .output import is_closed_pipe, silence, tell
from .providers import providers
from .rules import rules
from .run import run
from .selftest import selftest
from .transcribe import transcribe
from .verify import verify


class _Commands(click.Group):
    def main(self, *arguments: Any, **keywords: Any) -> Any:
        """Runs the command. Characters that a stream lacks are escaped, and a full stream gives an error."""
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        try:
            # On Windows click would expand patterns and variables in every argument, quoted or not.
            return super().main(*arguments, windows_expand_args=False, **keywords)
        except OSError as error:
            if not is_closed_pipe(error):
                with suppress(OSError):
                    tell(f"cannot print the result: {error.strerror}", "error")
            silence(sys.stdout)
            silence(sys.stderr)
            sys.exit(1)


@click.group(
    cls=_Commands,
    commands=[convert, run, transcribe, chat, inspect, verify, bench, providers, selftest, rules, cache],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="mil2onnx")
def main() -> None:
    """Convert Core ML models to ONNX, and run them."""
