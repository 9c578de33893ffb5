"""How commands speak: results on stdout, everything else on stderr, and never a traceback."""

import atexit
import dataclasses
import errno
import functools
import gc
import json
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

import click

from mil2onnx import Mil2OnnxError, Mil2OnnxWarning, OptionError, stop_on_signals
from mil2onnx.display import json_ready, printable, system_errors
from mil2onnx.options import Progress

from .options import with_flags
from .tables import table_lines

_COLORS = {"error": "red", "warning": "yellow"}
# Kept on one line: a command up to its clause's end, a mil2onnx command, a shape, a figure with its unit.
_READ_AS_ONE = re.compile(
    r"\bpip (?:un)?install .*?(?=; |, | \(|$)|'mil2onnx [^']*'|\[[^\[\]]{0,60}\]|\d (?:[KMGT]i?B|m?s|dB|Hz)\b"
)
_MESSAGE_KEYS = ("error", "notes", "notices", "problem", "weights_problem")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Words that a terminal shows in green or red. It can be a table's cell."""

    words: str
    is_good: bool

    def __str__(self) -> str:
        return self.words

    @property
    def color(self) -> str:
        return "green" if self.is_good else "red"


def is_closed_pipe(error: OSError) -> bool:
    """Whether a write failed because its reader has gone, which Windows reports as an invalid argument."""
    return isinstance(error, BrokenPipeError) or (sys.platform == "win32" and error.errno == errno.EINVAL)


def silence(stream: TextIO) -> None:
    """Discards what is left to write, as Python would try it again at exit, and complain."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def _echo(text: str, stream: TextIO, ends_line: bool = True) -> None:
    try:
        # Left to find the stream itself, click would write past a progress bar's stand-in for it.
        click.echo(text, stream, nl=ends_line)
    except OSError as error:
        if not is_closed_pipe(error):
            raise
        silence(stream)
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None


def say_as_is(text: str, ends_line: bool = True) -> None:
    _echo(text, sys.stdout, ends_line)


def say(text: str = "") -> None:
    say_as_is(_fitted(printable(text), sys.stdout))


def say_verdict(verdict: Verdict, details: str = "", indent: str = "") -> None:
    """Prints a verdict with its details on the same line, and indents any further lines."""
    text = _fitted(f"{indent}{verdict}{with_flags(details)}".replace("\n", "\n" + indent), sys.stdout)
    say_as_is(_marked(text, verdict.words, verdict.color))


def tell(text: str, level: str | None = None) -> None:
    text = _fitted(f"{level}: {with_flags(text)}" if level else text, sys.stderr)
    _echo(_marked(text, f"{level}:", _COLORS.get(level)) if level else text, sys.stderr)


def tell_failure(file: str, error: str) -> None:
    """Tells the error of one file among several, with the file's name unless it has that."""
    path = printable(file)
    tell(error if path in error else f"{path}: {error}", "error")


def say_table(rows: Sequence[Sequence[object]], indent: str = "  ") -> None:
    verdicts = {cell for row in rows for cell in row if isinstance(cell, Verdict)}
    width = _width(sys.stdout)
    for line in table_lines(rows, width and width - len(indent)):
        for verdict in verdicts:
            line = _marked(line, verdict.words, verdict.color)
        say_as_is(indent + line)


def _fitted(text: str, stream: TextIO | None) -> str:
    """The text with each line made printable, and wrapped for the stream."""
    width = _width(stream)
    return "\n".join(wrapped(printable(line), width) for line in text.split("\n"))


def wrapped(line: str, width: int | None) -> str:
    """Breaks a printable line between words, but not within what is read or copied as one."""
    if width is None:
        return line
    joined = _READ_AS_ONE.sub(lambda found: found[0].replace(" ", "\0"), line)
    hang = " " * (len(line) - len(line.lstrip()) + 2)
    lines = textwrap.fill(
        joined, width, subsequent_indent=hang, break_long_words=False, break_on_hyphens=False
    )
    return lines.replace("\0", " ")


def _marked(text: str, words: str, color: str | None) -> str:
    """The text, with the first whole occurrence of `words` in bold and in colour."""
    if os.environ.get("NO_COLOR"):
        return text
    alone = rf"(?<!\S){re.escape(words)}(?![^\s:,])"
    return re.sub(alone, lambda _: click.style(words, fg=color, bold=True), text, count=1)


def _width(stream: TextIO | None) -> int | None:
    """The terminal's width, or None for a file or a pipe, where lines stay whole for searching."""
    try:
        return (os.get_terminal_size(stream.fileno()).columns or 80) if stream else None
    except (OSError, ValueError):
        return None


def say_json(value: Any) -> None:
    say_as_is(json.dumps(for_json(value), indent=2))


def for_json(value: Any) -> Any:
    """A result as plain values, with the options in its messages as flags."""

    def shown(item: Any, is_message: bool) -> Any:
        if isinstance(item, dict):
            return {key: shown(each, key in _MESSAGE_KEYS) for key, each in item.items()}
        if isinstance(item, list):
            return [shown(each, is_message) for each in item]
        return with_flags(item) if is_message and isinstance(item, str) else item

    return shown(json_ready(value), is_message=False)


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--json`, prints warnings as plain lines, and turns any failure into a message and status 1."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        def fail(message: str) -> NoReturn:
            tell(message, "error")
            if arguments["as_json"]:
                say_as_is(json.dumps({"error": with_flags(message)}))
            sys.exit(1)

        with _plain_warnings(), stop_on_signals(), _rare_cycle_collection():
            try:
                with system_errors():
                    command(**arguments)
            except click.ClickException:
                raise
            except OptionError as error:
                raise click.UsageError(with_flags(str(error))) from None
            except KeyboardInterrupt:
                fail("interrupted")
            except Exception as error:
                if isinstance(error.__cause__, BrokenPipeError):
                    raise error.__cause__ from None  # click ends quietly on it.
                if os.environ.get("MIL2ONNX_DEBUG"):
                    raise
                is_ours = isinstance(error, Mil2OnnxError)
                fail(str(error) if is_ours else f"a bug in mil2onnx, {error!r}; MIL2ONNX_DEBUG=1 shows where")

    return wrapper


@contextmanager
def _plain_warnings() -> Iterator[None]:
    told: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in told:
            told.add(str(message))
            tell(str(message), "warning")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", Mil2OnnxWarning)
        warnings.showwarning = show
        yield


@contextmanager
def _rare_cycle_collection() -> Iterator[None]:
    """A command builds large graphs that it keeps, so frequent collections would find nothing to free."""
    before = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Collecting them at exit takes seconds.
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Shows a progress bar until the block ends. Yields None where stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    import rich.console
    import rich.progress

    has_color = not os.environ.get("NO_COLOR")
    console = rich.console.Console(stderr=True, color_system="auto" if has_color else None, soft_wrap=True)
    # Results that go to the same terminal are printed above the bar.
    shares_terminal = _width(sys.stdout) is not None
    with rich.progress.Progress(console=console, transient=True, redirect_stdout=shares_terminal) as bar:
        task = bar.add_task("Loading", total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)
