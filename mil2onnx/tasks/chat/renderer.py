"""The program that renders a chat template, with the dialect of Jinja that Hugging Face's templates expect.

It runs as a script in a process of its own, which reads one request and prints one answer, both in JSON.
"""

import faulthandler
import json
import sys
import time
from typing import Any, NoReturn

from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _RefusalError(Exception):
    """The template does not take these messages."""


class _GenerationBlocks(Extension):
    """Accepts `{% generation %}`, which marks the assistant's words for training and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(reason: object) -> NoReturn:
    raise _RefusalError(reason)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape the text for HTML."""
    chosen = {key: layout[key] for key in ("indent", "separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, **chosen)


def _rendered(source: str, variables: dict[str, Any], most_characters: int) -> str:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: time.strftime(form))
    pieces, length = [], 0
    for piece in jinja.from_string(source).generate(variables):
        pieces.append(piece)
        length += len(piece)
        if length > most_characters:
            raise OverflowError(f"it adds too much text, for a total of over {most_characters:,} characters")
    return "".join(pieces)


def main() -> None:
    request = json.load(sys.stdin)
    # This timer ends the process even within one long operation, and even if our parent has been killed.
    faulthandler.dump_traceback_later(request["seconds"], exit=True)
    try:
        answer = {"text": _rendered(request["source"], request["variables"], request["most_characters"])}
    except _RefusalError as error:
        answer = {"refusal": str(error)[:300]}
    except Exception as error:  # A template can cause any of Python's errors.
        answer = {"error": str(error)[:300] or type(error).__name__}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
