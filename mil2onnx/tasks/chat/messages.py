"""The messages of a conversation, from a program or from a file."""

import json
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mil2onnx.errors import Mil2OnnxError, OptionError
from mil2onnx.options import PathLike
from mil2onnx.readers.folder import Folder

Message = dict[str, Any]


def first_messages(given: Sequence[Mapping[str, Any]] | PathLike, system: str | None) -> list[Message]:
    """The messages that a chat starts from, which may be in a JSON file."""
    if isinstance(given, str | os.PathLike):
        path = Path(os.path.realpath(given))  # The user's own file may be a link to anywhere.
        given = Folder(path.parent).read_json(path.name)
    messages = checked_messages(given)
    if system is None:
        return messages
    if messages and messages[0]["role"] == "system":
        raise OptionError("`messages` has a system message already, so `system` cannot give another")
    return [{"role": "system", "content": system}, *messages]


def checked_messages(messages: Any) -> list[Message]:
    """A copy of a list of messages, each of which has a role and a content."""
    if not isinstance(messages, list | tuple):
        raise Mil2OnnxError('the messages must be a list, such as [{"role": "user", "content": "Hello"}]')
    for number, message in enumerate(messages, 1):
        is_whole = isinstance(message, Mapping) and all(
            isinstance(message.get(key), str) for key in ("role", "content")
        )
        if not is_whole:
            raise Mil2OnnxError(
                f"message {number} must have a role and a content, both strings, "
                f"and is {reprlib.repr(message)}"
            )
    try:
        return list(json.loads(json.dumps([dict(message) for message in messages])))
    except (RecursionError, TypeError, ValueError) as error:
        raise Mil2OnnxError(f"the messages must hold only what JSON can: {error}") from None
