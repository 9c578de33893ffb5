"""`mil2onnx chat`."""

import json
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import click

import mil2onnx
from mil2onnx.display import counted, printable
from mil2onnx.options import Options, ReplyOptions, SessionOptions

from .options import FILE, PLACE, Command, ep_flag, flags_named, flags_of
from .output import for_json, progress_bar, reporting, say_as_is, say_json, tell

# Controls, and the marks that reorder text. Newlines, tabs and the joiners of emoji and scripts are text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_HELP = "Ctrl-C stops a reply. /clear starts again, and /exit or Ctrl-D leaves."


class _CtrlC(KeyboardInterrupt):
    """Ctrl-C, as against `kill` or a closed terminal, which end the chat."""


@click.command(cls=Command)
@click.argument("model", type=PLACE)
@click.argument("prompt", required=False)
@click.option("--messages", type=FILE, help="The conversation so far: a JSON list of role and content.")
@click.option("--system", metavar="TEXT", help="The system message. Default: the chat template's own.")
@reporting
@flags_of(ReplyOptions)
@ep_flag
@flags_of(SessionOptions)
@flags_named(Options, "precision", "quantize", "int8_activations", "tokenizer")
def chat(model: str, prompt: str | None, messages: Path | None, as_json: bool, **options: Any) -> None:
    """Chat with a language model, or with a folder of its chunks.

    It answers PROMPT, or all that is piped in for a PROMPT of -, or else the last of --messages if that is
    the user's. With nothing to answer, it answers each line that you type.
    """
    if prompt == "-":
        prompt = sys.stdin.read()
    with progress_bar() as progress:
        conversation = mil2onnx.Chat(model, messages=messages or (), progress=progress, **options)
    with conversation:
        last_role = conversation.messages[-1]["role"] if conversation.messages else "system"
        if prompt is None and last_role in ("system", "assistant"):
            return _converse(conversation, as_json)
        _answer(conversation, prompt, as_json)
        if as_json:
            say_json(conversation.last_reply)


def _converse(conversation: "mil2onnx.Chat", as_json: bool) -> None:
    """Answers each line of input. Piped lines get no second chance after an error."""
    is_typed, first_messages = sys.stdin.isatty(), list(conversation.messages)
    if is_typed:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and history)
        tell(_HELP)
    with _own_ctrl_c():
        while (line := _next_line(is_typed)) != "/exit":
            if line == "/clear":
                conversation.messages[:] = first_messages
            elif line:
                try:
                    with suppress(_CtrlC):
                        _answer(conversation, line, as_json)
                except mil2onnx.Mil2OnnxError as error:
                    if not is_typed:
                        raise
                    tell(f"{error}; /clear starts again", "error")
                else:
                    if as_json and conversation.last_reply:
                        say_as_is(json.dumps(for_json(conversation.last_reply)))


def _next_line(is_typed: bool) -> str:
    try:
        if is_typed and not sys.stdout.isatty():
            click.echo("> ", err=True, nl=False)
        return input("> " if is_typed and sys.stdout.isatty() else "").strip()
    except EOFError:
        if is_typed:
            tell("")
        return "/exit"
    except _CtrlC:  # It may have been meant for a reply that had just ended.
        if not is_typed:
            raise
        tell(f"\n{_HELP}")
        return ""
    except UnicodeDecodeError:
        raise mil2onnx.Mil2OnnxError(f"the input is not {sys.stdin.encoding} text") from None


def _answer(conversation: "mil2onnx.Chat", prompt: str | None, as_json: bool) -> None:
    conversation.last_reply = None
    pieces = conversation.stream(prompt)
    try:
        for piece in pieces:
            if not as_json:
                say_as_is(_CONTROLS.sub(lambda found: printable(found[0]), piece), ends_line=False)
    finally:
        if not as_json:
            say_as_is("")
    if (reply := conversation.last_reply) and reply.finish_reason == "context":
        tell(
            f"the context is full, at {counted(conversation.context, 'token')}, so the reply is cut",
            "warning",
        )


@contextmanager
def _own_ctrl_c() -> Iterator[None]:
    def interrupt(*_: object) -> NoReturn:
        raise _CtrlC

    before = signal.getsignal(signal.SIGINT)
    try:
        if before != signal.SIG_IGN:
            signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, before)
