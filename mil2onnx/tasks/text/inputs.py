"""Which input of a text model is which, and the arrays that they take for some texts' tokens."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.interface import Interface, Port
from mil2onnx.mil.shapes import shape_text
from mil2onnx.mil.types import Array
from mil2onnx.tasks.tokenizers import Tokenizer

# The first that matches a name, in lower case and without its separators, gives the input's role.
_ROLE_NAMES = {
    "mask": "mask|attention|attn",
    "types": "type|segment",
    "positions": "position|^pos",
    "count": "length|len$|lens$|count",
}
_IDS_NAME = "ids|token|word|text|input"
_USUAL_MASK_NAME = "(attention|input)_?mask"
_MOST_TOKEN_TYPES = 16
_USUAL_LONGEST = 512
_MOST_SANE_LENGTH = 1 << 20  # A tokenizer that knows no limit records 1e30.
# A call gains from more texts until its products have some hundred rows. After that only its memory grows.
_MOST_BATCH, _MOST_BATCH_TOKENS = 32, 512


class MaskValues(NamedTuple):
    text: float
    padding: float


ONES_FOR_TEXT = MaskValues(1, 0)
_ONES_FOR_PADDING = MaskValues(0, 1)
_ADDED_TO_SCORES = MaskValues(0, -1e4)


def find_roles(interface: Interface, given: Collection[str]) -> dict[Port, str]:
    """The role of each input that text fills: "ids", or one of `_ROLE_NAMES`. Others are `given`."""
    if interface.states:
        raise Mil2OnnxError("this model has state, so it is no text encoder: for a language model, use chat")
    ports = [port for port in interface.inputs if port.name not in given]
    usable = [port for port in ports if port.dtype != "object" and not port.color and not port.keys]
    roles = {port: role for port in usable if (role := _role_by_name(port))}
    if (ids := _find_ids([port for port in usable if port not in roles])) is None:
        raise Mil2OnnxError(f"the model takes no token ids, so it takes no text: it has {_described(ports)}")
    roles[ids] = "ids"
    for port in usable:
        if port not in roles and port.default is None and (role := _role_by_use(port, ids)):
            roles[port] = role
    taken = list(roles.values())
    unclear = [port for port in ports if port not in roles and port.default is None]
    if unclear := unclear or [port for port in roles if taken.count(roles[port]) > 1]:
        raise Mil2OnnxError(f"cannot tell what a text gives {_described(unclear)}: give that in `inputs`")
    return roles


def _plain_name(port: Port) -> str:
    return re.sub("[^a-z]", "", port.name.lower())


def _role_by_name(port: Port) -> str | None:
    role = next((role for role, names in _ROLE_NAMES.items() if re.search(names, _plain_name(port))), None)
    return None if role == "count" and any(size != 1 for size in port.shape[1:]) else role


def _find_ids(ports: Sequence[Port]) -> Port | None:
    """The input with the largest table. A file from elsewhere records no tables, and there its name tells."""
    ports = [port for port in ports if len(long_axes(port)) in (1, 2)]
    if looked_up := [port for port in ports if port.table_rows]:
        return max(looked_up, key=lambda port: port.table_rows or 0)
    for port in ports:
        names = "ids|token" if np.dtype(port.dtype).kind == "f" else _IDS_NAME
        if re.search(names, _plain_name(port)):
            return port
    return None


def _role_by_use(port: Port, ids: Port) -> str | None:
    """The role of an input whose name says nothing, such as input_2. A mask found so is tested later."""
    last, ids_last = (each.shape[axes[-1]] if (axes := long_axes(each)) else 1 for each in (port, ids))
    if last != ids_last and not (isinstance(last, str) and isinstance(ids_last, str)):
        return None
    if port.table_rows is None:
        return "mask"
    if port.table_rows <= _MOST_TOKEN_TYPES:
        return "types"
    return "positions" if port.table_rows < (ids.table_rows or 0) else None


def long_axes(port: Port) -> list[int]:
    return [axis for axis, size in enumerate(port.shape) if size != 1]


def _described(ports: Sequence[Port]) -> str:
    return listing(f"{port.name} ({port.dtype} {shape_text(port.shape)})" for port in ports)


class Sizes:
    """The numbers of texts and of tokens that a call may have."""

    def __init__(self, ids: Port, tokenizer: Tokenizer) -> None:
        axis, flexible = long_axes(ids)[-1], ids.flexible
        self.is_batched = axis > 0 and ids.shape[0] != 1
        self.is_fixed = isinstance(ids.shape[axis], int)
        self._lengths = _bounds(ids, axis)
        self._batches = _bounds(ids, 0) if self.is_batched else (1, 1)
        self._listed = sorted({(shape[axis], shape[0] if axis else 1) for shape in flexible.enumerated})
        self._lists_batches = bool(self._listed) and not flexible.batched
        self.longest = self._lengths[1] or _longest_of(tokenizer)

    def length_for(self, tokens: int) -> int:
        if self._listed:
            return next(length for length, _ in self._listed if length >= tokens)
        return max(tokens, self._lengths[0])

    def batch_for(self, length: int, waiting: int) -> int:
        """The rows of the next call. They outnumber the `waiting` texts only if the model insists."""
        wanted = max(1, min(waiting, _MOST_BATCH, _MOST_BATCH_TOKENS // length))
        if self._lists_batches:
            listed = [batch for each, batch in self._listed if each == length]
            return max((batch for batch in listed if batch <= wanted), default=listed[0])
        return max(self._batches[0], min(wanted, self._batches[1] or wanted))


def _bounds(port: Port, axis: int) -> tuple[int, int | None]:
    size = port.shape[axis]
    return (size, size) if isinstance(size, int) else port.flexible.bounds(axis)


def _longest_of(tokenizer: Tokenizer) -> int:
    model = tokenizer.files.settings.get("config.json", {})
    known = tokenizer.files.config.get("model_max_length"), model.get("max_position_embeddings")
    return min(
        (n for n in known if isinstance(n, int) and 0 < n <= _MOST_SANE_LENGTH), default=_USUAL_LONGEST
    )


@dataclass(frozen=True)
class TextInputs:
    """Makes a call's arrays."""

    roles: dict[Port, str]
    sizes: Sizes
    padding_id: int
    pads_left: bool
    counts_from_two: bool  # RoBERTa and its kin start their positions after the id of padding, which is 1.
    mask_values: MaskValues = ONES_FOR_TEXT

    @classmethod
    def of(cls, roles: dict[Port, str], tokenizer: Tokenizer) -> "TextInputs":
        files, sizes = tokenizer.files, Sizes(ports_for(roles, "ids")[0], tokenizer)
        usual = [files.ids[piece] for piece in ("[PAD]", "<pad>") if piece in files.ids]
        has_room = all(
            port.table_rows is None or port.table_rows >= sizes.longest + 2
            for port in ports_for(roles, "positions")
        )
        return cls(
            roles,
            sizes,
            padding_id=[*files.special_ids("pad"), *usual, *files.special_ids("eos"), 0][0],
            pads_left=files.config.get("padding_side") == "left",
            counts_from_two=has_room and (files.ids.get("<s>"), files.ids.get("<pad>")) == (0, 1),
        )

    def readings_of_the_mask(self) -> list["TextInputs"]:
        """These inputs with each meaning that the mask may have. There are none if its meaning is plain."""
        ids = ports_for(self.roles, "ids")[0]
        for mask in ports_for(self.roles, "mask"):
            if len(mask.shape) != len(ids.shape) or not re.search(_USUAL_MASK_NAME, mask.name.lower()):
                added = [_ADDED_TO_SCORES] if np.dtype(mask.dtype).kind == "f" else []
                return [replace(self, mask_values=x) for x in (ONES_FOR_TEXT, *added, _ONES_FOR_PADDING)]
        return []

    def places(self, tokens: int, length: int) -> slice:
        """Where a text's tokens lie in its row."""
        return slice(length - tokens, length) if self.pads_left else slice(tokens)

    def feeds(self, texts: Sequence[Sequence[int]], length: int) -> dict[str, Array]:
        ids = np.full((len(texts), length), self.padding_id)
        is_text = np.zeros(ids.shape, bool)
        for row, tokens in enumerate(texts):
            ids[row, self.places(len(tokens), length)] = tokens
            is_text[row, self.places(len(tokens), length)] = True
        places = is_text.cumsum(1)
        values = {
            "ids": ids,
            "mask": np.where(is_text, *self.mask_values),
            "types": np.zeros_like(ids),
            "positions": is_text * places + 1 if self.counts_from_two else is_text * (places - 1),
            "count": places[:, -1],
        }
        return {port.name: self._laid_out(port, values[role]) for port, role in self.roles.items()}

    def _laid_out(self, port: Port, values: Array) -> Array:
        with np.errstate(over="ignore"):
            cast = values.astype(port.dtype)
        if (lost := cast != values).any():
            raise Mil2OnnxError(
                f"input '{printable(port.name)}' is {port.dtype}, which cannot hold {values[lost][0]}"
            )
        if values.ndim == 1:
            return cast.reshape([-1] + [1] * (len(port.shape) - 1))
        axes, shape = long_axes(port), [1] * len(port.shape)
        if self.sizes.is_batched and len(axes) > 1 and axes[0] == 0:
            shape[axes.pop(0)] = len(cast)
        elif (cast == cast[0]).all() and axes:
            cast = cast[0]
        else:
            raise Mil2OnnxError(f"cannot lay texts out as {_described([port])}: give that in `inputs`")
        # A mask may have a row for each token, and then all of its rows are alike.
        shape[axes[-1]] = values.shape[1]
        whole = [values.shape[1] if axis in axes else size for axis, size in enumerate(shape)]
        return np.broadcast_to(cast.reshape(shape), whole)


def ports_for(roles: dict[Port, str], role: str) -> list[Port]:
    """The inputs that have a role: one, or none."""
    return [port for port in roles if roles[port] == role]
