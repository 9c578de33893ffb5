"""One call of a language model, through each of its parts in turn."""

from collections.abc import Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError
from mil2onnx.mil.types import Array
from mil2onnx.session import Session
from mil2onnx.tasks.chat.ports import Inputs, Role, least_size

_MOST_TOKENS_A_CALL = 256  # More would be no faster, and would take more memory.
_MOST_PADDING = 8  # A call that is padded to over this many times its tokens is slower than single tokens.


class Route:
    """A function such as `prefill`, in every part that has it. Other parts run their default function."""

    def __init__(self, sessions: Sequence[Session], function: str) -> None:
        self._sessions = sessions
        self.interfaces = [each.interfaces.get(function, each.interface) for each in sessions]
        self.inputs = [Inputs(interface) for interface in self.interfaces]
        if self.inputs[0].text_role != Role.TOKENS:
            raise Mil2OnnxError("the model takes hidden states and no token ids: name its whole folder")
        self.lengths = _common([inputs.lengths for inputs in self.inputs])

    def portion(self, waiting: int, may_pad: bool) -> int:
        """How many of the waiting tokens one call should take, which is 0 if none fits them."""
        size = least_size(self.lengths, min(waiting, _MOST_TOKENS_A_CALL))
        if size <= waiting:
            return size
        if may_pad and size <= waiting * _MOST_PADDING:
            return waiting
        shorter = self.lengths.index(size) - 1
        return self.lengths[shorter] if shorter >= 0 else 0

    def run(self, tokens: Sequence[int], start: int, size: int, hidden_score: float) -> dict[str, Array]:
        """The last part's outputs for the tokens from position `start`, padded to `size`."""
        positions, text = np.arange(start, start + size), np.zeros(size, np.int32)
        text[: len(tokens)] = tokens
        for session, interface, inputs in zip(self._sessions, self.interfaces, self.inputs):
            given = inputs.values(text, positions, start + len(tokens), hidden_score)
            outputs = session.run(given, interface.function)
            text = next(iter(outputs.values()))
        return outputs


def _common(choices: list[Sequence[int]]) -> Sequence[int]:
    """The lengths that every part takes."""
    if all(isinstance(each, range) for each in choices):
        return range(max(each[0] for each in choices), min(each[-1] for each in choices) + 1)
    return [length for length in min(choices, key=len) if all(length in each for each in choices)]
