"""Reads the next token's scores from the outputs of a language model."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.types import Array

_LOGITS = re.compile(r"(?:output_?)?logits_?(\d{0,4})", re.IGNORECASE)
# ANEMLL can leave only the best token of each slice of the vocabulary, and its score.
_BEST_TOKENS, _BEST_SCORES = "argmax_idx", "argmax_val"


def logit_ports(interface: Interface) -> list[Port]:
    """The outputs that hold the logits. Several are slices of the vocabulary, and come in its order."""
    matches = [(_LOGITS.fullmatch(port.name), port) for port in interface.outputs]
    numbered = {int(match[1] or 0): port for match, port in matches if match}
    ports = [numbered[number] for number in sorted(numbered)]
    return ports or list(interface.outputs if len(interface.outputs) == 1 else ())


def gives_only_best(interface: Interface) -> bool:
    return {port.name for port in interface.outputs} >= {_BEST_TOKENS, _BEST_SCORES}


class Logits:
    """The scores of a model that gives them all."""

    def __init__(self, interface: Interface) -> None:
        self._ports = logit_ports(interface)
        widths = [port.shape[-1] if 1 <= len(port.shape) <= 3 else None for port in self._ports]
        if not widths or not all(isinstance(width, int) for width in widths):
            names = listing(port.name for port in interface.outputs)
            raise Mil2OnnxError(f"chat needs logits of [1, tokens, vocabulary], and the model gives {names}")
        self.vocabulary = sum(width for width in widths if isinstance(width, int))
        self.has_each_token = self._ports[0].shape[-2:-1] not in ((), (1,))

    def read(self, outputs: Mapping[str, Array], row: int) -> Array:
        """The logits of one token, whose `row` counts from the end."""
        parts = (outputs[port.name] for port in self._ports)
        return np.concatenate([part.reshape(-1, part.shape[-1])[row] for part in parts], dtype=np.float32)


class BestLogits:
    """The scores of a model that gives only the best of each slice. All others count as minus infinity."""

    has_each_token = False

    def __init__(self, vocabulary: int, slice_sizes: Sequence[int]) -> None:
        self.vocabulary, self._sizes = sum(slice_sizes) or vocabulary, slice_sizes

    def read(self, outputs: Mapping[str, Array], row: int) -> Array:
        tokens, best = outputs[_BEST_TOKENS].ravel(), outputs[_BEST_SCORES].ravel()
        size, longer = divmod(self.vocabulary, len(tokens))
        sizes = np.array(self._sizes or [size + (index < longer) for index in range(len(tokens))])
        if sizes.shape != tokens.shape or not ((tokens >= 0) & (tokens < sizes)).all():
            raise Mil2OnnxError(f"the model's {_BEST_TOKENS} does not fit the slices of its vocabulary")
        scores = np.full(self.vocabulary, -np.inf, np.float32)
        scores[sizes.cumsum() - sizes + tokens.astype(int)] = best
        return scores
