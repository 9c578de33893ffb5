"""Ops that add a border to a tensor, or clear all but a band of it."""

from collections.abc import Sequence

from mil2onnx.errors import Mil2OnnxError, listing, printable
from mil2onnx.graph import dims
from mil2onnx.graph.dims import Dim
from mil2onnx.graph.nodes import Tensor

from .builder import Builder
from .registry import lowers
from .shaping import counted_items

_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


def padded(
    b: Builder, x: Tensor, amounts: Sequence[Dim], mode: str = "constant", value: Tensor | None = None
) -> Tensor:
    """Pads `x`. `amounts` go before and after each of the last axes in turn."""
    if len(amounts) % 2 or len(amounts) > 2 * x.rank:
        raise Mil2OnnxError(f"{len(amounts)} amounts of padding do not suit {x}")
    if any(dims.high(amount) < 0 for amount in amounts):
        raise Mil2OnnxError(f"padding cannot be negative: {list(amounts)}")
    amounts = [0] * (2 * x.rank - len(amounts)) + list(amounts)
    for index, amount in enumerate(amounts):
        if mode == "reflect" and amount != 0 and dims.low(amount - x.shape[index // 2]) >= 0:
            raise Mil2OnnxError(f"axis {index // 2} of {x} is too short to reflect {amount} elements")
    return b.Pad(x, [*amounts[::2], *amounts[1::2]], value, mode=mode) if amounts else x


@lowers("pad", limits="Amounts known only at run time are not checked against the bounds that MIL sets.")
def pad(
    b: Builder, x: Tensor, pad: Tensor, mode: str = "constant", constant_val: Tensor | None = None
) -> Tensor:
    if mode not in _MODES:
        raise Mil2OnnxError(f"unknown mode '{printable(mode)}' (known: {listing(_MODES)})")
    value = b.cast(b.reshape(constant_val, []), x.dtype) if constant_val and mode == "constant" else None
    return padded(b, x, counted_items(b, pad, 2 * x.rank), _MODES[mode], value)


@lowers("band_part", limits="Infinities and NaNs outside the band become 0, as in TensorFlow and PyTorch.")
def band_part(b: Builder, x: Tensor, lower: int = -1, upper: int = -1) -> Tensor:
    if x.rank < 2:
        raise Mil2OnnxError(f"it takes matrices, not {x}")
    x = b.Trilu(x, -lower, upper=1) if lower >= 0 else x
    return b.Trilu(x, upper, upper=0) if upper >= 0 else x
