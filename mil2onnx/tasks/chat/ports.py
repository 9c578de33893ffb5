"""What each input of a language model is for, and the values that it gets for a stretch of text."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array


class Role(Enum):
    TOKENS = auto()  # [1, tokens]
    HIDDEN = auto()  # [1, tokens, width]: what the part before gave.
    POSITIONS = auto()  # One for each token, or only the first.
    CAUSAL_MASK = auto()  # [..., tokens, keys]: added to the scores.
    PADDING_MASK = auto()  # [1, keys]: 1 for each real token.
    UPDATE_MASK = auto()  # [..., rows, tokens]: 1 at the row of the cache that each token goes to.


_TOKENS = re.compile(r"(input|token)?ids?|(input)?tokens?")
_POSITIONS = re.compile(r"(cache|current|start|input)?pos(itions?)?(ids?)?")
_MASK = re.compile(r"(causal|attention|attn)?mask")


def role_of(port: Port) -> Role | None:
    name, rank = re.sub("[^a-z0-9]", "", port.name.lower()), len(port.shape)
    is_float = port.dtype.startswith("float")
    if _TOKENS.fullmatch(name) and rank in (1, 2):
        return Role.TOKENS
    if _POSITIONS.fullmatch(name) and rank <= 2:
        return Role.POSITIONS
    if _MASK.fullmatch(name) and rank in (2, 3, 4):
        return Role.PADDING_MASK if rank == 2 else Role.CAUSAL_MASK
    if name.endswith("updatemask") and rank == 4 and isinstance(port.shape[2], int):
        return Role.UPDATE_MASK
    return Role.HIDDEN if "hidden" in name and rank == 3 and is_float else None


def sizes_of(port: Port, axis: int) -> Sequence[int]:
    """The sizes that an axis may have, in ascending order."""
    if isinstance(size := port.shape[axis], int):
        return [size]
    if port.flexible.enumerated:
        return sorted({shape[axis] for shape in port.flexible.enumerated})
    low, high = port.flexible.bounds(axis % len(port.shape))
    return range(max(low, 1), (high or limits.DIMENSION) + 1)


def least_size(sizes: Sequence[int], needed: int) -> int:
    """The first size that holds so many, or else the largest."""
    return sizes[min(bisect_left(sizes, needed), len(sizes) - 1)]


class Inputs:
    """The inputs of one function of a model."""

    def __init__(self, interface: Interface) -> None:
        self._ports: list[tuple[Port, Role]] = []
        for port in interface.inputs:
            if role := role_of(port):
                self._ports.append((port, role))
            elif port.default is None:
                raise Mil2OnnxError(
                    f"chat cannot fill the input '{printable(port.name)}' ({port.dtype} "
                    f"{printable(shape_text(port.shape))}): it knows token ids, positions and masks, "
                    "with the KV cache as state"
                )
        texts = [(port, role) for port, role in self._ports if role in (Role.TOKENS, Role.HIDDEN)]
        if len(texts) != 1:
            raise Mil2OnnxError("chat needs a model with one input of token ids")
        ((self.text, self.text_role),) = texts

    @property
    def lengths(self) -> Sequence[int]:
        """How many tokens a call may have."""
        masks = [port for port, role in self._ports if role == Role.CAUSAL_MASK]
        own = sizes_of(self.text, -1 if self.text_role == Role.TOKENS else 1)
        most = min([own[-1], *(sizes_of(port, -2)[-1] for port in masks)])
        return own[: max(bisect_right(own, most), 1)]

    @property
    def reach(self) -> list[int]:
        """How many positions each mask can cover."""
        axes = {Role.CAUSAL_MASK: -1, Role.PADDING_MASK: -1, Role.UPDATE_MASK: -2}
        return [sizes_of(port, axes[role])[-1] for port, role in self._ports if role in axes]

    @property
    def blended_rows(self) -> list[int]:
        """The rows of the caches that are written through an update mask."""
        return [int(port.shape[2]) for port, role in self._ports if role == Role.UPDATE_MASK]

    def values(self, text: Array, positions: Array, end: int, hidden_score: float) -> dict[str, Array]:
        """The inputs for `text`: tokens or hidden states at `positions`, padding from `end` on."""
        values = {}
        for port, role in self._ports:
            if role == Role.POSITIONS:
                value = positions[:1] if all(size == 1 for size in port.shape) else positions
            elif role == Role.UPDATE_MASK:
                value = np.arange(int(port.shape[2]))[:, None] == positions
            elif role in (Role.CAUSAL_MASK, Role.PADDING_MASK):
                keys = np.arange(least_size(sizes_of(port, -1), int(positions[-1]) + 1))
                value = keys < end if role == Role.PADDING_MASK else keys <= positions[:, None]
                if role == Role.CAUSAL_MASK and port.dtype.startswith("float"):
                    value = np.where(value, 0, hidden_score)
            else:
                value = text
            shape = ((1,) * len(port.shape) + value.shape)[value.ndim :]
            values[port.name] = value.reshape(shape).astype(port.dtype, copy=False)
        return values
